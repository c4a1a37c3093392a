"""The paged cache. A block holds all its layers together, so memory is committed block by block.

A slot of recurrent state does the same.
"""

from itertools import accumulate

import numpy as np

from truestep.backends.formats import Bytes
from truestep.backends.native import _core
from truestep.backends.native.memory import reserve
from truestep.backends.native.weights import LANES, round_up
from truestep.backends.protocol import CacheSpec, Recurrence
from truestep.config import PAGE_TOKENS

_SYSTEM_PAGE = 4096


def _layer_offsets(spec: CacheSpec) -> list[int]:
    head_bytes = 2 * spec.block_size * spec.dtype.itemsize
    sizes = (layer.kv_heads * round_up(layer.head_dim, LANES) * head_bytes for layer in spec.layers)
    return list(accumulate(sizes, initial=0))


def block_bytes(spec: CacheSpec) -> int:
    # An odd number of system pages: else one head's pages in all blocks would share a few CPU cache sets.
    return (round_up(_layer_offsets(spec)[-1], _SYSTEM_PAGE) // _SYSTEM_PAGE | 1) * _SYSTEM_PAGE


def delta_shape(spec: Recurrence) -> _core.DeltaShape:
    return _core.DeltaShape(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.taps)


def _state_offsets(spec: CacheSpec) -> list[int]:
    return list(accumulate((delta_shape(layer).state_floats for layer in spec.recurrences), initial=0))


def state_bytes(spec: CacheSpec) -> int:
    return 4 * _state_offsets(spec)[-1]


def _table(rows: int, row_bytes: int) -> Bytes:
    return reserve(rows * row_bytes).reshape(rows, row_bytes)


class NativeCache:
    """Layers are found by their whole specs, so that one of another shape is never given their memory."""

    def __init__(self, spec: CacheSpec, blocks: int, states: int) -> None:
        self._blocks = _table(blocks, block_bytes(spec) if spec.layers else 0)
        self._states = _table(states, state_bytes(spec)).view(np.float32)
        pages, element = spec.block_size // PAGE_TOKENS, _core.CacheType[spec.dtype.name]
        self.layers = {
            layer: _core.CacheLayer(self._blocks, offset, pages, element)
            for layer, offset in zip(spec.layers, _layer_offsets(spec), strict=False)
        }
        self.recurrences = {
            layer: _core.StateLayer(self._states, offset)
            for layer, offset in zip(spec.recurrences, _state_offsets(spec), strict=False)
        }

    def copy_block(self, source: int, destination: int) -> None:
        self._blocks[destination] = self._blocks[source]

    def copy_state(self, source: int, destination: int) -> None:
        self._states[destination] = self._states[source]
