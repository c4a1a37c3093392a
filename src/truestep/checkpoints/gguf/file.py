"""Reading a GGUF file. The gguf package's reader maps the file, and takes seconds over a vocabulary."""

import math
import struct
from io import BufferedReader
from typing import Any

import numpy as np

from truestep.backends.formats import BLOCK_FORMATS
from truestep.checkpoints.gguf.tensors import TENSOR_TYPES, GgufTensor
from truestep.checkpoints.tensors import StoredTensor, TensorFile
from truestep.errors import CheckpointError

U32, STRING, ARRAY, U64 = 4, 8, 9, 10
NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # as struct codes
LENGTH = struct.Struct("<Q").unpack_from
STRINGS_READ = 1 << 16
_BLOCK_IDS = {
    "Q4_0": 2,
    "Q4_1": 3,
    "Q5_0": 6,
    "Q5_1": 7,
    "Q8_0": 8,
    "IQ4_NL": 20,
    "IQ4_XS": 23,
    "MXFP4": 39,
    "Q2_K": 10,
    "Q3_K": 11,
    "Q4_K": 12,
    "Q5_K": 13,
    "Q6_K": 14,
}
# A name, and the weights and bytes in a block. The gguf package knows the rest, but imports slowly.
COMMON_TYPES = {0: ("F32", 1, 4), 1: ("F16", 1, 2), 30: ("BF16", 1, 2)} | {
    id: (name, BLOCK_FORMATS[name].weights, BLOCK_FORMATS[name].bytes) for name, id in _BLOCK_IDS.items()
}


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
        type_name, weights, size = COMMON_TYPES.get(type_id) or _look_up_type(type_id)
        if type_name not in TENSOR_TYPES:
            supported = ", ".join(TENSOR_TYPES)
            raise CheckpointError(f"{name} in {self.name} has type {type_name}; supported: {supported}")
        if not shape or 0 in shape or shape[-1] % weights or (weights > 1 and len(shape) == 1):
            raise ValueError(f"{name} cannot have shape {list(shape)} and type {type_name}")
        return TENSOR_TYPES[type_name](
            self, name, type_name, shape, offset, math.prod(shape) // weights * size
        )


def _look_up_type(type_id: int) -> tuple[str, int, int]:
    from gguf.constants import GGML_QUANT_SIZES

    types = {kind.value: (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
    return types.get(type_id, (str(type_id), 1, 1))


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
        if kind == STRING:
            return self.strings(count)
        return [self.read(kind) for _ in range(count)] if kind == ARRAY else self.numbers(kind, count)

    def strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so they are cut from large reads."""
        strings: list[str] = []
        while len(strings) < count:
            data, at = self._file.read(STRINGS_READ), 0
            size = len(data)
            for _ in range(count - len(strings)):
                if at + 8 > size or (end := at + 8 + LENGTH(data, at)[0]) > size:
                    break
                strings.append(data[at + 8 : end].decode("utf-8", "replace"))
                at = end
            self.position += at
            self._file.seek(self.position)
            if not at:  # a long one, or the end of the file
                strings.append(self.read(STRING))
        return strings
