from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from truestep.images import Image
from truestep.ops.protocol import LowRank
from truestep.scores import Floats


@dataclass(frozen=True, eq=False)
class TowerAdapter:
    """The part of an adapter that changes the vision tower."""

    slot: int  # where this process's back end has it, until the encoding ends
    digest: str
    changes: Mapping[str, LowRank]


@dataclass(frozen=True, kw_only=True, eq=False)
class Encoding:
    image: Image
    shape: tuple[int, int]  # of the embeddings
    weights: str  # the hash of the checkpoint whose tower is meant
    adapter: TowerAdapter | None


class Encoder(Protocol):
    def submit(self, encoding: Encoding) -> Future[Floats]:
        """Returns at once. The future stays pending until it is done, so cancelling it drops the work."""

    def close(self) -> None: ...
