"""Block formats, mostly ggml's, as a table. Weights stay in them in any back end that can read them.

A format's `unpack` is its reference: it turns `[blocks, bytes]` into codes, scales and any offsets. The
native kernels read the same bytes through a struct of the same name, in native/kernels/formats.h.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from truestep.backends.quantized import E4M3_VALUES, Quantized
from truestep.scores import Floats, Ints

Bytes = NDArray[np.uint8]
Unpacked = tuple[NDArray[Any], Floats, Floats | None]

IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
FP4_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)  # doubled


@dataclass(frozen=True, eq=False)
class BlockFormat:
    name: str
    weights: int  # in a block
    bytes: int
    unpack: Callable[[Bytes], Unpacked]
    code_bits: Literal[4, 8]  # once widened
    narrow_fields: Mapping[int, int] = field(default_factory=dict)  # bytes, by offset; the rest is words
    fifth_bits_at: int | None = None  # a word with one bit of each weight, which the native packer reorders


@dataclass(frozen=True, eq=False)
class Blocks:
    """Some rows of a matrix, as a file holds them."""

    format: BlockFormat
    data: Bytes  # [rows, blocks * bytes]
    order: Ints | None = None  # as in `Quantized`
    padding: int = 0  # whole groups of weights that fill up each row's last block

    @property
    def inputs(self) -> int:
        return int(self.data.shape[1]) // self.format.bytes * self.format.weights - self.padding

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | NDArray[np.integer[Any]]) -> Self:
        return replace(self, data=self.data[rows])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return replace(parts[0], data=np.concatenate([part.data for part in parts]))

    def widen(self) -> Quantized:
        """The same values, in more bytes, for a back end that has no kernel for the format."""
        with np.errstate(invalid="ignore", over="ignore"):  # a NaN or Inf stays in its group's scale
            codes, scales, offsets = self.format.unpack(self.data.reshape(-1, self.format.bytes))
        group = codes.size // scales.size

        def by_row(values: NDArray[Any], count: int) -> NDArray[Any]:
            return np.ascontiguousarray(values.reshape(len(self), -1)[:, :count])

        return Quantized(
            bits=self.format.code_bits,
            group=group,
            codes=by_row(codes, self.inputs).view(np.int8),
            scales=by_row(scales, self.inputs // group),
            offsets=None if offsets is None else by_row(offsets, self.inputs // group),
            order=self.order,
        )

    def dequantize(self, inputs: int) -> Floats:
        return self.widen().dequantize(inputs)


QuantizedRows = Quantized | Blocks


def concatenate(parts: Sequence[QuantizedRows]) -> QuantizedRows:
    """Rows of one format."""
    return type(parts[0]).concatenate(parts)  # type: ignore[arg-type]


def widen(rows: QuantizedRows) -> Quantized:
    return rows.widen() if isinstance(rows, Blocks) else rows


def _stored_half(blocks: Bytes, at: int) -> NDArray[Any]:
    return blocks[:, at : at + 2].view(np.float16)


def _half(blocks: Bytes, at: int) -> Floats:
    return _stored_half(blocks, at).astype(np.float32)


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each run of bytes holds one run of numbers in its lowest bits, the next run above those, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    numbers = (packed.reshape(len(packed), -1, 1, run) >> shifts) & np.uint8(2**bits - 1)
    return numbers.reshape(len(packed), -1)


def _five_bits(packed: Bytes) -> Bytes:
    high = np.unpackbits(packed[:, :4], axis=1, bitorder="little")
    return (_fields(packed[:, 4:], 4, 16) | high << 4).astype(np.uint8)


def _k_scales(blocks: Bytes) -> tuple[Floats, Floats]:
    """Eight scales and eight minima, of six bits each, times the block's two float16 factors."""
    first, last = blocks[:, 4:12].reshape(-1, 2, 4), _fields(blocks[:, 12:16], 4, 4).reshape(-1, 2, 4)
    sixes = np.concatenate([first & 63, last | (first >> 6) << 4], axis=2).astype(np.float32)
    return _half(blocks, 0) * sixes[:, 0], -_half(blocks, 2) * sixes[:, 1]


