"""Packs weights into the panels that the kernels read; native/data.h describes the layout."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.ops.native import _core
from truestep.scores import Floats

LANES = 16
STRIP = 2 * LANES

Allocate = Callable[[int], NDArray[np.uint8]]


def round_up(count: int, size: int) -> int:
    return count + -count % size


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    name: str
    outputs: int
    inputs: int
    panels: NDArray[np.uint8]  # owns the memory that `native` points to
    native: _core.Matrix


def pack_matrix(
    name: str, shape: tuple[int, int], dtype: np.dtype[Any], rows: Iterable[NDArray[Any]], allocate: Allocate
) -> PackedMatrix:
    outputs, inputs = shape
    padded_inputs = round_up(inputs, LANES)
    panel_bytes = LANES * padded_inputs * dtype.itemsize
    panels = allocate(round_up(outputs, STRIP) // LANES * panel_bytes).reshape(-1, panel_bytes)
    # Two bfloat16 weights travel as one word.
    word = np.uint16 if dtype == np.float16 else np.uint32
    target = panels.view(word).reshape(len(panels), -1, LANES)
    done = 0
    for group in _whole_panels(rows):
        if padded_inputs != inputs:
            group = np.pad(group, ((0, 0), (0, padded_inputs - inputs)))
        source = np.ascontiguousarray(group, dtype).view(word).reshape(len(group) // LANES, LANES, -1)
        target[done : done + len(source)] = source.transpose(0, 2, 1)
        done += len(source)
    native = _core.Matrix(panels, _core.Format[dtype.name], outputs, inputs)
    return PackedMatrix(name, outputs, inputs, panels, native)


def pack_vector(values: Floats) -> Floats:
    """A copy whose buffer goes on to a whole strip, since a bias is read in strips."""
    return np.pad(values.astype(np.float32), (0, -len(values) % STRIP))[: len(values)]


def _whole_panels(rows: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """The same rows, regrouped into multiples of 16 and padded with zeros at the end."""
    rest: NDArray[Any] | None = None
    for group in rows:
        if rest is not None:
            group = np.concatenate([rest, group])
        whole = len(group) - len(group) % LANES
        rest = group[whole:].copy() if whole < len(group) else None
        if whole:
            yield group[:whole]
    if rest is not None:
        yield np.pad(rest, ((0, LANES - len(rest)), (0, 0)))
