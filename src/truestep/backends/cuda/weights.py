"""Weights on the device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.backends.cuda.device import Gpu
from truestep.backends.cuda.kernels.linear import Stored, linear
from truestep.backends.eager.weights import torch_dtype
from truestep.backends.quantized import Quantized


@dataclass(frozen=True, eq=False)
class CudaMatrix:
    name: str
    parts: Sequence[Stored]  # runs of outputs

    @property
    def shape(self) -> tuple[int, int]:
        return sum(len(part.values) for part in self.parts), self.parts[0].inputs


def dense(
    name: str, shape: tuple[int, int], groups: Iterable[NDArray[Any]], dtype: torch.dtype, gpu: Gpu
) -> Stored:
    values = torch.empty(shape, dtype=dtype, device=gpu.device)
    filled = 0
    for rows in groups:
        # Staged, because a plain copy would wait for the steps in flight, thousands of times in an update.
        staged = gpu.staging(-(-rows.nbytes // 4))
        staged.numpy().view(rows.dtype)[: rows.size] = rows.ravel()
        uploaded = gpu.upload(staged).view(torch_dtype(rows.dtype))[: rows.size]
        values[filled : filled + len(rows)] = uploaded.view(rows.shape)
        filled += len(rows)
    if filled != shape[0]:
        raise ValueError(f"{name} has {shape[0]} rows, but {filled} arrived")
    return Stored(values, shape[1])


def quantized(rows: Quantized, inputs: int, device: torch.device) -> Stored:
    codes: NDArray[Any] = rows.codes.view(np.uint8) if rows.e4m3 else rows.codes
    if rows.bits == 4:
        raised = (codes + 8).astype(np.uint8)
        codes = raised[:, 0::2] | raised[:, 1::2] << 4
    factors = rows.input_scales
    if factors is not None and rows.order is not None:
        factors = factors[rows.order]
    values, scales, offsets, order, column_scales = (
        None if array is None else torch.tensor(np.ascontiguousarray(array), device=device)
        for array in (codes, rows.scales, rows.offsets, rows.order, factors)
    )
    assert values is not None
    return Stored(values, inputs, rows.bits, rows.group, scales, offsets, order, column_scales)


def multiply(
    x: Tensor, parts: Sequence[Stored], batch_invariant: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """`x @ parts.T`. cuBLAS picks its order of summing by the shapes, so it is not batch-invariant."""
    dtype = dtype or x.dtype
    if len(parts) == 1 and not parts[0].bits and not batch_invariant:
        weights = parts[0].values.T
        if x.is_cuda and dtype != x.dtype:  # only a GPU can leave the sums unrounded
            return torch.mm(x, weights, out_dtype=dtype)
        return torch.mm(x, weights).to(dtype)
    widths = [len(part.values) for part in parts]
    out = x.new_empty(len(x), sum(widths), dtype=dtype)
    for part, columns in zip(parts, out.split(widths, dim=1), strict=True):  # type: ignore[no-untyped-call]
        linear(x, part, columns, batch_invariant)
    return out
