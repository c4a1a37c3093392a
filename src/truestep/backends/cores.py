"""The cores that a process's models share. Their steps take turns, so none is ever oversubscribed."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar


class ThreadPool(Protocol):
    def stop(self) -> None: ...


Pool = TypeVar("Pool", bound=ThreadPool)


class Cores:
    def __init__(self, count: int) -> None:
        self.count = self._free = count
        self.warnings: set[str] = set()  # about this CPU, and already logged
        self._lock = threading.Lock()
        self._queue: deque[tuple[int, threading.Event]] = deque()
        self._pools: dict[Hashable, Any] = {}
        self._users: Counter[ThreadPool] = Counter()

    def acquire(self, threads: int) -> None:
        """Wait for a step's cores. Turns go in order of arrival, so a busy model cannot starve another."""
        wanted = min(threads, self.count)
        with self._lock:
            if not self._queue and wanted <= self._free:
                self._free -= wanted
                return
            granted = threading.Event()
            self._queue.append((wanted, granted))
        granted.wait()

    def release(self, threads: int) -> None:
        with self._lock:
            self._free += min(threads, self.count)
            while self._queue and self._queue[0][0] <= self._free:
                wanted, granted = self._queue.popleft()
                self._free -= wanted
                granted.set()

    def open_pool(self, kind: Hashable, threads: int, start: Callable[[], Pool]) -> Pool:
        """Models that cannot step at the same time get one pool. Smaller ones each get their own."""
        with self._lock:
            pool: Pool = self._pools.get((kind, threads)) or start()
            if 2 * threads > self.count:
                self._pools[kind, threads] = pool
            self._users[pool] += 1
            return pool

    def close_pool(self, pool: ThreadPool) -> None:
        """Its threads end when its last model has gone."""
        with self._lock:
            self._users[pool] -= 1
            if self._users[pool]:
                return
            del self._users[pool]
            self._pools = {key: other for key, other in self._pools.items() if other is not pool}
        pool.stop()
