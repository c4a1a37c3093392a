"""Reading safetensors files.

The safetensors library maps a file into memory. Mapped pages count as resident on top of our own copy,
and a file that shrinks meanwhile kills the process with SIGBUS. So this module uses plain reads.
"""

import hashlib
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from truestep.errors import CheckpointError
from truestep.scores import Floats, Ints

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
GROUP_BYTES = 2 << 20  # still in the processor's cache when the back end repacks it


class TensorFile:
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

    def _read_header(self, file: BufferedReader, size: int) -> dict[str, "StoredTensor"]:
        length = int.from_bytes(file.read(8), "little")
        try:
            if length > min(size - 8, MAX_HEADER_BYTES):
                raise ValueError("the header is longer than the file")
            header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            return {name: self._describe(name, entry, 8 + length) for name, entry in header.items()}
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise CheckpointError(
                f"{self.name} is not a whole safetensors file: it may be truncated, still being written, "
                f"or a Git LFS pointer ({error})"
            ) from error

    def _describe(self, name: str, entry: dict[str, Any], data_start: int) -> "StoredTensor":
        shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
        if not all(type(n) is int and n >= 0 for n in (*shape, begin, end, end - begin)):
            raise ValueError(f"{name} has a bad shape or offset")
        dtype = np.dtype(np.int32) if entry["dtype"] == "I32" else FLOAT_TYPES.get(entry["dtype"])
        if dtype is not None and math.prod(shape) * dtype.itemsize != end - begin:
            raise ValueError(f"the size of {name} does not match its shape")
        return StoredTensor(self, name, entry["dtype"], shape, data_start + begin, end - begin)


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


def _stamp(file: BufferedReader) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
