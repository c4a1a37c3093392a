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
from truestep.backends.cuda.kernels.rowwise import sigmoid

# The columns of `Tiles.table`. The last two are those of the tile's whole segment.
ROW, ROWS, POSITION, TABLE, SEGMENT_ROW, SEGMENT_ROWS, TILE_FIELDS = map(tl.constexpr, range(7))

LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-1e30)  # finite, so that a row that has seen no key yet holds no NaN
SHORTEST_SPLIT = tl.constexpr(128)  # keys
MOST_SPLITS = 32


@dataclass(frozen=True)
class Tiles:
    """Runs of up to `rows` rows, each from one segment. A tile of no rows is padding."""

    table: Tensor
    rows: int
    programs: int = 0  # contexts are split until there are about this many


@triton.jit(do_not_specialize=["splits"])
def _attend(
    q, k, v, out, partials, weights, tiles, blocks, sinks, bias, lookahead,
    q_stride, k_stride, v_stride, splits,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK_SIZE: tl.constexpr, REACH: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr,
):  # fmt: skip
    tile = tiles + tl.program_id(0) * TILE_FIELDS
    rows = tl.load(tile + ROWS)
    if rows == 0:
        return
    PROGRAMS_PER_GROUP: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    kv_head = tl.program_id(1) // PROGRAMS_PER_GROUP
    lanes = tl.arange(0, TILE_ROWS * TILE_HEADS)
    offset = lanes // TILE_HEADS
    member = tl.program_id(1) % PROGRAMS_PER_GROUP * TILE_HEADS + lanes % TILE_HEADS
    row, head = tl.load(tile + ROW).to(tl.int64) + offset, kv_head * GROUP + member
    live = (offset < rows) & (member < GROUP)
    dims = tl.arange(0, TILE_DIM)[None, :]
    wanted = live[:, None] & (dims < DIM)
    queries = tl.load(q + (row * q_stride + head * DIM)[:, None] + dims, wanted, 0)

    position = tl.load(tile + POSITION)
    first = 0
    if blocks is None:
        base, end = tl.load(tile + SEGMENT_ROW), tl.load(tile + SEGMENT_ROWS)
        position = tl.load(tile + ROW) - base
        if WINDOW is not None:
            end = tl.minimum(end, position + rows + WINDOW - 1)
    else:
        base, end = tl.load(tile + TABLE), position + rows
    ahead = 0
    if lookahead is not None:
        ahead = tl.load(lookahead + row, offset < rows, 0)[:, None]
        end += tl.load(lookahead + tl.load(tile + ROW) + rows - 1)
    if WINDOW is not None:
        first = tl.maximum(position - WINDOW + 1, 0)
    begin = first // TILE_KEYS * TILE_KEYS
    if partials is not None:
        span = tl.maximum(tl.cdiv(end - begin, splits * TILE_KEYS) * TILE_KEYS, SHORTEST_SPLIT)
        begin += tl.program_id(2) * span
        end = tl.minimum(end, begin + span)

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
        seen = tl.load(k + slots[:, None] * k_stride + columns, readable, 0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(seen), input_precision="ieee")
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
        values = tl.load(v + slots[:, None] * v_stride + columns, readable, 0).to(queries.dtype)
        mixed = tl.dot(shares.to(queries.dtype), values, mixed * fade[:, None], input_precision="ieee")
        best, total = higher, total * fade + tl.sum(shares, 1)

    if partials is None:
        tl.store(out + ((row * HEADS + head) * DIM)[:, None] + dims, mixed / total[:, None], wanted)
    else:
        part = ((tl.program_id(0) * TILE_ROWS + offset) * HEADS + head) * splits + tl.program_id(2)
        tl.store(weights + part * 2, best, live)
        tl.store(weights + part * 2 + 1, total, live)
        tl.store(partials + part[:, None].to(tl.int64) * DIM + dims, mixed, wanted & (begin < end))


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out, partials, weights, tiles, splits,
    HEADS: tl.constexpr, DIM: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_SPLITS: tl.constexpr,
):  # fmt: skip
    tile, head = tiles + tl.program_id(0) * TILE_FIELDS, tl.program_id(1)
    row = tl.load(tile + ROW).to(tl.int64)
    split, dims = tl.arange(0, TILE_SPLITS), tl.arange(0, triton.next_power_of_2(DIM))
    for offset in range(tl.load(tile + ROWS)):
        part = ((tl.program_id(0) * TILE_ROWS + offset) * HEADS + head) * splits + split
        best = tl.load(weights + part * 2, split < splits, LOWEST)
        total = tl.load(weights + part * 2 + 1, split < splits, 0)
        fade = tl.exp2(best - tl.max(best))
        stored = (total != 0)[:, None] & (dims < DIM)[None, :]
        mixed = tl.load(partials + part[:, None].to(tl.int64) * DIM + dims[None, :], stored, 0)
        merged = tl.sum(mixed * fade[:, None], 0) / tl.sum(total * fade)
        tl.store(out + ((row + offset) * HEADS + head) * DIM + dims, merged, dims < DIM)


def attend(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, spec: Attention, tiles: Tiles,
    blocks: Tensor | None, block_size: int, sinks: Tensor | None = None, bias: Tensor | None = None,
    lookahead: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill the tiles' rows of `out`. With `blocks`, k and v are the cache's; else they are the batch's."""
    count, group = len(tiles.table), spec.heads // spec.kv_heads
    # Sized for the 99 KB of shared memory that the smallest of these GPUs gives a program. A product needs
    # at least 16 of each dimension.
    tile_dim = max(16, triton.next_power_of_2(spec.head_dim))
    head_bytes = tile_dim * max(q.itemsize, k.itemsize)
    tile_keys = min(max((16 << 10) // head_bytes, 16), 64)
    most_lanes = 128 if tiles.rows >= 64 and head_bytes <= 256 else 64 if head_bytes <= 1024 else 16
    tile_heads = max(min(triton.next_power_of_2(group), most_lanes // tiles.rows), 16 // tiles.rows, 1)
    programs = spec.kv_heads * triton.cdiv(group, tile_heads)
    splits = min(max(tiles.programs // (count * programs), 1), MOST_SPLITS)
    partials = weights = None
    if splits > 1:
        parts = count * tiles.rows * spec.heads * splits
        partials = q.new_empty(parts, spec.head_dim, dtype=torch.float32)
        weights = q.new_empty(parts, 2, dtype=torch.float32)
    _attend[count, programs, splits](
        q, k, v, out, partials, weights, tiles.table, blocks, sinks, bias, lookahead,
        q.stride(0), k.stride(0), v.stride(0), splits,
        spec.heads, group, spec.head_dim, float(spec.scale), spec.window, spec.softcap or None, block_size,
        0 if bias is None else len(bias) // spec.heads // 2, tiles.rows, tile_heads, tile_keys, tile_dim,
        num_warps=8 if tiles.rows * tile_heads > 64 else 4, num_stages=1 if q.itemsize == 4 else 2,
    )  # fmt: skip
    if splits > 1:
        _merge[count, spec.heads](
            out, partials, weights, tiles.table, splits, spec.heads, spec.head_dim, tiles.rows, MOST_SPLITS
        )
