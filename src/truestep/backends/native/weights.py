"""Packs weights into the panels that the kernels read; native/data.h describes the layout."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from truestep.backends.formats import Blocks, Bytes, QuantizedRows
from truestep.backends.native import _core
from truestep.backends.quantized import Quantized
from truestep.errors import CheckpointError
from truestep.scores import Floats, Ints

LANES = 16

Allocate = Callable[[int], Bytes]


def round_up(count: int, size: int) -> int:
    return count + -count % size


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    name: str
    outputs: int
    inputs: int
    parts: list[_core.Matrix]  # stacked; several only where formats differ
    memory: list[object]  # what they point to
    panels: "Panels | None" = None  # unless it is a stack

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs


@dataclass(frozen=True, eq=False)
class Panels:
    """All that a kernel needs of one matrix."""

    kernel: str
    shape: tuple[int, int]
    block_inputs: int
    data: Bytes  # [panel][block][bytes]
    half_scales: bool = False
    order: Ints | None = None
    input_scales: Floats | None = None

    def exported(self) -> tuple[list[Any], list[NDArray[Any]]]:
        """As JSON data and buffers."""
        arrays = [self.data, self.order, self.input_scales]
        description = [self.kernel, self.shape, self.block_inputs, self.data.shape, self.half_scales]
        return [*description, [x is not None for x in arrays[1:]]], [x for x in arrays if x is not None]

    @classmethod
    def imported(cls, description: list[Any], buffers: Sequence[Bytes]) -> Self:
        kernel, shape, block_inputs, size, half_scales, (has_order, has_scales) = description
        order = buffers[1].view(np.int32).copy() if has_order else None
        scales = buffers[-1].view(np.float32).copy() if has_scales else None
        return cls(kernel, tuple(shape), block_inputs, buffers[0].reshape(size), half_scales, order, scales)


@dataclass(frozen=True)
class Layout:
    """The blocks in a row of weights."""

    kernel: str
    inputs: int
    narrow_fields: Mapping[int, int] = field(default_factory=dict)  # bytes, by offset; the rest is words


@dataclass(frozen=True)
class Packer:
    machine: _core.Machine
    allocate: Allocate
    rounds_inputs: bool = False

    def floats(
        self, name: str, shape: tuple[int, int], dtype: np.dtype[Any], rows: Iterable[NDArray[Any]]
    ) -> PackedMatrix:
        if self.rounds_inputs:
            pairs = map(_bfloat16_pairs, rows)
            return self.adopt(name, self._pack(shape, Layout("bfloat16 by bfloat16", 2), pairs))
        # Two bfloat16 weights travel as one word.
        layout = (
            Layout(dtype.name, 1, {0: 2}) if dtype == np.float16 else Layout(dtype.name, 4 // dtype.itemsize)
        )
        padding = -shape[1] % LANES

        def blocks(group: NDArray[Any]) -> Bytes:
            values = np.ascontiguousarray(np.pad(group, ((0, 0), (0, padding))) if padding else group, dtype)
            return values.view(np.uint8).reshape(len(group), -1, layout.inputs * dtype.itemsize)

        return self.adopt(name, self._pack(shape, layout, map(blocks, rows)))

    def quantized(self, name: str, shape: tuple[int, int], rows: Iterable[QuantizedRows]) -> PackedMatrix:
        rest = iter(rows)
        first = next(rest)
        groups: Iterable[Any] = chain([first], rest)
        order = None if first.order is None else np.ascontiguousarray(first.order, np.int32)
        if order is not None and not np.array_equal(np.sort(order), np.arange(shape[1])):
            raise CheckpointError(f"the order of the inputs of {name} is not a permutation")
        if isinstance(first, Quantized):
            return self._grouped(name, shape, first, groups, order)
        entry = first.format
        if first.data.shape[1] % entry.bytes or first.inputs != shape[1]:
            raise CheckpointError(f"{name} has {entry.name} blocks that do not fit its {shape[1]} inputs")
        layout = Layout(entry.name, entry.weights, entry.narrow_fields)
        return self.adopt(name, replace(self._pack(shape, layout, map(_file_blocks, groups)), order=order))

    def adopt(self, name: str, panels: Panels) -> PackedMatrix:
        native = _core.Matrix(self.machine, panels.kernel, panels.data, *panels.shape, panels.block_inputs)
        native.set_groups(panels.half_scales, panels.order, panels.input_scales)
        return PackedMatrix(name, *panels.shape, [native], [panels], panels)

    def _grouped(
        self,
        name: str,
        shape: tuple[int, int],
        first: Quantized,
        rows: Iterable[Quantized],
        order: Ints | None,
    ) -> PackedMatrix:
        scales = None if first.input_scales is None else np.ascontiguousarray(first.input_scales, np.float32)
        if first.codes.shape[1] != round_up(shape[1], first.group) or (
            first.group % 32 and first.group != 16
        ):
            raise CheckpointError(f"{name} has groups of {first.group} that do not fit its {shape[1]} inputs")
        if scales is not None and scales.shape != shape[1:]:
            raise CheckpointError(f"{name} needs a scale for each of its {shape[1]} inputs")

        kernel, scale_at = f"int{first.bits}" + (" by 16" if first.group == 16 else ""), 0
        if first.offsets is not None:
            kernel, scale_at = f"{kernel} with offsets", 4
        if first.e4m3:
            kernel = "fp8"
        half_scales = first.scales.dtype == np.float16
        layout = Layout(kernel, first.group, {scale_at: 2} if half_scales else {})
        panels = self._pack(shape, layout, map(_grouped_blocks, rows))
        return self.adopt(name, replace(panels, half_scales=half_scales, order=order, input_scales=scales))

    def _pack(self, shape: tuple[int, int], layout: Layout, groups: Iterable[Bytes]) -> Panels:
        """From consecutive groups of rows, each `[rows, blocks, bytes]`."""
        rest = iter(groups)
        first = next(rest)
        size = (round_up(shape[0], LANES) // LANES, first.shape[1], LANES * first.shape[2])
        panels = vacant = self.allocate(size[0] * size[1] * size[2]).reshape(size)
        waiting = first[:0]
        for group in chain([first], rest):
            rows = np.concatenate([waiting, group]) if len(waiting) else group
            whole = len(rows) // LANES
            _interleave(rows[: whole * LANES], layout, vacant[:whole])
            # A copy, as the reader may reuse its buffer.
            waiting, vacant = rows[whole * LANES :].copy(), vacant[whole:]
        if len(waiting):
            _interleave(np.pad(waiting, ((0, LANES - len(waiting)), (0, 0), (0, 0))), layout, vacant)
        return Panels(layout.kernel, shape, layout.inputs, panels)


def _bfloat16_pairs(rows: NDArray[Any]) -> Bytes:
    bits = np.pad(
        rows.astype(bfloat16, copy=False).view(np.uint16), ((0, 0), (0, -rows.shape[1] % (2 * LANES)))
    )
    bits[bits & 0x7FFF < (127 - 50) << 7] = 0  # below 2**-50; kernels/rounded.cpp says why
    return np.ascontiguousarray(bits).view(np.uint8).reshape(len(bits), -1, 4)


def _file_blocks(rows: Blocks) -> Bytes:
    blocks = np.ascontiguousarray(rows.data).reshape(len(rows), -1, rows.format.bytes)
    if (at := rows.format.fifth_bits_at) is None:
        return blocks
    # Weight 4 * quad + i moves to bit `quad` of byte i, where one shift finds it beside its low bits.
    bits = np.unpackbits(blocks[..., at : at + 4], bitorder="little").reshape(-1, 8, 4)
    blocks = blocks.copy()
    blocks[..., at : at + 4] = np.packbits(bits.swapaxes(1, 2), bitorder="little").reshape(len(rows), -1, 4)
    return blocks


def _grouped_blocks(rows: Quantized) -> Bytes:
    words: NDArray[Any] = np.ascontiguousarray(rows.codes).view(np.uint32)
    if rows.bits == 4:
        nibbles = words & 0x0F0F0F0F ^ 0x08080808  # adds 8 to each code
        words = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    fields = [np.ascontiguousarray(x) for x in (rows.offsets, rows.scales, words) if x is not None]
    return np.concatenate([x.view(np.uint8).reshape(*rows.scales.shape, -1) for x in fields], axis=2)


def _interleave(rows: Bytes, layout: Layout, panels: Bytes) -> None:
    """Writes `[rows, blocks, bytes]` as `[panel][block][field][16]`."""
    narrow, (_, blocks, size) = layout.narrow_fields, rows.shape
    for start, stop in pairwise(sorted({0, size, *narrow, *(at + length for at, length in narrow.items())})):
        unit = narrow.get(start, 4)
        fields = (stop - start) // unit
        source = rows[..., start:stop].view(f"u{unit}").reshape(len(panels), LANES, blocks, fields)
        target = panels[..., LANES * start : LANES * stop].view(f"u{unit}")
        target.reshape(len(panels), blocks, fields, LANES)[:] = source.transpose(0, 2, 3, 1)
