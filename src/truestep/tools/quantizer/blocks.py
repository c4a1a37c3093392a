"""Packing codes and scales into ggml's blocks. Each function gives a row of bytes for each row of weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.backends.formats import BLOCK_FORMATS, Bytes
from truestep.backends.quantized import GROUP
from truestep.backends.rounding import round_weights
from truestep.scores import Floats

CODE_BITS = {"Q4_0": 4, "Q5_0": 5, "Q8_0": 8}  # the types with one float16 scale for each 32 weights
K_BLOCK = BLOCK_FORMATS["Q6_K"].weights


def pack(codes: NDArray[np.int8], scales: NDArray[np.float16], bits: int) -> Bytes:
    blocks = codes.reshape(-1, GROUP).view(np.uint8)
    raised = blocks + np.uint8(2 ** (bits - 1))
    fields = [blocks] if bits == 8 else [_join(raised, 4, 16)]
    if bits == 5:
        fields.insert(0, np.packbits(raised >> 4, axis=1, bitorder="little"))
    return np.hstack([_halves(scales), *fields]).reshape(len(codes), -1)


def encode(rows: Floats, type_name: str) -> Bytes:
    """Round without calibration, and pack."""
    if type_name == "Q6_K":
        return _encode_q6_k(rows)
    ones, bits = np.ones(rows.shape[1], np.float32), CODE_BITS[type_name]
    return pack(*round_weights(rows, bits, ones, ones), bits)


def _encode_q6_k(rows: Floats) -> Bytes:
    """Each 16 weights have a scale of 8 bits, which is itself a code under the block's float16 factor."""
    groups = rows.reshape(-1, K_BLOCK // 16, 16)
    wanted = _peaks(groups) / np.float32(-32)
    factors = (_peaks(wanted) / np.float32(-128)).astype(np.float16)
    scales = _nearest(wanted, factors.astype(np.float32), 128)
    codes = _nearest(groups, scales * factors.astype(np.float32)[:, None], 32)
    raised = (codes + 32).view(np.uint8).reshape(-1, K_BLOCK)
    fields = [_join(raised, 4, 64), _join(raised >> 4, 2, 32), scales.view(np.uint8), _halves(factors)]
    return np.hstack(fields).reshape(len(rows), -1)


def _peaks(groups: Floats) -> Floats:
    low, high = groups.min(axis=-1), groups.max(axis=-1)
    peaks: Floats = np.where(high > -low, high, low)
    return np.add(peaks, 0)  # turns -0 into 0: which of the two is least varies by CPU


def _nearest(groups: Floats, scales: Floats, limit: int) -> NDArray[np.int8]:
    exact = groups / np.where(scales == 0, 1, scales)[..., None]
    return np.asarray(np.rint(exact).clip(-limit, limit - 1), np.int8)


def _halves(values: NDArray[np.float16]) -> Bytes:
    return values.reshape(-1, 1).view(np.uint8)


def _join(numbers: NDArray[Any], bits: int, run: int) -> Bytes:
    """Each run of bytes takes the low bits of one run of numbers, the next run above those, and so on."""
    runs = numbers.reshape(len(numbers), -1, 8 // bits, run) & np.uint8(2**bits - 1)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.asarray(np.bitwise_or.reduce(runs << shifts, axis=2)).reshape(len(numbers), -1)
