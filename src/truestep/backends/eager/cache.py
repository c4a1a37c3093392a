"""The cache, as a tensor for each layer of each group."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from truestep.backends.cache import SMALLEST_SCALE, Attention, CacheGroup, CacheSpec, Recurrence, State
from truestep.backends.eager.weights import torch_dtype
from truestep.backends.formats import Bytes
from truestep.scores import Ints

Part = tuple[tuple[int, ...], torch.dtype]  # a shape, and its elements' type


def _layer_parts(layer: Attention | Recurrence, spec: CacheSpec) -> list[Part]:
    """What a layer keeps in a slot."""
    if isinstance(layer, Recurrence):  # the convolution's latest inputs, oldest first, and the matrices
        shapes = [(layer.taps - 1, layer.channels), (layer.value_heads, layer.key_dim, layer.value_dim)]
        return [(shape, torch.float32) for shape in shapes]
    heads = (spec.block_size, 2, layer.kv_heads)
    vectors: Part = ((*heads, layer.head_dim), torch_dtype(spec.dtype))
    return [vectors, (heads, torch.float32)] if spec.quantized else [vectors]


def slot_bytes(group: CacheGroup, spec: CacheSpec) -> int:
    parts = [part for layer in group.layers for part in _layer_parts(layer, spec)]
    return sum(math.prod(shape) * element.itemsize for shape, element in parts)


class EagerCache:
    """Its tensors start unwritten, so the system commits their pages only as slots are used."""

    def __init__(
        self, spec: CacheSpec, capacities: Sequence[int], device: torch.device | None = None
    ) -> None:
        self.block_size = spec.block_size
        # Each layer's group, and its [tokens, keys or values, heads, head_dim].
        self.layers: dict[int | None, tuple[int, Tensor]] = {}
        self.scales: dict[int | None, Tensor] = {}  # in int8: each layer's [tokens, keys or values, heads]
        self.states: dict[int | None, list[Tensor]] = {}
        self._stores: list[list[Tensor]] = [[] for _ in spec.groups]
        for index, (group, capacity) in enumerate(zip(spec.groups, capacities, strict=True)):
            for layer in group.layers:
                stores = [
                    torch.empty((capacity, *shape), dtype=element, device=device)
                    for shape, element in _layer_parts(layer, spec)
                ]
                self._stores[index] += [store for store in stores if store.shape[1:].numel()]
                if isinstance(group, State):
                    self.states[layer.layer] = stores
                else:
                    self.layers[layer.layer] = index, stores[0].flatten(0, 1)
                    if spec.quantized:
                        self.scales[layer.layer] = stores[1].flatten(0, 1)

    def keep(self, layer: int | None, slots: Tensor, kv: Tensor) -> None:
        """`kv` is [tokens, keys or values, heads, head_dim]."""
        _, store = self.layers[layer]
        if layer in self.scales:
            scales = (kv.abs().amax(-1) / 127).clamp(min=SMALLEST_SCALE)
            self.scales[layer][slots], kv = scales, (kv / scales[..., None]).round()
        store[slots] = kv.to(store.dtype)

    def recall(self, layer: int | None, slots: Tensor) -> Tensor:
        kv = self.layers[layer][1][slots].float()
        return kv * self.scales[layer][slots, ..., None] if layer in self.scales else kv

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
