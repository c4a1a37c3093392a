"""The adapters that a back end holds: each one's slot, its name, and who still uses it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count

from truestep.backends.protocol import LowRank
from truestep.checkpoints.adapters import Adapter
from truestep.errors import InvalidRequestError, UnknownModelError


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