def _signed_sixes(low: Bytes, high: Bytes) -> Floats:
    return (low | high << 4).astype(np.float32) - np.float32(32)


def _q8_0(blocks: Bytes) -> Unpacked:
    return blocks[:, 2:], _stored_half(blocks, 0), None


def _q4_0(blocks: Bytes) -> Unpacked:
    return _fields(blocks[:, 2:], 4, 16) - 8, _stored_half(blocks, 0), None


def _q4_1(blocks: Bytes) -> Unpacked:
    return _fields(blocks[:, 4:], 4, 16) - 8, _stored_half(blocks, 0), _half(blocks, 2) + 8 * _half(blocks, 0)


def _q5_0(blocks: Bytes) -> Unpacked:
    return _five_bits(blocks[:, 2:]) - 16, _stored_half(blocks, 0), None


def _q5_1(blocks: Bytes) -> Unpacked:
    return _five_bits(blocks[:, 4:]), _stored_half(blocks, 0), _half(blocks, 2)


def _q2_k(blocks: Bytes) -> Unpacked:
    scales, minima = (blocks[:, :16] & 15).astype(np.float32), (blocks[:, :16] >> 4).astype(np.float32)
    return _fields(blocks[:, 16:80], 2, 32), _half(blocks, 80) * scales, -_half(blocks, 82) * minima


def _q3_k(blocks: Bytes) -> Unpacked:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _signed_sixes(_fields(blocks[:, 96:104], 4, 8), _fields(blocks[:, 104:108], 2, 4))
    return codes - 4, _half(blocks, 108) * scales, None


def _q4_k(blocks: Bytes) -> Unpacked:
    scales, minima = _k_scales(blocks)
    return _fields(blocks[:, 16:], 4, 32) - 8, scales, minima + 8 * scales


def _q5_k(blocks: Bytes) -> Unpacked:
    return _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4, *_k_scales(blocks)


def _q6_k(blocks: Bytes) -> Unpacked:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return codes - 32, _half(blocks, 208) * blocks[:, 192:208].view(np.int8), None


def _iq4_nl(blocks: Bytes) -> Unpacked:
    return IQ4_LEVELS[_fields(blocks[:, 2:], 4, 16)], _stored_half(blocks, 0), None


def _iq4_xs(blocks: Bytes) -> Unpacked:
    scales = _signed_sixes(_fields(blocks[:, 4:8], 4, 1), _fields(blocks[:, 2:4], 2, 1))
    return IQ4_LEVELS[_fields(blocks[:, 8:], 4, 16)], _half(blocks, 0) * scales, None


def _mxfp4(blocks: Bytes) -> Unpacked:
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return FP4_LEVELS[_fields(blocks[:, 1:], 4, 16)], scales, None


def _nvfp4(blocks: Bytes) -> Unpacked:
    scales = E4M3_VALUES[blocks[:, 4:12]] * blocks[:, :4].view(np.float32)
    return FP4_LEVELS[_fields(blocks[:, 12:], 4, 8)], scales, None


# Files keep a factor for the whole matrix apart. Here each block has a copy, so modules can be stacked.
NVFP4 = BlockFormat("NVFP4", 128, 76, _nvfp4, 8)


def nvfp4_blocks(codes: Bytes, scales: Bytes, factor: float, order: Ints | None = None) -> Blocks:
    """From `[rows, groups, 8]` bytes, whose low nibbles come first, and an E4M3 scale for each group."""
    rows, spare = len(codes), -codes.shape[1] % 8
    codes = np.pad(codes, ((0, 0), (0, spare), (0, 0))).reshape(rows, -1, 64)
    scales = np.pad(scales, ((0, 0), (0, spare))).reshape(rows, -1, 8)
    factors = np.full((*codes.shape[:2], 1), factor / 2, np.float32)  # the levels are doubled
    data = np.concatenate([factors.view(np.uint8), scales, codes], axis=2)
    return Blocks(NVFP4, data.reshape(rows, -1), order, padding=16 * spare)


