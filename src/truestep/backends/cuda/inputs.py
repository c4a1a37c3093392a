"""What the kernels need to know of a batch, worked out on the host, and padded to a graph's size."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from truestep.backends.batch import NO_ADAPTER, Batch, Records
from truestep.backends.cuda.cache import CudaCache

SHORT_SEGMENT = 32  # rows: decoding, with or without guesses


@dataclass(frozen=True)
class Inputs:
    """Padding comes last. Its rows belong to no segment, and its segments and tiles have no rows."""

    token_ids: Tensor
    rope_positions: Tensor  # [ROPE_AXES, rows]
    adapter_slots: Tensor
    cache_slots: Tensor
    readout_rows: Tensor
    readout_adapter_slots: Tensor
    segments: Tensor
    state_slots: Tensor
    short_tiles: Tensor
    long_tiles: Tensor
    embedded_rows: Tensor
    embeddings: Tensor  # the bits of float32
    blocks: Tensor


def tile_rows(fixed: bool) -> tuple[int, int]:
    """In the attention tiles of short segments, and of long ones."""
    return (16, 16) if fixed else (4, 64)


def describe(batch: Batch, cache: CudaCache | None, fixed: bool, size: int = 0) -> dict[str, NDArray[Any]]:
    """The fields of `Inputs`. For batches padded to one size, only the last one's length differs."""
    short = batch.segments["rows"] <= SHORT_SEGMENT
    short_rows, long_rows = tile_rows(fixed)
    readout_rows = _pad(batch.readout_rows, max(size, 1))  # no kernel is launched for no rows
    scratch = cache.scratch_slot if cache and cache.layers else 0
    return {
        "token_ids": _pad(batch.token_ids, size),
        "rope_positions": _pad(batch.rope_positions, size).T,
        "adapter_slots": _pad(batch.adapter_slots, size, NO_ADAPTER),
        "cache_slots": _pad(_cache_slots(batch, cache), size, scratch),
        "readout_rows": readout_rows,
        "readout_adapter_slots": batch.adapter_slots[readout_rows],
        "segments": _pad(batch.segments, size),
        "state_slots": _pad(batch.state_slots, size),
        "short_tiles": _pad(_tiles(batch.segments[short], short_rows), size),
        "long_tiles": _tiles(batch.segments[~short], long_rows),
        "embedded_rows": batch.embedded_rows,
        "embeddings": batch.embeddings.astype(np.float32, copy=False),
        "blocks": batch.blocks,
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


def _cache_slots(batch: Batch, cache: CudaCache | None) -> NDArray[Any]:
    if not (cache and cache.layers):
        return np.zeros(0, np.int32)
    owners, offsets = _spread(batch.segments, batch.segments["rows"])
    positions = owners["position"] + offsets
    blocks, within = np.divmod(positions, cache.block_size)
    slots = batch.blocks[owners["table"] + blocks] * cache.block_size + within
    return np.where(positions >= owners["write_from"], slots, cache.scratch_slot)


def _tiles(segments: Records, rows: int) -> NDArray[Any]:
    """The table of `Tiles`."""
    owners, indices = _spread(segments, -(-segments["rows"] // rows))
    offsets = indices * rows
    own = owners["row"] + offsets, np.minimum(owners["rows"] - offsets, rows), owners["position"] + offsets
    return np.stack([*own, owners["table"], owners["row"], owners["rows"]], axis=1)
