"""Guesses with a small model, for as long as each of its steps is likely to pay."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from truestep.backends.batch import Chunk, ChunkResult
from truestep.scheduling.block_pool import BlockPool
from truestep.scheduling.prefix_cache import PrefixCache
from truestep.scheduling.sequence import Sequence
from truestep.scheduling.speculation.costs import FADE, LEAST_SPEEDUP, DraftPrice, StepCosts
from truestep.scheduling.speculation.drafter import Drafter
from truestep.scheduling.speculation.odds import Odds
from truestep.scheduling.speculation.shadow import PRIOR, Shadow

CATCH_UP_ROWS = 128  # in one step, so that the streams do not stall
PAYBACK = 2  # catching up must be expected to save this many times its cost
SHORT_REPLY = 16  # a reply is expected to go on for as long as it has already, and this many tokens more


@dataclass(frozen=True, kw_only=True)
class Draft:
    run: Callable[[list[Chunk]], tuple[list[ChunkResult], float]]  # also gives the seconds taken
    size: float  # as a share of the target's
    max_positions: int
    max_rows: int
    target_vocab_size: int


class ModelDrafter(Drafter):
    def __init__(self, costs: StepCosts, draft: Draft, pool: BlockPool, prefix_caching: bool) -> None:
        self.pool = pool
        self._costs = costs
        self._draft = draft
        self._price = DraftPrice(costs, draft.size)
        self._cache = PrefixCache(pool, prefix_caching)
        self._shadows: dict[Sequence, Shadow] = {}
        # A sequence starts with the odds that the last one of its kind, greedy or not, ended with.
        self._inherited: defaultdict[bool, Odds] = defaultdict(lambda: Odds(PRIOR))

    def propose(self, rooms: dict[Sequence, int], rows: int) -> list[list[int]]:
        shadows = [self._follow(seq, room) for seq, room in rooms.items()]
        chosen = self._choose_first(shadows, rows)
        for shadow in shadows:
            if shadow not in chosen:
                shadow.room = 0
                shadow.guesses.odds.fade(FADE)
        if not chosen:
            self._price.fade()
        spent = 0.0
        while chosen:
            spent += self._step(chosen)
            rate = self._costs.plan([shadow.guesses.chances for shadow in shadows], rows, spent).rate
            chosen, next_rate = self._choose(shadows, rows, spent)
            if next_rate <= rate:
                break
        lengths = self._costs.plan([shadow.guesses.chances for shadow in shadows], rows, spent).lengths
        return [shadow.guesses.token_ids[:n] for shadow, n in zip(shadows, lengths, strict=True)]

    def retain(self, running: list[Sequence]) -> None:
        for seq in self._shadows.keys() - running:
            shadow = self._follow(seq, 0)
            self._inherited[seq.sampling.temperature == 0] = self._shadows.pop(seq).guesses.odds
            self._cache.retire(shadow.seq)
            self.pool.release(shadow.seq.blocks)

    def forget_all(self) -> None:
        self.pool.forget_all()

    def _follow(self, seq: Sequence, room: int) -> Shadow:
        shadow = self._shadows.get(seq) or self._start(seq)
        shadow.follow()
        if not shadow.failed and shadow.seq.published < shadow.seq.computed:
            self._cache.publish(shadow.seq, 0)
        shadow.room = 0 if shadow.failed else max(min(room, self._draft.max_positions + 1 - seq.length), 0)
        return shadow

    def _start(self, target: Sequence) -> Shadow:
        shadow = self._shadows[target] = Shadow(target, self._inherited[target.sampling.temperature == 0])
        seq, size = shadow.seq, self.pool.block_size
        shared = self._cache.match(seq).shared[: (seq.length - 1) // size]
        seq.blocks, seq.sealed = [self.pool.acquire(block) for block in shared], len(shared)
        seq.computed = seq.cached = seq.published = len(shared) * size
        return shadow

    def _choose_first(self, shadows: list[Shadow], rows: int) -> list[Shadow]:
        """Those worth a first guess, and worth whatever the draft must read before it can make one."""
        chosen, rate = self._choose(shadows, rows, 0)
        plain_rate = rows / self._costs(rows)
        if not chosen or rate < LEAST_SPEEDUP * plain_rate:
            return []
        saved_by_token = (1 / plain_rate - 1 / rate) * rows / len(chosen)
        for shadow in chosen:
            produced = len(shadow.target.output_ids)
            to_come = min(produced + SHORT_REPLY, (shadow.target.sampling.max_tokens or 0) - produced)
            if PAYBACK * self._price.share * (self._costs(shadow.lag) - 1) > saved_by_token * to_come:
                shadow.room = 0
        return [shadow for shadow in chosen if shadow.room]

    def _choose(self, shadows: list[Shadow], rows: int, spent: float) -> tuple[list[Shadow], float]:
        """Those whose next guess would be checked, and the rate to expect after making it."""
        cost = self._price(max(sum(shadow.room > 0 for shadow in shadows), 1))
        chances = [each.guesses.chances + [each.guesses.next_chance] * (each.room > 0) for each in shadows]
        plan = self._costs.plan(chances, rows, spent + cost)
        pairs = zip(shadows, plan.lengths, strict=True)
        return [shadow for shadow, length in pairs if length > len(shadow.guesses.chances)], plan.rate

    def _step(self, shadows: list[Shadow]) -> float:
        """Run the draft once for all of them. Returns the cost, less that of catching up."""
        shares: dict[Shadow, int] = {}
        budget = min(CATCH_UP_ROWS + len(shadows), self._draft.max_rows)
        for shadow in sorted(shadows, key=lambda shadow: shadow.lag):
            rows = min(shadow.lag, budget)
            if rows and self.pool.grow(shadow.seq.blocks, shadow.seq.computed + rows):
                shares[shadow] = rows
                budget -= rows
            if shares.get(shadow) != shadow.lag:
                shadow.room = 0
        if not shares:
            return 0
        results, seconds = self._draft.run([shadow.seq.chunk(rows) for shadow, rows in shares.items()])
        for (shadow, rows), result in zip(shares.items(), results, strict=True):
            if result.anomaly:
                shadow.failed, shadow.room = True, 0
                self._cache.purge(shadow.seq)
            else:
                shadow.advance(rows, result, self._draft.target_vocab_size)
        self._price.observe(sum(shares.values()), seconds)
        return self._price(len(shares))
