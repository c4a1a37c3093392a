"""Images in a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truestep.scores import Floats, Ints

ROPE_AXES = 3  # time, height and width. Text has the same position on each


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
    # Runs of those positions whose tokens attend to each other both ways, so that no step may end inside one.
    spans: Sequence[range] = ()


@dataclass(frozen=True, eq=False)
class Prompt:
    """Token ids with every image's placeholders expanded."""

    ids: Sequence[int]
    images: Sequence[PlacedImage] = ()
    # [len(ids), 3], if they are not just the indices. Later tokens count on from the largest.
    rope_positions: Ints | None = None


@dataclass(eq=False)
class PromptImages:
    """What images change about a sequence: its cache keys, its inputs and its rope positions."""

    placed: Sequence[PlacedImage] = ()
    rope_positions: Ints | None = None
    embeddings: list[Floats] = field(default_factory=list)  # one for each image, once it is encoded

    def keys(self, prompt_ids: list[int]) -> list[int]:
        """The ids, with each placeholder replaced by a negative number that stands for its image."""
        keys = prompt_ids.copy() if self.placed else prompt_ids
        for placed in self.placed:
            key = ~int(placed.image.key, 16)
            for position in placed.positions.tolist():
                keys[position] = key
        return keys

    def inputs(self, start: int, stop: int) -> list[tuple[Ints, Floats]]:
        """Rows from `start` to `stop` that images fill, counted from `start`, with their embeddings."""
        found = []
        for placed, embeddings in zip(self.placed, self.embeddings, strict=True):
            if placed.positions[0] < stop and start <= placed.positions[-1]:
                first, last = np.searchsorted(placed.positions, (start, stop))
                found.append((placed.positions[first:last] - start, embeddings[first:last]))
        return found

    def fit_rows(self, start: int, rows: int, must_advance: bool) -> int:
        """How many rows a step takes in place of `rows`, so as not to end inside a span.

        A span waits for a step with room for it, or with `must_advance` takes one beyond its budget. Starting
        inside one is safe: the cached tokens before `start` saw all the rest, of the same image.
        """
        for span in (span for placed in self.placed for span in placed.spans):
            if span.start < start + rows < span.stop:
                return (
                    span.stop - start if must_advance and span.start <= start else max(span.start - start, 0)
                )
        return rows

    def lookahead(self, start: int, stop: int) -> Ints:
        """How many later tokens each of these positions attends to."""
        counts = np.zeros(stop - start, np.int32)
        for placed in self.placed:
            for span in placed.spans:
                if span.start < stop and start < span.stop:
                    first = max(span.start, start)
                    counts[first - start : span.stop - start] = np.arange(span.stop - first)[::-1]
        return counts

    def rope(self, start: int, stop: int) -> Ints | None:
        given = self.rope_positions
        if given is None:
            return None
        later = np.arange(max(start, len(given)), stop, dtype=np.int32) + (given.max() + 1 - len(given))
        return np.concatenate([given[start:stop], later.repeat(ROPE_AXES).reshape(-1, ROPE_AXES)])
