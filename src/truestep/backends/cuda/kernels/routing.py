"""Choosing each row's experts, and listing each expert's pairs. A pair is one row with one of its experts."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from truestep.backends.cuda.kernels.counters import arrives_last
from truestep.backends.cuda.kernels.rowwise import sigmoid


@dataclass(frozen=True)
class Pairs:
    """An expert's pairs are listed in any order, which changes none of their bits."""

    chosen: Tensor  # [rows, top_k]: each pair's expert
    lists: Tensor  # [experts, rows]: indices of pairs
    counts: Tensor  # [experts]

    @staticmethod
    def empty(chosen: Tensor, experts: int) -> "Pairs":
        return Pairs(chosen, chosen.new_empty(experts, len(chosen)), chosen.new_empty(experts))


@triton.jit
def _enlist(experts, pairs, live, lists, counts, counters, EXPERTS: tl.constexpr):
    """Adds one row's pairs to their experts' lists. There is a program for each row."""
    rows = tl.num_programs(0)
    places = tl.atomic_add(counters + 1 + experts, 1, live, sem="relaxed")
    tl.store(lists + experts * rows + places, pairs, live)
    if arrives_last(counters, rows):
        each = tl.arange(0, triton.next_power_of_2(EXPERTS))
        tl.store(counts + each, tl.atomic_xchg(counters + 1 + each, 0, each < EXPERTS), each < EXPERTS)


@triton.jit
def _first_best(scores, experts):
    return tl.min(tl.where(scores == tl.max(scores), experts, 0x7FFFFFFF))


@triton.jit
def _keep_best_groups(scores, experts, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    """Those whose best two experts have the highest sum."""
    sums = tl.full(experts.shape, -float("inf"), tl.float32)
    for group in range(GROUPS):
        own = tl.where(experts // SIZE == group, scores, -float("inf"))
        second = tl.max(tl.where(experts == _first_best(own, experts), -float("inf"), own))
        sums = tl.where(experts // SIZE == group, tl.maximum(tl.max(own) + second, -3e38), sums)
    kept = tl.full(experts.shape, -float("inf"), tl.float32)
    for _ in range(TOP_GROUPS):
        taken = experts // SIZE == _first_best(sums, experts) // SIZE
        kept, sums = tl.where(taken, scores, kept), tl.where(taken, -float("inf"), sums)
    return kept


@triton.jit
def _route(
    logits, bias, chosen, shares, lists, counts, counters, stride, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    values = tl.load(logits + row * stride + experts, experts < EXPERTS, -float("inf")).to(tl.float32)
    if bias is None:
        weights, left = tl.exp(values - tl.max(values)), values
    else:
        weights = sigmoid(values)
        left = weights + tl.load(bias + experts, experts < EXPERTS, 0)
    # Whatever a padding row holds, it must choose experts that exist. A NaN comes first, and so is noticed.
    left = tl.where(left == left, tl.maximum(left, -3e38), float("inf"))
    left = tl.where(experts < EXPERTS, left, -float("inf"))
    if TOP_GROUPS < GROUPS:
        left = _keep_best_groups(left, experts, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
    ranks = tl.full(experts.shape, TOP_K, tl.int32)
    for rank in range(TOP_K):
        taken = experts == _first_best(left, experts)
        ranks, left = tl.where(taken, rank, ranks), tl.where(taken, -float("inf"), left)
    pairs, live = row * TOP_K + ranks, ranks < TOP_K
    if RENORMALIZE:
        weights /= tl.sum(tl.where(live, weights, 0)) + 1e-20
    elif bias is None:
        weights /= tl.sum(weights)
    tl.store(chosen + pairs, experts, live)
    tl.store(shares + pairs, weights, live)
    _enlist(experts, pairs, live, lists, counts, counters, EXPERTS)


def route(
    logits: Tensor, counters: Tensor, top_k: int, renormalize: bool,
    bias: Tensor | None = None, groups: int = 1, top_groups: int = 1,
) -> tuple[Pairs, Tensor]:  # fmt: skip
    """The pairs and their shares: as `Ops.route`, or with a bias as `Ops.sigmoid_route`."""
    rows, experts = logits.shape
    pairs = Pairs.empty(logits.new_empty(rows, top_k, dtype=torch.int32), experts)
    shares = logits.new_empty(rows, top_k, dtype=torch.float32)
    _route[(rows,)](
        logits, bias, pairs.chosen, shares, pairs.lists, pairs.counts, counters, logits.stride(0),
        experts, top_k, renormalize, groups, top_groups, num_warps=1,
    )  # fmt: skip
    return pairs, shares


@triton.jit
def _list_pairs(chosen, lists, counts, counters, EXPERTS: tl.constexpr, TOP_K: tl.constexpr):
    ranks = tl.arange(0, triton.next_power_of_2(TOP_K))
    pairs = tl.program_id(0) * TOP_K + ranks
    _enlist(tl.load(chosen + pairs, ranks < TOP_K, 0), pairs, ranks < TOP_K, lists, counts, counters, EXPERTS)


def list_pairs(chosen: Tensor, experts: int, counters: Tensor) -> Pairs:
    """For choices that were made elsewhere. No row may choose an expert twice."""
    pairs = Pairs.empty(chosen.contiguous(), experts)
    _list_pairs[(len(chosen),)](
        pairs.chosen, pairs.lists, pairs.counts, counters, experts, chosen.shape[1], num_warps=1
    )
    return pairs
