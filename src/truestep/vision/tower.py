"""Running a vision tower in slices.

Between its stages, rows are whatever `Program.run_rows` gives: on a GPU they stay there. So this file only
indexes, reshapes and joins them.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.backends.batch import SEGMENT, Batch
from truestep.backends.protocol import Backend, Program
from truestep.images import ROPE_AXES
from truestep.models.tower import Patches, Pixels, Tower
from truestep.scores import Floats, Ints

# More rows together are no faster, and keep other requests waiting for longer.
ENOUGH_ROWS = 1024
MOST_ROWS = 2048  # unless one tile or image has more

Group = list[tuple[int, Patches]]  # each with the index of its image


class VisionEncoder:
    def __init__(self, tower: Tower, backend: Backend) -> None:
        self.width = tower.width
        self._tower = tower
        self._on_device = backend.overlaps
        self._programs = {
            forward: backend.compile(forward, None, None)
            for stage in tower.stages
            for forward in (stage.forward, *(stage.in_steps or ()))
        }

    def warm_up(self, most_patches: int) -> None:
        """`most_patches` is the limit on an image, for a tower that takes it whole."""
        rows = max(self._tower.tile_patches or most_patches, MOST_ROWS)
        for stage in self._tower.stages:
            merged = 1 if stage.part is None else self._tower.patches_per_token
            for forward in (stage.forward, *(stage.in_steps or ())):
                self._programs[forward].warm_up(rows // merged, adapters=True)

    def encode(self, images: Sequence[Pixels], adapter_slot: int) -> Generator[None, None, list[Floats]]:
        """Each image's embeddings. It yields after each slice of work, and reads images as it needs them."""
        cut = ((index, patches) for index, image in enumerate(images) for patches in self._tower.cut(image))
        found: list[list[Floats]] = [[] for _ in range(len(images))]
        for group in _gather(cut):
            slices = self._encode_group([patches for _, patches in group], adapter_slot)
            encoded = yield from _as_one_slice(slices) if self._on_device else slices
            for (index, patches), tokens in zip(group, encoded, strict=True):
                found[index].append(tokens if patches.token_order is None else tokens[patches.token_order])
        return [np.concatenate(tiles) for tiles in found]

    def _encode_group(self, group: Sequence[Patches], slot: int) -> Generator[None, None, list[Floats]]:
        x = _join([patches.rows for patches in group])
        given = [patches.rope_positions for patches in group if patches.rope_positions is not None]
        positions = _join(given) if given else None
        lengths = [len(patches.rows) for patches in group]
        windows = [length for patches in group for length in patches.windows]
        tokens = [length // self._tower.patches_per_token for length in lengths]
        visible = group[0].visible
        parts: dict[int, Floats] = {}
        for stage in self._tower.stages:
            program = self._programs[stage.forward]
            if stage.part is not None:
                merged = x.reshape(sum(tokens), -1)
                parts[stage.part] = yield from _run_slices(program, merged, slot, _even(len(merged), len(x)))
            elif stage.row_wise:
                x = yield from _run_slices(program, x, slot, _even(len(x), len(x)))
            elif visible is not None and stage.in_steps:
                x = _run_padded([self._programs[step] for step in stage.in_steps], x, slot, visible)
                yield
            else:
                slices = _whole_windows(windows) if stage.windowed else [lengths]
                x = yield from _run_slices(program, x, slot, slices, positions)
        embeddings = np.asarray(np.hstack([parts[part] for part in sorted(parts)]))
        return np.split(embeddings, np.cumsum(tokens)[:-1])


def _as_one_slice(slices: Generator[None, None, list[Floats]]) -> Generator[None, None, list[Floats]]:
    """A group takes a GPU about as long as a step does, so steps need not go between its layers."""
    yield
    try:
        while True:
            next(slices)
    except StopIteration as end:
        return list(end.value)


def _gather(cut: Iterable[tuple[int, Patches]]) -> Iterator[Group]:
    """Small tiles and images share a group. One with padding goes alone."""
    group: Group = []
    rows = 0
    for index, patches in cut:
        size = len(patches.rows) if patches.visible is None else MOST_ROWS
        if group and rows + size > MOST_ROWS:
            yield group
            group, rows = [], 0
        group.append((index, patches))
        rows += size
        if rows >= ENOUGH_ROWS:
            yield group
            group, rows = [], 0
    if group:
        yield group


def _even(rows: int, patches: int) -> list[list[int]]:
    """Slices of rows that do not see each other, and that hold this many patches in all."""
    count = min(rows, max(1, patches // ENOUGH_ROWS))
    return [[(rows + index) // count] for index in range(count)]


def _whole_windows(windows: Sequence[int]) -> list[list[int]]:
    slices: list[list[int]] = [[]]
    rows = 0
    for length in windows:
        if rows >= ENOUGH_ROWS:
            slices.append([])
            rows = 0
        slices[-1].append(length)
        rows += length
    return slices


def _run_slices(
    program: Program, x: Floats, slot: int, slices: Iterable[Sequence[int]], positions: Ints | None = None
) -> Generator[None, None, Floats]:
    """Each slice is the lengths of its segments."""
    outputs, start = [], 0
    for lengths in slices:
        rows = slice(start, start + sum(lengths))
        outputs.append(
            run_rows(program, x[rows], slot, lengths, None if positions is None else positions[rows])
        )
        start = rows.stop
        yield
    return _join(outputs)


def run_rows(
    program: Program, x: Floats, slot: int, lengths: Sequence[int], positions: Ints | None = None
) -> Floats:
    segments = np.zeros(len(lengths), SEGMENT)
    segments["rows"] = lengths
    segments["row"] = np.cumsum(lengths) - segments["rows"]
    batch = Batch(
        token_ids=np.zeros(len(x), np.int32),
        rope_positions=np.zeros((len(x), ROPE_AXES), np.int32) if positions is None else positions,
        adapter_slots=np.full(len(x), slot, np.int32),
        segments=segments,
        blocks=np.zeros((1, 0), np.int32),
        readout_rows=np.zeros(0, np.int32),
        embedded_rows=np.arange(len(x), dtype=np.int32),
        embeddings=np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x,
    )
    return program.run_rows(batch)


def _run_padded(steps: Sequence[Program], x: Floats, slot: int, visible: NDArray[np.bool_]) -> Floats:
    """A layer in which every row attends, padding included, but only to the visible rows.

    Attention has no mask. So each segment holds the visible keys and values, and as many of the queries.
    """
    project, attend, finish = steps
    (rows, width), seen = x.shape, np.flatnonzero(visible)
    qkv = run_rows(project, x, slot, [rows])
    segments = -(-rows // len(seen))
    queries = qkv[np.arange(segments * len(seen)) % rows, :width]
    regrouped = np.hstack([queries, qkv[np.tile(seen, segments), width:]])
    attended = run_rows(attend, regrouped, slot, [len(seen)] * segments)[:rows]
    return run_rows(finish, np.hstack([x, attended]), slot, [rows])


def _join(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
