"""Speculation as the loop sees it: guesses before a step, and a review after it."""

import logging
import time
from dataclasses import replace
from itertools import takewhile
from weakref import WeakSet

from truestep.backends.batch import Chunk, ChunkResult, Step
from truestep.config import SELF, SPECULATIVE_TOKENS, EngineConfig
from truestep.execution.executor import Executor
from truestep.execution.runner import Runner
from truestep.metrics import Metrics
from truestep.scheduling.block_pool import BlockPool
from truestep.scheduling.pace import LEAST_TOKENS
from truestep.scheduling.scheduler import Scheduler
from truestep.scheduling.sequence import Sequence
from truestep.scheduling.speculation.costs import StepCosts
from truestep.scheduling.speculation.drafter import Drafter
from truestep.scheduling.speculation.model import Draft, ModelDrafter
from truestep.scheduling.speculation.ngram import NgramDrafter
from truestep.scheduling.speculation.self_draft import SelfDrafter

log = logging.getLogger(__name__)

Outcome = tuple[Sequence, int, ChunkResult]  # with the rows that were computed


class Speculator:
    def __init__(
        self, config: EngineConfig, scheduler: Scheduler, runner: Runner, executor: Executor, metrics: Metrics
    ) -> None:
        self.costs = StepCosts()
        self.drafter = _drafter(config, self.costs, runner, executor, scheduler.pool)
        self._most = (config.num_speculative_tokens or SPECULATIVE_TOKENS) if runner.speculates else 0
        if config.num_speculative_tokens and not runner.speculates:
            log.warning("--num-speculative-tokens has no effect: here drafts are off without --speculate")
        self._max_rows = config.max_num_batched_tokens
        self._scheduler = scheduler
        self._metrics = metrics
        self._barred: WeakSet[Sequence] = WeakSet()

    def propose(self) -> None:
        if not self._most:
            return
        running = self._scheduler.running
        self.drafter.retain(running)
        # Not before the first token, which must not wait for a draft.
        if decoding := [seq for seq in running if seq.decoding and seq.output_ids]:
            started = time.perf_counter()
            self._propose(decoding)
            self._metrics.record_stage("draft", time.perf_counter() - started)

    def review(
        self, sequences: list[Sequence], step: Step, results: list[ChunkResult], seconds: float
    ) -> list[Outcome]:
        """Learn from a step, and return what the scheduler should take from it."""
        rows = [len(chunk.token_ids) for chunk in step.chunks]
        if self._most and rows and all(seq.decoding for seq in sequences):
            self.costs.observe(len(rows), sum(rows), seconds)
        outcomes = zip(sequences, rows, results, strict=True)
        return [self._check(*outcome) if outcome[0].draft_ids else outcome for outcome in outcomes]

    def _propose(self, decoding: list[Sequence]) -> None:
        running, pool = self._scheduler.running, self._scheduler.pool
        # Guesses must not take another sequence's rows, nor the blocks that keep it from preemption.
        most = min(self._most, self._max_rows // len(decoding) - 1)
        crowded = pool.available < len(running) * (most // pool.block_size + 1)
        rooms = {}
        for seq in decoding:
            # The step adds a token of its own, and max_tokens was checked against the context.
            room = min(most, (seq.sampling.max_tokens or 0) - len(seq.output_ids) - 1)
            if crowded:
                room = min(room, len(seq.blocks) * pool.block_size - seq.length)
            rooms[seq] = 0 if seq in self._barred else max(room, 0)
        rows = sum(min(max(seq.length - seq.computed, 1), LEAST_TOKENS) for seq in running)
        for seq, guesses in zip(decoding, self.drafter.propose(rooms, rows), strict=True):
            ends = (index for index, token in enumerate(guesses) if token in seq.stop_ids)
            seq.draft_ids = guesses[: next(ends, None)]

    def _check(self, seq: Sequence, rows: int, result: ChunkResult) -> Outcome:
        if result.anomaly and rows > 1:
            # A guess may be to blame, which the sequence would never have met: try again without any.
            self._barred.add(seq)
            return seq, 0, replace(result, drawn=result.drawn[:0], anomaly=None)
        pairs = zip(seq.draft_ids[: rows - 1], result.drawn.token_ids.tolist(), strict=False)
        self._metrics.record_draft(rows - 1, len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))))
        return seq, rows, result


def _drafter(
    config: EngineConfig, costs: StepCosts, runner: Runner, executor: Executor, pool: BlockPool
) -> Drafter:
    def run(chunks: list[Chunk]) -> tuple[list[ChunkResult], float]:
        return executor.submit_draft(chunks).result()

    ngrams = NgramDrafter(costs, sharing=config.enable_prefix_caching)
    model = runner.model.draft
    if model is None:
        return ngrams if runner.speculates else Drafter()
    if config.speculate == SELF:
        return SelfDrafter(costs, ngrams, run, model.size, pool)
    draft = Draft(
        run=run,
        size=model.size,
        max_positions=model.decoder.max_positions,
        max_rows=config.max_num_batched_tokens,
        target_vocab_size=runner.model.decoder.vocab_size,
    )
    own_pool = BlockPool(runner.blocks, config.block_size)
    return ModelDrafter(costs, draft, own_pool, config.enable_prefix_caching)
