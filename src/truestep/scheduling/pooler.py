"""Folds a prompt's hidden states into one vector, as they arrive."""

import numpy as np
from numpy.typing import NDArray

from truestep.request import Pooling, PoolingMode
from truestep.scores import Floats


class Pooler:
    """Rows are summed one after another, so the result does not depend on where chunks were cut."""

    def __init__(self, pooling: Pooling, length: int) -> None:
        self._modes = pooling.modes
        first = min(pooling.skip, length - 1)
        self.positions = range(
            length - 1 if set(self._modes) == {"lasttoken"} else first,
            first + 1 if set(self._modes) == {"cls"} else length,
        )
        self._totals: dict[PoolingMode, NDArray[np.float64]] = {}

    def add(self, position: int, hidden: Floats) -> None:
        for mode in set(self._modes):
            rows: NDArray[np.floating] = hidden
            if mode == "weightedmean":
                rows = hidden * (np.arange(len(hidden))[:, None] + position + 1.0)
            before = [self._totals[mode]] if mode in self._totals else []
            self._totals[mode] = _fold(mode, np.vstack([*before, rows], dtype=np.float64))

    @property
    def vector(self) -> Floats:
        count = len(self.positions)
        divisors = {
            "mean": count,
            "mean_sqrt_len_tokens": np.sqrt(count),
            "weightedmean": sum(self.positions) + count,
        }
        parts = [self._totals[mode] / divisors.get(mode, 1) for mode in self._modes]
        return np.concatenate(parts, dtype=np.float32)


def _fold(mode: PoolingMode, rows: NDArray[np.float64]) -> NDArray[np.float64]:
    if mode in ("cls", "lasttoken"):
        return np.array(rows[0 if mode == "cls" else -1])
    return np.asarray(rows.max(axis=0) if mode == "max" else rows.sum(axis=0))
