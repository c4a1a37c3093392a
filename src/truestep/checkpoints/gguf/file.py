"""Reading a GGUF file. The gguf package's reader maps the file, and takes seconds over a vocabulary."""

import math
import struct
from io import BufferedReader
from typing import Any

import numpy as np

from truestep.checkpoints.gguf.tensors import TENSOR_TYPES, GgufTensor
from truestep.checkpoints.tensors import StoredTensor, TensorFile
from truestep.errors import CheckpointError

U32, STRING, ARRAY, U64 = 4, 8, 9, 10
NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # as struct codes


class GgufFile(TensorFile):
    metadata: dict[str, Any]

    def _read_header(self, file: BufferedReader, size: int) -> dict[str, StoredTensor]:
        try:
            return self._parse(_Fields(file, size))
        except (ValueError, RecursionError) as error:
            raise CheckpointError(
                f"{self.name} is not a whole GGUF file: it may be truncated, still being written, "
                f"or a Git LFS pointer ({error})"
            ) from error

    def _parse(self, fields: "_Fields") -> dict[str, StoredTensor]:
        if fields.take(4) != b"GGUF":
            raise ValueError("it does not start with GGUF")
        if (version := fields.read(U32)) not in (2, 3):
            kind = "big-endian" if version >> 24 else f"version {version}"
            raise CheckpointError(f"{self.name} is {kind} GGUF; supported: versions 2 and 3, little-endian")
        tensor_count, key_count = fields.count(), fields.count()
        self.metadata = {fields.read(STRING): fields.read(fields.read(U32)) for _ in range(key_count)}
        entries = [
            (fields.read(STRING), fields.numbers(U64, fields.read(U32)), fields.read(U32), fields.read(U64))
            for _ in range(tensor_count)
        ]
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"general.alignment is {alignment!r}")
        start = fields.position + -fields.position % alignment
        tensors: dict[str, StoredTensor] = {}
        for name, sizes, type_id, offset in entries:
            if name in tensors:
                raise ValueError(f"{name} is in it twice")
            tensors[name] = self._describe_tensor(name, tuple(reversed(sizes)), type_id, start + offset)
        return tensors

    def _describe_tensor(self, name: str, shape: tuple[int, ...], type_id: int, offset: int) -> GgufTensor:
        from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

        type_name = next((kind.name for kind in GGMLQuantizationType if kind == type_id), str(type_id))
        if type_name not in TENSOR_TYPES:
            supported = ", ".join(TENSOR_TYPES)
            raise CheckpointError(f"{name} in {self.name} has type {type_name}; supported: {supported}")
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType(type_id)]
        if not shape or 0 in shape or shape[-1] % weights or (weights > 1 and len(shape) == 1):
            raise ValueError(f"{name} cannot have shape {list(shape)} and type {type_name}")
        return TENSOR_TYPES[type_name](
            self, name, type_name, shape, offset, math.prod(shape) // weights * size
        )


class _Fields:
    """The header's values in turn. Every length is checked against the file before it is believed."""

    def __init__(self, file: BufferedReader, size: int) -> None:
        self.position = 0
        self._file = file
        self._size = size

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > self._size or len(data := self._file.read(count)) != count:
            raise ValueError("the header is longer than the file")
        return data

    def count(self) -> int:
        if (count := int.from_bytes(self.take(8), "little")) > self._size:
            raise ValueError("the header is longer than the file")
        return count

    def numbers(self, kind: int, count: int) -> list[Any]:
        if kind not in NUMBERS:
            raise ValueError(f"a value has the unknown type {kind}")
        code = f"<{NUMBERS[kind]}"
        return list(np.frombuffer(self.take(count * struct.calcsize(code)), code).tolist())

    def read(self, kind: int) -> Any:
        if kind == STRING:
            return self.take(self.count()).decode(errors="replace")
        if kind != ARRAY:
            return self.numbers(kind, 1)[0]
        kind, count = self.read(U32), self.count()
        return (
            [self.read(kind) for _ in range(count)] if kind in (STRING, ARRAY) else self.numbers(kind, count)
        )
