"""Products with dense or quantised weights. The order of each sum follows from the tile and the matrix."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from truestep.backends.cuda.kernels.codes import Stored, load_codes, load_factors, offset_of_run, scale_of_run
from truestep.backends.cuda.kernels.counters import arrives_last, load_shared

FEW_ROWS, SOME_ROWS = 16, 128  # the most that take the small tile, and the middle one
PROGRAMS_PER_SPLIT = 64  # a matrix's inputs are split until it has this many programs, times `most_splits`
FEWEST_STEPS = 4  # in a split
MOST_REGISTERS = 255  # left to itself, the assembler spills a few to reach a rounder number
E4M3_LARGEST = tl.constexpr(448.0)
ROUNDING_TILE = 2048


@dataclass(frozen=True)
class Tiling:
    rows: int
    outputs: int
    inputs: int  # in a step, unless the codes have 4 bits
    warps: int
    most_splits: int

    @staticmethod
    def of(rows: int, x: Tensor, weights: Stored, batch_invariant: bool) -> "Tiling":
        """`batch_invariant` gives the same arithmetic for any number of rows."""
        if x.itemsize == 4:  # no tensor cores, so larger tiles only spill
            return Tiling(32, 64, 32, 4, 4)
        if rows <= FEW_ROWS and not batch_invariant:  # bound by memory, so it wants many programs
            # With two warps, each reuses its inputs for twice as many codes.
            return Tiling(16, 64, 128, 2, 8) if weights.bits else Tiling(16, 32, 128, 4, 8)
        if weights.offsets is not None or 0 < weights.group < 128:  # these need more registers
            return Tiling(32, 64, 64, 4, 4)
        if rows <= SOME_ROWS or batch_invariant or weights.bits:
            return Tiling(64, 64, 64, 4, 4)
        return Tiling(128, 128, 64, 8, 1)

    def arguments(self, weights: Stored) -> dict[str, Any]:
        own = {"TILE_ROWS": self.rows, "TILE_OUT": self.outputs, "num_warps": self.warps}
        own["maxnreg"] = MOST_REGISTERS
        return weights.arguments(self.inputs) | own


@triton.jit
def _multiply_codes(
    x_rows, live, output, wanted, first_step, end_step,
    values, scales, offsets, column_scales, order, outputs, inputs, stride,
    BITS: tl.constexpr, FLOATS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """[outputs, rows]. Codes are the left operand, as only that one can stay in registers on every GPU.

    They are multiplied as they are, and scales apply to the product, which has fewer elements.
    """
    DTYPE: tl.constexpr = x_rows.dtype.element_ty
    nothing = tl.full((output.shape[0], x_rows.shape[0]), 0, tl.float32)
    total = nothing
    # Triton fetches the operands of a product ahead by itself, but not loads as small as these.
    if scales is not None:
        next_scales = load_factors(scales, output, wanted, first_step, outputs, inputs, GROUP, RUN, RUNS)
    if offsets is not None:
        next_offsets = load_factors(offsets, output, wanted, first_step, outputs, inputs, GROUP, RUN, RUNS)
    for step in range(first_step, end_step):
        if scales is not None:
            factors = next_scales
            next_scales = load_factors(scales, output, wanted, step + 1, outputs, inputs, GROUP, RUN, RUNS)
        if offsets is not None:
            shifts = next_offsets
            next_offsets = load_factors(offsets, output, wanted, step + 1, outputs, inputs, GROUP, RUN, RUNS)
        product, x_sums = nothing, nothing
        for index in tl.static_range(RUNS):
            columns = (step * RUNS + index) * RUN + tl.arange(0, RUN)
            inside, sources = columns < inputs, columns
            if order is not None:
                sources = tl.load(order + columns, inside, 0)
            x = tl.load(x_rows[None, :] + sources[:, None], live[None, :] & inside[:, None], 0)
            if column_scales is not None:
                x *= tl.load(column_scales + columns, inside, 0).to(DTYPE)[:, None]
            codes = load_codes(
                values, output.to(tl.int64), wanted, step, stride, index, DTYPE, BITS, FLOATS, RUN, RUNS
            )
            if scales is None:
                total = tl.dot(codes, x, total, input_precision="ieee")
            else:
                product = tl.dot(codes, x, product, input_precision="ieee")
                if offsets is not None:  # an offset multiplies the sum of its inputs
                    ones = tl.full(codes.shape, 1, tl.float32).to(DTYPE)
                    x_sums = tl.dot(ones, x, x_sums, input_precision="ieee")
                if factors.shape[1] > 1 or index == RUNS - 1:
                    scale = scale_of_run(factors, index)
                    total += product * scale
                    if offsets is not None:
                        total += x_sums * offset_of_run(shifts, scale, index)
                    product, x_sums = nothing, nothing
    return total


@triton.jit
def multiply_tile(
    x_rows, live, output, wanted, first_step, end_step,
    values, scales, offsets, column_scales, order, outputs, inputs, stride,
    BITS: tl.constexpr, FLOATS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """[rows, outputs], summed over some steps, before row scales. `x_rows` point at their rows' starts."""
    if BITS == 0:
        total = tl.full((x_rows.shape[0], output.shape[0]), 0, tl.float32)
        weights = values + output.to(tl.int64)[None, :] * stride
        for step in range(first_step, end_step):
            columns = step * RUN + tl.arange(0, RUN)
            x = tl.load(x_rows[:, None] + columns[None, :], live[:, None] & (columns < inputs)[None, :], 0)
            tile = tl.load(weights + columns[:, None], wanted[None, :] & (columns < inputs)[:, None], 0)
            total = tl.dot(x, tile, total, input_precision="ieee")
    else:
        total = _multiply_codes(
            x_rows, live, output, wanted, first_step, end_step, values, scales, offsets, column_scales, order,
            outputs, inputs, stride, BITS, FLOATS, GROUP, RUN, RUNS,
        ).trans()  # fmt: skip
    return total


