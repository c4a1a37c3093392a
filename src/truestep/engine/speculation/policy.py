"""How many draft tokens are worth checking: what a step costs, and how often they are accepted."""

import logging
import time
from bisect import bisect_right
from math import log
from typing import NamedTuple, Protocol, runtime_checkable
from weakref import WeakSet

from truestep.config import SPECULATIVE_TOKENS, EngineConfig
from truestep.core.block_pool import shared_length
from truestep.core.scheduler import LEAST_PACED_TOKENS, Scheduler
from truestep.core.sequence import Sequence
from truestep.core.step import Step
from truestep.metrics import Metrics

logger = logging.getLogger(__name__)

# Where each band of rows starts, and a first estimate of what one more row costs in it. The first rows are
# nearly free, since the step waits for the weights; later ones wait for arithmetic.
BANDS = {1: 0.03, 4: 0.05, 6: 0.1, 8: 0.14, 12: 0.15, 16: 0.15, 32: 0.15, 64: 0.15}
MANY_ROWS = 32
QUICK_ROW_SECONDS = 5e-4  # searching takes about 30 µs for each sequence
CHEAPEST_ROW = 0.015
LEARNING_RATE = 0.1
OUTLIER = 0.25  # a step that is further off than this was probably interrupted
PROBE_EVERY = 32  # steps. One offers rows at half price, or a band that once seemed dear is never retried
LEAST_SPEEDUP = 1.1  # from a draft model; a smaller expected gain is within the error of the estimates
# In each step without a draft model, its estimates move this far back to their priors, so it is retried.
FADE = 1 / 512
# Where steps overlap, drafts need the step in flight to end first, which idles the device for this share
# of a step. While fewer of the sequences than that have drafts, only those wait.
IDLE_SHARE = 1 / 8
LOOK_EVERY = 4  # steps. All wait this often even so, since a sequence cannot find drafts while it runs ahead


class DraftPlan(NamedTuple):
    lengths: list[int]  # how many of each sequence's draft tokens to check
    rate: float  # expected tokens for a unit of cost


class StepCosts:
    """The unit of cost is a step of one row."""

    def __init__(self, bands: dict[int, float] = BANDS) -> None:
        self.unit_seconds = 0.0  # until a step is measured
        self._starts, self._slopes = list(bands), list(bands.values())
        self._bases = [1.0] * len(bands)
        self._previous = (0, 0, 0.0)
        self._steps = 0
        self._settle()

    def __call__(self, rows: int) -> float:
        band = bisect_right(self._starts, rows) - 1
        return self._bases[band] + self._slopes[band] * (rows - self._starts[band])

    def plan(self, chances: list[list[float]], rows: int, spent: float = 0.0) -> DraftPlan:
        """The best draft tokens to add to a step of `rows`, after `spent` went into making them.

        `chances` has, for each sequence, the chance that each draft token and all before it are right.
        """
        plain, price = self(rows), 0.5 if self._steps % PROBE_EVERY == PROBE_EVERY - 1 else 1
        ranked = sorted(((chance, i) for i, own in enumerate(chances) for chance in own), reverse=True)
        tokens, taken, best = float(rows), 0, rows / (plain + spent)
        for count, (chance, _) in enumerate(ranked, 1):
            tokens += chance
            rate = tokens / (plain + spent + price * (self(rows + count) - plain))
            if rate > best:
                taken, best = count, rate
        lengths = [0] * len(chances)
        for _, index in ranked[:taken]:
            lengths[index] += 1
        return DraftPlan(lengths, best)

    def saturated(self, rows: int) -> bool:
        """Whether a step of so many rows is too quick, or too full, for drafts to repay the search."""
        if rows < MANY_ROWS:
            return False
        average = self(rows) / rows
        if 0 < self.unit_seconds * average < QUICK_ROW_SECONDS:
            return True
        probing = self._steps % (4 * PROBE_EVERY) == PROBE_EVERY - 1
        return not probing and LEAST_SPEEDUP * (self(rows + 1) - self(rows)) > average

    def observe(self, sequences: int, rows: int, seconds: float) -> None:
        """Learn from a step in which every sequence decoded."""
        self._steps += 1
        unit = seconds / self(rows)
        self.unit_seconds = blend(self.unit_seconds, unit) if self.unit_seconds else unit
        sequences_before, rows_before, seconds_before = self._previous
        self._previous = sequences, rows, seconds
        if sequences != sequences_before or rows == rows_before:
            return
        # Only the ratio of two steps in a row is used: the machine's speed and the contexts both drift.
        error = log(seconds / seconds_before * self(rows_before) / self(rows))
        gradient = [a - b for a, b in zip(self._gradient(rows), self._gradient(rows_before), strict=True)]
        stride = LEARNING_RATE * max(-OUTLIER, min(error, OUTLIER)) / (1 + sum(g * g for g in gradient))
        self._slopes = [slope + stride * g for slope, g in zip(self._slopes, gradient, strict=True)]
        self._settle()

    def _gradient(self, rows: int) -> list[float]:
        """Of the cost's logarithm, by each band's slope."""
        cost, stops = self(rows), [*self._starts[1:], rows]
        return [max(min(rows, b) - a, 0) / cost for a, b in zip(self._starts, stops, strict=True)]

    def _settle(self) -> None:
        """Join the bands up. One more row is never free, and never dearer than the average before it."""
        for band, start in enumerate(self._starts):
            if band:
                width = start - self._starts[band - 1]
                self._bases[band] = self._bases[band - 1] + self._slopes[band - 1] * width
            self._slopes[band] = min(max(self._slopes[band], CHEAPEST_ROW), self._bases[band] / start)


