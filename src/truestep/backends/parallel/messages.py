"""What the parent tells a worker. The worker turns each reference into the thing that it names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.backends.quantized import Quantized
from truestep.scores import Floats


@dataclass(frozen=True)
class Command:
    method: str  # of `Rank`
    arguments: Sequence[Any]
    keep_as: int | None  # the result stays with the worker, under this number
    dropped: Sequence[int]  # numbers that will not be used again


@dataclass(frozen=True)
class Failure:
    kind: str
    message: str


@dataclass(frozen=True)
class Held:
    """A matrix, cache or program that every worker keeps its share of."""

    number: int


@dataclass(frozen=True, eq=False)
class Piece:
    """Rows of a matrix that have one format."""

    name: str
    shape: tuple[int, int]
    dtype: np.dtype[Any] | None  # None if they are quantised
    groups: Sequence[NDArray[Any] | Quantized]


@dataclass(frozen=True, eq=False)
class HostVector:
    values: Floats


@dataclass(frozen=True)
class Sum:
    """Add up the ranks' rows."""


@dataclass(frozen=True, eq=False)
class Select:
    """Pick columns: of this rank's rows, or of all the ranks' side by side, each padded to `gather_width`."""

    columns: NDArray[np.intp]
    gather_width: int | None = None


@dataclass(frozen=True)
class Joined:
    """A share of a matrix, whose results mean something once they are joined with the other ranks'."""

    part: Held
    join: Sum | Select
    first_row: int = 0  # of a table


@dataclass(frozen=True, kw_only=True)
class Instruction:
    """One call of a method of `Ops`. Rows are known by number."""

    op: str
    scope: str
    rows: dict[str, int]  # by parameter
    constants: dict[str, Any]  # the other arguments
    outputs: Sequence[int]
