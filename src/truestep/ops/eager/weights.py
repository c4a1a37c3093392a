"""Weights as PyTorch tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.ops.protocol import LowRank
from truestep.scores import Ints

TILE_WEIGHTS = 1 << 20  # widened at a time: 4 MB

# slot -> matrix name -> (down, up)
Adapters = dict[int, dict[str, tuple[Tensor, Tensor]]]


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}[dtype.name]


def adapter_tensors(changes: Mapping[str, LowRank]) -> dict[str, tuple[Tensor, Tensor]]:
    return {name: (torch.tensor(change.down), torch.tensor(change.up)) for name, change in changes.items()}


@dataclass(frozen=True, eq=False)
class EagerMatrix:
    """Stays in its stored width, and is widened to float32 a tile at a time."""

    name: str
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
        return cls(name, values)

    def multiply(self, x: Tensor, slots: Ints, adapters: Adapters) -> Tensor:
        """`x @ self.T`, as changed by the adapter in each row's slot."""
        tiles = torch.split(self.values, max(1, TILE_WEIGHTS // self.values.shape[1]))
        y = torch.cat([x @ tile.float().T for tile in tiles], dim=1)
        for slot in set(slots.tolist()) & adapters.keys():
            if self.name in adapters[slot]:
                down, up = adapters[slot][self.name]
                rows = torch.from_numpy(np.flatnonzero(slots == slot))
                y[rows] += x[rows] @ down.T @ up.T
        return y
