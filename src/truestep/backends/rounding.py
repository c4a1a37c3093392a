"""Rounding weights to codes without calibration data: balancing columns, and searching for scales.

The bytes are the same on every CPU: sums are taken in order, and numpy does only elementwise IEEE arithmetic.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from truestep.backends.quantized import GROUP, Quantized
from truestep.scores import Floats

LEAST_SIZE = 1 / 64  # of a column, against the average one; this keeps a column of zeros from dividing by 0
MOST_TAIL = 16  # of a column's mean square over its squared mean; a normal distribution has 1.57


@dataclass(frozen=True, eq=False)
class Moments:
    """Sums over each column of its weights' magnitudes, as multiples of their rows' mean magnitudes."""

    rows: int
    sums: Floats
    squares: Floats

    @classmethod
    def of(cls, rows: NDArray[Any]) -> Self:
        from truestep.backends.native import _core  # only here, so that a GPU can run a checkout unbuilt

        sums, squares = np.zeros((2, rows.shape[1]), np.float32)
        used = _core.add_column_moments(np.ascontiguousarray(rows, np.float32), sums, squares)
        return cls(used, sums, squares)

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        rest = iter(parts)
        total = next(rest)
        for part in rest:
            total = cls(total.rows + part.rows, total.sums + part.sums, total.squares + part.squares)
        return total

    @property
    def sizes(self) -> Floats:
        return np.maximum(self.sums / max(self.rows, 1), LEAST_SIZE)


@dataclass(frozen=True, eq=False)
class Balance:
    """What a matrix's weights say about its inputs.

    Training leaves small weights where inputs are large, and a group's scale would round those to zero. So
    each column is divided by its size first, and its input is multiplied by it. Large inputs also leave a few
    large weights in their columns, so the search for scales attends most to columns with heavy tails.
    """

    input_scales: Floats
    importance: Floats

    @classmethod
    def of(cls, modules: Sequence[Moments]) -> Self:
        """For modules that read the same input, and so are stacked into one matrix."""
        modules = [module for module in modules if module.rows] or modules
        whole = Moments.total(modules)
        tails = np.clip(whole.squares / max(whole.rows, 1) / (whole.sizes * whole.sizes), 1, MOST_TAIL)
        # The harmonic mean follows the module whose column is smallest, which has the most to lose.
        inverses = sum((1 / module.sizes for module in modules), np.zeros_like(tails))
        return cls(np.divide(len(modules), inverses), (tails * tails) * (tails * tails))


def round_weights(
    values: Floats, bits: int, factors: Floats, importance: Floats
) -> tuple[NDArray[np.int8], NDArray[np.float16]]:
    """The codes and scales of `values * factors`, in groups of 32. `importance` weighs each input's error."""
    from truestep.backends.native import _core

    if padding := -values.shape[1] % GROUP:
        values = np.pad(values, ((0, 0), (0, padding)))
        factors, importance = (np.pad(x, (0, padding), constant_values=1) for x in (factors, importance))
    codes = np.empty(values.shape, np.int8)
    scales = np.empty((len(values), values.shape[1] // GROUP), np.float32)
    _core.round_weights(np.ascontiguousarray(values), factors, importance, bits, codes, scales)
    return codes, scales.astype(np.float16)


def quantize(rows: NDArray[Any], bits: Literal[4, 8], balance: Balance | None = None) -> Quantized:
    """Round in groups of 32 with a float16 scale: 8.5 or 4.5 bits a weight."""
    factors = importance = np.ones(rows.shape[1], np.float32)
    if balance:
        factors, importance = np.divide(1, balance.input_scales), balance.importance
    codes, scales = round_weights(rows.astype(np.float32, copy=False), bits, factors, importance)
    input_scales = balance.input_scales if balance else None
    return Quantized(bits=bits, group=GROUP, codes=codes, scales=scales, input_scales=input_scales)
