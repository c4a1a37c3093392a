"""Recurrent layers. A program keeps part of one head's state in registers, and walks a segment's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from truestep.backends.batch import SEGMENT
from truestep.backends.cache import Recurrence
from truestep.backends.cuda.kernels.readout import word_of
from truestep.backends.cuda.kernels.rowwise import sigmoid
from truestep.backends.eager.mixers import NORM_EPS
from truestep.backends.protocol import DeltaWeights, MambaWeights

ROW, ROWS, POSITION = (word_of(SEGMENT, name) for name in ("row", "rows", "position"))
SEGMENT_WORDS = tl.constexpr(SEGMENT.itemsize // 4)
CONVOLUTION_ROWS, CONVOLUTION_CHANNELS, STATE_COLUMNS = 16, 128, 32


@triton.jit
def _inputs(qkv, latest, at, live, resumed, stride, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    """Rows of a segment. Those before its first are in its state."""
    own = tl.load(qkv + at.to(tl.int64) * stride, live & (at >= 0), 0).to(tl.float32)
    return own + tl.load(latest + (at + (TAPS - 1)) * CHANNELS, live & (at < 0) & resumed, 0)


@triton.jit
def _convolve(
    qkv, mixed, taps, bias, latest, segments, slots, stride, SILU: tl.constexpr,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    segment = segments + tl.program_id(0) * SEGMENT_WORDS
    rows = tl.load(segment + ROWS)
    if rows == 0:
        return
    row, resumed = tl.load(segment + ROW).to(tl.int64), tl.load(segment + POSITION) > 0
    channels = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    present = channels < CHANNELS
    source = qkv + row * stride + channels
    kept = latest + tl.load(slots + tl.program_id(0)).to(tl.int64) * ((TAPS - 1) * CHANNELS) + channels
    for start in range(0, rows, TILE_ROWS):
        at = start + tl.arange(0, TILE_ROWS)[:, None]
        live = present & (at < rows)
        total = tl.full((TILE_ROWS, TILE), 0, tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = _inputs(source, kept, at + (tap + 1 - TAPS), live, resumed, stride, CHANNELS, TAPS)
            total += inputs * tl.load(taps + channels * TAPS + tap, present, 0)
        if bias is not None:
            total += tl.load(bias + channels, present, 0)
        if SILU:
            total *= sigmoid(total)
        tl.store(mixed + (row + at) * CHANNELS + channels, total, live)
    places = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
    keeping = present & (places < TAPS - 1)
    newest = _inputs(source, kept, rows - (TAPS - 1) + places, keeping, resumed, stride, CHANNELS, TAPS)
    tl.debug_barrier()  # every thread has read the old state
    tl.store(kept + places * CHANNELS, newest, keeping)


@triton.jit
def _unit(at, live, eps):
    values = tl.load(at, live, 0)
    return values * tl.rsqrt(tl.sum(values * values) + eps)


@triton.jit
def _recur(
    mixed, a, b, out, log_rate, step_bias, skip, states, segments, slots, a_stride, b_stride, eps, scale,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """With `b`, a gated delta net. With `skip`, Mamba-2."""
    segment, head = segments + tl.program_id(0) * SEGMENT_WORDS, tl.program_id(1)
    rows = tl.load(segment + ROWS)
    if rows == 0:
        return
    first = tl.load(segment + ROW).to(tl.int64)
    keys = tl.arange(0, triton.next_power_of_2(KEY_DIM))
    columns = tl.program_id(2) * TILE + tl.arange(0, TILE)
    held = (keys < KEY_DIM)[:, None] & (columns < VALUE_DIM)[None, :]
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    stored = states + ((slot * VALUE_HEADS + head) * KEY_DIM + keys[:, None]) * VALUE_DIM + columns[None, :]
    state = tl.load(stored, held & (tl.load(segment + POSITION) > 0), 0)
    rate, bias = tl.exp(tl.load(log_rate + head)), tl.load(step_bias + head)
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    key_at = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + keys
    value_at = head * VALUE_DIM + columns
    for offset in range(rows):
        row = first + offset
        source = mixed + row * (2 * KEYS + VALUE_HEADS * VALUE_DIM)
        step = tl.load(a + row * a_stride + head).to(tl.float32) + bias
        step = tl.where(step > 20, step, tl.log(1 + tl.exp(step)))
        state *= tl.exp(-rate * step)
        if skip is None:
            q = _unit(source + key_at, keys < KEY_DIM, eps)[:, None]
            k = _unit(source + KEYS + key_at, keys < KEY_DIM, eps)[:, None]
            v = tl.load(source + 2 * KEYS + value_at, columns < VALUE_DIM, 0)
            strength = sigmoid(tl.load(b + row * b_stride + head).to(tl.float32))
            state += k * (strength * (v - tl.sum(k * state, 0)))[None, :]
            result = tl.sum(q * state, 0) * scale
        else:
            v = tl.load(source + value_at, columns < VALUE_DIM, 0)
            k = tl.load(source + VALUE_HEADS * VALUE_DIM + key_at, keys < KEY_DIM, 0)[:, None]
            q = tl.load(source + VALUE_HEADS * VALUE_DIM + KEYS + key_at, keys < KEY_DIM, 0)[:, None]
            state += k * (step * v)[None, :]
            result = tl.sum(q * state, 0) + tl.load(skip + head) * v
        tl.store(out + row * (VALUE_HEADS * VALUE_DIM) + value_at, result, columns < VALUE_DIM)
    tl.store(stored, state, held)


def causal_conv(
    x: Tensor, taps: object, spec: Recurrence, latest: Tensor, segments: Tensor, slots: Tensor,
    bias: object = None, for_recurrence: bool = False,
) -> Tensor:  # fmt: skip
    """For a recurrence, the result has passed through SiLU, and is in float32."""
    out = x.new_empty(x.shape, dtype=torch.float32 if for_recurrence else x.dtype)
    _convolve[len(segments), triton.cdiv(spec.channels, CONVOLUTION_CHANNELS)](
        x, out, taps, bias, latest, segments, slots, x.stride(0), for_recurrence,
        spec.channels, spec.taps, CONVOLUTION_ROWS, CONVOLUTION_CHANNELS,
    )  # fmt: skip
    return out


def delta_net(
    qkv: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, spec: Recurrence,
    stores: list[Tensor], segments: Tensor, slots: Tensor,
) -> Tensor:  # fmt: skip
    mixed = causal_conv(qkv, weights.convolution, spec, stores[0], segments, slots, for_recurrence=True)
    return _carry(mixed, a, b, weights, None, spec, stores[1], segments, slots)


def mamba(
    vkq: Tensor, steps: Tensor, weights: MambaWeights, spec: Recurrence,
    stores: list[Tensor], segments: Tensor, slots: Tensor,
) -> Tensor:  # fmt: skip
    taps, bias = weights.convolution, weights.convolution_bias
    mixed = causal_conv(vkq, taps, spec, stores[0], segments, slots, bias, for_recurrence=True)
    return _carry(mixed, steps, None, weights, weights.skip, spec, stores[1], segments, slots)


def _carry(
    mixed: Tensor, a: Tensor, b: Tensor | None, weights: DeltaWeights, skip: object, spec: Recurrence,
    states: Tensor, segments: Tensor, slots: Tensor,
) -> Tensor:  # fmt: skip
    out = a.new_empty(len(a), spec.value_heads * spec.value_dim)
    _recur[len(segments), spec.value_heads, triton.cdiv(spec.value_dim, STATE_COLUMNS)](
        mixed, a, b, out, weights.log_rate, weights.step_bias, skip, states, segments, slots,
        a.stride(0), 0 if b is None else b.stride(0), NORM_EPS, spec.key_dim**-0.5,
        spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, STATE_COLUMNS,
    )  # fmt: skip
    return out
