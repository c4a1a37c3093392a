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
from truestep.backends.formats import FP4_FORMATS, Blocks, QuantizedRows, fp4_runs, widen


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


def quantized(rows: QuantizedRows, inputs: int, device: torch.device) -> list[Stored]:
    def upload(array: NDArray[Any] | None) -> Any:
        return None if array is None else torch.tensor(np.ascontiguousarray(array), device=device)

    if isinstance(rows, Blocks) and rows.format.name in FP4_FORMATS:
        parts = []
        for codes, scales, factor in fp4_runs(rows):
            values, group = (codes[:, 0::2] | codes[:, 1::2] << 4).view(np.int8), inputs // scales.shape[1]
            factors = None if factor is None else np.full(inputs, factor, np.float32)
            scales = scales if factor is None else scales.view(np.int8)
            parts.append(
                Stored(
                    upload(values),
                    inputs,
                    4,
                    group,
                    upload(scales),
                    None,
                    upload(rows.order),
                    upload(factors),
                )
            )
        return parts
    rows = widen(rows)
    packed: NDArray[Any] = rows.codes.view(np.uint8) if rows.e4m3 else rows.codes
    if rows.bits == 4:
        raised = (packed + 8).astype(np.uint8)
        packed = raised[:, 0::2] | raised[:, 1::2] << 4
    by_column = rows.input_scales
    if by_column is not None and rows.order is not None:
        by_column = by_column[rows.order]
    others = map(upload, (rows.scales, rows.offsets, rows.order, by_column))
    return [Stored(upload(packed), inputs, rows.bits, rows.group, *others)]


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
