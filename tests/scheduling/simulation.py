"""A scheduler with a fake executor, whose cache slots each hold a hash of the prefix that wrote them."""

from itertools import accumulate

import numpy as np

from truestep.batch import Chunk, ChunkResult
from truestep.request import SamplingParams, Scoring
from truestep.scheduling.block_pool import BlockPool
from truestep.scheduling.draws import random_key
from truestep.scheduling.scheduler import Scheduler
from truestep.scheduling.sequence import Sequence
from truestep.scores import Scores

SIZE = 4  # small blocks and few kinds of token make boundaries and shared prefixes common
KINDS = 3
NAN = "NaN"


def states(seq: Sequence, tokens: list[int]) -> list[int]:
    """What each token's slot should hold."""
    return list(accumulate(tokens, lambda *pair: hash(pair), initial=int(seq.namespace[0])))[1:]


def sample(state: int, key: int) -> int:
    return hash((state, key)) % KINDS


def score(before: list[int], targets: list[int], scoring: Scoring) -> Scores:
    scores = Scores.zeros(len(targets), scoring.top_k, 0 if scoring.candidates is None else 1)
    rows = np.array([hash((state, scoring.temperature)) % 10**6 for state in before], np.int32)
    scores.token_ids[:], scores.token_logprobs[:] = targets, rows + targets
    scores.top_ids[:] = rows[:, None] + np.arange(scoring.top_k)
    scores.candidate_logprobs[:] = rows[:, None]
    return scores


def continuation(seq: Sequence, count: int) -> list[int]:
    """The first tokens of the sequence's reply, if it ran alone with no cache."""
    tokens = list(seq.prompt_ids)
    for _ in range(count):
        tokens.append(sample(states(seq, tokens)[-1], random_key(seq.seed, seq.choice, len(tokens))))
    return tokens[len(seq.prompt_ids) :]


class Simulation:
    def __init__(self, blocks=64, max_sequences=8, max_tokens=16, prefix_caching=True):
        self.pool = BlockPool(blocks, SIZE)
        self.scheduler = Scheduler(self.pool, max_sequences, max_tokens, prefix_caching)
        self.max_sequences, self.max_tokens = max_sequences, max_tokens
        self.memory = [[None] * SIZE for _ in range(blocks)]
        self.live: list[Sequence] = []
        self.finished: list[Sequence] = []
        self.failed: list[Sequence] = []
        self.rows = 0

    def add(self, prompt, max_tokens=1, seed=0, namespace="0", **fields) -> Sequence:
        sampling = SamplingParams(max_tokens=max_tokens)
        seq = Sequence(
            prompt_ids=list(prompt), sampling=sampling, seed=seed, namespace=(namespace,), **fields
        )
        self.scheduler.add(seq)
        self.live.append(seq)
        return seq

    def remove(self, *sequences):
        self.scheduler.remove(set(sequences))
        self.live = [seq for seq in self.live if seq not in sequences]

    def step(self, paced_tokens=1000, glitch=False) -> dict[Sequence, int]:
        """With `glitch`, the first chunk writes NaN, as it would not if it were computed again."""
        sequences, step = self.scheduler.schedule(paced_tokens)
        shares = {seq: len(chunk.token_ids) for seq, chunk in zip(sequences, step.chunks, strict=True)}
        assert 0 < sum(shares.values()) <= self.max_tokens
        assert len(self.scheduler.running) <= self.max_sequences
        self.rows += sum(shares.values())
        for source, destination in step.block_copies:
            self.memory[destination] = list(self.memory[source])
        for index, (seq, chunk) in enumerate(zip(sequences, step.chunks, strict=True)):
            self._write(seq, chunk, glitch and index == 0)
        results = [self._read(seq, chunk) for seq, chunk in zip(sequences, step.chunks, strict=True)]
        for seq, result in zip(sequences, results, strict=True):
            self.scheduler.update(seq, shares[seq], result)
        for seq, result in zip(sequences, results, strict=True):
            if result.anomaly:
                self.failed.append(seq)
                self.remove(seq)
            elif (
                len(seq.output_ids) >= seq.sampling.max_tokens if seq.generates else seq.computed == seq.goal
            ):
                self._finish(seq)
        self.check()
        return shares

    def drain(self):
        for _ in range(5000):
            if not self.live:
                return
            self.step()
        raise AssertionError("the scheduler has stalled")

    def check(self):
        self.pool.check_integrity(seq.blocks for seq in self.scheduler.running)
        assert sorted(self.scheduler.running + self.scheduler.waiting) == sorted(self.live)
        assert self.live or self.pool.used == 0

    def _write(self, seq: Sequence, chunk: Chunk, glitch: bool):
        stop = chunk.position + len(chunk.token_ids)
        truth = states(seq, seq.tokens(0, chunk.position) + chunk.token_ids)
        for position in range(max(chunk.position, chunk.write_from), stop):
            index, slot = divmod(position, SIZE)
            block = seq.blocks[index]
            assert block.users == 1, "a write to a shared block"
            assert block.parent is None or slot >= len(block.tokens), "a write over published tokens"
            self.memory[chunk.blocks[index]][slot] = NAN if glitch else truth[position]

    def _read(self, seq: Sequence, chunk: Chunk) -> ChunkResult:
        stop = chunk.position + len(chunk.token_ids)
        held = [slot for block in chunk.blocks for slot in self.memory[block]][:stop]
        truth = states(seq, seq.tokens(0, stop))
        assert all(slot in (right, NAN) for slot, right in zip(held, truth, strict=True)), "a wrong hit"
        rows = [*(position - 1 for position in chunk.scored), *range(stop - len(chunk.draws), stop)]
        assert all(chunk.position <= row < stop for row in rows)
        before = [truth[row] for row in rows[: len(chunk.scored)]]
        scored = score(before, chunk.targets, chunk.scoring or Scoring())
        drawn = Scores.zeros(len(chunk.draws))
        for index, (row, draw) in enumerate(zip(rows[len(chunk.scored) :], chunk.draws, strict=True)):
            drawn.token_ids[index] = sample(truth[row], draw.key)
        return ChunkResult(scored, drawn, "the logits" if rows and NAN in held[: rows[-1] + 1] else None)

    def _finish(self, seq: Sequence):
        assert seq.output_ids == continuation(seq, len(seq.output_ids))
        if scoring := seq.scoring:
            before = states(seq, seq.prompt_ids)[scoring.start - 1 : -1]
            assert seq.prompt_scores == score(before, seq.prompt_ids[scoring.start :], scoring)
        self.finished.append(seq)
        self.remove(seq)
