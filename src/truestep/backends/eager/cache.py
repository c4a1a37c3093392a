"""The cache, as a tensor for each layer of each group."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from truestep.backends.cache import Attention, CacheGroup, CacheSpec, Recurrence, State
from truestep.backends.eager.weights import torch_dtype
from truestep.backends.formats import Bytes
from truestep.scores import Ints

Shape = tuple[int, ...]


def _layer_shapes(group: CacheGroup, spec: CacheSpec) -> list[list[Shape]]:
    """What each layer keeps in a slot."""
    if isinstance(group, State):  # the convolution's latest inputs, oldest first, and the heads' matrices
        return [[(x.taps - 1, x.channels), (x.value_heads, x.key_dim, x.value_dim)] for x in group.layers]
    return [[(spec.block_size, 2, x.kv_heads, x.head_dim)] for x in group.layers]


def _element(group: CacheGroup, spec: CacheSpec) -> torch.dtype:
    return torch.float32 if isinstance(group, State) else torch_dtype(spec.dtype)


def slot_bytes(group: CacheGroup, spec: CacheSpec) -> int:
    elements = sum(math.prod(shape) for shapes in _layer_shapes(group, spec) for shape in shapes)
    return elements * _element(group, spec).itemsize


class EagerCache:
    """Its tensors start unwritten, so the system commits their pages only as slots are used."""

    def __init__(
        self, spec: CacheSpec, capacities: Sequence[int], device: torch.device | None = None
    ) -> None:
        self.block_size = spec.block_size
        # Each layer's group, and its [tokens, keys or values, heads, head_dim].
        self.layers: dict[int | None, tuple[int, Tensor]] = {}
        self.states: dict[int | None, list[Tensor]] = {}
        self._stores: list[list[Tensor]] = [[] for _ in spec.groups]
        for index, (group, capacity) in enumerate(zip(spec.groups, capacities, strict=True)):
            element = _element(group, spec)
            layers: Sequence[Attention | Recurrence] = group.layers
            for layer, shapes in zip(layers, _layer_shapes(group, spec), strict=True):
                stores = [torch.empty((capacity, *shape), dtype=element, device=device) for shape in shapes]
                self._stores[index] += [store for store in stores if store.shape[1:].numel()]
                if isinstance(group, State):
                    self.states[layer.layer] = stores
                else:
                    self.layers[layer.layer] = index, stores[0].flatten(0, 1)

    def copy(self, group: int, source: int, destination: int) -> None:
        for store in self._stores[group]:
            store[destination] = store[source]

    def read(self, group: int, slots: Sequence[int]) -> Bytes:
        parts = [
            store[list(slots)].flatten(1).view(torch.uint8).cpu().numpy() for store in self._stores[group]
        ]
        return np.hstack([np.zeros((len(slots), 0), np.uint8), *parts])

    def write(self, group: int, slots: Sequence[int], rows: Bytes) -> None:
        start = 0
        for store in self._stores[group]:
            stop = start + store[0].nbytes
            values = torch.from_numpy(rows[:, start:stop].copy()).view(store.dtype)
            store[list(slots)] = values.view(len(slots), *store.shape[1:]).to(store.device)
            start = stop

    def token_slots(self, table: Ints, start: int, stop: int) -> Tensor:
        """Where a sequence with this block table keeps these positions."""
        blocks, offsets = np.divmod(np.arange(start, stop), self.block_size)
        return torch.from_numpy(table[blocks].astype(np.int64) * self.block_size + offsets)
