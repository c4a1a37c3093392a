"""How weights lie on the device, and the kernel that widens rows of them.

Converting an integer to a float is slow on a GPU. A code's bits are moved into a 16-bit float instead.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

NIBBLES = 4  # in a word
WIDEN_ROWS, DENSE_RUN = 16, 256


@dataclass(frozen=True, eq=False)
class Stored:
    """Rows of weights in one format: `(code * scale + offset) * column scale * row scale`.

    In a stack of matrices, each tensor has one more axis in front.
    """

    # [outputs, columns]. 8-bit codes are int8 integers, or uint8 E4M3 floats. 4-bit codes are integers raised
    # by 8, or E2M1 floats, as `pack_nibbles` lays them out.
    values: Tensor
    inputs: int
    bits: int = 0  # 0 is dense
    group: int = 0
    floats: bool = False  # what the codes are
    scales: Tensor | None = None  # [groups, outputs]: floats, MXFP4's exponents as uint8, or E4M3 as int8
    offsets: Tensor | None = None  # [groups, outputs]: floats, or as uint8 the raised code that means zero
    order: Tensor | None = None  # as in `Quantized`
    column_scales: Tensor | None = None  # at most 1, so that they cannot make a float16 input overflow
    row_scales: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def with_tensors(self, tensors: dict[str, Any]) -> "Stored":
        return replace(self, **tensors)

    def arguments(self, dense_run: int, itemsize: int) -> dict[str, Any]:
        """How the kernels take it, apart from its order. They read it in steps of RUNS runs of columns."""
        run, runs = dense_run, 1
        if self.bits == 4:
            run, runs = nibble_run(self.inputs, self.group), NIBBLES
        elif self.bits:
            run = math.gcd(self.group, 128 if itemsize == 2 else 32)
            runs = min(128 // run, 4) if itemsize == 2 else 1
        return {
            "values": self.values,
            "scales": self.scales,
            "offsets": self.offsets,
            "column_scales": self.column_scales,
            "row_scales": self.row_scales,
            "outputs": self.outputs,
            "inputs": self.inputs,
            "stride": self.values.shape[-1],
            "BITS": self.bits,
            "FLOATS": self.floats,
            "GROUP": self.group,
            "RUN": run,
            "RUNS": runs,
        }


def nibble_run(inputs: int, group: int) -> int:
    """A run's columns share a scale. Shorter runs leave less padding at the end of a row."""
    return math.gcd(group, 32 if inputs % (NIBBLES * 32) == 0 else 16)


def pack_nibbles(codes: NDArray[np.uint8], inputs: int, group: int) -> NDArray[np.int16]:
    """A run of words holds four runs of codes, one in each nibble, so unpacking moves none between lanes."""
    run = nibble_run(inputs, group)
    padded = np.pad(codes[:, :inputs], ((0, 0), (0, -inputs % (NIBBLES * run))))
    runs = padded.reshape(len(codes), -1, NIBBLES, run)
    low, high = runs[:, :, 0] | runs[:, :, 1] << 4, runs[:, :, 2] | runs[:, :, 3] << 4
    return np.stack([low, high], axis=-1).view(np.int16).reshape(len(codes), -1)


@triton.jit
def _small_floats(codes, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr, HALF: tl.constexpr):
    """Their bits, moved into a 16-bit float, give a smaller number. So no GPU needs FP8 or FP4 units."""
    SIGN: tl.constexpr = 1 << (EXPONENT + MANTISSA)
    PLACES: tl.constexpr = 7 if tl.bfloat16 == HALF else 10
    BIAS: tl.constexpr = 127 if tl.bfloat16 == HALF else 15
    words = codes.to(tl.int16)
    moved = (words & SIGN) << (15 - EXPONENT - MANTISSA) | (words & (SIGN - 1)) << (PLACES - MANTISSA)
    factor = tl.full((), (2 * BIAS + 1 - (1 << (EXPONENT - 1))) << PLACES, tl.int16)
    return moved.to(HALF, bitcast=True) * factor.to(HALF, bitcast=True)


