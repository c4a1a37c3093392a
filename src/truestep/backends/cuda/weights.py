"""Weights on the device, and which kernel or library multiplies by them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from ml_dtypes import bfloat16
from numpy.typing import NDArray
from torch import Tensor

from truestep.backends.cuda.device import Gpu
from truestep.backends.cuda.kernels import codes, linear
from truestep.backends.cuda.kernels.codes import Stored, pack_nibbles
from truestep.backends.cuda.kernels.experts import Bank
from truestep.backends.eager.weights import torch_dtype
from truestep.backends.formats import FP4_FORMATS, Blocks, QuantizedRows, fp4_runs, widen
from truestep.backends.quantized import Quantized

PACKED_ROWS = 256  # beyond these, a product gains more from cuBLAS than widening the weights costs
FP8_CAPABILITY = (8, 9)


@dataclass(frozen=True, eq=False)
class CudaMatrix:
    name: str
    parts: list[Stored]  # runs of outputs
    # Of the matrices that are kept together with this as their first, by their names.
    banks: dict[tuple[str, ...], list[Bank]] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.outputs for part in self.parts), self.parts[0].inputs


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
    if isinstance(rows, Blocks) and rows.format.name in FP4_FORMATS:
        form, arrays = _four_bit_floats(rows, inputs)
    else:
        form, arrays = _groups_of_codes(widen(rows), inputs)
    tensors: dict[str, Any] = {
        name: _upload(array, device) for name, array in arrays.items() if array is not None
    }
    return [Stored(inputs=inputs, **form, **tensors)]


Layout = tuple[dict[str, Any], dict[str, NDArray[Any] | None]]  # the settings of a `Stored`, and its tensors


def _upload(array: NDArray[Any], device: torch.device) -> Tensor:
    if array.dtype == bfloat16:  # PyTorch and numpy share no such type
        return _upload(array.view(np.int16), device).view(torch.bfloat16)
    return torch.tensor(np.ascontiguousarray(array), device=device)


def _four_bit_floats(rows: Blocks, inputs: int) -> Layout:
    runs = list(fp4_runs(rows))
    nibbles, scales = (np.concatenate(each) for each in list(zip(*runs, strict=True))[:2])
    group, factors = inputs // scales.shape[1], None
    if runs[0][2] is not None:
        scales = scales.view(np.int8)
        factors = np.concatenate([np.full(len(run), factor, np.float32) for run, _, factor in runs])
    arrays = {"values": pack_nibbles(nibbles, inputs, group), "scales": scales.T, "row_scales": factors}
    return {"bits": 4, "group": group, "floats": True}, arrays | {"order": rows.order}


def _groups_of_codes(rows: Quantized, inputs: int) -> Layout:
    form = {"bits": rows.bits, "group": rows.group, "floats": rows.e4m3}
    arrays: dict[str, NDArray[Any] | None] = {
        "values": rows.codes,
        "scales": rows.scales.T,
        "order": rows.order,
    }
    if rows.offsets is not None:
        arrays["offsets"] = rows.offsets.T
    if rows.bits == 4:
        arrays["values"] = pack_nibbles((rows.codes + 8).view(np.uint8), inputs, rows.group)
        if (zeros := _zero_points(rows)) is not None:
            arrays["offsets"] = zeros.T
        if rows.scales.itemsize == 4 and np.array_equal(rows.scales.astype(bfloat16), rows.scales):
            arrays["scales"] = rows.scales.astype(bfloat16).T
    elif rows.e4m3:
        arrays["values"] = rows.codes.view(np.uint8)
    if rows.input_scales is not None:
        by_column = rows.input_scales if rows.order is None else rows.input_scales[rows.order]
        largest = np.ldexp(np.float32(1), np.frexp(np.abs(by_column).max())[1])  # a power of two is exact
        arrays |= {
            "column_scales": by_column / largest,
            "row_scales": np.full(len(rows), largest, np.float32),
        }
    elif rows.e4m3 and rows.offsets is None and (rows.scales == rows.scales[:, :1]).all():
        arrays |= {"scales": None, "row_scales": rows.scales[:, 0].astype(np.float32)}
    return form, arrays


def _zero_points(rows: Quantized) -> NDArray[np.uint8] | None:
    """The raised code that means zero in each group, if that is all the offsets say. It takes one byte."""
    if rows.offsets is None:
        return None
    scales = rows.scales.astype(np.float32)
    with np.errstate(all="ignore"):
        zeros = np.nan_to_num(np.rint(-rows.offsets / scales)).clip(-8, 8)
        exact = np.array_equal(-zeros * scales, rows.offsets)
    return (zeros + 8).astype(np.uint8) if exact else None


def banks(matrices: Sequence[CudaMatrix]) -> list[Bank]:
    """Moves the matrices into one tensor, the first time. There is one bank, unless formats are mixed.

    Thousands of separate experts would lose a tenth of their memory to the allocator's rounding.
    """
    names = tuple(matrix.name for matrix in matrices)
    if names not in matrices[0].banks:
        matrices[0].banks[names] = [
            _move_into_bank(matrices, first_output, members)
            for (first_output, _), members in _alike_parts(matrices).items()
        ]
    return matrices[0].banks[names]


def _alike_parts(matrices: Sequence[CudaMatrix]) -> dict[tuple[int, object], dict[int, int]]:
    """By first output and format: the index of each matrix that has such a part, and of that part."""
    alike: dict[tuple[int, object], dict[int, int]] = defaultdict(dict)
    for member, matrix in enumerate(matrices):
        first_output = 0
        for index, part in enumerate(matrix.parts):
            kinds = [(name, each.dtype, each.shape) for name, each in part.tensors.items()]
            alike[first_output, (part.bits, part.group, part.floats, *kinds)][member] = index
            first_output += part.outputs
    return alike


def _move_into_bank(matrices: Sequence[CudaMatrix], first_output: int, members: dict[int, int]) -> Bank:
    parts = [matrices[member].parts[index] for member, index in members.items()]
    tensors = {name: torch.stack([getattr(part, name) for part in parts]) for name in parts[0].tensors}
    stack, places = parts[0].with_tensors(tensors), [-1] * len(matrices)
    for place, (member, index) in enumerate(members.items()):
        matrices[member].parts[index] = stack.with_tensors({name: x[place] for name, x in tensors.items()})
        places[member] = place
    if len(members) == len(matrices):
        return Bank(first_output, stack, None)
    return Bank(first_output, stack, torch.tensor(places, dtype=torch.int32, device=stack.values.device))


def multiply(
    x: Tensor,
    parts: Sequence[Stored],
    counters: Tensor,
    batch_invariant: bool,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ parts.T`. cuBLAS picks its order of summing by the shapes, so it is not batch-invariant."""
    dtype = dtype or x.dtype
    products = [None if batch_invariant else _by_cublas(x, part, dtype) for part in parts]
    if len(parts) == 1 and products[0] is not None:
        return products[0]
    widths = [part.outputs for part in parts]
    out = x.new_empty(len(x), sum(widths), dtype=dtype)
    for part, product, columns in zip(parts, products, torch.split(out, widths, dim=1), strict=True):
        if product is None:
            linear.linear(x, part, columns, counters, batch_invariant)
        else:
            columns.copy_(product)
    return out


