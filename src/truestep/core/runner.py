"""Runs steps on a back end, and keeps track of the adapters that it holds."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count

from truestep.backends.cache import Cache
from truestep.backends.protocol import LowRank, Program
from truestep.checkpoints.adapters import Adapter
from truestep.core.batch import Step
from truestep.errors import InvalidRequestError, UnknownModelError
from truestep.metrics import Metrics


@dataclass(frozen=True)
class Runner:
    """The served model, compiled, with its cache."""

    program: Program
    cache: Cache
    vocab_size: int
    metrics: Metrics

    def launch_layers(self, step: Step) -> None:
        """On a GPU this returns at once, and they run while the step before it is delivered."""
        started = time.perf_counter()
        batch = step.pack(self.vocab_size)
        packed = time.perf_counter()
        self.metrics.record_stage("prepare", packed - started)
        for copy in step.copies_before:
            self.cache.copy(*copy)
        self.program.launch_layers(batch)
        step.seconds = time.perf_counter() - packed

    def sample(self, step: Step) -> None:
        """Start the rest, once its sequences' earlier tokens and their masks are known."""
        batch, started = step.constrained(), time.perf_counter()
        step.wait = self.program.launch(batch)
        for copy in step.copies_after:
            self.cache.copy(*copy)
        step.seconds += time.perf_counter() - started

    def launch(self, step: Step) -> None:
        self.launch_layers(step)
        self.sample(step)

    def finish(self, step: Step) -> None:
        started = time.perf_counter()
        result = step.wait()
        computed = time.perf_counter()
        step.seconds += computed - started
        step.unpack(result)
        self.metrics.record_stage("finish", time.perf_counter() - computed)
        self.metrics.record_step(step.size, step.seconds, result.graphed)


@dataclass(eq=False)
class AdapterSlot:
    index: int
    adapter: Adapter  # without the decoder's changes, which the back end holds
    users: int = 1  # its name, and the calls and image encodings that run with it


class AdapterSlots:
    """Which adapter each name means. A call keeps the one that it started with, even if the name is reloaded.

    Only the engine's thread changes it. The name None is the adapter of the served model itself.
    """

    def __init__(self, install: Callable[[int, Mapping[str, LowRank]], None]) -> None:
        self.taken: dict[int, AdapterSlot] = {}
        self._install = install
        self._named: dict[str | None, AdapterSlot] = {}

    @property
    def names(self) -> list[str]:
        return [name for name in list(self._named) if name is not None]

    def find(self, name: str | None) -> AdapterSlot | None:
        slot = self._named.get(name)
        if slot is None and name is not None:
            raise UnknownModelError(f"no model or adapter is named {name!r}", "model")
        return slot

    def load(self, name: str | None, adapter: Adapter, reload: bool) -> None:
        old = self._named.get(name)
        if old and not reload:
            raise InvalidRequestError(f"an adapter named {name!r} is loaded already", "lora_name")
        index = next(index for index in count() if index not in self.taken)
        self._install(index, adapter.changes)
        self._named[name] = self.taken[index] = AdapterSlot(index, replace(adapter, changes={}))
        self.release(old)

    def unload(self, name: str) -> None:
        self.release(self.find(name))
        del self._named[name]

    def acquire(self, slot: AdapterSlot | None) -> AdapterSlot | None:
        if slot:
            slot.users += 1
        return slot

    def release(self, slot: AdapterSlot | None) -> None:
        if slot:
            slot.users -= 1
            if not slot.users:
                self._install(slot.index, {})
                del self.taken[slot.index]

    def close(self) -> None:
        """Let go of the back end. The names stay, for those who ask what was served."""
        self._install = lambda index, changes: None


def version_with(weights_version: str, slot: AdapterSlot | None) -> str:
    return f"{weights_version}+{slot.adapter.digest[:16]}" if slot else weights_version
