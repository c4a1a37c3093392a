"""Runs the scheduler's steps on the executor: one at a time, or two in flight where the back end overlaps."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from truestep.config import EngineConfig
from truestep.engine.speculator import Speculator
from truestep.execution.executor import Executor, Launched
from truestep.execution.runner import Runner
from truestep.metrics import Metrics
from truestep.request import Pooling, SamplingParams
from truestep.scheduling.block_pool import BlockPool
from truestep.scheduling.pace import Pace
from truestep.scheduling.scheduler import Plan, Scheduler
from truestep.scheduling.sequence import Sequence
from truestep.scheduling.states import RecurrentStates, States
from truestep.scores import Scores

LEAST_STRIDE = 256  # tokens between the regular checkpoints of a recurrent state


@dataclass(frozen=True, slots=True)
class Progress:
    """What a step did for one sequence."""

    seq: Sequence
    gained: list[int]
    drawn: Scores
    anomaly: str | None
    started: float  # when the step was planned


@dataclass(frozen=True)
class _Flight:
    plan: Plan
    launched: Future[Launched]
    started: float
    removed: set[Sequence] = field(default_factory=set)  # since the launch: their results are void


class Stepper:
    def __init__(self, config: EngineConfig, runner: Runner, executor: Executor, metrics: Metrics) -> None:
        caching = config.enable_prefix_caching and not runner.whole_prompts
        stride = max(config.max_num_batched_tokens, LEAST_STRIDE) if caching else None
        self.scheduler = Scheduler(
            BlockPool(runner.blocks, config.block_size),
            config.max_num_seqs,
            config.max_num_batched_tokens,
            caching,
            states=RecurrentStates(runner.states, config.block_size, stride) if runner.states else States(),
            whole_prompts=runner.whole_prompts,
        )
        self.speculator = Speculator(config, self.scheduler, runner, executor, metrics)
        # Guesses follow from the last step's tokens, so speculation cannot run ahead of them.
        self._overlaps = runner.backend.overlaps and not runner.speculates
        self._embeds = runner.model.decoder.head is None
        self._executor = executor
        self._metrics = metrics
        self._pace = Pace()
        self._flight: _Flight | None = None
        self._landed = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._flight or self.scheduler.running or self.scheduler.waiting)

    def step(self) -> list[Progress]:
        """Launch a step if one can be planned, and wait for the oldest."""
        oldest, self._flight = self._flight, self._launch()
        if not self._overlaps:
            oldest, self._flight = self._flight, None
        return self._land(oldest) if oldest else []

    def remove(self, sequences: set[Sequence]) -> None:
        self.scheduler.remove(sequences)
        if self._flight:
            self._flight.removed.update(sequences)
        self.speculator.drafter.retain(self.scheduler.running)

    def forget_all(self) -> None:
        self.scheduler.pool.forget_all()
        self.speculator.drafter.forget_all()

    def probe(self) -> str | None:
        """Run one token through the idle model: weights that have diverged may be finite, yet overflow."""
        sampling = SamplingParams(max_tokens=0 if self._embeds else 1)
        pooling = Pooling(modes=["cls"]) if self._embeds else None
        seq = Sequence(prompt_ids=[0], sampling=sampling, seed=0, pooling=pooling)
        self.scheduler.add(seq)
        (result,) = self._executor.finish(self._executor.launch(self.scheduler.schedule(1).step)).result()
        self.scheduler.remove({seq})
        return result.anomaly

    def _launch(self) -> _Flight | None:
        self.speculator.propose()
        started, preemptions = time.perf_counter(), self.scheduler.preemptions
        plan: Plan | None
        if self._flight:
            plan = self.scheduler.schedule_after(self._flight.plan, self._pace.tokens)
        else:
            plan = self.scheduler.schedule(self._pace.tokens)
        self._metrics.preemptions.inc(self.scheduler.preemptions - preemptions)
        self._metrics.record_stage("schedule", time.perf_counter() - started)
        return _Flight(plan, self._executor.launch(plan.step), started) if plan and plan.sequences else None

    def _land(self, flight: _Flight) -> list[Progress]:
        results = self._executor.finish(flight.launched).result()
        began, self._landed = max(flight.started, self._landed), time.perf_counter()
        step = flight.plan.step
        rows = sum(len(chunk.token_ids) for chunk in step.chunks)
        self._pace.observe(rows, self._landed - began)
        self._metrics.computed_tokens.inc(rows)
        outcomes = self.speculator.review(flight.plan.sequences, step, results, self._landed - began)
        return [
            Progress(
                seq, self.scheduler.update(seq, count, result), result.drawn, result.anomaly, flight.started
            )
            for seq, count, result in outcomes
            if seq not in flight.removed
        ]
