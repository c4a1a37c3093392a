"""The products of a mixture's experts, each with its own pairs, and the weighted sum of the results."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from truestep.backends.cuda.kernels.codes import Stored
from truestep.backends.cuda.kernels.linear import Tiling, multiply_tile
from truestep.backends.cuda.kernels.routing import Pairs
from truestep.backends.cuda.kernels.rowwise import activated
from truestep.backends.protocol import Experts

COMBINE_TILE = 1024


@dataclass(frozen=True)
class Bank:
    """The experts' weights for one run of outputs, in one format."""

    first_output: int
    stack: Stored
    places: Tensor | None  # each expert's place in the stack, or -1; None if all are there


@triton.jit(do_not_specialize=["rows"])
def _routed_linear(
    x, out, lists, counts, places, biases, rows, x_stride, out_stride, bias_stride, order,
    values, scales, offsets, column_scales, row_scales, outputs, inputs, stride,
    EXPERTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr,
    BITS: tl.constexpr, FLOATS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUT: tl.constexpr,
):  # fmt: skip
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), TILE_ROWS)
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32))
    if places is None:
        place = tl.where(expert < EXPERTS, expert, -1).to(tl.int64)
    else:
        place = tl.load(places + expert, expert < EXPERTS, -1).to(tl.int64)
    if place < 0:
        return
    at = (tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0))) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    live = at < tl.load(counts + expert)
    pair = tl.load(lists + expert * rows + at, live, 0).to(tl.int64)
    values += place * outputs * stride
    if scales is not None:
        scales += place * outputs * tl.cdiv(inputs, GROUP)
    if offsets is not None:
        offsets += place * outputs * tl.cdiv(inputs, GROUP)
    if order is not None:
        order += place * inputs
    if column_scales is not None:
        column_scales += place * inputs

    output = tl.program_id(1) * TILE_OUT + tl.arange(0, TILE_OUT)
    wanted = output < outputs
    if ACTIVATION is not None:  # the tile's columns alternate between a gate and what it multiplies
        output = output // 2 + output % 2 * (outputs // 2)
    total = multiply_tile(
        x + pair // PAIRS_PER_ROW * x_stride, live, output, wanted, 0, tl.cdiv(inputs, RUN * RUNS),
        values, scales, offsets, column_scales, order, outputs, inputs, stride,
        BITS, FLOATS, GROUP, RUN, RUNS,
    )  # fmt: skip
    if row_scales is not None:
        total *= tl.load(row_scales + place * outputs + output, wanted, 0)[None, :]
    if biases is not None:
        total += tl.load(biases + expert * bias_stride + output, wanted, 0)[None, :]
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(total, (TILE_ROWS, TILE_OUT // 2, 2)))
        if LIMIT is not None:  # these comparisons keep a NaN
            gate = tl.where(gate > LIMIT, LIMIT, gate) * SLOPE
            up = (tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1) / SLOPE
        total = activated(gate, ACTIVATION) * up
        output = tl.program_id(1) * (TILE_OUT // 2) + tl.arange(0, TILE_OUT // 2)
        wanted = output < outputs // 2
    tl.store(out + pair[:, None] * out_stride + output[None, :], total, live[:, None] & wanted[None, :])


def routed_linear(
    x: Tensor, banks: Sequence[Bank], biases: Tensor | None, pairs: Pairs, batch_invariant: bool,
    gating: Experts | None = None,
) -> Tensor:  # fmt: skip
    """A row for each pair. `x` has one for each row, or for each pair.

    With `gating`, it is the activation of the gates times the other half. Each bank must then hold both.
    """
    count, experts = pairs.chosen.numel(), len(pairs.counts)
    outputs = max(bank.first_output + bank.stack.outputs for bank in banks)
    out = x.new_empty(count, outputs // 2 if gating else outputs)
    clamp = gating.clamp if gating else None
    for bank in banks:
        tiling = Tiling.of(count // experts, x, bank.stack, batch_invariant)
        most_tiles = min(count, count // tiling.rows + experts)  # each expert may leave one part empty
        _routed_linear[most_tiles, triton.cdiv(bank.stack.outputs, tiling.outputs)](
            x, out[:, bank.first_output :], pairs.lists, pairs.counts, bank.places,
            None if biases is None else biases[:, bank.first_output :],
            len(pairs.chosen), x.stride(0), out.stride(0), outputs, bank.stack.order,
            EXPERTS=experts, PAIRS_PER_ROW=count // len(x), ACTIVATION=gating.activation if gating else None,
            LIMIT=float(clamp.limit) if clamp else None, SLOPE=float(clamp.slope) if clamp else None,
            **tiling.arguments(bank.stack),
        )  # fmt: skip
    return out


@triton.jit
def _combine(x, shares, out, width, TOP_K: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.full((TILE,), 0, tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        values = tl.load(x + pair * width + columns, columns < width, 0)
        total += values.to(tl.float32) * tl.load(shares + pair)
    tl.store(out + row * width + columns, total, columns < width)


def combine(x: Tensor, shares: Tensor) -> Tensor:
    """Each row's pairs, weighted and summed."""
    (rows, top_k), width = shares.shape, x.shape[1]
    out = x.new_empty(rows, width)
    _combine[rows, triton.cdiv(width, COMBINE_TILE)](x, shares.contiguous(), out, width, top_k, COMBINE_TILE)
    return out
