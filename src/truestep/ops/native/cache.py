"""The paged cache. A block holds all its layers together, so memory is committed block by block."""

from itertools import accumulate

from truestep.config import PAGE_TOKENS
from truestep.ops.native import _core
from truestep.ops.native.memory import reserve
from truestep.ops.native.weights import LANES, round_up
from truestep.ops.protocol import CacheSpec

_SYSTEM_PAGE = 4096


def _layer_offsets(spec: CacheSpec) -> list[int]:
    head_bytes = 2 * spec.block_size * spec.dtype.itemsize
    sizes = (layer.kv_heads * round_up(layer.head_dim, LANES) * head_bytes for layer in spec.layers)
    return list(accumulate(sizes, initial=0))


def block_bytes(spec: CacheSpec) -> int:
    # An odd number of system pages: else one head's pages in all blocks would share a few CPU cache sets.
    return (round_up(_layer_offsets(spec)[-1], _SYSTEM_PAGE) // _SYSTEM_PAGE | 1) * _SYSTEM_PAGE


class NativeCache:
    def __init__(self, spec: CacheSpec, blocks: int) -> None:
        self._blocks = reserve(blocks * block_bytes(spec)).reshape(blocks, -1)
        pages, element = spec.block_size // PAGE_TOKENS, _core.Format[spec.dtype.name]
        self.layers = {
            layer.layer: _core.CacheLayer(self._blocks, offset, pages, element)
            for layer, offset in zip(spec.layers, _layer_offsets(spec), strict=False)
        }

    def copy_block(self, source: int, destination: int) -> None:
        self._blocks[destination] = self._blocks[source]
