"""What the engine asks of an image encoder, in this process or across a network."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from truestep.backends.protocol import LowRank
from truestep.images import Image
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
    salt: str | None = None

    @property
    def key(self) -> tuple[str | None, ...]:
        return self.image.key, self.weights, self.adapter.digest if self.adapter else None, self.salt

    @property
    def size(self) -> int:
        return 4 * self.shape[0] * self.shape[1]


class Encoder(Protocol):
    def submit(self, encoding: Encoding) -> Future[Floats]:
        """Returns at once. The future stays pending until it is done, so cancelling it drops the work."""

    @property
    def states(self) -> list[dict[str, Any]] | None:
        """Those of the workers, if there are any."""

    def set_workers(self, urls: Sequence[str]) -> None:
        """Replace the workers that were found while serving. It blocks while the new ones are probed."""

    def expect(self, weights: str) -> None:
        """Hear of updated weights, before the first image for them comes."""

    def check_available(self) -> None:
        """Raise if an image submitted now could not be encoded."""

    def close(self) -> None: ...
