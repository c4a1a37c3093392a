"""The cache on the device, and what the kernels need to know of a batch, padded to a graph's size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from truestep.backends.batch import NO_ADAPTER, Batch, Records
from truestep.backends.cache import CacheSpec, State
from truestep.backends.cuda.device import ALIGNMENT, Gpu
from truestep.backends.cuda.kernels.attention import TABLE
from truestep.backends.eager.cache import EagerCache
from truestep.backends.formats import Bytes
from truestep.errors import ConfigError

SHORT_SEGMENT = 32  # rows: decoding, with or without draft tokens


class CudaCache(EagerCache):
    """The eager back end's, with a scratch block in each group of keys and values."""

    def __init__(self, gpu: Gpu, spec: CacheSpec, capacities: Sequence[int]) -> None:
        # Padding rows write to these token slots, and nothing reads them.
        self.scratch_slots: list[int] = []
        padded = list(capacities)
        for index, group in enumerate(spec.groups):
            if not isinstance(group, State):
                self.scratch_slots.append(capacities[index] * spec.block_size if group.layers else 0)
                padded[index] += 1
        if max(self.scratch_slots) >= 2**31:
            raise ConfigError("a GPU's cache holds fewer than 2**31 tokens: set --kv-cache-tokens")
        super().__init__(spec, padded, gpu.device)
        self._gpu = gpu

    def copy(self, group: int, source: int, destination: int) -> None:
        with self._gpu.working():
            super().copy(group, source, destination)

    def read(self, group: int, slots: Sequence[int]) -> Bytes:
        with self._gpu.working():
            return super().read(group, slots)

    def write(self, group: int, slots: Sequence[int], rows: Bytes) -> None:
        with self._gpu.working():
            super().write(group, slots, rows)


@dataclass(frozen=True)
class Inputs:
    """Padding comes last. Its rows belong to no segment, and its segments and tiles have no rows."""

    token_ids: Tensor
    rope_positions: Tensor  # [ROPE_AXES, rows]
    adapter_slots: Tensor
    cache_slots: Tensor  # [groups, rows]
    readout_rows: Tensor
    readout_adapter_slots: Tensor
    segments: Tensor
    state_slots: Tensor
    short_tiles: Tensor  # [groups, tiles, fields], like long_tiles
    long_tiles: Tensor
    embedded_rows: Tensor
    embeddings: Tensor  # the bits of float32
    lookahead: Tensor  # only for a batch with images, which no graph takes
    blocks: Tensor  # the groups' tables, end to end


def tile_rows(batch_invariant: bool) -> tuple[int, int]:
    """The rows in an attention tile of short segments, and of long ones."""
    return (16, 16) if batch_invariant else (4, 64)


def describe(
    batch: Batch, cache: CudaCache | None, batch_invariant: bool, size: int = 0
) -> dict[str, NDArray[Any]]:
    """The fields of `Inputs`. Batches padded to one size differ only in the length of `blocks`."""
    short = batch.segments["rows"] <= SHORT_SEGMENT
    short_rows, long_rows = tile_rows(batch_invariant)
    readout_rows = _pad(batch.readout_rows, max(size, 1))  # no kernel is launched for no rows
    return {
        "token_ids": _pad(batch.token_ids, size),
        "rope_positions": _pad(batch.rope_positions, size).T,
        "adapter_slots": _pad(batch.adapter_slots, size, NO_ADAPTER),
        "cache_slots": _cache_slots(batch, cache, size),
        "readout_rows": readout_rows,
        "readout_adapter_slots": batch.adapter_slots[readout_rows],
        "segments": _pad(batch.segments, size),
        "state_slots": _pad(batch.state_slots, size),
        "short_tiles": _by_group(_pad(_tiles(batch.segments[short], short_rows), size), batch),
        "long_tiles": _by_group(_tiles(batch.segments[~short], long_rows), batch),
        "embedded_rows": batch.embedded_rows,
        "embeddings": batch.embeddings.astype(np.float32, copy=False),
        "lookahead": batch.lookahead,
        "blocks": batch.blocks.ravel(),
    }


def _pad(array: NDArray[Any], size: int, value: int = 0) -> NDArray[Any]:
    if len(array) >= size:
        return array
    padded = np.full((size, *array.shape[1:]), value, array.dtype)
    padded[: len(array)] = array
    return padded


def _spread(segments: Records, counts: NDArray[Any]) -> tuple[Records, NDArray[Any]]:
    """Each segment as many times as its count, and each copy's index among them."""
    return segments.repeat(counts), np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)


def _cache_slots(batch: Batch, cache: CudaCache | None, size: int) -> NDArray[Any]:
    if not (cache and cache.layers):
        return np.zeros(0, np.int32)
    owners, offsets = _spread(batch.segments, batch.segments["rows"])
    blocks, within = np.divmod(owners["position"] + offsets, cache.block_size)
    slots = batch.blocks[:, owners["table"] + blocks] * cache.block_size + within
    rows = max(size, len(offsets))
    rows += -rows % ALIGNMENT  # so that each group's slots start where a kernel expects
    return np.stack(
        [_pad(own, rows, scratch) for own, scratch in zip(slots, cache.scratch_slots, strict=False)]
    )


def _by_group(tiles: NDArray[Any], batch: Batch) -> NDArray[Any]:
    """A copy of the tiles for each cache group, which points into that group's block tables."""
    groups, blocks = batch.blocks.shape
    aligned = _pad(tiles, len(tiles) + len(tiles) % 2) if groups > 1 else tiles  # a tile is 24 bytes
    copies = aligned[None].repeat(groups, axis=0)
    copies[:, :, TABLE.value] += np.arange(groups, dtype=np.int32)[:, None] * blocks
    return copies


def _tiles(segments: Records, rows: int) -> NDArray[Any]:
    """The table of `Tiles`."""
    owners, indices = _spread(segments, -(-segments["rows"] // rows))
    offsets = indices * rows
    own = owners["row"] + offsets, np.minimum(owners["rows"] - offsets, rows), owners["position"] + offsets
    return np.stack([*own, owners["table"], owners["row"], owners["rows"]], axis=1)
