"""What a family calls its modules."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Naming:
    """Models ask for modules by their names in transformers 5. Files and adapters may use former ones."""

    tower: tuple[str, ...] = ()  # the prefixes of the vision tower and its connector
    renamed: Mapping[str, str] = field(default_factory=dict)  # prefix now -> former prefix; first match wins

    def current(self, name: str) -> str:
        if not name.startswith(tuple(self.renamed)):
            for now, former in self.renamed.items():
                if name.startswith(former):
                    return now + name.removeprefix(former)
        return name

    def former(self, name: str) -> str:
        for now, former in self.renamed.items():
            if name.startswith(now):
                return former + name.removeprefix(now)
        return name

    def in_tower(self, name: str) -> bool:
        return self.current(name).startswith(self.tower)


@dataclass(frozen=True)
class Selection:
    """The parts of a model that one process loads."""

    naming: Naming = field(default_factory=Naming)
    decoder: bool = True
    tower: bool = True

    def includes(self, name: str) -> bool:
        return self.tower if self.naming.in_tower(name) else self.decoder
