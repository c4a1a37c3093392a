"""Attention, over the paged cache or within a segment."""

import torch
from torch import Tensor

from truestep.backends.batch import Batch
from truestep.backends.cache import Attention
from truestep.backends.eager.cache import EagerCache

TILE_QUERIES = 128  # so that a long prompt never holds queries × keys scores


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
