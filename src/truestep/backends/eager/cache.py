"""The paged cache, and the slots of recurrent state."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from truestep.backends.batch import Batch
from truestep.backends.eager.weights import torch_dtype
from truestep.backends.protocol import CacheSpec, Recurrence


def state_shapes(spec: Recurrence) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the convolution's latest inputs, oldest first, and of the heads' matrices."""
    return (spec.taps - 1, spec.channels), (spec.value_heads, spec.key_dim, spec.value_dim)


class EagerCache:
    def __init__(self, spec: CacheSpec, blocks: int, states: int, device: torch.device | None = None) -> None:
        self.block_size = spec.block_size
        # Each is [slots, keys or values, heads, head_dim]. They start unwritten, so the system commits
        # their pages only as blocks are used.
        self.layers = {
            layer.layer: torch.empty(
                (blocks * spec.block_size, 2, layer.kv_heads, layer.head_dim),
                dtype=torch_dtype(spec.dtype),
                device=device,
            )
            for layer in spec.layers
        }
        self.states = {
            layer.layer: [torch.empty((states, *shape), device=device) for shape in state_shapes(layer)]
            for layer in spec.recurrences
        }

    def copy_block(self, source: int, destination: int) -> None:
        for store in self.layers.values():
            blocks = torch.unflatten(store, 0, (-1, self.block_size))
            blocks[destination] = blocks[source]

    def copy_state(self, source: int, destination: int) -> None:
        for store in self._state_stores():
            store[destination] = store[source]

    def slots(self, batch: Batch, table: int, start: int, stop: int) -> Tensor:
        """Where a sequence keeps these positions."""
        blocks, offsets = np.divmod(np.arange(start, stop), self.block_size)
        return torch.from_numpy(batch.blocks[table + blocks].astype(np.int64) * self.block_size + offsets)

    def _state_stores(self) -> Iterator[Tensor]:
        return (store for stores in self.states.values() for store in stores)