@cache
def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= FP8_CAPABILITY


def _by_cublas(x: Tensor, part: Stored, dtype: torch.dtype) -> Tensor | None:
    """None where our own kernel is the faster."""
    weights = part.values
    if part.bits:
        if len(x) > linear.FEW_ROWS and _suits_scaled_mm(part, dtype) and has_fp8(x.device):
            assert part.row_scales is not None
            rounded, scales = linear.round_to_fp8(x)
            return torch._scaled_mm(
                rounded, weights.view(rounded.dtype).T, scales, part.row_scales[None], out_dtype=dtype
            )
        if len(x) <= PACKED_ROWS:
            return None
        weights = x.new_empty(part.outputs, part.inputs)
        codes.widen(part, weights)
    if x.is_cuda and dtype != x.dtype:  # only a GPU can leave the sums unrounded
        return torch.mm(x, weights.T, out_dtype=dtype)
    return torch.mm(x, weights.T).to(dtype)


def _suits_scaled_mm(part: Stored, dtype: torch.dtype) -> bool:
    """FP8 with one scale for each output, which PyTorch multiplies only into bfloat16, and in whole tiles."""
    by_output = part.bits == 8 and part.floats and part.scales is None and part.order is None
    return (
        by_output
        and dtype == torch.bfloat16
        and part.outputs % 16 == 0
        and part.inputs == part.values.shape[1]
    )
