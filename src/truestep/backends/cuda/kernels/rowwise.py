"""Norms with the residual sum before them, gated activations, and rope with the write to the cache."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from truestep.backends.cache import SMALLEST_SCALE
from truestep.backends.protocol import Activation

ACTIVATION_TILE = 1024
LEAST_SCALE = tl.constexpr(SMALLEST_SCALE)
WHOLE = tl.constexpr(1.5 * 2**23)  # adding it rounds a float32 to a whole number, ties to even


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
def activated(values, FUNCTION: tl.constexpr):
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
    return values


@triton.jit
def _activate(x, times, out, width, x_stride, times_stride, FUNCTION: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    live = columns < width
    values = activated(tl.load(x + row * x_stride + columns, live, 0).to(tl.float32), FUNCTION)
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
def _turned(source, angles, norm, eps, HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr):
    """One row's heads, after any RMS norm, with the first pairs of each turned. Also their places."""
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    at, live = heads * DIM + dims, (heads < HEADS) & (dims < DIM)
    values = tl.load(source + at, live, 0).to(tl.float32)
    if norm is not None:
        factors = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps)
        values *= factors * tl.load(norm + dims, dims < DIM, 0)
    if PAIRS > 0:
        turns, shift = dims < 2 * PAIRS, tl.where(dims < PAIRS, PAIRS, -PAIRS)
        partners = tl.load(source + at + shift, live & turns, 0).to(tl.float32)
        if norm is not None:
            partners *= factors * tl.load(norm + dims + shift, turns, 0)
        cos = tl.load(angles + dims % PAIRS, turns, 1)
        sin = tl.load(angles + PAIRS + dims % PAIRS, turns, 0)
        values = values * cos + partners * tl.where(dims < PAIRS, -sin, sin)
    return values, at, live


@triton.jit
def _rope(x, out, angles, stride, HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    values, at, live = _turned(x + row * stride, angles + row * (2 * PAIRS), None, 0, HEADS, DIM, PAIRS)
    tl.store(out + row * (HEADS * DIM) + at, values, live)


def rope(x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
    out = x.new_empty(x.shape)
    heads, pairs = x.shape[1] // head_dim, angles.shape[1] // 2
    _rope[(len(x),)](
        x, out, angles.contiguous(), x.stride(0), heads, head_dim, pairs, num_warps=_warps(heads, head_dim)
    )
    return out


def _warps(heads: int, head_dim: int) -> int:
    return min(max(triton.next_power_of_2(heads) * triton.next_power_of_2(head_dim) // 512, 1), 16)


@dataclass(frozen=True)
class HeadNorms:
    """RMS norms of each head of the queries and the keys."""

    q: Tensor
    k: Tensor
    eps: float


@triton.jit
def _keep(values, at, live, cache, scales, first, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Write a token's keys, or its values, from this head of the whole cache on."""
    if scales is not None:
        # A maximum ignores a NaN, which must reach the scale to be noticed.
        largest = tl.max(tl.abs(values), 1) + tl.sum(values * 0, 1)
        scale = tl.maximum(tl.div_rn(largest, 127.0), LEAST_SCALE, tl.PropagateNan.ALL)
        heads = tl.arange(0, triton.next_power_of_2(HEADS))
        tl.store(scales + first + heads, scale, heads < HEADS)
        values = tl.div_rn(values, scale[:, None]) + WHOLE - WHOLE
    tl.store(cache + first * DIM + at, values, live)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _rope_and_cache(
    q, k, v, out, angles, q_norm, k_norm, eps, cache, scales, slots, q_stride, k_stride, v_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if PAIRS > 0:
        angles += row * (2 * PAIRS)
    if out is not None:
        queries, places, wanted = _turned(q + row * q_stride, angles, q_norm, eps, HEADS, DIM, PAIRS)
        tl.store(out + row * (HEADS * DIM) + places, queries, wanted)
    first = tl.load(slots + row).to(tl.int64) * (2 * KV_HEADS)
    keys, at, live = _turned(k + row * k_stride, angles, k_norm, eps, KV_HEADS, DIM, PAIRS)
    values = tl.load(v + row * v_stride + at, live, 0).to(tl.float32)
    _keep(keys, at, live, cache, scales, first, KV_HEADS, DIM)
    _keep(values, at, live, cache, scales, first + KV_HEADS, KV_HEADS, DIM)


def rope_and_cache(
    q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None, norms: HeadNorms | None,
    cache: Tensor, scales: Tensor | None, slots: Tensor,
) -> Tensor:  # fmt: skip
    """Normalise and turn q and k, write k and v to each row's slot of the cache, and return q.

    The cache is `[slots, 2, kv_heads, head_dim]`. In int8, it has a scale for each head.
    """
    _, _, kv_heads, head_dim = cache.shape
    out, pairs, heads = None, 0, q.shape[1] // head_dim
    if angles is not None:
        pairs, angles = angles.shape[1] // 2, angles.contiguous()
    if pairs or norms:
        out = q.new_empty(q.shape)
    _rope_and_cache[(len(q),)](
        q, k, v, out, angles, *((norms.q, norms.k, float(norms.eps)) if norms else (None, None, 0.0)),
        cache, scales, slots, q.stride(0), k.stride(0), v.stride(0), heads, kv_heads, head_dim, pairs,
        num_warps=_warps(kv_heads if out is None else heads, head_dim),
    )  # fmt: skip
    return q if out is None else out