def _int4_zero(blocks: Bytes) -> Unpacked:
    offsets = -blocks[:, 2:3].view(np.int8).astype(np.float32) * _half(blocks, 0)
    return _fields(blocks[:, 3:], 4, 16) - 8, _stored_half(blocks, 0), offsets


# A zero point takes a byte. As a float32 offset, it would add a fifth to groups this small.
INT4_ZERO = BlockFormat("INT4_ZERO", 32, 19, _int4_zero, 4, {0: 2, 2: 1})


def int4_zero_blocks(codes: NDArray[np.int8], scales: Floats, zeros: Floats) -> Blocks:
    """From codes of -8 to 7, with a scale that fits in float16 and a zero point for each 32 of them."""
    halves = (codes + 8).view(np.uint8).reshape(*scales.shape, 2, 16)
    fields: list[NDArray[Any]] = [
        scales[..., None].astype(np.float16, order="C").view(np.uint8),
        zeros[..., None].astype(np.int8).view(np.uint8),
        halves[:, :, 0] | halves[:, :, 1] << 4,
    ]
    return Blocks(INT4_ZERO, np.concatenate(fields, axis=2).reshape(len(codes), -1))


def fp4_runs(rows: Blocks) -> Iterator[tuple[Bytes, NDArray[Any], float | None]]:
    """For each run of rows that share a factor: a byte for each code, one for each scale, and any factor."""
    blocks = rows.data.reshape(-1, rows.format.bytes)
    if rows.format is not NVFP4:
        yield _fields(blocks[:, 1:], 4, 16).reshape(len(rows), -1), blocks[:, 0].reshape(len(rows), -1), None
        return
    codes = _fields(blocks[:, 12:], 4, 8).reshape(len(rows), -1)[:, : rows.inputs]
    scales = blocks[:, 4:12].reshape(len(rows), -1)[:, : rows.inputs // 16]
    factors = rows.data[:, :4].view(np.float32)[:, 0]
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(factors)) + 1), len(rows)]):
        yield codes[start:stop], scales[start:stop], 2 * float(factors[start])


FP4_FORMATS = ("MXFP4", "NVFP4")
BLOCK_FORMATS = {
    entry.name: entry
    for entry in (
        BlockFormat("Q8_0", 32, 34, _q8_0, 8, {0: 2}),
        BlockFormat("Q4_0", 32, 18, _q4_0, 4, {0: 2}),
        BlockFormat("Q4_1", 32, 20, _q4_1, 4, {0: 2, 2: 2}),
        BlockFormat("Q5_0", 32, 22, _q5_0, 8, {0: 2}, fifth_bits_at=2),
        BlockFormat("Q5_1", 32, 24, _q5_1, 8, {0: 2, 2: 2}, fifth_bits_at=4),
        BlockFormat("Q2_K", 256, 84, _q2_k, 4, {80: 2, 82: 2}),
        BlockFormat("Q3_K", 256, 110, _q3_k, 4, {108: 2}),
        BlockFormat("Q4_K", 256, 144, _q4_k, 4, {0: 2, 2: 2}),
        BlockFormat("Q5_K", 256, 176, _q5_k, 8, {0: 2, 2: 2}),
        BlockFormat("Q6_K", 256, 210, _q6_k, 8, {208: 2}),
        BlockFormat("IQ4_NL", 32, 18, _iq4_nl, 8, {0: 2}),
        BlockFormat("IQ4_XS", 256, 136, _iq4_xs, 8, {0: 2, 2: 2}),
        BlockFormat("MXFP4", 32, 17, _mxfp4, 8, {0: 1}),
    )
}