@triton.jit
def _raised(numbers, HALF: tl.constexpr):
    """Small integers plus 128 or 1,024: the power of two at which the last bit of this type counts one."""
    return (numbers.to(tl.int16) | (0x4300 if tl.bfloat16 == HALF else 0x6400)).to(HALF, bitcast=True)


@triton.jit
def load_codes(
    values, offsets, rows, live, step, at, present, stride, INDEX: tl.constexpr, DTYPE: tl.constexpr,
    BITS: tl.constexpr, FLOATS: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """One run of a step, less any zero point, as exact floats. `at` is each row's place among the scales."""
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    # The runs of a 4-bit step load the same words, and the compiler merges the loads.
    columns = (step if BITS == 4 else step * RUNS + INDEX) * RUN + tl.arange(0, RUN)[None, :]
    codes = tl.load(values + rows[:, None] * stride + columns, live[:, None] & (columns < stride), 0)
    if BITS == 4:
        codes = codes >> (4 * INDEX) & 15
        if FLOATS:
            codes = _small_floats(codes, 2, 1, HALF)
        else:
            zeros = tl.full(rows.shape, 8, tl.uint8)
            if offsets is not None and offsets.dtype.element_ty == tl.uint8:
                zeros = tl.load(offsets + at, present, 0)
            codes = _raised(codes, HALF) - _raised(zeros, HALF)[:, None]
    elif FLOATS:
        codes = _small_floats(codes, 4, 3, HALF)
    return codes.to(DTYPE)


@triton.jit
def load_scales(at, present):
    scales = tl.load(at, present, 0)
    if scales.dtype == tl.uint8:
        scales = (scales.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    elif scales.dtype == tl.int8:
        scales = _small_floats(scales, 4, 3, tl.float16)
    return scales.to(tl.float32)


@triton.jit(do_not_specialize=["rows", "first"])
def _widen(
    ids, out, rows, first, order, values, scales, offsets, column_scales, row_scales, outputs, inputs, stride,
    BITS: tl.constexpr, FLOATS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):  # fmt: skip
    row, step = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.program_id(1)
    own = row
    if ids is not None:
        own = tl.load(ids + row, row < rows, 0).to(tl.int64) - first
    live = (own >= 0) & (own < outputs)
    for index in tl.static_range(RUNS):
        start = (step * RUNS + index) * RUN
        columns = start + tl.arange(0, RUN)
        at, present = own + start // (GROUP if BITS > 0 else RUN) * outputs, live & (start < inputs)
        tile = load_codes(
            values, offsets, own, live, step, at, present, stride, index, tl.float32, BITS, FLOATS, RUN, RUNS
        )
        if scales is not None:
            tile *= load_scales(scales + at, present)[:, None]
        if offsets is not None and offsets.dtype.element_ty == tl.float32:
            tile += tl.load(offsets + at, present, 0)[:, None]
        wanted = columns < inputs
        if column_scales is not None:
            tile *= tl.load(column_scales + columns, wanted, 0)[None, :]
        if row_scales is not None:
            tile *= tl.load(row_scales + own, live, 0)[:, None]
        if order is not None:
            columns = tl.load(order + columns, wanted, 0)
        tl.store(
            out + row[:, None] * inputs + columns[None, :], tile, (row < rows)[:, None] & wanted[None, :]
        )


def widen(table: Stored, out: Tensor, ids: Tensor | None = None, first: int = 0) -> None:
    """All rows; or each id's row, of a table that starts at id `first`. An id that it lacks gives zeros."""
    arguments = table.arguments(DENSE_RUN, 2)
    grid = triton.cdiv(len(out), WIDEN_ROWS), triton.cdiv(table.inputs, arguments["RUN"] * arguments["RUNS"])
    _widen[grid](ids, out, len(out), first, table.order, **arguments, TILE_ROWS=WIDEN_ROWS)
