"""A batch's records reach the device as they are, as rows of 32-bit words."""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from truestep.backends.batch import READOUT

LARGEST = tl.constexpr(float(np.finfo(np.float32).max))
READOUT_WORDS = tl.constexpr(READOUT.itemsize // 4)

# The columns of a readout's result. From TOKEN on come ids (its token, the top tokens and the candidates),
# and then as many log-probabilities.
FINITE, RANK, ENTROPY, TOKEN = map(tl.constexpr, range(4))


def word_of(record: np.dtype[np.void], field: str) -> Any:
    assert record.fields
    return tl.constexpr(record.fields[field][1] // 4)


@triton.jit
def load_float(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def ordered(values):
    """Integers that are in the same order as these floats."""
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))  # -0 is 0
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def vocabulary_tiling(vocab: int) -> dict[str, int]:
    """One program walks a row of logits, so it takes much at a time."""
    tile = min(triton.next_power_of_2(vocab), 8192)
    return {"TILE": tile, "num_warps": max(tile // 512, 1)}
