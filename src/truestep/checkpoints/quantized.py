"""Tensors that reach a back end as integer codes, whatever form they have in the file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from truestep.checkpoints.tensors import StoredTensor
from truestep.ops.quantized import Quantized


@dataclass(frozen=True)
class Scheme:
    """What the rows of one quantised matrix must share."""

    bits: Literal[4, 8]
    group: int
    scale_bytes: Literal[2, 4] = 2
    has_offsets: bool = False
    order: bytes | None = None

    @property
    def group_bytes(self) -> int:
        return self.group * self.bits // 8 + self.scale_bytes + 4 * self.has_offsets


class QuantizedTensor(StoredTensor, ABC):
    @property
    @abstractmethod
    def scheme(self) -> Scheme: ...

    @abstractmethod
    def quantized_groups(self) -> Iterator[Quantized]:
        """The rows of each of `spans`."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32)

    @property
    def loaded_bytes(self) -> int:
        groups = -(-math.prod(self.shape[1:]) // self.scheme.group)
        return self.shape[0] * groups * self.scheme.group_bytes

    def row_groups(self) -> Iterator[NDArray[Any]]:
        return (rows.dequantize(self.shape[1]) for rows in self.quantized_groups())
