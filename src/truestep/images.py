"""Images in a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truestep.scores import Ints


@dataclass(frozen=True, kw_only=True, eq=False)
class Image:
    """A checked image. It stays compressed while it waits, and is preprocessed only if it must be encoded."""

    data: bytes  # a file that Pillow opens
    width: int  # once upright
    height: int
    options: Mapping[str, Any]  # for the image processor
    key: str  # a hash of the upright RGB pixels and the options


@dataclass(frozen=True, eq=False)
class PlacedImage:
    image: Image
    positions: Ints  # the prompt positions that take its embeddings, in order


@dataclass(frozen=True, eq=False)
class Prompt:
    """Token ids with every image's placeholders expanded."""

    ids: Sequence[int]
    images: Sequence[PlacedImage] = ()
    # [len(ids), 3], if they are not just the indices. Later tokens count on from the largest.
    rope_positions: Ints | None = None
