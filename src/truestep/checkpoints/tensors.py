"""Tensors in files, read a few rows at a time.

The safetensors and gguf libraries map a file into memory. Mapped pages count as resident on top of our
own copy, and a file that shrinks meanwhile kills the process with SIGBUS. So these are plain reads.
"""

import hashlib
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from io import BufferedReader
from pathlib import Path
from typing import Any, Literal, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from truestep.backends.formats import BlockFormat, Blocks, QuantizedRows
from truestep.errors import CheckpointError
from truestep.scores import Floats

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}
# The others are only parts of quantised weights.
ARRAY_TYPES: dict[str, np.dtype[Any]] = FLOAT_TYPES | {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "U8": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
}
GROUP_BYTES = 2 << 20  # still in the processor's cache when the back end repacks it
SETTLED_NANOSECONDS = 2 * 10**9  # the coarsest clock of any file system


Rows = range | NDArray[np.integer[Any]]


class TensorFile(ABC):
    """One file's header. Reads fail if the file is no longer the one that the header came from."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self.stamp: tuple[int, ...] | None = None  # its size and the time of its last write
        with self.reading("its header") as file:
            self.stamp = _stamp(file)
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
                if _stamp(file) != self.stamp:
                    raise CheckpointError(f"cannot read {what} from {self.name}: the file has changed")
        except OSError as error:
            raise CheckpointError(f"cannot read {what} from {self.name}: {error.strerror}") from error

    def identity(self) -> str | None:
        """Text that changes with the content. None if a write now might leave the file's times alone."""
        with self.reading("its content") as file:
            status = os.fstat(file.fileno())
        if time.time_ns() - status.st_ctime_ns < SETTLED_NANOSECONDS:
            return None
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino} {self.path}"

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
    # Where each of its rows is, counted in rows from `offset`. None if they are simply in order.
    stored_rows: Rows | None = field(default=None, kw_only=True, compare=False)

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

    def require_type(self, *types: str) -> None:
        if self.type_name not in types:
            raise CheckpointError(f"{self} has type {self.type_name}, but {' or '.join(types)} is expected")

    def read(self) -> Floats:
        return np.concatenate([rows.astype(np.float32) for rows in self.row_groups()])

    def read_array(self, *types: str, rows: slice | None = None) -> NDArray[Any]:
        """All of it, or some rows, as they are stored. Its type must be one of these."""
        self.require_type(*types)
        dtype = ARRAY_TYPES[self.type_name]
        if not self.shape or not self.nbytes:
            return self._read_at(self.offset, self.nbytes).view(dtype).reshape(self.shape)
        return self._read_bytes(rows or slice(0, self.shape[0])).view(dtype).reshape(-1, *self.shape[1:])

    def spans(self) -> Iterator[slice]:
        """The rows that are read at a time. They depend on the shape alone."""
        step = max(1, GROUP_BYTES // (2 * max(1, math.prod(self.shape[1:]))))
        return (slice(start, min(start + step, self.shape[0])) for start in range(0, self.shape[0], step))

    def row_groups(self) -> Iterator[NDArray[Any]]:
        """Consecutive rows in their stored type."""
        for rows in self.spans():
            yield self._read_bytes(rows).view(self.dtype).reshape(rows.stop - rows.start, *self.shape[1:])

    def cut(self, name: str, first: int, count: int) -> Self:
        return self.take(range(first, first + count), name)

    def unstack(self, index: int, by_inputs: bool) -> "StoredTensor":
        """One matrix of a stack, as `[outputs, inputs]`. `by_inputs` if they are stored the other way."""
        if by_inputs and isinstance(self, QuantizedTensor):
            raise CheckpointError(
                f"{self} is quantised as [experts, inputs, outputs], which is not supported"
            )
        matrix = self.cut(self.name, index * self.shape[1], self.shape[1])
        return transposed(matrix) if by_inputs else matrix

    def take(self, rows: Rows, name: str | None = None) -> Self:
        """These elements of a vector, or these rows of a matrix or of a stack of matrices."""
        row_shape = self.shape[1:][-1:]
        nbytes = self.nbytes * math.prod(row_shape) // math.prod(self.shape) * len(rows)
        if self.stored_rows is not None:
            rows = np.asarray(self.stored_rows)[rows]
        shape = (len(rows), *row_shape)
        return replace(self, name=name or self.name, shape=shape, nbytes=nbytes, stored_rows=rows)

    def equals(self, other: "StoredTensor") -> bool:
        """Whether the values are the same, whatever types they are stored in."""
        return self.shape == other.shape and all(
            np.array_equal(ours.astype(np.float32), theirs.astype(np.float32))
            for ours, theirs in zip(self.row_groups(), other.row_groups(), strict=True)
        )

    def _read_bytes(self, rows: slice) -> NDArray[np.uint8]:
        row_bytes = self.nbytes // self.shape[0]

        def read_run(first: int, count: int) -> NDArray[np.uint8]:
            return self._read_at(self.offset + first * row_bytes, count * row_bytes).reshape(count, row_bytes)

        wanted = (range(self.shape[0]) if self.stored_rows is None else self.stored_rows)[rows]
        if isinstance(wanted, range):
            return np.ascontiguousarray(read_run(wanted[0], wanted[-1] + 1 - wanted[0])[:: wanted.step])
        ascending = np.unique(wanted)
        runs = np.split(ascending, np.flatnonzero(np.diff(ascending) > 1) + 1)
        data = np.concatenate([read_run(int(run[0]), len(run)) for run in runs])
        return data[np.searchsorted(ascending, wanted)]

    def _read_at(self, offset: int, count: int) -> NDArray[np.uint8]:
        data = np.empty(count, np.uint8)
        with self.file.reading(self.name) as file:
            file.seek(offset)
            if file.readinto(data.data) != count:
                raise CheckpointError(f"{self} is cut short: the file was truncated while being read")
        return data


@dataclass(frozen=True)
class ComputedTensor(StoredTensor):
    """Values that are worked out, all at once, from what a file holds."""

    compute: Callable[[], NDArray[Any]]

    def take(self, rows: Rows, name: str | None = None) -> Self:
        taken = super().take(rows, name)
        return replace(taken, compute=lambda: self.compute().reshape(-1, *taken.shape[1:])[rows])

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
    e4m3: bool = False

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
        if isinstance(scheme, Scheme):
            return self._bytes_as(scheme)
        return math.prod(self.shape[:-1]) * -(-self.shape[-1] // scheme.weights) * scheme.bytes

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
