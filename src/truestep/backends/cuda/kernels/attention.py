"""Attention for tiles of a ragged batch, over the paged cache or within a segment.

A program takes a tile's rows for several heads of one group, which share each read of keys and values. Keys
come in runs that start at fixed absolute positions, and a run that a row cannot see changes none of its bits.
So, unless contexts are split, a row's result does not depend on the rest of its tile.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from truestep.backends.cache import Attention
from truestep.backends.cuda.kernels.counters import arrives_last, load_shared
from truestep.backends.cuda.kernels.rowwise import sigmoid

# The columns of `Tiles.table`. The last two are those of the tile's whole segment.
ROW, ROWS, POSITION, TABLE, SEGMENT_ROW, SEGMENT_ROWS, TILE_FIELDS = map(tl.constexpr, range(7))

LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-1e30)  # finite, so that a row that has seen no key yet holds no NaN
SHORTEST_SPLIT = tl.constexpr(128)  # keys
MOST_SPLITS = 32
CODE_RANGE = tl.constexpr(
    128.0
)  # an int8 value's scale is raised by this, or float16 weights could underflow


@dataclass(frozen=True)
class Context:
    """The keys and values that a step sees: the cache's, with block tables, or else the batch's own."""

    k: Tensor
    v: Tensor
    scales: Tensor | None = None  # of an int8 cache: [slots, 2, kv_heads]
    blocks: Tensor | None = None
    block_size: int = 0


@dataclass(frozen=True)
class Tiles:
    """Runs of up to `rows` rows, each from one segment. A tile of no rows is padding."""

    table: Tensor
    rows: int
    programs: int = 0  # contexts are split until there are about this many


@triton.jit
def _merge(partials, weights, part, live, splits, DIM: tl.constexpr, TILE_DIM: tl.constexpr):
    """Each lane's weighted values and total weight, over the splits that start at its `part`."""
    dims = tl.arange(0, TILE_DIM)[None, :]
    best, total = tl.full(part.shape, LOWEST, tl.float32), tl.full(part.shape, 0, tl.float32)
    mixed = tl.full((part.shape[0], TILE_DIM), 0, tl.float32)
    UNROLL: tl.constexpr = 4 if part.shape[0] * TILE_DIM <= 2048 else 1  # so that loads overlap
    for split in tl.range(0, splits, loop_unroll_factor=UNROLL):
        own = load_shared(weights + (part + split) * 2, live, LOWEST)
        weight = load_shared(weights + (part + split) * 2 + 1, live, 0)
        values = load_shared(partials + (part + split)[:, None] * DIM + dims, live[:, None] & (dims < DIM), 0)
        higher = tl.maximum(best, own)
        fade, share = tl.exp2(best - higher), tl.exp2(own - higher)
        best, total = higher, total * fade + weight * share
        mixed = mixed * fade[:, None] + values * share[:, None]
    return mixed, total


