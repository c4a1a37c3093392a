"""A scheduler with a fake executor, whose cache slots each hold a hash of the prefix that wrote them."""

from itertools import accumulate

import numpy as np
from truestep.scheduling.block_pool import BlockPool
from truestep.scheduling.draws import random_key
from truestep.scheduling.pooler import Pooler
from truestep.scheduling.sequence import Sequence
from truestep.scheduling.states import RecurrentStates, States

from truestep.backends.batch import Chunk, ChunkResult, pending_token
from truestep.core.scheduler import Scheduler
from truestep.request import SamplingParams, Scoring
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


def hidden(rows: list[int]) -> np.ndarray:
    return np.array([[state % 1009 / 7, state % 10**9 / 3] for state in rows], np.float32)


def continuation(seq: Sequence, count: int) -> list[int]:
    """The first tokens of the sequence's reply, if it ran alone with no cache."""
    tokens = list(seq.prompt_ids)
    for _ in range(count):
        tokens.append(sample(states(seq, tokens)[-1], random_key(seq.seed, seq.choice, len(tokens))))
    return tokens[len(seq.prompt_ids) :]


class Simulation:
    def __init__(
        self,
        blocks=64,
        max_sequences=8,
        max_tokens=16,
        prefix_caching=True,
        *,
        slots=0,
        stride=16,
        overlaps=False,
        whole_prompts=False,
    ):
        self.pool = BlockPool(blocks, SIZE)
        recurrent = RecurrentStates(slots, SIZE, stride if prefix_caching else None) if slots else States()
        self.scheduler = Scheduler(
            self.pool, max_sequences, max_tokens, prefix_caching, recurrent, whole_prompts
        )
        self.overlaps, self.whole_prompts = overlaps, whole_prompts
        self.flight, self.last_drawn, self.steps_ahead = None, [], 0
        self.fed: dict[Sequence, list[int]] = {}
        self.slots = [None] * slots
        self.max_sequences, self.max_tokens = max_sequences, max_tokens
        self.memory = [[None] * SIZE for _ in range(blocks)]
        self.live: list[Sequence] = []
        self.paused: list[Sequence] = []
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
        if self.flight:
            self.flight[2].update(sequences)

    def pause(self, *sequences):
        self.remove(*sequences)
        self.paused += sequences

    def resume(self):
        for seq in self.paused:
            self.scheduler.add(seq)
        self.live, self.paused = self.live + self.paused, []

    def step(self, paced_tokens=1000, glitch=False) -> dict[Sequence, int]:
        """With `glitch`, the first chunk writes NaN, as it would not if it were computed again."""
        oldest = self.flight
        if oldest:
            plan = self.scheduler.schedule_after(oldest[0], paced_tokens)
            self.steps_ahead += bool(plan and plan.sequences)
        else:
            plan = self.scheduler.schedule(paced_tokens)
            assert plan.sequences
        self.flight = (plan, self._compute(plan, glitch), set()) if plan and plan.sequences else None
        if not self.overlaps:
            oldest, self.flight = self.flight, None
        shares = self._land(*oldest) if oldest else {}
        self.check()
        return shares

    def _compute(self, plan, glitch: bool) -> list[ChunkResult]:
        """A device does all of one step before the next."""
        sequences, step = plan
        rows = [len(chunk.token_ids) for chunk in step.chunks]
        assert all(rows) and (sum(rows) <= self.max_tokens or (self.whole_prompts and len(rows) == 1))
        assert len(self.scheduler.running) <= self.max_sequences
        self.rows += sum(rows)
        for source, destination in step.block_copies:
            self.memory[destination] = list(self.memory[source])
        for source, destination in step.state_copies:
            self.slots[destination] = self.slots[source]
        truths = []
        for index, (seq, chunk) in enumerate(zip(sequences, step.chunks, strict=True)):
            own = [
                token if token >= 0 else self.last_drawn[pending_token(token)] for token in chunk.token_ids
            ]
            before = self.fed.get(seq, [])[: chunk.position]  # some may still be unknown to the scheduler
            self.fed[seq] = before + seq.tokens(len(before), chunk.position) + own
            truths.append(states(seq, self.fed[seq]))
            self._write(seq, chunk, truths[-1], glitch and index == 0)
        results = [self._read(*pair) for pair in zip(step.chunks, truths, strict=True)]
        self.last_drawn = [token for r in results for part in (r.scored, r.drawn) for token in part.token_ids]
        return results

    def _land(self, plan, results: list[ChunkResult], removed: set[Sequence]) -> dict[Sequence, int]:
        outcomes = zip(plan.sequences, plan.step.chunks, results, strict=True)
        outcomes = [outcome for outcome in outcomes if outcome[0] not in removed]
        for seq, chunk, result in outcomes:
            self.scheduler.update(seq, len(chunk.token_ids), result)
        for seq, _, result in outcomes:
            if result.anomaly:
                self.failed.append(seq)
                self.remove(seq)
            elif (
                len(seq.output_ids) >= seq.sampling.max_tokens if seq.generates else seq.computed == seq.goal
            ) or seq.stop_ids.intersection(result.drawn.token_ids[:1].tolist()):
                self._finish(seq)
        return {seq: len(chunk.token_ids) for seq, chunk, _ in outcomes}

    def drain(self):
        self.resume()
        for _ in range(5000):
            if not self.live and not self.flight:
                return
            self.step()
        raise AssertionError("the scheduler has stalled")

    def check(self):
        self.pool.check_integrity(seq.blocks for seq in self.scheduler.running)
        assert sorted(self.scheduler.running + self.scheduler.waiting) == sorted(self.live)
        assert self.live or self.pool.used == 0
        assert all(queue == sorted(queue) for queue in (self.scheduler.running, self.scheduler.waiting))
        if self.slots:
            held = [seq.state for seq in self.scheduler.running]
            slots = self.scheduler._states
            assert sorted([*held, *slots._free, *slots._saved]) == list(range(len(self.slots)))

    def _write(self, seq: Sequence, chunk: Chunk, truth: list[int], glitch: bool):
        stop = chunk.position + len(chunk.token_ids)
        assert not self.whole_prompts or (chunk.position, stop) == (0, seq.length)
        if self.slots:
            held = self.slots[chunk.state_slot] if chunk.position else None
            assert not chunk.position or held in (truth[chunk.position - 1], NAN), "a wrong state"
            self.slots[chunk.state_slot] = NAN if glitch or held == NAN else truth[-1]
        for position in range(max(chunk.position, chunk.write_from), stop):
            index, slot = divmod(position, SIZE)
            block = seq.blocks[index]
            assert block.users == 1, "a write to a shared block"
            assert block.parent is None or slot >= len(block.tokens), "a write over published tokens"
            self.memory[chunk.blocks[index]][slot] = NAN if glitch else truth[position]

    def _read(self, chunk: Chunk, truth: list[int]) -> ChunkResult:
        stop = chunk.position + len(chunk.token_ids)
        held = [slot for block in chunk.blocks for slot in self.memory[block]][:stop]
        assert all(slot in (right, NAN) for slot, right in zip(held, truth, strict=True)), "a wrong hit"
        rows = [*(position - 1 for position in chunk.scored), *range(stop - len(chunk.draws), stop)]
        assert all(chunk.position <= row < stop for row in rows)
        before = [truth[row] for row in rows[: len(chunk.scored)]]
        scored = score(before, chunk.targets, chunk.scoring or Scoring())
        drawn = Scores.zeros(len(chunk.draws))
        for index, (row, draw) in enumerate(zip(rows[len(chunk.scored) :], chunk.draws, strict=True)):
            drawn.token_ids[index] = sample(truth[row], draw.key)
        rows += chunk.pooled
        poisoned = rows and (
            NAN in held[: rows[-1] + 1] or (self.slots and self.slots[chunk.state_slot] == NAN)
        )
        pooled = hidden([truth[row] for row in chunk.pooled]) if chunk.pooled else None
        return ChunkResult(scored, drawn, "the logits" if poisoned else None, pooled)

    def _finish(self, seq: Sequence):
        assert seq.output_ids == continuation(seq, len(seq.output_ids))
        if scoring := seq.scoring:
            before = states(seq, seq.prompt_ids)[scoring.start - 1 : -1]
            assert seq.prompt_scores == score(before, seq.prompt_ids[scoring.start :], scoring)
        if seq.pooling:
            alone = Pooler(seq.pooling, seq.length)
            alone.add(alone.positions.start, hidden(states(seq, seq.prompt_ids))[alone.positions])
            assert np.array_equal(seq.pooler.vector, alone.vector)
        self.finished.append(seq)
        self.remove(seq)
