"""The types of GGUF tensors, and ways to undo what llama.cpp's converter did to their layout."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from decimal import Context, Decimal
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from truestep.backends.formats import BLOCK_FORMATS, NVFP4, BlockFormat, Blocks, Bytes, nvfp4_blocks
from truestep.backends.quantized import Quantized
from truestep.checkpoints.tensors import FLOAT_TYPES, ComputedTensor, QuantizedTensor, Scheme, StoredTensor
from truestep.errors import CheckpointError
from truestep.scores import Floats, Ints

# Types without a kernel: the bits that their codes need, and the inputs that share a scale.
WIDENED_TYPES: dict[str, tuple[Literal[4, 8], int]] = {
    **dict.fromkeys(("IQ1_S", "IQ2_XXS", "IQ3_XXS", "IQ3_S"), (8, 32)),
    **dict.fromkeys(("IQ1_M", "IQ2_XS", "IQ2_S"), (8, 16)),
    **dict.fromkeys(("TQ1_0", "TQ2_0"), (4, 256)),
}
WIDENED_UNIT = 2.0**-27  # their values are multiples of this: an eighth of the least float16


@dataclass(frozen=True)
class GgufTensor(StoredTensor):
    # The input that each stored column multiplies, if not its own. Columns cannot be moved within blocks.
    order: Ints | None = field(default=None, kw_only=True, compare=False)
    parts: Sequence[StoredTensor] = field(default=(), kw_only=True)  # if it is their rows, end to end

    def row_groups(self) -> Iterator[NDArray[Any]]:
        groups = super().row_groups()
        return groups if self.order is None else (rows[:, np.argsort(self.order)] for rows in groups)

    def _read_bytes(self, rows: slice) -> Bytes:
        if not self.parts:
            return super()._read_bytes(rows)
        height, pieces = self.parts[0].shape[0], []
        for index, part in enumerate(self.parts):
            start, stop = max(rows.start - index * height, 0), min(rows.stop - index * height, height)
            if start < stop:
                pieces.append(part._read_bytes(slice(start, stop)))
        return np.concatenate(pieces)


class BlockTensor(QuantizedTensor, GgufTensor):
    @property
    def scheme(self) -> BlockFormat:
        return BLOCK_FORMATS[self.type_name]

    def quantized_groups(self) -> Iterator[Blocks]:
        return (Blocks(self.scheme, self._read_bytes(rows), self.order) for rows in self.spans())


@dataclass(frozen=True)
class Nvfp4Tensor(QuantizedTensor, GgufTensor):
    factor: float = 1.0  # from the tensor `.scale` beside it

    @property
    def scheme(self) -> BlockFormat:
        return NVFP4

    def quantized_groups(self) -> Iterator[Blocks]:
        for rows in self.spans():
            blocks = self._read_bytes(rows).reshape(rows.stop - rows.start, -1, 36)
            scales = blocks[..., :4].reshape(len(blocks), -1)
            scales = np.where(scales == 0x7F, np.uint8(0), scales & 0x7F)  # as ggml reads NaN and the sign
            yield nvfp4_blocks(blocks[..., 4:].reshape(len(blocks), -1, 8), scales, self.factor, self.order)


class WidenedTensor(QuantizedTensor, GgufTensor):
    """Each group's values are small multiples of one number, so codes and a scale hold them exactly."""

    @property
    def scheme(self) -> Scheme:
        return Scheme(*WIDENED_TYPES[self.type_name], scale_bytes=4)

    def quantized_groups(self) -> Iterator[Quantized]:
        from gguf import GGMLQuantizationType, dequantize

        bits, group = WIDENED_TYPES[self.type_name]
        for rows in self.spans():
            with np.errstate(invalid="ignore", over="ignore"):
                values = dequantize(self._read_bytes(rows), GGMLQuantizationType[self.type_name])
            if not np.isfinite(values).all():
                raise CheckpointError(f"{self} has NaN or Inf")
            units = (values.reshape(len(values), -1, group) / np.float32(WIDENED_UNIT)).astype(np.int64)
            divisors = np.maximum(np.gcd.reduce(units, axis=2), 1)
            codes = (units // divisors[..., None]).astype(np.int8).reshape(values.shape)
            scales = (divisors * WIDENED_UNIT).astype(np.float32)
            yield Quantized(bits=bits, group=group, codes=codes, scales=scales, order=self.order)


TENSOR_TYPES: dict[str, type[GgufTensor]] = {
    **dict.fromkeys(FLOAT_TYPES, GgufTensor),
    **dict.fromkeys(BLOCK_FORMATS, BlockTensor),
    "NVFP4": Nvfp4Tensor,
    **dict.fromkeys(WIDENED_TYPES, WidenedTensor),
}


def require_rows(tensor: StoredTensor, count: int) -> None:
    if tensor.shape[0] != count or len(tensor.shape) > 2:
        raise CheckpointError(f"{tensor} has shape {list(tensor.shape)}, but {count} rows are expected")


def split_rows(tensor: StoredTensor, *counts: int) -> list[StoredTensor]:
    require_rows(tensor, sum(counts))
    if min(counts) < 1:
        raise CheckpointError(f"{tensor} has shape {list(tensor.shape)}, which is too few rows")
    return [tensor.take(range(sum(counts[:index]), sum(counts[: index + 1]))) for index in range(len(counts))]


def join_rows(parts: Sequence[StoredTensor]) -> StoredTensor:
    """They have one shape. If their types differ, they are widened to float32."""
    first = parts[0]
    for part in parts:
        part.require_shape(*first.shape)
    shape = (len(parts) * first.shape[0], *first.shape[1:])
    if isinstance(first, GgufTensor) and all(part.type_name == first.type_name != "NVFP4" for part in parts):
        return replace(first, shape=shape, nbytes=len(parts) * first.nbytes, parts=tuple(parts))
    return computed(first, shape, lambda: np.concatenate([part.read() for part in parts]))


def unpair(tensor: StoredTensor, head_dim: int) -> StoredTensor:
    """For queries and keys: llama.cpp puts rope's pairs side by side, and we keep them apart."""
    if tensor.shape[0] % head_dim or len(tensor.shape) > 2:
        raise CheckpointError(f"{tensor} has shape {list(tensor.shape)}, not whole heads of {head_dim}")
    return tensor.take(np.arange(tensor.shape[0]).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel())


def reshaped(tensor: StoredTensor, *shape: int) -> StoredTensor:
    """With the dimensions of length 1 that the converter dropped."""
    if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
        tensor.require_shape(*shape)
    return tensor if tensor.shape == shape else computed(tensor, shape, lambda: tensor.read().reshape(shape))


def mapped(tensor: StoredTensor, function: Callable[[Floats], NDArray[Any]]) -> StoredTensor:
    return computed(tensor, tensor.shape, lambda: function(tensor.read()).astype(np.float32))


def log_of_negated(tensor: StoredTensor) -> StoredTensor:
    """A recurrence's `A_log`, which is stored as `-exp(A_log)`. numpy's log differs between processors."""

    def logs(values: Floats) -> NDArray[Any]:
        if not (values < 0).all():
            raise CheckpointError(f"{tensor} must hold numbers below 0")
        exact = Context(prec=30)
        return np.reshape(
            [float(exact.ln(Decimal(-value))) for value in values.ravel().tolist()], values.shape
        )

    return mapped(tensor, logs)


def computed(origin: StoredTensor, shape: tuple[int, ...], compute: Callable[[], Floats]) -> StoredTensor:
    return ComputedTensor(
        origin.file, origin.name, "F32", shape, origin.offset, 4 * math.prod(shape), compute
    )
