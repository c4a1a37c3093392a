"""The ops that look across rows: attention, and the layers with a recurrent state."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from truestep.backends.batch import Batch
from truestep.backends.cache import Attention, Recurrence
from truestep.backends.eager.cache import EagerCache
from truestep.backends.protocol import DeltaWeights, MambaWeights

TILE_QUERIES = 128  # so that a long prompt never holds queries × keys scores
NORM_EPS = 1e-6  # of a delta net's queries and keys


def causal_attention(
    q: Tensor, kv: Tensor, spec: Attention, batch: Batch, cache: EagerCache, sinks: Tensor | None
) -> Tensor:
    """`q` is [rows, heads, head_dim], and `kv` is [rows, 2, kv_heads, head_dim]."""
    group, _ = cache.layers[spec.layer]
    segments, blocks = batch.segments.tolist(), batch.blocks[group]
    # All writes come first, because a segment may read blocks that another fills in this step.
    for row, rows, position, table in segments:
        slots = cache.token_slots(blocks[table:], position, position + rows)
        cache.keep(spec.layer, slots, kv[row : row + rows])
    result, lookahead = torch.zeros_like(q), torch.zeros(len(q), dtype=torch.int32)
    if spec.looks_ahead and len(batch.lookahead):
        lookahead = torch.tensor(batch.lookahead)
    for row, rows, position, table in segments:
        window = spec.window or position + rows
        first = max(0, position - window + 1)
        # Only this sequence's own slots are read: the rest of a block may hold anything.
        seen = cache.recall(spec.layer, cache.token_slots(blocks[table:], first, position + rows))
        # A masked NaN times zero is still NaN. One query at a time has nothing to mask.
        step = TILE_QUERIES if rows > 1 and seen.isfinite().all() else 1
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            tile = slice(row + start, row + stop)
            begin, end = max(0, position + start - window + 1), position + stop + int(lookahead[tile][-1])
            distance = torch.arange(position + start, position + stop)[:, None] - torch.arange(begin, end)
            masked = (distance < -lookahead[tile, None]) | (distance >= window)
            result[tile] = _attend(q[tile], seen[begin - first : end - first], spec, masked, sinks)
    return result


def bidirectional_attention(
    q: Tensor, kv: Tensor, spec: Attention, batch: Batch, sinks: Tensor | None, distance_bias: Tensor | None
) -> Tensor:
    """Each row sees its whole segment, or its window on either side."""
    result = torch.zeros_like(q)
    for row, rows, *_ in batch.segments.tolist():
        window = spec.window or rows
        for start in range(row, row + rows, TILE_QUERIES):
            stop = min(start + TILE_QUERIES, row + rows)
            begin, end = max(row, start - window + 1), min(row + rows, stop + window - 1)
            distance = torch.arange(begin, end) - torch.arange(start, stop)[:, None]
            masked, bias = distance.abs() >= window if spec.window else None, None
            if distance_bias is not None:
                by_head = distance_bias.view(spec.heads, -1)
                bias = by_head[:, by_head.shape[1] // 2 + distance]
            result[start:stop] = _attend(q[start:stop], kv[begin:end], spec, masked, sinks, bias)
    return result


def _attend(
    q: Tensor,
    kv: Tensor,
    spec: Attention,
    masked: Tensor | None,
    sinks: Tensor | None,
    bias: Tensor | None = None,
) -> Tensor:
    groups = torch.unflatten(q, 1, (spec.kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", groups, kv[:, 0]) * spec.scale
    if spec.softcap:
        scores = spec.softcap * torch.tanh(scores / spec.softcap)
    if bias is not None:
        scores += bias.reshape(scores.shape)
    if masked is not None:
        scores.masked_fill_(masked, -torch.inf)
    weights = scores.softmax(-1)
    if sinks is not None:  # the keys' share of the softmax
        weights *= (scores.logsumexp(-1, keepdim=True) - sinks.view(spec.kv_heads, -1, 1, 1)).sigmoid()
    return torch.einsum("hgqk,khd->qhgd", weights, kv[:, 1]).flatten(1, 2)


def causal_conv(x: Tensor, convolution: Tensor, spec: Recurrence, batch: Batch, cache: EagerCache) -> Tensor:
    taps, result = convolution.view(spec.channels, spec.taps), torch.zeros_like(x)
    for rows, latest in _states(batch, cache.states[spec.layer][0]):
        inputs = torch.cat([latest, x[rows.start : rows.stop]])
        latest.copy_(inputs[len(rows) :])
        result[rows.start : rows.stop] = (inputs.unfold(0, spec.taps, 1) * taps).sum(-1)
    return result


def delta_net(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    weights: DeltaWeights,
    spec: Recurrence,
    batch: Batch,
    cache: EagerCache,
) -> Tensor:
    mixed = causal_conv(qkv, cast(Tensor, weights.convolution), spec, batch, cache)
    q, k, v = _heads(functional.silu(mixed), spec)
    decays, strengths = _steps_and_decays(a, weights)[1], b.sigmoid()
    result = torch.zeros_like(v)
    for rows, state in _states(batch, cache.states[spec.layer][1]):
        for row in rows:
            state *= decays[row, :, None, None]
            correction = strengths[row, :, None] * (v[row] - (k[row, :, None] @ state)[:, 0])
            state += k[row, :, :, None] * correction[:, None]
            result[row] = (q[row, :, None] @ state)[:, 0] * spec.key_dim**-0.5
    return result.flatten(1)


def mamba(
    vkq: Tensor, steps: Tensor, weights: MambaWeights, spec: Recurrence, batch: Batch, cache: EagerCache
) -> Tensor:
    mixed = causal_conv(vkq, cast(Tensor, weights.convolution), spec, batch, cache)
    mixed, values = (
        functional.silu(mixed + cast(Tensor, weights.convolution_bias)),
        spec.value_heads * spec.value_dim,
    )
    v = mixed[:, :values].reshape(-1, spec.value_heads, spec.value_dim)
    kq = mixed[:, values:].reshape(-1, 2, spec.key_heads, spec.key_dim)
    k, q = kq.repeat_interleave(spec.value_heads // spec.key_heads, dim=2).unbind(1)
    steps, decays = _steps_and_decays(steps, weights)
    result = v * cast(Tensor, weights.skip)[:, None]
    for rows, state in _states(batch, cache.states[spec.layer][1]):
        for row in rows:
            state *= decays[row, :, None, None]
            state += k[row, :, :, None] * (steps[row, :, None] * v[row])[:, None]
            result[row] += (q[row, :, None] @ state)[:, 0]
    return result.flatten(1)


def _states(batch: Batch, store: Tensor) -> Iterator[tuple[range, Tensor]]:
    """Each segment's rows, and its slot of the store. A segment at position 0 starts from zeros."""
    for (first, rows, position, *_), slot in zip(
        batch.segments.tolist(), batch.state_slots.tolist(), strict=True
    ):
        yield range(first, first + rows), store[slot].zero_() if position == 0 else store[slot]


def _steps_and_decays(raw: Tensor, weights: DeltaWeights) -> tuple[Tensor, Tensor]:
    steps = functional.softplus(raw + cast(Tensor, weights.step_bias))
    return steps, (-cast(Tensor, weights.log_rate).exp() * steps).exp()


def _heads(mixed: Tensor, spec: Recurrence) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, each with a head for each value head."""
    keys = spec.key_heads * spec.key_dim
    qk = mixed[:, : 2 * keys].reshape(-1, 2, spec.key_heads, spec.key_dim)
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + NORM_EPS)
    qk = qk.repeat_interleave(spec.value_heads // spec.key_heads, dim=2)
    return qk[:, 0], qk[:, 1], mixed[:, 2 * keys :].reshape(-1, spec.value_heads, spec.value_dim)
