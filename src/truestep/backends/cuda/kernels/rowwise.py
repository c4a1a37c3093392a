"""Norms, with the residual sum before them, and gated activations."""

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
