"""The cache on the device, and what the kernels need to know of a batch, padded to a graph's shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from truestep.backends.batch import NO_ADAPTER, SEGMENT, Batch
from truestep.backends.cache import CacheSpec, State
from truestep.backends.cuda.device import ALIGNMENT, Gpu
from truestep.backends.cuda.kernels.attention import TABLE, TILE_FIELDS
from truestep.backends.eager.cache import EagerCache
from truestep.backends.formats import Bytes
from truestep.config import EngineConfig
from truestep.errors import ConfigError
from truestep.images import ROPE_AXES
from truestep.scores import Ints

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


@dataclass(frozen=True, order=True, kw_only=True)
class StepShape:
    """The lengths that a batch's tables are padded to. They decide every launch of a step."""

    rows: int = 0
    long_tiles: int = 0
    short_tiles: int = 0
    segments: int = 0
    readouts: int = 1  # no kernel is launched for no rows

    @classmethod
    def bounding(cls, rows: int, segments: int, readouts: int, long: bool, invariant: bool) -> "StepShape":
        """With tiles enough for any way to cut the rows into segments; unless `long`, into short ones."""
        short_rows, long_rows = tile_rows(invariant)
        segments = min(segments, rows)
        long_segments = min(segments, rows // (SHORT_SEGMENT + 1))
        return cls(
            rows=rows,
            long_tiles=(rows - long_segments) // long_rows + long_segments if long else 0,
            short_tiles=(min(rows, segments * SHORT_SEGMENT) - segments) // short_rows + segments,
            segments=segments,
            readouts=min(readouts, rows),
        )


UNPADDED = StepShape()


def graph_shapes(config: EngineConfig) -> list[StepShape]:
    """Smallest first. Steps that only decode have graphs of their own, which launch nothing for prompts."""
    shapes, decoding, smaller = [], config.decoding_rows, 0
    bounding = partial(StepShape.bounding, segments=config.max_num_seqs, invariant=config.batch_invariant)
    for rows in config.graph_sizes:
        if rows <= SHORT_SEGMENT or smaller < decoding:
            shapes.append(bounding(rows, readouts=rows, long=False))
        if rows > SHORT_SEGMENT:
            shapes.append(bounding(rows, readouts=decoding, long=True))
        smaller = rows
    return shapes


def smallest_shape(shapes: Sequence[StepShape], batch: Batch) -> StepShape:
    """The first that holds the batch, or `UNPADDED`. Images are as large as they come, so none holds one."""
    if shapes and not len(batch.embedded_rows):
        rows, segments, readouts = len(batch.token_ids), len(batch.segments), len(batch.readout_rows)
        long = batch.segments["rows"].max() > SHORT_SEGMENT
        for shape in shapes:
            fits = rows <= shape.rows and segments <= shape.segments and readouts <= shape.readouts
            if fits and (shape.long_tiles or not long):
                return shape
    return UNPADDED


def empty_batch(cache: CudaCache | None) -> Batch:
    """Padded, it makes a step that launches every kernel of its shape, and writes only to scratch slots."""
    none = np.zeros(0, np.int32)
    return Batch(
        token_ids=none,
        rope_positions=np.zeros((0, ROPE_AXES), np.int32),
        adapter_slots=none,
        segments=np.zeros(0, SEGMENT),
        blocks=np.zeros((len(cache.scratch_slots) if cache else 1, 1), np.int32),
        readout_rows=none,
    )


def describe(
    batch: Batch, cache: CudaCache | None, batch_invariant: bool, shape: StepShape = UNPADDED
) -> dict[str, NDArray[Any]]:
    """The fields of `Inputs`. Batches padded to one shape differ only in the length of `blocks`."""
    segments, blocks = batch.segments, batch.blocks[: len(cache.scratch_slots) if cache else 1]
    # As plain words, since numpy indexes and pads records many times more slowly.
    words = np.ascontiguousarray(segments).view(np.int32).reshape(-1, SEGMENT.itemsize // 4)
    short = segments["rows"] <= SHORT_SEGMENT
    short_rows, long_rows = tile_rows(batch_invariant)
    adapter_slots = _pad(batch.adapter_slots, shape.rows, NO_ADAPTER)
    readout_rows = _pad(batch.readout_rows, shape.readouts)
    return {
        "token_ids": _pad(batch.token_ids, shape.rows),
        "rope_positions": _pad(batch.rope_positions, shape.rows).T,
        "adapter_slots": adapter_slots,
        "cache_slots": _cache_slots(words, blocks, cache, shape.rows),
        "readout_rows": readout_rows,
        "readout_adapter_slots": adapter_slots[readout_rows],
        "segments": _pad(words, shape.segments),
        "state_slots": _pad(batch.state_slots, shape.segments),
        "short_tiles": _by_group(_pad(_tiles(words[short], short_rows), shape.short_tiles), blocks),
        "long_tiles": _by_group(_pad(_tiles(words[~short], long_rows), shape.long_tiles), blocks),
        "embedded_rows": batch.embedded_rows,
        "embeddings": batch.embeddings.astype(np.float32, copy=False),
        "lookahead": batch.lookahead,
        "blocks": blocks.ravel(),
    }


def _pad(array: NDArray[Any], size: int, value: int = 0) -> NDArray[Any]:
    if len(array) >= size:
        return array
    padded = np.empty((size, *array.shape[1:]), array.dtype)
    padded[: len(array)], padded[len(array) :] = array, value
    return padded


def _spread(segments: Ints, run: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The fields of each segment once for each run of its rows, and where in the segment that run starts."""
    _, rows, _, _ = segments.T
    if rows.max(initial=0) <= run:  # as in decoding
        return segments.T, np.zeros(len(rows), np.int32)
    counts = -(-rows // run)
    fields = segments.repeat(counts, axis=0)
    return fields.T, (np.arange(len(fields)) - (counts.cumsum() - counts).repeat(counts)) * run


def _cache_slots(segments: Ints, blocks: Ints, cache: CudaCache | None, size: int) -> NDArray[Any]:
    if not (cache and cache.layers):
        return np.zeros(0, np.int32)
    (_, _, position, table), offsets = _spread(segments, 1)
    places, within = np.divmod(position + offsets, cache.block_size)
    rows = max(size, len(offsets))
    rows += -rows % ALIGNMENT  # so that each group's slots start where a kernel expects
    slots = np.array(cache.scratch_slots, np.int32)[:, None].repeat(rows, axis=1)
    slots[:, : len(offsets)] = blocks[:, table + places] * cache.block_size + within
    return slots


def _by_group(tiles: NDArray[Any], blocks: Ints) -> NDArray[Any]:
    """A copy of the tiles for each cache group, which points into that group's block tables."""
    groups, length = blocks.shape
    if groups == 1:
        return tiles[None]
    copies = _pad(tiles, len(tiles) + len(tiles) % 2)[None].repeat(groups, axis=0)  # a tile is 24 bytes
    copies[:, :, TABLE.value] += np.arange(groups, dtype=np.int32)[:, None] * length
    return copies


def _tiles(segments: Ints, tile_rows: int) -> NDArray[Any]:
    """The table of `Tiles`."""
    if not len(segments):
        return np.zeros((0, TILE_FIELDS.value), np.int32)
    (row, rows, position, table), offsets = _spread(segments, tile_rows)
    return np.array(
        [row + offsets, np.minimum(rows - offsets, tile_rows), position + offsets, table, row, rows]
    ).T
