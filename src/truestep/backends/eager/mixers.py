"""The ops that look across rows: attention, and the gated delta net."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from truestep.backends.batch import Batch
from truestep.backends.cache import Attention, Recurrence
from truestep.backends.eager.cache import EagerCache
from truestep.backends.protocol import DeltaWeights

TILE_QUERIES = 128  # so that a long prompt never holds queries × keys scores
NORM_EPS = 1e-6  # of a delta net's queries and keys


def causal_attention(q: Tensor, kv: Tensor, spec: Attention, batch: Batch, cache: EagerCache) -> Tensor:
    """`q` is [rows, heads, head_dim], and `kv` is [rows, 2, kv_heads, head_dim]."""
    group, store = cache.layers[spec.layer]
    segments, blocks = batch.segments.tolist(), batch.blocks[group]
    # All writes come first, because a segment may read blocks that another fills in this step.
    for row, rows, position, table in segments:
        slots = cache.token_slots(blocks[table:], position, position + rows)
        store[slots] = kv[row : row + rows].to(store.dtype)
    result = torch.zeros_like(q)
    for row, rows, position, table in segments:
        window = spec.window or position + rows
        first = max(0, position - window + 1)
        # Only this sequence's own slots are read: the rest of a block may hold anything.
        seen = store[cache.token_slots(blocks[table:], first, position + rows)].float()
        # A masked NaN times zero is still NaN. One query at a time has nothing to mask.
        step = TILE_QUERIES if rows > 1 and seen.isfinite().all() else 1
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            begin, end = max(0, position + start - window + 1), position + stop
            distance = torch.arange(position + start, end)[:, None] - torch.arange(begin, end)
            masked = (distance < 0) | (distance >= window)
            tile = slice(row + start, row + stop)
            result[tile] = _attend(q[tile], seen[begin - first : end - first], spec, masked)
    return result


def bidirectional_attention(q: Tensor, kv: Tensor, spec: Attention, batch: Batch) -> Tensor:
    """Each row sees its whole segment."""
    if spec.window is not None:
        raise ValueError("attention without a cache cannot have a window")
    result = torch.zeros_like(q)
    for row, rows, *_ in batch.segments.tolist():
        for start in range(row, row + rows, TILE_QUERIES):
            tile = slice(start, min(start + TILE_QUERIES, row + rows))
            result[tile] = _attend(q[tile], kv[row : row + rows], spec)
    return result


def _attend(q: Tensor, kv: Tensor, spec: Attention, masked: Tensor | None = None) -> Tensor:
    groups = torch.unflatten(q, 1, (spec.kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", groups, kv[:, 0]) * spec.scale
    if spec.softcap:
        scores = spec.softcap * torch.tanh(scores / spec.softcap)
    if masked is not None:
        scores.masked_fill_(masked, -torch.inf)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), kv[:, 1]).flatten(1, 2)


def delta_net(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    weights: DeltaWeights,
    spec: Recurrence,
    batch: Batch,
    cache: EagerCache,
) -> Tensor:
    taps = cast(Tensor, weights.convolution).view(spec.channels, spec.taps)
    steps = functional.softplus(a + cast(Tensor, weights.step_bias))
    decays, strengths = (-cast(Tensor, weights.log_rate).exp() * steps).exp(), b.sigmoid()
    result = qkv.new_zeros(len(qkv), spec.value_heads, spec.value_dim)
    slots = batch.state_slots.tolist()
    for (first, rows, position, *_), slot in zip(batch.segments.tolist(), slots, strict=True):
        latest, state = (store[slot] for store in cache.states[spec.layer])
        if position == 0:
            latest.zero_()
            state.zero_()
        inputs = torch.cat([latest, qkv[first : first + rows]])
        latest.copy_(inputs[rows:])
        mixed = functional.silu((inputs.unfold(0, spec.taps, 1) * taps).sum(-1))
        for row, (q, k, v) in enumerate(zip(*_heads(mixed, spec), strict=True), first):
            state *= decays[row, :, None, None]
            correction = strengths[row, :, None] * (v - (k[:, None] @ state)[:, 0])
            state += k[:, :, None] * correction[:, None]
            result[row] = (q[:, None] @ state)[:, 0] * spec.key_dim**-0.5
    return result.flatten(1)


def _heads(mixed: Tensor, spec: Recurrence) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, each with a head for each value head."""
    keys = spec.key_heads * spec.key_dim
    qk = mixed[:, : 2 * keys].reshape(-1, 2, spec.key_heads, spec.key_dim)
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + NORM_EPS)
    qk = qk.repeat_interleave(spec.value_heads // spec.key_heads, dim=2)
    return qk[:, 0], qk[:, 1], mixed[:, 2 * keys :].reshape(-1, spec.value_heads, spec.value_dim)
