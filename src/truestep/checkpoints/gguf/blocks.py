"""ggml's block formats. Each function turns `[blocks, bytes]` into codes, scales and any offsets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.checkpoints.quantized import Scheme
from truestep.ops.quantized import Quantized
from truestep.scores import Floats

Bytes = NDArray[np.uint8]
Unpacked = tuple[NDArray[Any], NDArray[Any], Floats | None]


@dataclass(frozen=True)
class BlockFormat:
    block_bytes: int
    unpack: Callable[[Bytes], Unpacked]
    scheme: Scheme  # wide enough to lose nothing

    def repack(self, rows: Bytes) -> Quantized:
        with np.errstate(invalid="ignore"):  # a NaN or Inf stays in its group's scale
            codes, scales, offsets = self.unpack(rows.reshape(-1, self.block_bytes))
        return Quantized(
            bits=self.scheme.bits,
            group=self.scheme.group,
            codes=np.ascontiguousarray(codes).view(np.int8).reshape(len(rows), -1),
            scales=scales.astype(f"f{self.scheme.scale_bytes}").reshape(len(rows), -1),
            offsets=None if offsets is None else offsets.reshape(len(rows), -1),
        )


def _half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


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


def _q8_0(blocks: Bytes) -> Unpacked:
    return blocks[:, 2:], _half(blocks, 0), None


def _q4_0(blocks: Bytes) -> Unpacked:
    return _fields(blocks[:, 2:], 4, 16) - 8, _half(blocks, 0), None


def _q4_1(blocks: Bytes) -> Unpacked:
    scales = _half(blocks, 0)
    return _fields(blocks[:, 4:], 4, 16) - 8, scales, _half(blocks, 2) + 8 * scales


def _q5_0(blocks: Bytes) -> Unpacked:
    return _five_bits(blocks[:, 2:]) - 16, _half(blocks, 0), None


def _q5_1(blocks: Bytes) -> Unpacked:
    return _five_bits(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2)


def _q4_k(blocks: Bytes) -> Unpacked:
    scales, minima = _k_scales(blocks)
    return _fields(blocks[:, 16:], 4, 32) - 8, scales, minima + 8 * scales


def _q5_k(blocks: Bytes) -> Unpacked:
    return _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4, *_k_scales(blocks)


def _q6_k(blocks: Bytes) -> Unpacked:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return codes - 32, _half(blocks, 208) * blocks[:, 192:208].view(np.int8), None


BLOCK_FORMATS = {
    "Q8_0": BlockFormat(34, _q8_0, Scheme(8, 32)),
    "Q4_0": BlockFormat(18, _q4_0, Scheme(4, 32)),
    "Q4_1": BlockFormat(20, _q4_1, Scheme(4, 32, has_offsets=True)),
    "Q5_0": BlockFormat(22, _q5_0, Scheme(8, 32)),
    "Q5_1": BlockFormat(24, _q5_1, Scheme(8, 32, has_offsets=True)),
    "Q4_K": BlockFormat(144, _q4_k, Scheme(4, 32, scale_bytes=4, has_offsets=True)),
    "Q5_K": BlockFormat(176, _q5_k, Scheme(8, 32, scale_bytes=4, has_offsets=True)),
    "Q6_K": BlockFormat(210, _q6_k, Scheme(8, 16, scale_bytes=4)),
}