def blend(average: float, measured: float) -> float:
    """A moving average of times, which one stall cannot upset."""
    return average + (min(measured, 2 * average) - average) / 4


class AcceptanceRates:
    """By the strength of the evidence for a draft token. `prior` maps where a band starts to its rate."""

    def __init__(self, prior: dict[float, float], memory: int = 10) -> None:
        """`memory` is about how many of the latest draft tokens a rate reflects."""
        self._memory = memory
        self._starts, self._prior = list(prior), list(prior.values())
        self._rates = self._prior

    def __call__(self, strength: float) -> float:
        return self._rates[bisect_right(self._starts, strength) - 1]

    def record(self, strength: float, right: bool) -> None:
        band = bisect_right(self._starts, strength) - 1
        self._rates = self._rates.copy()  # copies of this object share the list
        self._rates[band] += (right - self._rates[band]) / self._memory

    def fade(self, share: float) -> None:
        """Move back towards the prior."""
        pairs = zip(self._rates, self._prior, strict=True)
        self._rates = [rate + (prior - rate) * share for rate, prior in pairs]


class Drafter(Protocol):
    def propose(self, budgets: dict[Sequence, int], rows: int) -> list[list[int]]:
        """Draft tokens for each sequence, within its budget, to add to a step that has `rows` already."""

    def release(self, seq: Sequence) -> None: ...

    def forget_all(self) -> None:
        """Drop whatever is kept from earlier sequences."""


@runtime_checkable
class StepReader(Protocol):
    """A drafter that needs more of the served model than its tokens."""

    def read(self, step: Step) -> None:
        """Take in a finished step, before the scheduler does."""


