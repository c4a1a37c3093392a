"""Guesses with the served model's own 4-bit copy, which works in the served model's cache.

The copy never reads a prompt: it attends to the keys and values that the served model left. It writes only
from the last token on, where nothing is cached yet, and the step that checks its guesses writes there again.
"""

from collections.abc import Callable

from truestep.backends.batch import Chunk, ChunkResult
from truestep.scheduling.block_pool import BlockPool
from truestep.scheduling.sequence import Sequence
from truestep.scheduling.speculation.costs import FADE, LEAST_SPEEDUP, DraftPrice, StepCosts
from truestep.scheduling.speculation.drafter import Drafter
from truestep.scheduling.speculation.guesses import UNSEEN, Guesses
from truestep.scheduling.speculation.ngram import Matcher, NgramDrafter
from truestep.scheduling.speculation.odds import Odds

PRIOR: dict[float, float] = {UNSEEN: 0.88, 0: 0.55, 0.2: 0.72, 0.4: 0.8, 0.6: 0.94, 0.8: 0.99}
MEMORY = 40  # guesses. The two models agree at a steady rate, and a few misses say little
# The copy checks likely n-gram guesses in its own step, which may so yield several guesses. Its rows are
# cheap only while they are few.
HINT_CHANCE, HINT_ROWS = 0.35, 4


class _Drafting:
    """One sequence's part in the copy's steps."""

    def __init__(self, seq: Sequence, matcher: Matcher) -> None:
        self.seq, self.matcher = seq, matcher
        self.guesses = Guesses(Odds(PRIOR, MEMORY))
        self.room = 0  # for more guesses in this step
        self._failed = False
        self._known = len(seq.output_ids)

    def follow(self, room: int) -> None:
        self.guesses.settle(self.seq.output_ids[self._known :])
        self._known = len(self.seq.output_ids)
        self.room = 0 if self._failed else room

    def hints(self, most: int) -> list[int]:
        proposal = self.matcher.propose(min(most, self.room - 1), after=self.guesses.token_ids)
        return proposal.token_ids[: sum(chance >= HINT_CHANCE for chance in proposal.chances)]

    def chunk(self, hints: list[int]) -> Chunk:
        """A row for the last token or guess, and one for each hint."""
        self.seq.draft_ids = self.guesses.token_ids + hints
        return self.seq.chunk(1 + len(hints), skip=len(self.guesses.token_ids))

    def advance(self, hints: list[int], result: ChunkResult) -> None:
        if result.anomaly:
            self._failed, self.room = True, 0
            return
        drawn = zip(result.drawn.token_ids.tolist(), result.drawn.token_logprobs.tolist(), strict=True)
        for (token, logprob), hint in zip(drawn, [*hints, None], strict=True):
            if token in self.seq.stop_ids:
                self.room = 0
                break
            self.guesses.add(token, logprob)
            self.room -= 1
            if token != hint:
                break


class SelfDrafter(Drafter):
    """Where n-grams promise more than the copy, or the copy would not pay, they guess in its place."""

    def __init__(
        self,
        costs: StepCosts,
        ngrams: NgramDrafter,
        run: Callable[[list[Chunk]], tuple[list[ChunkResult], float]],
        size: float,
        pool: BlockPool,
    ) -> None:
        """`pool` is the scheduler's. The rooms given to `propose` must fit in what it has available."""
        self._costs, self._ngrams, self._run, self._pool = costs, ngrams, run, pool
        self._price = DraftPrice(costs, size)
        self._states: dict[Sequence, _Drafting] = {}

    def propose(self, rooms: dict[Sequence, int], rows: int) -> list[list[int]]:
        states = [self._follow(seq, room) for seq, room in rooms.items()]
        proposals = [state.matcher.propose(rooms[state.seq]) for state in states]
        plan = self._costs.plan([proposal.chances for proposal in proposals], rows)
        rate = self._expected_rate(states, rows)
        if self._pays(rate, plan.rate, rows):
            return self._draft(states, rows, rate)
        self._price.fade()
        for state in states:
            state.guesses.odds.fade(FADE)
        return [proposal.token_ids[:length] for proposal, length in zip(proposals, plan.lengths, strict=True)]

    def retain(self, running: list[Sequence]) -> None:
        self._ngrams.retain(running)
        self._states = {seq: self._states[seq] for seq in running if seq in self._states}

    def forget_all(self) -> None:
        self._ngrams.forget_all()

    def _follow(self, seq: Sequence, room: int) -> _Drafting:
        matcher = self._ngrams.follow(seq)
        if seq not in self._states:
            self._states[seq] = _Drafting(seq, matcher)
        self._states[seq].follow(room)
        return self._states[seq]

    def _expected_rate(self, states: list[_Drafting], rows: int) -> float:
        """Tokens for a unit of cost, with the best fixed number of guesses."""
        tokens, spent, best, depth = float(rows), 0.0, 0.0, 0
        while going := [state for state in states if state.room > depth]:
            depth += 1
            tokens += sum(state.guesses.next_chance**depth for state in going)
            rows += len(going)
            spent += self._price(len(going))
            rate = tokens / (self._costs(rows) + spent)
            if rate < best:
                break
            best = rate
        return best

    def _pays(self, rate: float, ngram_rate: float, rows: int) -> bool:
        return rate > max(ngram_rate, LEAST_SPEEDUP * rows / self._costs(rows))

    def _draft(self, states: list[_Drafting], rows: int, rate: float) -> list[list[int]]:
        spent, going = 0.0, [state for state in states if state.room]
        while going:
            spent += self._step(going)
            guessed = sum(len(state.guesses.token_ids) for state in states)
            going = self._worth_another([state for state in going if state.room], rows + guessed, rate)
        lengths = self._costs.plan([state.guesses.chances for state in states], rows, spent).lengths
        return [state.guesses.token_ids[:length] for state, length in zip(states, lengths, strict=True)]

    def _worth_another(self, states: list[_Drafting], rows: int, rate: float) -> list[_Drafting]:
        """Those whose next guesses should yield more than their cost would at `rate`, in a later step."""
        ranked = sorted(states, key=lambda state: state.guesses.next_chance, reverse=True)
        tokens, taken, best = 0.0, 0, 0.0
        for count, state in enumerate(ranked, 1):
            tokens += state.guesses.next_chance
            gain = tokens - rate * (self._price(count) + self._costs(rows + count) - self._costs(rows))
            if gain > best:
                taken, best = count, gain
        return ranked[:taken]

    def _step(self, states: list[_Drafting]) -> float:
        """Run the copy once for all of them, and return the cost."""
        states = sorted(states, key=lambda state: state.seq.adapter_slot)  # as the scheduler orders rows
        hints = [state.hints(HINT_ROWS // len(states) - 1) for state in states]
        chunks = []
        for state, own in zip(states, hints, strict=True):
            seq = state.seq
            self._pool.grow(seq.blocks, seq.length + len(state.guesses.token_ids) + len(own))
            chunks.append(state.chunk(own))
        results, seconds = self._run(chunks)
        for state, own, result in zip(states, hints, results, strict=True):
            state.advance(own, result)
        if not any(hints):  # the price is that of one row for each
            self._price.observe(len(states), seconds)
        return self._price(len(states))
