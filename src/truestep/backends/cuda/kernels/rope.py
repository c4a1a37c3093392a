"""Rope, alone or together with writing keys and values to the cache."""

import triton
import triton.language as tl
from torch import Tensor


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
