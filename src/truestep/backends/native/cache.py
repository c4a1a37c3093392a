"""The cache. A slot holds all its group's layers together, so memory is committed slot by slot."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from truestep.backends.cache import Attention, CacheGroup, CacheSpec, Recurrence, State
from truestep.backends.formats import Bytes
from truestep.backends.native import _core
from truestep.backends.native.memory import reserve
from truestep.backends.native.weights import LANES, round_up
from truestep.config import PAGE_TOKENS

_CACHE_STRIDE = 4096  # addresses a multiple of this apart may share a set of the CPU's L1 cache


def delta_shape(spec: Recurrence) -> _core.DeltaShape:
    return _core.DeltaShape(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.taps)


def _layer_offsets(group: CacheGroup, spec: CacheSpec) -> list[int]:
    """Where each layer starts in a slot, and where the last one ends, in bytes."""
    if isinstance(group, State):
        sizes = [4 * delta_shape(layer).state_floats for layer in group.layers]
    else:
        scale_bytes = 4 if spec.quantized else 0
        vectors = [round_up(x.head_dim, LANES) * spec.dtype.itemsize + scale_bytes for x in group.layers]
        sizes = [
            2 * spec.block_size * x.kv_heads * size for x, size in zip(group.layers, vectors, strict=True)
        ]
    return list(accumulate(sizes, initial=0))


def slot_bytes(group: CacheGroup, spec: CacheSpec) -> int:
    size = _layer_offsets(group, spec)[-1]
    if isinstance(group, State) or not size:
        return size
    # An odd number of strides: else one head's pages in all blocks would share a few CPU cache sets.
    return (round_up(size, _CACHE_STRIDE) // _CACHE_STRIDE | 1) * _CACHE_STRIDE


class NativeCache:
    """Layers are found by their whole specs, so that one of another shape is never given their memory."""

    def __init__(self, spec: CacheSpec, capacities: Sequence[int]) -> None:
        self.layers: dict[Attention, _core.CacheLayer] = {}
        self.recurrences: dict[Recurrence, _core.StateLayer] = {}
        self._slots: list[Bytes] = []
        pages, element = spec.block_size // PAGE_TOKENS, _core.CacheType[spec.dtype.name]
        for index, (group, capacity) in enumerate(zip(spec.groups, capacities, strict=True)):
            size, offsets = slot_bytes(group, spec), _layer_offsets(group, spec)
            slots = reserve(capacity * size).reshape(capacity, size)
            self._slots.append(slots)
            if isinstance(group, State):
                for recurrence, offset in zip(group.layers, offsets, strict=False):
                    self.recurrences[recurrence] = _core.StateLayer(slots.view(np.float32), offset // 4)
            else:
                for layer, offset in zip(group.layers, offsets, strict=False):
                    self.layers[layer] = _core.CacheLayer(slots, offset, pages, element, index)

    def copy(self, group: int, source: int, destination: int) -> None:
        self._slots[group][destination] = self._slots[group][source]

    def read(self, group: int, slots: Sequence[int]) -> Bytes:
        return self._slots[group][list(slots)]

    def write(self, group: int, slots: Sequence[int], rows: Bytes) -> None:
        self._slots[group][list(slots)] = rows
