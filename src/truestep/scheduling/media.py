"""What images change about a sequence: its cache keys, its inputs and its rope positions."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from truestep.backends.batch import ROPE_AXES
from truestep.images import PlacedImage
from truestep.scores import Floats, Ints


@dataclass(eq=False)
class Media:
    images: Sequence[PlacedImage] = ()
    rope_positions: Ints | None = None
    embeddings: list[Floats] = field(default_factory=list)  # one for each image, once it is encoded

    def keys(self, prompt_ids: list[int]) -> list[int]:
        """The ids, with each placeholder replaced by a negative number that stands for its image."""
        keys = prompt_ids.copy() if self.images else prompt_ids
        for placed in self.images:
            key = ~int(placed.image.key, 16)
            for position in placed.positions.tolist():
                keys[position] = key
        return keys

    def inputs(self, start: int, stop: int) -> list[tuple[Ints, Floats]]:
        """Rows from `start` to `stop` that images fill, counted from `start`, with their embeddings."""
        found = []
        for placed, embeddings in zip(self.images, self.embeddings, strict=True):
            if placed.positions[0] < stop and start <= placed.positions[-1]:
                first, last = np.searchsorted(placed.positions, (start, stop))
                found.append((placed.positions[first:last] - start, embeddings[first:last]))
        return found

    def rope(self, start: int, stop: int) -> Ints | None:
        given = self.rope_positions
        if given is None:
            return None
        later = np.arange(max(start, len(given)), stop, dtype=np.int32) + (given.max() + 1 - len(given))
        return np.concatenate([given[start:stop], later.repeat(ROPE_AXES).reshape(-1, ROPE_AXES)])
