"""Packs weights into the panels that the kernels read; native/data.h describes the layouts."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from truestep.errors import CheckpointError
from truestep.ops.native import _core
from truestep.ops.quantized import Quantized
from truestep.scores import Floats

LANES = 16
STRIP = 2 * LANES

Bytes = NDArray[np.uint8]
Allocate = Callable[[int], Bytes]
Group = TypeVar("Group", NDArray[Any], Quantized)


def round_up(count: int, size: int) -> int:
    return count + -count % size


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    name: str
    outputs: int
    inputs: int
    parts: list[_core.Matrix]  # stacked; several only where formats differ
    memory: list[object]  # what they point to


def pack_matrix(
    name: str, shape: tuple[int, int], dtype: np.dtype[Any], rows: Iterable[NDArray[Any]], allocate: Allocate
) -> PackedMatrix:
    outputs, inputs = shape
    padding = -inputs % LANES
    panels = _allocate_panels(outputs, LANES * (inputs + padding) * dtype.itemsize, allocate)
    word = np.uint16 if dtype == np.float16 else np.uint32  # two bfloat16 weights travel as one
    for target, group in _by_panels(panels, rows, np.concatenate):
        values = np.pad(group, ((0, 0), (0, padding))) if padding else group
        _interleave(np.ascontiguousarray(values, dtype).view(word), target)
    return PackedMatrix(
        name, outputs, inputs, [_core.Matrix(panels, _core.Format[dtype.name], *shape)], [panels]
    )


def pack_quantized(
    name: str, shape: tuple[int, int], rows: Iterable[Quantized], allocate: Allocate
) -> PackedMatrix:
    rest = iter(rows)
    first = next(rest)
    groups = -(-shape[1] // first.group)
    order = None if first.order is None else np.ascontiguousarray(first.order, np.int32)
    if first.codes.shape[1] != groups * first.group or (first.group % 32 and first.group != 16):
        raise CheckpointError(f"{name} has groups of {first.group} that do not fit its {shape[1]} inputs")
    if order is not None and not np.array_equal(np.sort(order), np.arange(shape[1])):
        raise CheckpointError(f"the order of the inputs of {name} is not a permutation")

    scale_bytes = LANES * groups * first.scales.itemsize
    offsets_at = round_up(scale_bytes, 64)
    codes_at = offsets_at + (0 if first.offsets is None else LANES * groups * 4)
    panels = _allocate_panels(shape[0], codes_at + LANES * groups * first.group * first.bits // 8, allocate)
    for target, group in _by_panels(panels, chain([first], rest), Quantized.concatenate):
        _interleave(group.scales, target[:, :scale_bytes])
        if group.offsets is not None:
            _interleave(group.offsets, target[:, offsets_at:codes_at])
        words: NDArray[Any] = np.ascontiguousarray(group.codes).view(np.uint32)
        if group.bits == 4:
            nibbles = words & 0x0F0F0F0F ^ 0x08080808  # adds 8 to each code
            words = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
        _interleave(words, target[:, codes_at:])
    native = _core.Matrix(panels, _core.Format[f"int{first.bits}"], *shape)
    half_scales = first.scales.dtype == np.float16
    native.set_groups(first.group, half_scales, 0 if first.offsets is None else offsets_at, codes_at, order)
    return PackedMatrix(name, *shape, [native], [panels, order])


def pack_vector(values: Floats) -> Floats:
    """A copy whose buffer goes on for a strip, since a bias is read in strips."""
    return np.pad(values.astype(np.float32).ravel(), (0, STRIP))[: values.size]


def _allocate_panels(outputs: int, panel_bytes: int, allocate: Allocate) -> Bytes:
    return allocate(round_up(outputs, STRIP) // LANES * panel_bytes).reshape(-1, panel_bytes)


def _by_panels(
    panels: Bytes, rows: Iterable[Group], join: Callable[[list[Group]], Group]
) -> Iterator[tuple[Bytes, Group]]:
    """The same rows, regrouped into multiples of 16 until the last few, each group with its panels."""
    rest: Group | None = None
    for group in rows:
        if rest is not None:
            group = join([rest, group])
        whole = len(group) // LANES
        # A copy, as the reader may reuse its buffer.
        rest = join([group[whole * LANES :]]) if len(group) % LANES else None
        if whole:
            yield panels[:whole], group[: whole * LANES]
            panels = panels[whole:]
    if rest is not None:
        yield panels[:1], rest


def _interleave(rows: NDArray[Any], panels: Bytes) -> None:
    """Write [rows, columns] as [panel][column][16]."""
    if len(rows) % LANES:
        rows = np.pad(rows, ((0, -len(rows) % LANES), (0, 0)))
    target = panels.view(rows.dtype).reshape(len(panels), -1, LANES)
    target[:] = rows.reshape(len(panels), LANES, -1).transpose(0, 2, 1)