@triton.jit(do_not_specialize_on_alignment=["tiles", "blocks", "lookahead"])
def _attend(
    q, k, v, scales, out, partials, weights, counters, tiles, blocks, sinks, bias, lookahead,
    q_stride, k_stride, v_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK_SIZE: tl.constexpr, REACH: tl.constexpr,
    PARTS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):  # fmt: skip
    """A tile's rows are dealt to PARTS programs, TILE_ROWS to each."""
    tile, skipped = tiles + tl.program_id(0) // PARTS * TILE_FIELDS, tl.program_id(0) % PARTS * TILE_ROWS
    rows = tl.minimum(tl.load(tile + ROWS) - skipped, TILE_ROWS)
    if rows <= 0:
        return
    PROGRAMS_PER_GROUP: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    kv_head = tl.program_id(1) // PROGRAMS_PER_GROUP
    lanes = tl.arange(0, TILE_ROWS * TILE_HEADS)
    offset = lanes // TILE_HEADS
    member = tl.program_id(1) % PROGRAMS_PER_GROUP * TILE_HEADS + lanes % TILE_HEADS
    first_row = tl.load(tile + ROW) + skipped
    row, head = first_row.to(tl.int64) + offset, kv_head * GROUP + member
    live = (offset < rows) & (member < GROUP)
    dims = tl.arange(0, TILE_DIM)[None, :]
    wanted = live[:, None] & (dims < DIM)
    q_rows = q + (row * q_stride + head * DIM)[:, None]
    DTYPE: tl.constexpr = q.dtype.element_ty

    position = tl.load(tile + POSITION) + skipped
    first = 0
    if blocks is None:
        base, end = tl.load(tile + SEGMENT_ROW), tl.load(tile + SEGMENT_ROWS)
        position = first_row - base
        if WINDOW is not None:
            end = tl.minimum(end, position + rows + WINDOW - 1)
    else:
        base, end = tl.load(tile + TABLE), position + rows
    ahead = 0
    if lookahead is not None:
        ahead = tl.load(lookahead + row, offset < rows, 0)[:, None]
        end += tl.load(lookahead + first_row + rows - 1)
    if WINDOW is not None:
        first = tl.maximum(position - WINDOW + 1, 0)
    begin = first // TILE_KEYS * TILE_KEYS
    if partials is not None:
        span = tl.maximum(tl.cdiv(end - begin, tl.num_programs(2) * TILE_KEYS) * TILE_KEYS, SHORTEST_SPLIT)
        splits = tl.cdiv(end - begin, span)
        if tl.program_id(2) >= splits:
            return
        begin += tl.program_id(2) * span
        end = tl.minimum(end, begin + span)

    if tl.float32 != DTYPE:
        queries = tl.load(q_rows + dims, wanted, 0)
    best = tl.full((TILE_ROWS * TILE_HEADS,), LOWEST, tl.float32)
    total = tl.full((TILE_ROWS * TILE_HEADS,), 0, tl.float32)
    mixed = tl.full((TILE_ROWS * TILE_HEADS, TILE_DIM), 0, tl.float32)
    if sinks is not None:  # the first split starts as if it had seen the sink
        has_sink = live & (tl.program_id(2) == 0)
        best = tl.where(has_sink, tl.load(sinks + head, live, 0) * LOG2_E, best)
        total = tl.where(has_sink, 1.0, total)
    for start in range(begin, end, TILE_KEYS):
        keys = start + tl.arange(0, TILE_KEYS)
        # The rest of a block may hold anything, and a masked NaN times zero is still NaN.
        written = (keys >= first) & (keys < end)
        visible = written[None, :]
        distance = (position + offset)[:, None] - keys[None, :]
        if blocks is None:
            slots = (base + keys).to(tl.int64)
        else:
            block = tl.load(blocks + base + keys // BLOCK_SIZE, written, 0)
            slots = block.to(tl.int64) * BLOCK_SIZE + keys % BLOCK_SIZE
            visible = visible & (distance >= -ahead)
        if WINDOW is not None:
            visible = visible & (distance < WINDOW)
            if blocks is None:
                visible = visible & (distance > -WINDOW)
        columns, readable = kv_head * DIM + dims, written[:, None] & (dims < DIM)
        if tl.float32 == DTYPE:
            # Without tensor cores, a thread holds whole rows of both operands, and so takes short ones.
            scores = tl.full((TILE_ROWS * TILE_HEADS, TILE_KEYS), 0, tl.float32)
            for first_dim in range(0, DIM, 16):
                some = first_dim + tl.arange(0, 16)[None, :]
                asked = tl.load(q_rows + some, live[:, None] & (some < DIM), 0)
                at = k + slots[:, None] * k_stride + kv_head * DIM + some
                seen = tl.load(at, written[:, None] & (some < DIM), 0).to(DTYPE)
                scores = tl.dot(asked, tl.trans(seen), scores, input_precision="ieee")
        else:
            seen = tl.load(k + slots[:, None] * k_stride + columns, readable, 0).to(DTYPE)
            scores = tl.dot(queries, tl.trans(seen))
        if scales is not None:
            factors = scales + slots * (2 * HEADS // GROUP) + kv_head
            scores *= tl.load(factors, written, 0)[None, :]
        if SOFTCAP is not None:  # tanh(y) is 2 sigmoid(2y) - 1
            scores = (sigmoid(scores * (2 * SCALE / SOFTCAP)) * 2 - 1) * SOFTCAP * LOG2_E
        else:
            scores *= LOG2_E * SCALE
        if bias is not None:
            places = (head * (2 * REACH + 1) + REACH)[:, None] - distance
            scores += tl.load(bias + places, live[:, None] & (tl.abs(distance) <= REACH), 0) * LOG2_E
        scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(best, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - higher[:, None]), tl.exp2(best - higher)
        values = tl.load(v + slots[:, None] * v_stride + columns, readable, 0).to(DTYPE)
        best, total = higher, total * fade + tl.sum(shares, 1)
        if scales is not None:
            shares *= (tl.load(factors + HEADS // GROUP, written, 0) * CODE_RANGE)[None, :]
        mixed = tl.dot(shares.to(DTYPE), values, mixed * fade[:, None], input_precision="ieee")
    if scales is not None:
        mixed *= 1 / CODE_RANGE

    if partials is not None and splits > 1:
        part = ((tl.program_id(0).to(tl.int64) * TILE_ROWS + offset) * HEADS + head) * tl.num_programs(2)
        own = part + tl.program_id(2)
        tl.store(weights + own * 2, best, live)
        tl.store(weights + own * 2 + 1, total, live)
        tl.store(partials + own[:, None] * DIM + dims, mixed, wanted)
        last = arrives_last(counters + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), splits)
        if last:
            mixed, total = _merge(partials, weights, part, live, splits, DIM, TILE_DIM)
        wanted &= last
    tl.store(out + ((row * HEADS + head) * DIM)[:, None] + dims, mixed / total[:, None], wanted)


def attend(
    q: Tensor, context: Context, out: Tensor, spec: Attention, tiles: Tiles, counters: Tensor,
    sinks: Tensor | None = None, bias: Tensor | None = None, lookahead: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill the tiles' rows of `out`."""
    k, v, group = context.k, context.v, spec.heads // spec.kv_heads
    # Sized for the 99 KB of shared memory that the smallest of these GPUs gives a program. A product needs
    # at least 16 of each dimension.
    tile_dim = max(16, triton.next_power_of_2(spec.head_dim))
    head_bytes = tile_dim * max(q.itemsize, k.itemsize)
    tile_keys = min(max((16 << 10) // head_bytes, 16), 64)
    most_lanes = 128 if tiles.rows >= 64 and head_bytes <= 256 else 64 if head_bytes <= 512 else 16
    if q.itemsize == 4:
        tile_keys, most_lanes = (32, 64) if tile_dim <= 64 else (16, 32) if tile_dim <= 128 else (16, 16)
    tile_rows = min(tiles.rows, most_lanes)
    tile_heads = max(min(triton.next_power_of_2(group), most_lanes // tile_rows), 16 // tile_rows, 1)
    if tile_rows * tile_heads == 64 and tile_dim == 128:  # with more keys, its four warps would spill
        tile_keys = min(tile_keys, 32)
    parts = tiles.rows // tile_rows
    count, programs = len(tiles.table) * parts, spec.kv_heads * triton.cdiv(group, tile_heads)
    splits = min(max(min(tiles.programs, len(counters)) // (count * programs), 1), MOST_SPLITS)
    partials = weights = None
    if tiles.programs:  # even for one split, so that any number of tiles runs the same compiled kernel
        room = count * tile_rows * spec.heads * splits if splits > 1 else 1
        partials = q.new_empty(room, spec.head_dim, dtype=torch.float32)
        weights = q.new_empty(room, 2, dtype=torch.float32)
    _attend[count, programs, splits](
        q, k, v, context.scales, out, partials, weights, counters, tiles.table, context.blocks,
        sinks, bias, lookahead, q.stride(0), k.stride(0), v.stride(0),
        spec.heads, group, spec.head_dim, float(spec.scale), spec.window, spec.softcap or None,
        context.block_size, 0 if bias is None else len(bias) // spec.heads // 2,
        parts, tile_rows, tile_heads, tile_keys, tile_dim,
        num_warps=8 if tile_rows * tile_heads > 64 else 4, num_stages=1 if q.itemsize == 4 else 2,
        # The assembler would hold the smallest tiles to 96 registers, and spill.
        maxnreg=128 if tile_dim <= 64 and tile_rows * tile_heads <= 32 else None,
    )  # fmt: skip
