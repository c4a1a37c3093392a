"""Recurrent layers. A program keeps part of one head's state in registers, and carries it through a segment.

It takes a short segment a row at a time, and a long one in chunks, as products of matrices.
"""

from dataclasses import dataclass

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
WALKED_ROWS = 32  # a longer segment may go in chunks
CHUNK_LEVELS = tl.constexpr(4)  # longer chunks spill registers
CHUNK = tl.constexpr(1 << CHUNK_LEVELS.value)
KEY_PARTS = tl.constexpr(4)  # one for each warp, which could not hold whole keys in its registers
FASTEST_DECAY = tl.constexpr(-80.0)  # a logarithm; nothing is left by then, and sums of these stay precise


@dataclass(frozen=True)
class States:
    """A layer's part of the cache, and the step's segments with their slots in it."""

    latest: Tensor  # the convolution's inputs
    matrices: Tensor
    segments: Tensor
    slots: Tensor
    chunked: bool  # whether long segments go in chunks, whose bits depend on where a segment starts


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
def _softplus(x):
    return tl.where(x > 20, x, tl.log(1 + tl.exp(x)))


@triton.jit(do_not_specialize=["walked"])
def _recur(
    mixed, a, b, out, log_rate, step_bias, skip, states, segments, slots, a_stride, b_stride,
    eps, scale, walked,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """With `b`, a gated delta net. With `skip`, Mamba-2."""
    segment, head = segments + tl.program_id(0) * SEGMENT_WORDS, tl.program_id(1)
    rows = tl.load(segment + ROWS)
    if (rows == 0) | (rows > walked):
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
        step = _softplus(tl.load(a + row * a_stride + head).to(tl.float32) + bias)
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


@triton.jit
def _product(x, y):
    """Three products of TF32 parts are as precise as one in float32, and run on tensor cores."""
    return tl.dot(x, y, input_precision="tf32x3")


@triton.jit
def _over_keys(x, y):
    """A product whose operands come in parts, along their first axis."""
    return tl.sum(_product(x, y), 0)


@triton.jit
def _invert(overlaps):
    """The inverse of the identity plus these entries below the diagonal, by blocks that double in size."""
    later, earlier = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(later == earlier, 1.0, tl.where(later ^ earlier == 1, -overlaps, 0))
    for level in range(1, CHUNK_LEVELS):
        joining = tl.where((later ^ earlier) >> level == 1, overlaps, 0)
        inverse -= _product(_product(inverse, joining), inverse)
    return inverse


@triton.jit
def _load_heads(at, live, eps, UNIT: tl.constexpr):
    values = tl.load(at, live, 0)
    if UNIT:
        values *= tl.rsqrt(tl.sum(tl.sum(values * values, 2), 0) + eps)[None, :, None]
    return values


@triton.jit(do_not_specialize=["walked"])
def _recur_in_chunks(
    mixed, a, b, out, log_rate, step_bias, skip, states, segments, slots, a_stride, b_stride,
    eps, scale, walked,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """As `_recur`. Each row adds `outer(k, update)` to the state, and a chunk's updates are found at once."""
    segment, head = segments + tl.program_id(0) * SEGMENT_WORDS, tl.program_id(1)
    rows = tl.load(segment + ROWS)
    if rows <= walked:
        return
    first = tl.load(segment + ROW).to(tl.int64)
    PART: tl.constexpr = triton.next_power_of_2(KEY_DIM if KEY_DIM > 64 else 64) // KEY_PARTS
    keys = tl.arange(0, KEY_PARTS)[:, None] * PART + tl.arange(0, PART)[None, :]
    columns = tl.program_id(2) * TILE + tl.arange(0, TILE)[None, :]
    held = (keys < KEY_DIM)[:, :, None] & (columns < VALUE_DIM)[None, :, :]
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    stored = states + ((slot * VALUE_HEADS + head) * KEY_DIM + keys)[:, :, None] * VALUE_DIM + columns[None]
    state = tl.load(stored, held & (tl.load(segment + POSITION) > 0), 0)
    rate, bias = tl.exp(tl.load(log_rate + head)), tl.load(step_bias + head)
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    DELTA: tl.constexpr = skip is None  # its columns are q, k, v; Mamba's are v, k, q
    key_at = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + keys[:, None, :]
    value_at = head * VALUE_DIM + columns
    later, earlier = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    for start in range(0, rows, CHUNK):
        row, live = first + start + tl.arange(0, CHUNK), start + tl.arange(0, CHUNK) < rows
        source = mixed + row[:, None] * (2 * KEYS + VALUES)
        has_key = live[None, :, None] & (keys < KEY_DIM)[:, None, :]
        has_value = live[:, None] & (columns < VALUE_DIM)
        step = tl.where(live, _softplus(tl.load(a + row * a_stride + head, live, 0).to(tl.float32) + bias), 0)
        logs = tl.maximum(-rate * step, FASTEST_DECAY, tl.PropagateNan.ALL)
        decay, whole = tl.cumsum(logs, 0), tl.sum(logs)  # logarithms, from the chunk's start
        between = tl.exp(tl.where(later >= earlier, decay[:, None] - decay[None, :], -float("inf")))
        k = _load_heads(source[None] + (KEYS if DELTA else VALUES) + key_at, has_key, eps, DELTA)
        k_turned = tl.trans(k, 0, 2, 1)
        v = tl.load(source + (2 * KEYS if DELTA else 0) + value_at, has_value, 0)
        if DELTA:
            strength = tl.where(live, sigmoid(tl.load(b + row * b_stride + head, live, 0).to(tl.float32)), 0)
            overlaps = tl.where(later > earlier, _over_keys(k, k_turned) * between * strength[:, None], 0)
            errors = (v - tl.exp(decay)[:, None] * _over_keys(k, state)) * strength[:, None]
            updates = _product(_invert(overlaps), errors)
        else:
            updates = v * step[:, None]
        q = _load_heads(source[None] + (0 if DELTA else VALUES + KEYS) + key_at, has_key, eps, DELTA)
        result = tl.exp(decay)[:, None] * _over_keys(q, state)
        result += _product(_over_keys(q, k_turned) * between, updates)
        if DELTA:
            result *= scale
        else:
            result += tl.load(skip + head) * v
        tl.store(out + row[:, None] * VALUES + value_at, result, has_value)
        lasting = (updates * tl.exp(whole - decay)[:, None])[None].broadcast_to(KEY_PARTS, CHUNK, TILE)
        state = state * tl.exp(whole) + _product(k_turned, lasting)
    tl.store(stored, state, held)


def causal_conv(
    x: Tensor,
    taps: object,
    spec: Recurrence,
    states: States,
    bias: object = None,
    for_recurrence: bool = False,
) -> Tensor:
    """For a recurrence, the result has passed through SiLU, and is in float32."""
    out = x.new_empty(x.shape, dtype=torch.float32 if for_recurrence else x.dtype)
    _convolve[len(states.segments), triton.cdiv(spec.channels, CONVOLUTION_CHANNELS)](
        x, out, taps, bias, states.latest, states.segments, states.slots, x.stride(0), for_recurrence,
        spec.channels, spec.taps, CONVOLUTION_ROWS, CONVOLUTION_CHANNELS,
    )  # fmt: skip
    return out


def delta_net(
    qkv: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, spec: Recurrence, states: States
) -> Tensor:
    mixed = causal_conv(qkv, weights.convolution, spec, states, for_recurrence=True)
    return _carry(mixed, a, b, weights, None, spec, states)


def mamba(vkq: Tensor, steps: Tensor, weights: MambaWeights, spec: Recurrence, states: States) -> Tensor:
    mixed = causal_conv(vkq, weights.convolution, spec, states, weights.convolution_bias, for_recurrence=True)
    return _carry(mixed, steps, None, weights, weights.skip, spec, states)


def _carry(
    mixed: Tensor, a: Tensor, b: Tensor | None, weights: DeltaWeights, skip: object, spec: Recurrence,
    states: States,
) -> Tensor:  # fmt: skip
    out = a.new_empty(len(a), spec.value_heads * spec.value_dim)
    grid = len(states.segments), spec.value_heads, triton.cdiv(spec.value_dim, STATE_COLUMNS)
    arguments = (
        mixed, a, b, out, weights.log_rate, weights.step_bias, skip, states.matrices, states.segments,
        states.slots, a.stride(0), 0 if b is None else b.stride(0), NORM_EPS, spec.key_dim**-0.5,
        WALKED_ROWS if states.chunked else len(a),
        spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, STATE_COLUMNS,
    )  # fmt: skip
    _recur[grid](*arguments)
    if states.chunked:
        _recur_in_chunks[grid](*arguments, num_stages=1, maxnreg=255)
    return out
