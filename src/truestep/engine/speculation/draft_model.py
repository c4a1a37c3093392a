"""Drafts with a model, for as long as each of its steps is likely to pay: a smaller one, or a 4-bit copy."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from math import exp

from truestep.backends.cache import Cache
from truestep.backends.protocol import Program
from truestep.core.cache import CacheManager
from truestep.core.sequence import Sequence
from truestep.core.step import Step
from truestep.engine.speculation.ngram import Matcher, NgramDrafter
from truestep.engine.speculation.policy import FADE, LEAST_SPEEDUP, AcceptanceRates, StepCosts, blend

Run = Callable[[Step], None]  # runs a step on the draft model, and gives it its result

# Acceptance rates by the probability that the draft model gives its token, and before that token is sampled.
UNSEEN = -1.0
MODEL_PRIOR: dict[float, float] = {
    UNSEEN: 0.65,
    0: 0.3,
    0.2: 0.45,
    0.4: 0.62,
    0.6: 0.78,
    0.8: 0.9,
    0.95: 0.97,
}
COPY_PRIOR: dict[float, float] = {UNSEEN: 0.88, 0: 0.55, 0.2: 0.72, 0.4: 0.8, 0.6: 0.94, 0.8: 0.99}
COPY_MEMORY = 40  # a model and its copy agree at a steady rate, so a few misses say little

CATCH_UP_ROWS = 128  # of a prompt, in one step of the draft model, so that the streams do not stall
PAYBACK = 2  # catching up must be expected to save this many times its cost
SHORT_REPLY = 16  # a reply is expected to go on for as long as it has already, and this many tokens more
# The copy checks likely n-gram tokens in its own step, which may so yield several draft tokens. Its rows are
# cheap only while they are few.
HINT_CHANCE, HINT_ROWS = 0.35, 4


@dataclass(frozen=True)
class DraftRunner:
    """A draft model, compiled, with its cache. Its steps never overlap, and count in no metric."""

    program: Program
    cache: Cache
    vocab_size: int

    def run(self, step: Step) -> None:
        layers = step.pack(self.vocab_size)
        batch, started = step.constrained(), time.perf_counter()
        for slots in step.copies_before:
            self.cache.copy(*slots)
        self.program.launch_layers(layers)
        wait = self.program.launch(batch)
        for slots in step.copies_after:
            self.cache.copy(*slots)
        result = wait()
        step.seconds = time.perf_counter() - started
        step.unpack(result)


class DraftPrice:
    """What a draft model's step costs. It is learned as a share of the served model's with as many rows."""

    def __init__(self, costs: StepCosts, size: float) -> None:
        self.share = self._size = size
        self._costs = costs

    def __call__(self, rows: int) -> float:
        return self.share * self._costs(rows)

    def observe(self, rows: int, seconds: float) -> None:
        if unit := self._costs.unit_seconds:
            self.share = blend(self.share, seconds / (unit * self._costs(rows)))

    def fade(self) -> None:
        self.share += (min(self._size, self.share) - self.share) * FADE


class Draft:
    """What a draft model has proposed for one sequence in this step, and how far to believe it."""

    def __init__(self, seq: Sequence, rates: AcceptanceRates) -> None:
        self.seq, self.rates = seq, rates
        self.token_ids: list[int] = []
        self.chances: list[float] = []  # that each token and all before it are accepted
        self.budget = 0  # for more tokens in this step
        self.failed = False  # the model gave NaN
        self._confidences: list[float] = []
        self._outputs = len(seq.output_ids)

    @property
    def next_chance(self) -> float:
        return self._chance(UNSEEN)

    @property
    def unchecked(self) -> bool:
        return len(self.seq.output_ids) == self._outputs

    def add(self, token: int, logprob: float) -> None:
        self.token_ids.append(token)
        self.chances.append(self._chance(exp(logprob)))
        self._confidences.append(exp(logprob))
        self.budget -= 1

    def settle(self, budget: int) -> int:
        """Learn from the tokens that really came, and start afresh. Returns where the draft went wrong."""
        right, gained = 0, self.seq.output_ids[self._outputs :]
        for drafted, confidence, token in zip(self.token_ids, self._confidences, gained, strict=False):
            self.rates.record(confidence, drafted == token)
            self.rates.record(UNSEEN, drafted == token)
            if drafted != token:
                break
            right += 1
        self.token_ids, self.chances, self._confidences = [], [], []
        self.budget, self._outputs = 0 if self.failed else budget, len(self.seq.output_ids)
        return self.seq.length - len(gained) + right

    def _chance(self, confidence: float) -> float:
        return self.rates(confidence) * (self.chances[-1] if self.chances else 1)


def samples_of(step: Step, seq: Sequence) -> list[tuple[int, float]]:
    own = step.samples.get(seq, slice(0))
    return list(zip(step.token_ids[own], step.result.scores.token_logprobs[own].tolist(), strict=True))


class ModelDrafter:
    """A smaller model, with a cache of its own.

    Each draft has a sequence of its own, with the target's seed, so that both draw the same random numbers.
    """

    def __init__(
        self,
        costs: StepCosts,
        run: Run,
        cache: CacheManager,
        *,
        copy_slot: Callable[[int, int, int], None],
        size: float,
        max_positions: int,
        max_rows: int,
        target_vocab_size: int,
    ) -> None:
        self.cache, self._copy_slot = cache, copy_slot
        self._costs, self._run, self._price = costs, run, DraftPrice(costs, size)
        self._max_positions, self._max_rows, self._target_vocab_size = (
            max_positions,
            max_rows,
            target_vocab_size,
        )
        self._drafts: dict[Sequence, Draft] = {}
        # A sequence starts with the rates that the last one of its kind, greedy or not, ended with.
        self._inherited: defaultdict[bool, AcceptanceRates] = defaultdict(
            lambda: AcceptanceRates(MODEL_PRIOR)
        )

    def propose(self, budgets: dict[Sequence, int], rows: int) -> list[list[int]]:
        drafts = [self._follow(seq, budget) for seq, budget in budgets.items()]
        chosen = self._choose_first(drafts, rows)
        for draft in drafts:
            if draft not in chosen:
                draft.budget = 0
                draft.rates.fade(FADE)
        if not chosen:
            self._price.fade()
        spent = 0.0
        while chosen:
            spent += self._step(chosen)
            rate = self._costs.plan([draft.chances for draft in drafts], rows, spent).rate
            chosen, next_rate = self._choose(drafts, rows, spent)
            if next_rate <= rate:
                break
        for pending in self.cache.take_copies({})[0]:  # else they would pile up while the model rests
            self._copy_slot(*pending)
        lengths = self._costs.plan([draft.chances for draft in drafts], rows, spent).lengths
        return [draft.token_ids[:length] for draft, length in zip(drafts, lengths, strict=True)]

    def release(self, target: Sequence) -> None:
        if draft := self._drafts.pop(target, None):
            seq = draft.seq
            self._inherited[target.sampling.temperature == 0] = draft.rates
            if seq in self.cache:
                seq.computed = min(seq.computed, draft.settle(0), seq.length - 1)
                self.cache.release(seq)

    def forget_all(self) -> None:
        self.cache.forget_all()

    def _follow(self, target: Sequence, budget: int) -> Draft:
        """Undo the rows of draft tokens that were wrong."""
        if (draft := self._drafts.get(target)) and draft.seq.computed >= target.length and draft.unchecked:
            self.release(target)  # the target sat the step out, and a recurrent state cannot go back so far
        draft = self._drafts.get(target) or self._start(target)
        seq = draft.seq
        right = min(draft.settle(max(min(budget, self._max_positions + 1 - seq.length), 0)), seq.length - 1)
        seq.draft_ids = draft.token_ids
        if not draft.failed:
            if right < seq.computed:
                seq.computed = self.cache.rewind(seq, right)
            self.cache.commit(seq, 0)
        return draft

    def _start(self, target: Sequence) -> Draft:
        seq = Sequence(
            prompt_ids=target.prompt_ids,
            output_ids=target.output_ids,  # the same list, which only the target adds to
            sampling=replace(target.sampling, logprobs=None, logprob_token_ids=None),
            choice=target.choice,
            stop_ids=target.stop_ids,
            grammar=target.grammar,
            namespace=target.namespace[-1:],  # the salt: the target's weights and adapter do not matter
        )
        draft = self._drafts[target] = Draft(seq, copy(self._inherited[target.sampling.temperature == 0]))
        draft.failed = not self.cache.fits(seq, hit := self.cache.match(seq))
        if not draft.failed:
            self.cache.admit(seq, hit)
            seq.computed = hit.start
        return draft

    def _choose_first(self, drafts: list[Draft], rows: int) -> list[Draft]:
        """Those worth a first token, and worth whatever the model must read before it can sample one."""
        chosen, rate = self._choose(drafts, rows, 0)
        plain_rate = rows / self._costs(rows)
        if not chosen or rate < LEAST_SPEEDUP * plain_rate:
            return []
        saved_by_token = (1 / plain_rate - 1 / rate) * rows / len(chosen)
        for draft in chosen:
            seq, produced = draft.seq, len(draft.seq.output_ids)
            to_come = min(produced + SHORT_REPLY, (seq.sampling.max_tokens or 0) - produced)
            if (
                PAYBACK * self._price.share * (self._costs(seq.goal - seq.computed) - 1)
                > saved_by_token * to_come
            ):
                draft.budget = 0
        return [draft for draft in chosen if draft.budget]

    def _choose(self, drafts: list[Draft], rows: int, spent: float) -> tuple[list[Draft], float]:
        """Those whose next token would be checked, and the rate to expect after sampling it."""
        cost = self._price(max(sum(draft.budget > 0 for draft in drafts), 1))
        chances = [[*draft.chances, draft.next_chance] if draft.budget else draft.chances for draft in drafts]
        plan = self._costs.plan(chances, rows, spent + cost)
        pairs = zip(drafts, plan.lengths, strict=True)
        return [draft for draft, length in pairs if length > len(draft.chances)], plan.rate

    def _step(self, drafts: list[Draft]) -> float:
        """Run the model once for all of them. Returns the cost, less that of catching up."""
        rows: dict[Sequence, range] = {}
        left = min(CATCH_UP_ROWS + len(drafts), self._max_rows)
        for draft in sorted(drafts, key=lambda draft: draft.seq.goal - draft.seq.computed):
            seq = draft.seq
            own = range(seq.computed, min(self.cache.next_stop(seq), seq.computed + left))
            if own and self.cache.reserve(seq) and (seq.computed != seq.length or self.cache.mark(seq)):
                rows[seq], left = own, left - len(own)
            if seq not in rows or own.stop < seq.goal:
                draft.budget = 0
        if not rows:
            return 0
        self._run(step := Step(rows, self.cache))
        for draft in drafts:
            if draft.seq in rows:
                self._advance(draft, step)
        self._price.observe(step.size, step.seconds)
        return self._price(len(rows))

    def _advance(self, draft: Draft, step: Step) -> None:
        seq = draft.seq
        if seq in step.errors:
            draft.failed, draft.budget = True, 0
            self.cache.purge(seq)
            self.cache.release(seq)
            return
        seq.computed = step.rows[seq].stop
        for token, logprob in samples_of(step, seq):
            if token >= self._target_vocab_size or token in seq.stop_ids:
                draft.budget = 0  # the target cannot read this token, or need not
            else:
                draft.add(token, logprob)


class InPlaceDrafter(ABC):
    """A model that works in the served model's cache, and so never has a prompt to catch up with.

    Where n-grams promise more, or it would not pay, they draft instead.
    """

    prior: dict[float, float]  # these two are for its `AcceptanceRates`
    memory: int

    def __init__(self, costs: StepCosts, cache: CacheManager, ngrams: NgramDrafter, size: float) -> None:
        self._costs, self._cache, self._ngrams = costs, cache, ngrams
        self._price = DraftPrice(costs, size)
        self._drafts: dict[Sequence, Draft] = {}

    def propose(self, budgets: dict[Sequence, int], rows: int) -> list[list[int]]:
        drafts = [self._follow(seq, budget) for seq, budget in budgets.items()]
        proposals = [self._ngrams.follow(seq).propose(budget) for seq, budget in budgets.items()]
        plan = self._costs.plan([proposal.chances for proposal in proposals], rows)
        rate = self._expected_rate(drafts, rows)
        if self._pays(rate, plan.rate, rows):
            return self._draft(drafts, rows, rate)
        self._price.fade()
        for draft in drafts:
            draft.rates.fade(FADE)
        return [proposal.token_ids[:length] for proposal, length in zip(proposals, plan.lengths, strict=True)]

    def release(self, seq: Sequence) -> None:
        self._ngrams.release(seq)
        self._drafts.pop(seq, None)

    def forget_all(self) -> None:
        self._ngrams.forget_all()

    def _follow(self, seq: Sequence, budget: int) -> Draft:
        if seq not in self._drafts:
            self._drafts[seq] = Draft(seq, AcceptanceRates(self.prior, self.memory))
        self._drafts[seq].settle(budget)
        return self._drafts[seq]

    def _expected_rate(self, drafts: list[Draft], rows: int) -> float:
        """Tokens for a unit of cost, with the best fixed number of draft tokens."""
        tokens, spent, best, depth = float(rows), 0.0, 0.0, 0
        while going := [draft for draft in drafts if draft.budget > depth]:
            depth += 1
            tokens += sum(draft.next_chance**depth for draft in going)
            rows += len(going)
            spent += self._price(len(going))
            rate = tokens / (self._costs(rows) + spent)
            if rate < best:
                break
            best = rate
        return best

    def _pays(self, rate: float, ngram_rate: float, rows: int) -> bool:
        return rate > max(ngram_rate, LEAST_SPEEDUP * rows / self._costs(rows))

    def _draft(self, drafts: list[Draft], rows: int, rate: float) -> list[list[int]]:
        spent, going = 0.0, [draft for draft in drafts if draft.budget and self._can_start(draft.seq)]
        while going:
            spent += self._step(going)
            drafted = sum(len(draft.token_ids) for draft in drafts)
            going = self._worth_another([draft for draft in going if draft.budget], rows + drafted, rate)
        lengths = self._costs.plan([draft.chances for draft in drafts], rows, spent).lengths
        return [draft.token_ids[:length] for draft, length in zip(drafts, lengths, strict=True)]

    def _worth_another(self, drafts: list[Draft], rows: int, rate: float) -> list[Draft]:
        """Those whose next tokens should yield more than their cost would at `rate`, in a later step."""
        ranked = sorted(drafts, key=lambda draft: draft.next_chance, reverse=True)
        tokens, taken, best = 0.0, 0, 0.0
        for count, draft in enumerate(ranked, 1):
            tokens += draft.next_chance
            gain = tokens - rate * (self._price(count) + self._costs(rows + count) - self._costs(rows))
            if gain > best:
                taken, best = count, gain
        return ranked[:taken]

    @abstractmethod
    def _can_start(self, seq: Sequence) -> bool: ...

    @abstractmethod
    def _step(self, drafts: list[Draft]) -> float:
        """Add to each draft, or end its budget. Returns the cost."""


class SelfDrafter(InPlaceDrafter):
    """The served model's own 4-bit copy.

    Its rows count as in flight until they are discarded, and the step that checks its tokens computes them
    again.
    """

    prior, memory = COPY_PRIOR, COPY_MEMORY

    def __init__(
        self, costs: StepCosts, run: Run, cache: CacheManager, ngrams: NgramDrafter, size: float
    ) -> None:
        super().__init__(costs, cache, ngrams, size)
        self._run = run

    def _can_start(self, seq: Sequence) -> bool:
        return self._cache.mark(seq)

    def _step(self, drafts: list[Draft]) -> float:
        """Run the copy once: a row for each one's last token, and one for each hint. Returns the cost."""
        rows: dict[Sequence, range] = {}
        in_place = all(group.rewinds_in_place for group in self._cache.groups)  # a hint may be wrong
        most_hints = HINT_ROWS // len(drafts) - 1 if in_place else 0
        for draft in sorted(drafts, key=lambda draft: draft.seq.adapter_slot):  # as the scheduler orders rows
            seq = draft.seq
            hints = _hints(self._ngrams.follow(seq), draft, most_hints)
            seq.draft_ids = draft.token_ids + hints
            if self._cache.reserve(seq):
                rows[seq] = range(seq.computed + len(draft.token_ids), seq.goal)
                seq.in_flight = seq.goal - seq.computed
        if rows:
            self._run(step := Step(rows, self._cache))
            if step.size == len(rows):  # the price is that of one row for each
                self._price.observe(step.size, step.seconds)
        for draft in drafts:
            if draft.seq in rows and draft.seq not in step.errors:
                self._advance(draft, step)
            else:
                draft.failed, draft.budget = draft.seq in rows, 0
        return self._price(len(drafts))

    def _advance(self, draft: Draft, step: Step) -> None:
        hints = draft.seq.draft_ids[len(draft.token_ids) :]
        for (token, logprob), hint in zip(samples_of(step, draft.seq), [*hints, None], strict=True):
            if token in draft.seq.stop_ids:
                draft.budget = 0
                break
            draft.add(token, logprob)
            if token != hint:
                break


def _hints(matcher: Matcher, draft: Draft, most: int) -> list[int]:
    proposal = matcher.propose(min(most, draft.budget - 1), after=draft.token_ids)
    return proposal.token_ids[: sum(chance >= HINT_CHANCE for chance in proposal.chances)]
