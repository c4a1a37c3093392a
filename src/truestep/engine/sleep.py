"""Pausing a model, and putting it to sleep so that a trainer can borrow its memory. The terms are vLLM's."""

import threading
from collections.abc import Collection
from concurrent.futures import Future
from typing import get_args

from truestep.engine.pausing import Gate, PauseMode
from truestep.engine.updates import Updater
from truestep.errors import InvalidRequestError

TAGS = ("weights", "kv_cache", "scheduling")


class Sleeper:
    def __init__(self, gate: Gate, updates: Updater) -> None:
        self._gate, self._updates = gate, updates
        self._turn = threading.Lock()
        self._tags: frozenset[str] = frozenset()  # the parts that are yet to be woken

    @property
    def is_paused(self) -> bool:
        return self._gate.paused

    @property
    def is_sleeping(self) -> bool:
        return bool(self._tags)

    def pause(self, mode: PauseMode, left: Future[None] | None = None) -> None:
        """New calls wait until `resume`. If running ones do not end in time, nothing changes."""
        _check_mode(mode)
        with self._turn:
            self._pause(mode, left)

    def resume(self) -> None:
        with self._turn:
            self._tags -= {"scheduling"}
            self._gate.set_paused(False)

    def sleep(self, level: int, mode: PauseMode, left: Future[None] | None = None) -> None:
        """Level 0 pauses, 1 gives up the cache and a GPU's weights, and 2 all the weights."""
        _check_mode(mode)
        if level not in (0, 1, 2):
            raise InvalidRequestError(f"level must be 0, 1 or 2, not {level!r:.40}", "level")
        with self._turn:
            if level == 0:
                self._pause(mode, left)
                self._tags |= {"scheduling"}
                return
            was_asleep = self._gate.asleep
            self._gate.set_asleep(True)
            try:
                if mode == "abort":
                    self._gate.abort_running()
                self._updates.release_memory(keep_weights=level == 1, left=left)
            except BaseException:
                self._gate.set_asleep(was_asleep)
                raise
            self._tags |= {"weights", "kv_cache"}

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """The weights are loaded only with the last tag, so that an update before then spares that load."""
        if isinstance(tags, str) or not set(tags or ()) <= set(TAGS):
            raise InvalidRequestError(f"tags must be a list of {', '.join(TAGS)}", "tags")
        with self._turn:
            remaining = self._tags - set(tags or TAGS)
            if not remaining - {"scheduling"}:
                self._updates.restore_weights()
                self._gate.set_asleep(False)
            if "scheduling" in self._tags - remaining:
                self._gate.set_paused(False)
            self._tags = remaining

    def _pause(self, mode: PauseMode, left: Future[None] | None) -> None:
        was_paused = self._gate.paused
        self._gate.set_paused(True)
        try:
            if mode == "abort":
                self._gate.abort_running()
            if mode != "keep":
                self._updates.drain(left)
        except BaseException:
            self._gate.set_paused(was_paused)
            raise


def _check_mode(mode: object) -> None:
    if mode not in get_args(PauseMode):
        raise InvalidRequestError(f"mode must be abort, wait or keep, not {mode!r:.40}", "mode")
