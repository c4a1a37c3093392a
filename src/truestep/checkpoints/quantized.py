"""Tensors that reach a back end as integer codes, whatever form they have in the file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from truestep.backends.formats import BlockFormat, Blocks, QuantizedRows
from truestep.checkpoints.tensors import StoredTensor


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
    def scheme(self) -> Scheme | BlockFormat: ...

    @abstractmethod
    def quantized_groups(self) -> Iterator[QuantizedRows]:
        """The rows of each of `spans`."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32)

    @property
    def loaded_bytes(self) -> int:
        scheme = self.scheme
        return self._bytes_as(scheme) if isinstance(scheme, Scheme) else self.nbytes

    @property
    def widened_bytes(self) -> int:
        scheme = self.scheme
        return self._bytes_as(scheme if isinstance(scheme, Scheme) else _widened(scheme))

    def _bytes_as(self, scheme: Scheme) -> int:
        return self.shape[0] * -(-math.prod(self.shape[1:]) // scheme.group) * scheme.group_bytes

    def row_groups(self) -> Iterator[NDArray[Any]]:
        return (rows.dequantize(self.shape[1]) for rows in self.quantized_groups())


def _widened(entry: BlockFormat) -> Scheme:
    rows = Blocks(entry, np.zeros((1, entry.bytes), np.uint8)).widen()
    return Scheme(rows.bits, rows.group, 2 if rows.scales.itemsize == 2 else 4, rows.offsets is not None)