class Speculator:
    """Speculation as the engine sees it: draft tokens before a step, and a review after it."""

    def __init__(
        self, config: EngineConfig, scheduler: Scheduler, drafter: Drafter, costs: StepCosts, metrics: Metrics
    ) -> None:
        self.drafter = drafter
        self._reader = drafter if isinstance(drafter, StepReader) else None
        self._most = config.num_speculative_tokens or SPECULATIVE_TOKENS
        self._config, self._scheduler, self._costs, self._metrics = config, scheduler, costs, metrics
        self._barred: WeakSet[Sequence] = WeakSet()
        self._drafting = self._steps_ahead = 0  # sequences that last had drafts; steps since all could look
        self._reviewed = 0.0

    def propose(self) -> bool:
        running = self._scheduler.running
        if self._costs.saturated(len(running)):
            return True
        self._steps_ahead = self._steps_ahead + 1 if self._scheduler.in_flight else 0
        if self._steps_ahead and (
            self._steps_ahead >= LOOK_EVERY or self._drafting >= IDLE_SHARE * len(running)
        ):
            return False
        # Not before the first token, which must not wait for a draft.
        decoding = [seq for seq in running if seq.output_ids and seq.decoding and not seq.in_flight]
        if decoding:
            self._draft(decoding)
        self._drafting = sum(bool(seq.draft_ids) for seq in running)
        return True

    def _draft(self, decoding: list[Sequence]) -> None:
        started = time.perf_counter()
        others = [seq for seq in self._scheduler.running if not seq.decoding]
        rows = len(decoding) + sum(min(seq.goal - seq.computed, LEAST_PACED_TOKENS) for seq in others)
        try:
            drafts = self.drafter.propose(self._budgets(decoding), rows)
        except Exception:  # drafts only save time, so these sequences go on without
            logger.exception("drafting failed")
            self._barred.update(decoding)
            drafts = [[] for _ in decoding]
        for seq, draft in zip(decoding, drafts, strict=True):
            if seq.in_flight or seq.draft_ids:
                self._scheduler.discard(seq)
            if draft and self._scheduler.cache.mark(seq):
                ends = (index for index, token in enumerate(draft) if token in seq.stop_ids)
                seq.draft_ids = draft[: next(ends, None)]
        self._metrics.record_stage("draft", time.perf_counter() - started)

    def review(self, step: Step) -> None:
        if self._reader:
            self._read(self._reader, step)
        began, self._reviewed = max(step.started, self._reviewed), time.perf_counter()
        if len(step.rows) == len(step.samples) and step.size == sum(
            s.stop - s.start for s in step.samples.values()
        ):
            self._costs.observe(len(step.rows), step.size, self._reviewed - began)
        for seq, own in step.samples.items():
            if (drafted := own.stop - own.start - 1) and seq in step.errors:
                # A draft token may be to blame, which the sequence would never have met: try again without.
                self._barred.add(seq)
                self._scheduler.discard(seq)
                del step.errors[seq]
            elif drafted:
                self._metrics.record_draft(
                    drafted, shared_length(seq.draft_ids[:drafted], step.token_ids[own])
                )

    def release(self, seq: Sequence) -> None:
        self.drafter.release(seq)

    def forget_all(self) -> None:
        self.drafter.forget_all()

    def _read(self, reader: StepReader, step: Step) -> None:
        started = time.perf_counter()
        try:
            reader.read(step)
        except Exception:  # as in `propose`
            logger.exception("drafting failed")
            self._barred.update(step.rows)
        self._metrics.record_stage("draft", time.perf_counter() - started)

    def _budgets(self, decoding: list[Sequence]) -> dict[Sequence, int]:
        """Draft tokens must not take another sequence's rows, nor the blocks that keep it from preemption."""
        size, running = self._config.block_size, self._scheduler.running
        most = min(self._most, self._config.max_num_batched_tokens // len(decoding) - 1)
        crowded = self._scheduler.cache.pool.available < len(running) * (most // size + 1)
        budgets = {}
        for seq in decoding:
            # The step adds a token of its own, and max_tokens was checked against the context.
            budget = min(most, (seq.sampling.max_tokens or 0) - len(seq.output_ids) - 1)
            if crowded:
                budget = min(budget, -seq.length % size)
            barred = (self._barred and seq in self._barred) or (seq.grammar and seq.grammar.slow)
            budgets[seq] = 0 if barred else max(budget, 0)
        return budgets
