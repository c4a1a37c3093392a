"""Weights as PyTorch tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.backends.formats import QuantizedRows, concatenate
from truestep.backends.protocol import LowRank, Matrix
from truestep.scores import Ints

TILE_WEIGHTS = 1 << 20  # widened at a time: 4 MB

# slot -> matrix name -> (down, up)
Adapters = dict[int, dict[str, tuple[Tensor, Tensor]]]


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    floats = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
    return {**floats, "int8": torch.int8}[dtype.name]


def adapter_tensors(changes: Mapping[str, LowRank]) -> dict[str, tuple[Tensor, Tensor]]:
    return {name: (torch.tensor(change.down), torch.tensor(change.up)) for name, change in changes.items()}


@dataclass(frozen=True, eq=False)
class EagerMatrix(ABC):
    """Stays in its stored width, and is widened to float32 a tile at a time."""

    name: str
    shape: tuple[int, int]

    @abstractmethod
    def widen(self, rows: slice | Ints) -> Tensor: ...

    def tiles(self) -> Iterator[Tensor]:
        step = max(1, TILE_WEIGHTS // self.shape[1])
        return (self.widen(slice(start, start + step)) for start in range(0, self.shape[0], step))

    def multiply(self, x: Tensor, slots: Ints, adapters: Adapters) -> Tensor:
        """`x @ self.T`, as changed by the adapter in each row's slot."""
        y = torch.cat([x @ tile.T for tile in self.tiles()], dim=1)
        for slot in set(slots.tolist()) & adapters.keys():
            if self.name in adapters[slot]:
                down, up = adapters[slot][self.name]
                rows = torch.from_numpy(np.flatnonzero(slots == slot))
                y[rows] += x[rows] @ down.T @ up.T
        return y


@dataclass(frozen=True, eq=False)
class FloatMatrix(EagerMatrix):
    values: Tensor

    @classmethod
    def collect(
        cls, name: str, shape: tuple[int, int], dtype: np.dtype[Any], groups: Iterable[NDArray[Any]]
    ) -> Self:
        values = torch.empty(shape, dtype=torch_dtype(dtype))
        # As bytes, because PyTorch and numpy share no bfloat16.
        destination = values.view(torch.uint8).numpy().view(dtype)
        filled = 0
        for rows in groups:
            destination[filled : filled + len(rows)] = rows
            filled += len(rows)
        if filled != shape[0]:
            raise ValueError(f"{name} has {shape[0]} rows, but {filled} arrived")
        return cls(name, shape, values)

    def widen(self, rows: slice | Ints) -> Tensor:
        return self.values[rows].float()


@dataclass(frozen=True, eq=False)
class QuantizedMatrix(EagerMatrix):
    values: QuantizedRows

    @classmethod
    def collect(cls, name: str, shape: tuple[int, int], groups: Iterable[QuantizedRows]) -> Self:
        values = concatenate(list(groups))
        if len(values) != shape[0]:
            raise ValueError(f"{name} has {shape[0]} rows, but {len(values)} arrived")
        return cls(name, shape, values)

    def widen(self, rows: slice | Ints) -> Tensor:
        with np.errstate(invalid="ignore"):  # a NaN is reported where it reaches a result
            return torch.from_numpy(self.values[rows].dequantize(self.shape[1]))


@dataclass(frozen=True, eq=False)
class StackedMatrix(EagerMatrix):
    parts: Sequence[EagerMatrix]

    def widen(self, rows: slice | Ints) -> Tensor:
        return torch.cat(list(self.tiles()))[rows]

    def tiles(self) -> Iterator[Tensor]:
        return (tile for part in self.parts for tile in part.tiles())


Join = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Shard:
    """One process's part of a matrix. `join` makes the whole result from this part's, and may reuse it."""

    part: Any
    join: Join
    first_row: int  # of a table: the rows that other parts hold are zeros here

    @property
    def name(self) -> str:
        return cast(str, self.part.name)

    @property
    def shape(self) -> tuple[int, int]:
        return cast(tuple[int, int], self.part.shape)

    @classmethod
    def of(cls, matrix: Matrix) -> "Shard":
        """A whole matrix is its own only shard."""
        return matrix if isinstance(matrix, Shard) else cls(matrix, lambda whole: whole, 0)
