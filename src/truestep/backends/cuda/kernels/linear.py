"""Products with, and rows of, dense or quantised weights. Each output is summed over its inputs in order."""

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

INVARIANT_TILE_INPUTS = 64
LOOK_UP_ROWS, LOOK_UP_COLUMNS = 8, 256


@dataclass(frozen=True, eq=False)
class Stored:
    """Rows of weights in one format. Quantised ones are as in `Quantized`."""

    # 4-bit codes come two to a byte, the first in the low half: as uint8 integers raised by 8, or as int8
    # E2M1 floats. 8-bit codes are int8 integers, or uint8 E4M3 floats.
    values: Tensor
    inputs: int
    bits: int = 0  # 0 is dense
    group: int = 0
    scales: Tensor | None = None  # floats; or MXFP4's exponents as uint8, or NVFP4's E4M3 as int8
    offsets: Tensor | None = None
    order: Tensor | None = None
    column_scales: Tensor | None = None  # the input scales, in the order of the columns

    @property
    def arguments(self) -> dict[str, Any]:
        """How the kernels take it, apart from its order."""
        return {
            "values": self.values,
            "scales": self.scales,
            "offsets": self.offsets,
            "column_scales": self.column_scales,
            "outputs": len(self.values),
            "inputs": self.inputs,
            "stride": self.values.shape[1],
            "groups": 0 if self.scales is None else self.scales.shape[1],
            "BITS": self.bits,
            "GROUP": self.group,
            "RUN": math.gcd(self.group, 32),  # columns that share a scale, wherever a tile starts
        }


def tiling(rows: int, x: Tensor, batch_invariant: bool) -> dict[str, int]:
    """`batch_invariant` gives the same arithmetic for any number of rows."""
    if x.itemsize == 4:  # no tensor cores, so larger tiles only spill
        sizes = (32, 64, 32, 4)
    elif batch_invariant or 16 < rows <= 128:
        sizes = (64, 64, INVARIANT_TILE_INPUTS, 4)
    else:  # few rows are bound by memory, and want many programs
        sizes = (16, 32, 128, 4) if rows <= 16 else (128, 128, 64, 8)
    return dict(zip(("TILE_ROWS", "TILE_OUT", "TILE_IN", "num_warps"), sizes, strict=True))


@triton.jit
def _small_floats(codes, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr):
    """Their bits, moved into a float16, give a smaller number. So no GPU needs FP8 or FP4 instructions."""
    SIGN: tl.constexpr = 1 << (EXPONENT + MANTISSA)
    wide = codes.to(tl.int32)
    halves = (wide & SIGN) << (15 - EXPONENT - MANTISSA) | (wide & (SIGN - 1)) << (10 - MANTISSA)
    return halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (
        1 << (16 - (1 << (EXPONENT - 1)))
    )