@triton.jit(do_not_specialize=["rows", "span"])
def _linear(
    x, out, partials, counters, rows, span, x_stride, out_stride,
    values, scales, offsets, column_scales, row_scales, outputs, inputs, stride,
    BITS: tl.constexpr, FLOATS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUT: tl.constexpr, MOST_SPLITS: tl.constexpr,
):  # fmt: skip
    """Each `span` of steps is summed alone, then the spans in order, in one program or in several."""
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    output = tl.program_id(1) * TILE_OUT + tl.arange(0, TILE_OUT)
    split, splits, steps = tl.program_id(2), tl.num_programs(2), tl.cdiv(inputs, RUN * RUNS)
    total = tl.full((TILE_ROWS, TILE_OUT), 0, tl.float32)
    for first in range(split * span, steps, splits * span):
        total += multiply_tile(
            x + row * x_stride, row < rows, output, output < outputs, first, tl.minimum(first + span, steps),
            values, scales, offsets, column_scales, None, outputs, inputs, stride,
            BITS, FLOATS, GROUP, RUN, RUNS,
        )  # fmt: skip
    live, complete = (row < rows)[:, None] & (output < outputs)[None, :], splits == 1
    if splits > 1:
        parts = partials + row[:, None] * outputs + output[None, :]
        tl.store(parts + split * rows * outputs, total, live)
        complete = arrives_last(counters + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), splits)
        if complete:
            total = tl.full((TILE_ROWS, TILE_OUT), 0, tl.float32)
            for part in tl.static_range(MOST_SPLITS):
                total += load_shared(parts + part * rows * outputs, live & (part < splits), 0)
    if row_scales is not None:
        total *= tl.load(row_scales + output, output < outputs, 0)[None, :]
    tl.store(out + row[:, None] * out_stride + output[None, :], total, live & complete)


def linear(x: Tensor, weights: Stored, out: Tensor, counters: Tensor, batch_invariant: bool) -> None:
    """`out = x @ weights.T`."""
    if weights.order is not None:
        x = x.index_select(1, weights.order)  # once, not in every program
    tiling = Tiling.of(len(x), x, weights, batch_invariant)
    arguments = tiling.arguments(weights)
    row_tiles, output_tiles = triton.cdiv(len(x), tiling.rows), triton.cdiv(weights.outputs, tiling.outputs)
    steps = triton.cdiv(weights.inputs, arguments["RUN"] * arguments["RUNS"])
    # The spans depend on the matrix alone. The rows decide only whether each gets a program of its own.
    programs = PROGRAMS_PER_SPLIT * tiling.most_splits
    spans = min(triton.cdiv(programs, output_tiles), tiling.most_splits)
    span = max(triton.cdiv(steps, spans), FEWEST_STEPS)
    splits = triton.cdiv(steps, span) if row_tiles * output_tiles < programs else 1
    partials = x.new_empty(splits * out.numel() if splits > 1 else 1, dtype=torch.float32)
    _linear[row_tiles, output_tiles, splits](
        x, out, partials, counters, len(x), span, x.stride(0), out.stride(0),
        **arguments, MOST_SPLITS=tiling.most_splits,
    )  # fmt: skip


@triton.jit
def _round_to_fp8(x, codes, scales, stride, width, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    largest = tl.full((TILE,), 1e-20, tl.float32)
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        values = tl.load(x + row * stride + columns, columns < width, 0).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(values))
    scale = tl.max(largest) / E4M3_LARGEST
    tl.store(scales + row, scale)
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        values = tl.load(x + row * stride + columns, columns < width, 0).to(tl.float32)
        tl.store(codes + row * width + columns, (values / scale).to(tl.float8e4nv), columns < width)


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 codes, and a scale for each row. Only GPUs from compute capability 8.9 on can compile it."""
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    _round_to_fp8[(len(x),)](x, codes, scales, x.stride(0), x.shape[1], ROUNDING_TILE, num_warps=8)
    return codes, scales
