"""Lets the scheduler plan from where a step in flight will leave its sequences."""

from collections.abc import Iterator
from contextlib import contextmanager

from truestep.backends.batch import Chunk, pending_token
from truestep.scheduling.sequence import Sequence


@contextmanager
def assume_done(sequences: list[Sequence], chunks: list[Chunk]) -> Iterator[None]:
    """Inside, each token being drawn is a placeholder. Afterwards the sequences are as they were."""
    before, readouts = [], 0
    for seq, chunk in zip(sequences, chunks, strict=True):
        readouts += chunk.readouts
        if not seq.blocks:  # it has ended
            continue
        before.append((seq, seq.computed, seq.cached, seq.scored, seq.pooled, len(seq.output_ids)))
        seq.computed += len(chunk.token_ids)
        seq.cached = max(seq.cached, seq.computed)
        seq.scored += len(chunk.scored)
        seq.pooled += len(chunk.pooled)
        if chunk.draws and len(seq.output_ids) + 1 != seq.sampling.max_tokens:  # nothing follows the last
            seq.output_ids.append(pending_token(readouts - 1))
    try:
        yield
    finally:
        for seq, computed, cached, scored, pooled, length in before:
            seq.computed, seq.cached, seq.scored, seq.pooled = computed, cached, scored, pooled
            del seq.output_ids[length:]
