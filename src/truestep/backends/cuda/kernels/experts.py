"""Mixtures of experts. A pair is one row with one of its experts; pairs are grouped on the device."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from truestep.backends.cuda.kernels.linear import Stored, multiply_tile, tiling

# The columns of `Bank.places`.
PRESENT, VALUES, SCALES, OFFSETS, ORDER, COLUMN_SCALES, PLACE_FIELDS = map(tl.constexpr, range(7))
COMBINE_TILE = 1024


@dataclass(frozen=True)
class Bank:
    """The experts' weights for one run of outputs, in one format. They stay where they were loaded."""

    first_output: int
    base: Stored
    places: Tensor  # for each expert, how many elements each of its tensors lies from the base's

    @staticmethod
    def gather(experts: Sequence[Sequence[Stored]]) -> list["Bank"]:
        """From each expert's parts. There is one bank, unless formats are mixed."""
        alike: dict[object, dict[int, Stored]] = defaultdict(dict)
        banks = []
        for index, parts in enumerate(experts):
            first = 0
            for part in parts:
                kinds = [None if each is None else (each.dtype, each.shape) for each in _tensors(part)]
                alike[first, part.bits, part.group, *kinds][index] = part
                first += len(part.values)
        for (first, *_), members in alike.items():  # type: ignore[misc]
            base = next(iter(members.values()))
            places = [_place(members.get(index), base) for index in range(len(experts))]
            banks.append(Bank(first, base, torch.tensor(places, device=base.values.device)))
        return banks


def _tensors(part: Stored) -> tuple[Tensor | None, ...]:
    return part.values, part.scales, part.offsets, part.order, part.column_scales


def _place(part: Stored | None, base: Stored) -> list[int]:
    if part is None:
        return [0] * PLACE_FIELDS.value
    return [1] + [
        0 if ours is None or theirs is None else (ours.data_ptr() - theirs.data_ptr()) // ours.itemsize
        for ours, theirs in zip(_tensors(part), _tensors(base), strict=True)
    ]


@dataclass(frozen=True)
class Routing:
    chosen: Tensor  # [rows, top_k]
    shares: Tensor
    pairs: Tensor  # their indices, in order of expert
    bounds: Tensor  # where each expert's pairs start, and where the last one's end

    @classmethod
    def of(cls, chosen: Tensor, shares: Tensor, experts: int) -> "Routing":
        ordered, pairs = chosen.flatten().sort()
        each = torch.arange(experts + 1, dtype=chosen.dtype, device=chosen.device)
        return cls(chosen, shares.contiguous(), pairs, torch.searchsorted(ordered, each, out_int32=True))


@triton.jit
def _route(
    logits, chosen, shares, stride, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    values = tl.load(logits + row * stride + experts, experts < EXPERTS, -float("inf")).to(tl.float32)
    # Whatever a padding row holds, it must choose experts that exist. A NaN comes first, and so is noticed.
    left = tl.where(values == values, tl.maximum(values, -3e38), float("inf"))
    left = tl.where(experts < EXPERTS, left, -float("inf"))
    ranks = tl.full(experts.shape, TOP_K, tl.int32)
    for rank in range(TOP_K):
        taken = experts == tl.min(tl.where(left == tl.max(left), experts, EXPERTS))
        ranks, left = tl.where(taken, rank, ranks), tl.where(taken, -float("inf"), left)
    weights = tl.exp(values - tl.max(values))
    if RENORMALIZE:
        weights = tl.where(ranks < TOP_K, weights, 0)
    tl.store(chosen + row * TOP_K + ranks, experts, ranks < TOP_K)
    tl.store(shares + row * TOP_K + ranks, weights / tl.sum(weights), ranks < TOP_K)


def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    chosen = logits.new_empty(rows, top_k, dtype=torch.int32)
    shares = logits.new_empty(rows, top_k, dtype=torch.float32)
    _route[(rows,)](logits, chosen, shares, logits.stride(0), experts, top_k, renormalize, num_warps=1)
    return chosen, shares


@triton.jit
def _routed_linear(
    x, out, pairs, bounds, places, x_stride, out_stride, order,
    values, scales, offsets, column_scales, outputs, inputs, stride, groups,
    EXPERTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
):  # fmt: skip
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    counts = tl.load(bounds + experts + 1, experts < EXPERTS, 0) - tl.load(
        bounds + experts, experts < EXPERTS, 0
    )
    tiles = tl.cdiv(counts, TILE_ROWS)
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32))
    place = places + expert * PLACE_FIELDS
    if tl.load(place + PRESENT, expert < EXPERTS, 0) == 0:
        return
    tile = tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0))
    at = tl.load(bounds + expert) + tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    live = at < tl.load(bounds + expert + 1)
    pair = tl.load(pairs + at, live, 0)
    values += tl.multiple_of(tl.load(place + VALUES), 16)  # each is an allocation of its own
    if scales is not None:
        scales += tl.load(place + SCALES)
    if offsets is not None:
        offsets += tl.load(place + OFFSETS)
    if order is not None:
        order += tl.load(place + ORDER)
    if column_scales is not None:
        column_scales += tl.load(place + COLUMN_SCALES)
    multiply_tile(
        x + pair // PAIRS_PER_ROW * x_stride, out + pair * out_stride, live,
        values, scales, offsets, column_scales, order, outputs, inputs, stride, groups,
        BITS, GROUP, RUN, TILE_ROWS, TILE_OUT, TILE_IN,
    )  # fmt: skip


def routed_linear(x: Tensor, banks: Sequence[Bank], routing: Routing, batch_invariant: bool) -> Tensor:
    """A row for each pair. `x` has one for each row, or for each pair."""
    pairs, experts = len(routing.pairs), len(routing.bounds) - 1
    out = x.new_empty(pairs, max(bank.first_output + len(bank.base.values) for bank in banks))
    tiles = tiling(pairs // experts, x, batch_invariant)
    most_tiles = min(pairs, pairs // tiles["TILE_ROWS"] + experts)  # each expert may leave one part empty
    for bank in banks:
        _routed_linear[most_tiles, triton.cdiv(len(bank.base.values), tiles["TILE_OUT"])](
            x, out[:, bank.first_output :], routing.pairs, routing.bounds, bank.places,
            x.stride(0), out.stride(0), bank.base.order,
            EXPERTS=experts, PAIRS_PER_ROW=pairs // len(x), **bank.base.arguments, **tiles,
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


def combine(x: Tensor, routing: Routing) -> Tensor:
    """Each row's pairs, weighted and summed."""
    (rows, top_k), width = routing.shares.shape, x.shape[1]
    out = x.new_empty(rows, width)
    _combine[rows, triton.cdiv(width, COMBINE_TILE)](x, routing.shares, out, width, top_k, COMBINE_TILE)
    return out