@triton.jit
def _load_weights(
    values, scales, offsets, column_scales, rows, live, step, inputs, stride, groups,
    BITS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The `step`th run of columns of these rows, with zeros beyond the matrix."""
    STORED: tl.constexpr = COLUMNS // 2 if BITS == 4 else COLUMNS
    columns = step * STORED + tl.arange(0, STORED)[None, :]
    tile = tl.load(values + rows[:, None] * stride + columns, live[:, None] & (columns < stride), 0)
    if BITS == 4:
        tile = tl.interleave(tile & 15, tile >> 4 & 15)
        tile = _small_floats(tile, 2, 1) if values.dtype.element_ty == tl.int8 else tile.to(tl.float32) - 8
    elif values.dtype.element_ty == tl.uint8:
        tile = _small_floats(tile, 4, 3)
    if BITS > 0:
        group = (step * COLUMNS + tl.arange(0, COLUMNS // RUN)[None, :] * RUN) // GROUP
        at, present = rows[:, None] * groups + group, live[:, None] & (group < groups)
        runs = tl.reshape(tile.to(tl.float32), (ROWS, COLUMNS // RUN, RUN))
        factors = tl.load(scales + at, present, 0)
        if scales.dtype.element_ty == tl.uint8:
            factors = (factors.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
        elif scales.dtype.element_ty == tl.int8:
            factors = _small_floats(factors, 4, 3)
        runs *= factors.to(tl.float32)[:, :, None]
        if offsets is not None:
            runs += tl.load(offsets + at, present, 0)[:, :, None]
        tile = tl.reshape(runs, (ROWS, COLUMNS))
    if column_scales is not None:  # on the weights, since scaled inputs could overflow float16
        columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        tile *= tl.load(column_scales + columns, columns < inputs, 0)
    return tile


@triton.jit
def multiply_tile(
    x_rows, out_rows, live, values, scales, offsets, column_scales, order, outputs, inputs, stride, groups,
    BITS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
):  # fmt: skip
    """The grid's second axis picks the outputs. `x_rows` and `out_rows` point at the start of each row."""
    output = tl.program_id(1) * TILE_OUT + tl.arange(0, TILE_OUT)
    total = tl.full((TILE_ROWS, TILE_OUT), 0, tl.float32)
    for step in range(tl.cdiv(inputs, TILE_IN)):
        columns = step * TILE_IN + tl.arange(0, TILE_IN)
        present = columns < inputs
        if order is not None:
            columns = tl.load(order + columns, present, 0)
        x = tl.load(x_rows[:, None] + columns[None, :], live[:, None] & present[None, :], 0)
        weights = _load_weights(
            values, scales, offsets, column_scales, output.to(tl.int64), output < outputs, step,
            inputs, stride, groups, BITS, GROUP, RUN, TILE_OUT, TILE_IN,
        )  # fmt: skip
        total = tl.dot(x, tl.trans(weights.to(x.dtype)), total, input_precision="ieee")
    tl.store(out_rows[:, None] + output[None, :], total, live[:, None] & (output < outputs)[None, :])


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x, out, rows, x_stride, out_stride, values, scales, offsets, column_scales,
    outputs, inputs, stride, groups, BITS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    multiply_tile(
        x + row * x_stride, out + row * out_stride, row < rows, values, scales, offsets, column_scales, None,
        outputs, inputs, stride, groups, BITS, GROUP, RUN, TILE_ROWS, TILE_OUT, TILE_IN,
    )  # fmt: skip


def linear(x: Tensor, weights: Stored, out: Tensor, batch_invariant: bool) -> None:
    """`out = x @ weights.T`."""
    if weights.order is not None:
        x = x.index_select(1, weights.order)  # once, not in every program
    tiles = tiling(len(x), x, batch_invariant)
    grid = triton.cdiv(len(x), tiles["TILE_ROWS"]), triton.cdiv(len(weights.values), tiles["TILE_OUT"])
    _linear[grid](x, out, len(x), x.stride(0), out.stride(0), **weights.arguments, **tiles)


@triton.jit(do_not_specialize=["rows", "first"])
def _look_up(
    ids, out, rows, first, order, values, scales, offsets, column_scales, outputs, inputs, stride, groups,
    BITS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    own = tl.load(ids + row, row < rows, 0).to(tl.int64) - first
    tile = _load_weights(
        values, scales, offsets, column_scales, own, (own >= 0) & (own < outputs), tl.program_id(1),
        inputs, stride, groups, BITS, GROUP, RUN, ROWS, COLUMNS,
    )  # fmt: skip
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    present = columns < inputs
    if order is not None:
        columns = tl.load(order + columns, present, 0)
    tl.store(out + row[:, None] * inputs + columns[None, :], tile, (row < rows)[:, None] & present[None, :])


def look_up(ids: Tensor, table: Stored, first: int, out: Tensor) -> None:
    """Each id's row of a table that starts at id `first`. An id that it lacks gives zeros."""
    grid = triton.cdiv(len(ids), LOOK_UP_ROWS), triton.cdiv(table.inputs, LOOK_UP_COLUMNS)
    _look_up[grid](
        ids, out, len(ids), first, table.order, **table.arguments, ROWS=LOOK_UP_ROWS, COLUMNS=LOOK_UP_COLUMNS
    )
