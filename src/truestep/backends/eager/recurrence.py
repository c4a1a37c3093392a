"""The gated delta net, a token at a time."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from truestep.backends.batch import Batch
from truestep.backends.cache import Recurrence
from truestep.backends.eager.cache import EagerCache
from truestep.backends.protocol import DeltaWeights

NORM_EPS = 1e-6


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
