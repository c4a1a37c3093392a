"""Packs a step's chunks into one batch, and cuts its result apart again."""

from dataclasses import replace

import numpy as np

from truestep.backends.batch import (
    ADJUSTMENT,
    READOUT,
    ROPE_AXES,
    SAMPLE,
    SEGMENT,
    Batch,
    Chunk,
    ChunkResult,
    StepResult,
)
from truestep.request import Mask
from truestep.scores import Ints

GREEDY_BELOW = 1e-5
_HOTTEST = 1e30  # within float32, and still uniform


def pack(chunks: list[Chunk], vocab_size: int) -> Batch:
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    blocks: list[int] = []
    readout_rows: list[int] = []
    readouts: list[tuple[float, ...]] = []
    segments, adjustments, candidates, masks = [], [], [], {}
    adjusted = 0
    for chunk in chunks:
        row, rows = len(token_ids), len(chunk.token_ids)
        segments.append((row, rows, chunk.position, chunk.write_from, len(blocks)))
        token_ids += chunk.token_ids
        positions += range(chunk.position, chunk.position + rows)
        slots += [chunk.adapter_slot] * rows
        blocks += chunk.blocks

        readout_rows += (row + position - chunk.position for position in chunk.pooled)
        if (scoring := chunk.scoring) and chunk.scored:
            if scoring.candidates is not None:
                first = chunk.scored.start - scoring.start
                candidates.append((len(readouts), scoring.candidates[first : first + len(chunk.scored)]))
            readout_rows += (row + position - 1 - chunk.position for position in chunk.scored)
            rest = (scoring.temperature, scoring.top_k, 0, 0, 1, 0, 0, 0)
            readouts += ((0, target, *rest) for target in chunk.targets)

        sampling = chunk.sampling
        temperature = 0 if sampling.temperature < GREEDY_BELOW else min(sampling.temperature, _HOTTEST)
        filters = (temperature, min(max(sampling.top_k, 0), vocab_size), sampling.top_p, sampling.min_p)
        readout_rows += range(row + rows - len(chunk.draws), row + rows)
        for draw in chunk.draws:
            span = (adjusted, adjusted := adjusted + len(draw.adjustments))
            if draw.mask is not None:
                masks[len(readouts)] = draw.mask
            readouts.append((draw.key, SAMPLE, 1, sampling.logprobs or 0, *filters, *span))
            if len(draw.adjustments):
                adjustments.append(draw.adjustments)

    batch = Batch(
        token_ids=np.array(token_ids, np.int32),
        rope_positions=np.array(positions, np.int32).repeat(ROPE_AXES).reshape(-1, ROPE_AXES),
        adapter_slots=np.array(slots, np.int32),
        segments=np.array(segments, SEGMENT),
        blocks=np.array(blocks, np.int32),
        readout_rows=np.array(readout_rows, np.int32),
        readouts=np.array(readouts, READOUT),
        adjustments=np.concatenate(adjustments) if adjustments else np.zeros(0, ADJUSTMENT),
        candidates=_candidate_table(len(readouts), candidates),
        masked_readouts=np.array(list(masks), np.int32),
        masks=_mask_table(list(masks.values()), vocab_size),
        state_slots=np.array([c.state_slot for c in chunks if c.state_slot is not None], np.int32),
    )
    return _with_media(batch, chunks)


def _with_media(batch: Batch, chunks: list[Chunk]) -> Batch:
    rows, embeddings = [], []
    for chunk, first in zip(chunks, batch.segments["row"].tolist(), strict=True):
        if chunk.rope_positions is not None:
            batch.rope_positions[first : first + len(chunk.token_ids)] = chunk.rope_positions
        for own_rows, values in chunk.embedded:
            rows.append(own_rows + first)
            embeddings.append(values)
    if not rows:
        return batch
    return replace(
        batch, embedded_rows=np.concatenate(rows, dtype=np.int32), embeddings=np.concatenate(embeddings)
    )


def _candidate_table(readouts: int, parts: list[tuple[int, Ints]]) -> Ints:
    table = np.zeros((readouts, max((ids.shape[1] for _, ids in parts), default=0)), np.int32)
    for first, ids in parts:
        table[first : first + len(ids), : ids.shape[1]] = ids
    return table


def _mask_table(masks: list[Mask], vocab_size: int) -> Mask:
    """A draft model's vocabulary may be padded to another size than the masks'."""
    table = np.zeros((len(masks), -(-vocab_size // 32)), np.uint32)
    for row, mask in zip(table, masks, strict=True):
        row[: len(mask)] = mask[: len(row)]
    return table


def unpack(chunks: list[Chunk], result: StepResult) -> list[ChunkResult]:
    results = []
    finite, nothing, end, pooled = result.finite.tolist(), result.scores[:0], 0, 0
    for index, chunk in enumerate(chunks):
        start = end
        middle = start + len(chunk.scored)
        end = middle + len(chunk.draws)
        hidden, anomaly = None, None if all(finite[start:end]) else "the logits"
        if chunk.pooled:
            assert result.hidden is not None
            hidden = result.hidden[pooled : (pooled := pooled + len(chunk.pooled))]
            anomaly = None if np.isfinite(hidden).all() else "the hidden states"
        # When debugging, a chunk fails as soon as an op goes wrong, even if it has no readout.
        anomaly = result.anomalies.get(index) or anomaly
        scored = result.scores[start:middle] if chunk.scored else nothing
        results.append(ChunkResult(scored, result.scores[middle:end], anomaly, hidden))
    return results
