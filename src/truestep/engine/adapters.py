"""Which adapter each name means. A call keeps the one it started with, even if the name is reloaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count

from truestep.backends.protocol import LowRank
from truestep.checkpoints.adapters import Adapter
from truestep.errors import InvalidRequestError, UnknownModelError
from truestep.vision.protocol import TowerAdapter


@dataclass(eq=False)
class Slot:
    index: int
    digest: str
    tower: TowerAdapter | None
    users: int = 1  # its name, and the calls and encodings that run with it


class AdapterSlots:
    """Changed only on the engine's thread. The name None is the adapter of the served model itself."""

    def __init__(self, install: Callable[[int, Mapping[str, LowRank]], None]) -> None:
        self._install = install
        self._named: dict[str | None, Slot] = {}
        self._taken: dict[int, Slot] = {}

    @property
    def names(self) -> list[str]:
        return [name for name in list(self._named) if name is not None]

    def find(self, name: str | None) -> Slot | None:
        slot = self._named.get(name)
        if slot is None and name is not None:
            raise UnknownModelError(f"no model or adapter is named {name!r}", "model")
        return slot

    def load(self, name: str | None, adapter: Adapter, replace: bool) -> None:
        old = self._named.get(name)
        if old and not replace:
            raise InvalidRequestError(f"an adapter named {name!r} is loaded already", "lora_name")
        index = next(index for index in count() if index not in self._taken)
        self._install(index, adapter.changes)
        tower = (
            TowerAdapter(index, adapter.tower_digest, adapter.tower_changes) if adapter.tower_digest else None
        )
        self._named[name] = self._taken[index] = Slot(index, adapter.digest, tower)
        self.release(old)

    def unload(self, name: str) -> None:
        self.release(self.find(name))
        del self._named[name]

    def acquire(self, name: str | None) -> Slot | None:
        if slot := self.find(name):
            slot.users += 1
        return slot

    def pin(self, index: int) -> Slot:
        """One more user for a slot in use, which may have lost its name."""
        self._taken[index].users += 1
        return self._taken[index]

    def release(self, slot: Slot | None) -> None:
        if slot:
            slot.users -= 1
            if not slot.users:
                self._install(slot.index, {})
                del self._taken[slot.index]


def version_with(weights_version: str, slot: Slot | None) -> str:
    return f"{weights_version}+{slot.digest[:16]}" if slot else weights_version
