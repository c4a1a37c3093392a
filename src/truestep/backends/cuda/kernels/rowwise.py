"""Norms with the residual sum before them, gated activations, and rope with the write to the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from truestep.backends.protocol import Activation

ACTIVATION_TILE = 1024


@triton.jit
def _norm(
    x, residual, total, out, weight, bias, x_stride, residual_stride, eps,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    at, live = groups * WIDTH + columns, (groups < GROUPS) & (columns < WIDTH)
    values = tl.load(x + row * x_stride + at, live, 0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * residual_stride + at, live, 0).to(tl.float32)
        rounded = values.to(total.dtype.element_ty)
        tl.store(total + row * (GROUPS * WIDTH) + at, rounded, live)
        values = rounded.to(tl.float32)
    if bias is not None:
        values = tl.where(live, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    values *= tl.load(weight + columns, columns < WIDTH, 0)
    if bias is not None:
        values += tl.load(bias + columns, columns < WIDTH, 0)
    tl.store(out + row * (GROUPS * WIDTH) + at, values, live)


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """`x + residual`, and its norm over groups of `len(weight)` columns: layer norm with a bias, else RMS."""
    rows, width = x.shape
    out = x.new_empty(rows, width)
    total = x if residual is None else torch.empty_like(out)
    _norm[(rows,)](
        x, residual, total, out, weight, bias, x.stride(0), 0 if residual is None else residual.stride(0),
        float(eps), width // len(weight), len(weight),
        num_warps=min(max(triton.next_power_of_2(width) // 512, 1), 16),
    )  # fmt: skip
    return total, out


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def _activate(x, times, out, width, x_stride, times_stride, FUNCTION: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    live = columns < width
    values = tl.load(x + row * x_stride + columns, live, 0).to(tl.float32)
    if FUNCTION == "silu":
        values *= sigmoid(values)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        values *= sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    elif FUNCTION == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif FUNCTION == "relu":
        values = tl.where(values < 0, 0, values)  # keeps a NaN
    else:
        tl.static_assert(FUNCTION == "sigmoid")
        values = sigmoid(values)
    if times is not None:
        values *= tl.load(times + row * times_stride + columns, live, 0).to(tl.float32)
    tl.store(out + row * width + columns, values, live)


def activate(x: Tensor, function: Activation, times: Tensor | None) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    _activate[rows, triton.cdiv(width, ACTIVATION_TILE)](
        x, times, out, width, x.stride(0), 0 if times is None else times.stride(0), function, ACTIVATION_TILE
    )
    return out


@triton.jit
def _turn(source, target, angles, HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr):
    """Copy one row's heads, turning the first pairs of each."""
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    if PAIRS > 0:
        pairs = tl.arange(0, triton.next_power_of_2(PAIRS))[None, :]
        at, live = heads * DIM + pairs, (heads < HEADS) & (pairs < PAIRS)
        cos = tl.load(angles + pairs, pairs < PAIRS, 0)
        sin = tl.load(angles + PAIRS + pairs, pairs < PAIRS, 0)
        first = tl.load(source + at, live, 0).to(tl.float32)
        second = tl.load(source + PAIRS + at, live, 0).to(tl.float32)
        tl.store(target + at, first * cos - second * sin, live)
        tl.store(target + PAIRS + at, second * cos + first * sin, live)
    if DIM > 2 * PAIRS:
        rest = 2 * PAIRS + tl.arange(0, triton.next_power_of_2(DIM - 2 * PAIRS))[None, :]
        at, live = heads * DIM + rest, (heads < HEADS) & (rest < DIM)
        tl.store(target + at, tl.load(source + at, live, 0).to(tl.float32), live)


@triton.jit
def _rope(x, out, angles, stride, HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    _turn(x + row * stride, out + row * (HEADS * DIM), angles + row * (2 * PAIRS), HEADS, DIM, PAIRS)


def rope(x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
    out = x.new_empty(x.shape)
    heads, pairs = x.shape[1] // head_dim, angles.shape[1] // 2
    _rope[(len(x),)](x, out, angles.contiguous(), x.stride(0), heads, head_dim, pairs)
    return out


@triton.jit
def _rope_and_cache(
    q, k, v, out, angles, cache, slots, q_stride, k_stride, v_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if PAIRS > 0:
        angles += row * (2 * PAIRS)
        _turn(q + row * q_stride, out + row * (HEADS * DIM), angles, HEADS, DIM, PAIRS)
    cache += tl.load(slots + row).to(tl.int64) * (2 * KV_HEADS * DIM)
    _turn(k + row * k_stride, cache, angles, KV_HEADS, DIM, PAIRS)
    _turn(v + row * v_stride, cache + KV_HEADS * DIM, angles, KV_HEADS, DIM, 0)


def rope_and_cache(
    q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None, cache: Tensor, slots: Tensor
) -> Tensor:
    """Turn q and k, write k and v to each row's slot of `[slots, 2, kv_heads, head_dim]`, and return q."""
    _, _, kv_heads, head_dim = cache.shape
    out, pairs = q, 0
    if angles is not None:
        out, pairs, angles = q.new_empty(q.shape), angles.shape[1] // 2, angles.contiguous()
    _rope_and_cache[(len(q),)](
        q, k, v, out, angles, cache, slots, q.stride(0), k.stride(0), v.stride(0),
        q.shape[1] // head_dim, kv_heads, head_dim, pairs,
    )  # fmt: skip
    return out
