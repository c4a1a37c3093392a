"""Holding new calls back from the engine while it is paused or asleep, or an update waits for it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal
from weakref import WeakSet

from truestep.core.engine import EngineCore
from truestep.core.output import Call, wake_readers
from truestep.errors import AsleepError, EngineStoppedError, OverloadedError

# What becomes of running calls. `keep` lets them run on, since no reply may mix two versions of the weights.
PauseMode = Literal["abort", "wait", "keep"]


class Gate:
    """Every call passes it on its way to the core. Any thread may use it."""

    def __init__(self, core: EngineCore, max_waiting: int) -> None:
        self.paused = False  # new calls wait
        self.asleep = False  # new calls are refused, and those that waited go on waiting
        self._holding = False  # as `paused`, but only within `holding`
        self._core, self._max_waiting = core, max_waiting
        self._lock = threading.Lock()
        self._held: dict[Call, None] = {}  # an ordered set
        self._passed: WeakSet[Call] = WeakSet()

    @property
    def held_choices(self) -> int:
        with self._lock:
            return sum(len(call.unstarted) for call in self._held)

    def submit(self, call: Call) -> None:
        with self._lock:
            self._core.require_alive()
            if self.asleep:
                raise AsleepError("the model is asleep, until wake_up is called")
            if not self.paused and not self._holding:
                self._pass(call)
            elif len(self._held) < self._max_waiting:
                self._held[call] = None
            else:
                state = "paused" if self.paused else "being changed"
                raise OverloadedError(
                    f"the model is {state}, and {len(self._held)} calls are waiting (--max-waiting-calls)"
                )

    def abort(self, call: Call) -> None:
        with self._lock:
            self._held.pop(call, None)
        self._core.abort(call)

    def abort_running(self) -> None:
        with self._lock:
            for call in self._passed:
                if not call.done:
                    self._core.abort(call)

    def set_paused(self, paused: bool) -> None:
        with self._lock:
            self.paused = paused
            self._let_through()

    def set_asleep(self, asleep: bool) -> None:
        with self._lock:
            self.asleep = asleep
            self._let_through()

    @contextmanager
    def holding(self) -> Iterator[None]:
        """New calls wait meanwhile, so that the core can become idle. One thread at a time."""
        with self._lock:
            self._holding = True
        try:
            yield
        finally:
            with self._lock:
                self._holding = False
                self._let_through()

    def close(self) -> None:
        """Fail the calls that wait, once the core has stopped."""
        with self._lock:
            for call in self._held:
                _fail(call, EngineStoppedError(self._core.stopped))
            self._held.clear()

    def _pass(self, call: Call) -> None:
        self._core.submit(call)
        self._passed.add(call)

    def _let_through(self) -> None:
        if self.paused or self.asleep or self._holding:
            return
        held, self._held = self._held, {}
        for call in held:
            try:
                self._pass(call)
            except (EngineStoppedError, OverloadedError) as error:
                _fail(call, error)


def _fail(call: Call, error: Exception) -> None:
    call.end(error)
    wake_readers({call})
