"""The eager back end for a single step: it reads each matrix when it is multiplied, and then lets it go."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.backends.eager.backend import EagerBackend
from truestep.backends.eager.weights import EagerMatrix, FloatMatrix, QuantizedMatrix
from truestep.backends.formats import QuantizedRows
from truestep.backends.protocol import Matrix
from truestep.scores import Ints


@dataclass(frozen=True, eq=False)
class UnreadMatrix(EagerMatrix):
    read: Callable[[], EagerMatrix]  # it can be called once
    kept: list[EagerMatrix] = field(default_factory=list)

    def widen(self, rows: slice | Ints) -> Tensor:
        """A table is kept, since it may be the head too."""
        if not self.kept:
            self.kept.append(self.read())
        return self.kept[0].widen(rows)

    def tiles(self) -> Iterator[Tensor]:
        return (self.kept[0] if self.kept else self.read()).tiles()


class StreamingBackend(EagerBackend):
    def __init__(self) -> None:
        super().__init__(torch.get_num_threads())

    def matrix(
        self, name: str, shape: tuple[int, int], dtype: np.dtype[Any], rows: Iterable[NDArray[Any]]
    ) -> Matrix:
        return Matrix(
            UnreadMatrix(name, shape, partial(FloatMatrix.collect, name, shape, np.dtype(dtype), rows))
        )

    def quantized_matrix(self, name: str, shape: tuple[int, int], rows: Iterable[QuantizedRows]) -> Matrix:
        return Matrix(UnreadMatrix(name, shape, partial(QuantizedMatrix.collect, name, shape, rows)))
