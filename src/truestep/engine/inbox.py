"""How other threads reach the engine's thread. Whoever waits on it gets an answer, even if it dies."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from truestep.engine.call import Call, wake_readers
from truestep.errors import EngineStoppedError, OverloadedError

T = TypeVar("T")
Action = Callable[[], None]


class Inbox:
    def __init__(self, max_calls: int) -> None:
        self._max_calls = max_calls
        self._actions: SimpleQueue[Action] = SimpleQueue()
        self._lock = threading.Lock()  # guards the next three
        self._calls: set[Call] = set()
        self._futures: set[Future[Any]] = set()
        self.stopped: str | None = None  # why

    def require_alive(self) -> None:
        if self.stopped:
            raise EngineStoppedError(self.stopped)

    def put(self, action: Action) -> None:
        self._actions.put(action)

    def ask(self, start: Callable[[Future[T]], None]) -> T:
        """Has the engine's thread call `start`, and waits for the future that it is given."""
        future: Future[T] = Future()
        with self._lock:
            self.require_alive()
            self._futures.add(future)
        self.put(lambda: start(future))
        try:
            return future.result()
        finally:
            with self._lock:
                self._futures.discard(future)

    def open_call(self, call: Call) -> None:
        with self._lock:
            self.require_alive()
            if len(self._calls) >= self._max_calls:
                raise OverloadedError(f"{self._max_calls} calls are waiting already (--max-waiting-calls)")
            self._calls.add(call)

    # The engine's side.

    def close_call(self, call: Call) -> None:
        with self._lock:
            self._calls.discard(call)

    def read(self, wait: bool) -> None:
        try:
            self._actions.get(block=wait)()
            for _ in range(self._actions.qsize()):  # no more, so that a flood cannot hold up the step
                self._actions.get()()
        except Empty:
            pass

    def stop(self, reason: str) -> None:
        with self._lock:
            self.stopped = reason
            calls, futures = list(self._calls), list(self._futures)
        for call in calls:
            call.end(EngineStoppedError(reason))
        wake_readers(calls)
        for future in futures:
            if not future.done():
                future.set_exception(EngineStoppedError(reason))
