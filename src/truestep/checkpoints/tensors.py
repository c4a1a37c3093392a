"""Tensors in files, read a few rows at a time.

The safetensors and gguf libraries map a file into memory. Mapped pages count as resident on top of our
own copy, and a file that shrinks meanwhile kills the process with SIGBUS. So these are plain reads.
"""

import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Any, Literal, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from truestep.backends.formats import BlockFormat, Blocks, QuantizedRows
from truestep.errors import CheckpointError
from truestep.scores import Floats, Ints

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}
GROUP_BYTES = 2 << 20  # still in the processor's cache when the back end repacks it


class TensorFile(ABC):
    """One file's header. Reads fail if the file is no longer the one that the header came from."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self._stamp: tuple[int, ...] | None = None
        with self.reading("its header") as file:
            self._stamp = _stamp(file)
            size = os.fstat(file.fileno()).st_size
            self.tensors = self._read_header(file, size)
        end = 0
        for tensor in sorted(self.tensors.values(), key=lambda tensor: (tensor.offset, tensor.nbytes)):
            if tensor.offset < end:
                raise CheckpointError(f"{tensor} overlaps another tensor")
            if (end := tensor.offset + tensor.nbytes) > size:
                raise CheckpointError(f"{tensor} is cut short: the file is truncated or still being written")

    @contextmanager
    def reading(self, what: str) -> Iterator[BufferedReader]:
        try:
            with self.path.open("rb") as file:
                yield file
                if _stamp(file) != self._stamp:
                    raise CheckpointError(f"cannot read {what} from {self.name}: the file has changed")
        except OSError as error:
            raise CheckpointError(f"cannot read {what} from {self.name}: {error.strerror}") from error

    def sha256(self) -> str:
        with self.reading("its content") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @abstractmethod
    def _read_header(self, file: BufferedReader, size: int) -> dict[str, "StoredTensor"]: ...


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor's bytes are."""

    file: TensorFile
    name: str
    type_name: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    def __str__(self) -> str:
        return f"{self.name} in {self.file.name}"

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.type_name not in FLOAT_TYPES:
            raise CheckpointError(f"{self} has type {self.type_name}; supported: {', '.join(FLOAT_TYPES)}")
        return FLOAT_TYPES[self.type_name]

    @property
    def loaded_bytes(self) -> int:
        """Its size in a back end."""
        return self.nbytes

    @property
    def widened_bytes(self) -> int:
        """The same, in one that has no kernels for block formats."""
        return self.loaded_bytes

    @property
    def place(self) -> tuple[TensorFile, str, str, tuple[int, ...], int, int]:
        return self.file, self.name, self.type_name, self.shape, self.offset, self.nbytes

    def require_shape(self, *shape: int) -> None:
        if self.shape != shape:
            raise CheckpointError(f"{self} has shape {list(self.shape)}, but {list(shape)} is expected")

    def read(self) -> Floats:
        return np.concatenate([rows.astype(np.float32) for rows in self.row_groups()])

    def read_words(self) -> Ints:
        if self.type_name != "I32":
            raise CheckpointError(f"{self} has type {self.type_name}, but I32 is expected")
        return self._read_bytes(slice(0, self.shape[0])).view(np.int32).reshape(self.shape)

    def spans(self) -> Iterator[slice]:
        """The rows that are read at a time. They depend on the shape alone."""
        step = max(1, GROUP_BYTES // (2 * max(1, math.prod(self.shape[1:]))))
        return (slice(start, min(start + step, self.shape[0])) for start in range(0, self.shape[0], step))

    def row_groups(self) -> Iterator[NDArray[Any]]:
        """Consecutive rows in their stored type."""
        for rows in self.spans():
            yield self._read_bytes(rows).view(self.dtype).reshape(rows.stop - rows.start, *self.shape[1:])

    def cut(self, name: str, first: int, count: int) -> Self:
        """Some consecutive rows of a matrix, or of a stack of matrices."""
        row_bytes = self.nbytes // math.prod(self.shape[:-1])
        offset, nbytes = self.offset + first * row_bytes, count * row_bytes
        return replace(self, name=name, shape=(count, self.shape[-1]), offset=offset, nbytes=nbytes)

    def equals(self, other: "StoredTensor") -> bool:
        """Whether the values are the same, whatever types they are stored in."""
        return self.shape == other.shape and all(
            np.array_equal(ours.astype(np.float32), theirs.astype(np.float32))
            for ours, theirs in zip(self.row_groups(), other.row_groups(), strict=True)
        )

    def _read_bytes(self, rows: slice) -> NDArray[np.uint8]:
        row_bytes = self.nbytes // self.shape[0]
        data = np.empty((rows.stop - rows.start, row_bytes), np.uint8)
        with self.file.reading(self.name) as file:
            file.seek(self.offset + rows.start * row_bytes)
            if file.readinto(data.data) != data.nbytes:
                raise CheckpointError(f"{self} is cut short: the file was truncated while being read")
        return data


@dataclass(frozen=True)
class ComputedTensor(StoredTensor):
    """Values that are worked out, all at once, from what a file holds."""

    compute: Callable[[], NDArray[Any]]

    def row_groups(self) -> Iterator[NDArray[Any]]:
        whole = self.compute()
        return (np.ascontiguousarray(whole[rows]) for rows in self.spans())


def transposed(tensor: StoredTensor) -> StoredTensor:
    place = replace(tensor, shape=tensor.shape[::-1]).place
    return ComputedTensor(*place, lambda: np.concatenate(list(tensor.row_groups())).T)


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
    """One that reaches a back end as codes and scales, whatever form it has in the file."""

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


def _stamp(file: BufferedReader) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
