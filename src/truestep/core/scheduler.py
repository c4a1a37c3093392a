"""There are no prefill and decode phases: each step lets sequences catch up with their tokens."""

import time
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable
from itertools import count
from typing import Protocol

from truestep.backends.batch import pending_token
from truestep.core.cache import CacheManager, Hit
from truestep.core.sequence import Sequence
from truestep.core.step import Step

PACED_SECONDS = 0.25  # that prompts may add to a step while any sequence decodes
LEAST_PACED_TOKENS = 32  # smaller steps wait on memory, and would slow prompts for little gain
ENOUGH_PROMPTS = 64  # in progress at once, if they fill a step. Each one more costs every step some time


class Storage(Protocol):
    """A larger, slower store of prefixes, behind the cache."""

    def fetching(self, seq: Sequence, hit: Hit) -> bool:
        """Whether a sequence that has room to start should wait for a longer hit."""

    def review(self, step: Step) -> None: ...

    def release(self, seq: Sequence) -> None: ...


class Scheduler:
    def __init__(self, cache: CacheManager, max_sequences: int, max_tokens: int) -> None:
        self.cache = cache
        self.storage: Storage | None = None
        self.running: list[Sequence] = []  # most urgent first
        self.waiting: list[Sequence] = []  # likewise
        self.in_flight: deque[Step] = deque()  # scheduled and not yet updated: at most two
        self.preemptions = 0
        self.paced_tokens = float(LEAST_PACED_TOKENS)
        self._max_sequences = max_sequences
        self._max_tokens = max_tokens
        self._rewinds_in_place = all(group.rewinds_in_place for group in cache.groups)
        self._arrivals = count()
        self._updated = 0.0  # when `update` last ran
        # Waiting sequences that let a running one compute the tokens that they share, up to a position.
        self._leaders: dict[Sequence, tuple[Sequence, int]] = {}

    @property
    def busy(self) -> bool:
        return bool(self.in_flight or self.running or self.waiting)

    def add(self, seq: Sequence) -> None:
        seq.arrival = next(self._arrivals)
        insort(self.waiting, seq)

    def remove(self, sequences: Iterable[Sequence]) -> None:
        """Drop sequences that have finished, failed or paused. What steps in flight do for them is void."""
        for seq in sorted(sequences):
            self._leaders.pop(seq, None)
            if self.storage:
                self.storage.release(seq)
            if seq in self.cache:
                self._evict(seq)
            elif self.waiting[(place := bisect_left(self.waiting, seq)) : place + 1] == [seq]:
                del self.waiting[place]

    def schedule(self) -> Step | None:
        """Plan a step, unless no sequence can go on, or one in flight must be preempted first."""
        if self.in_flight and not self._can_follow(self.in_flight[-1]):
            return None
        if not self._reserve():
            return None
        self._admit()
        shares = self._share_tokens() if self.cache.keeps_context else self._share_whole_prompts()
        if not shares:
            return None
        rows = {}
        for seq in sorted(shares, key=lambda seq: seq.adapter_slot):  # an adapter's rows make one product
            rows[seq] = range(seq.scheduled, seq.scheduled + shares[seq])
            seq.in_flight += shares[seq]
        self.in_flight.append(Step(rows, self.cache))
        return self.in_flight[-1]

    def update(self, step: Step) -> dict[Sequence, list[int]]:
        """Take in the oldest step's result, and return the tokens gained. `remove` its `errors` next."""
        assert step is self.in_flight.popleft()
        self._pace(step)
        gained = {}
        for seq, rows in step.rows.items():
            try:
                if seq not in step.errors:
                    gained[seq] = self._advance(seq, rows, step)
            except Exception as error:  # one request's trouble must not end the others
                step.errors[seq] = error
            if seq in step.errors:
                self.cache.purge(seq)
        if self.storage:
            self.storage.review(step)
        return gained

    def discard(self, seq: Sequence) -> None:
        """Undo the sequence's unconfirmed rows and draft tokens."""
        for step in self.in_flight:
            step.rows.pop(seq, None)
        if seq.in_flight:
            seq.computed, seq.in_flight = self.cache.rewind(seq, seq.computed), 0
        seq.draft_ids = []

    def preempt(self) -> None:
        """Put the least urgent sequence back in the queue. It recomputes what the cache has lost by then."""
        seq = self.running[-1]
        self._evict(seq)
        insort(self.waiting, seq)
        self.preemptions += 1

    def _advance(self, seq: Sequence, rows: range, step: Step) -> list[int]:
        finite = 0  # how many of its tokens are known to hold no NaN or Inf
        if seq.readout and (own := step.prompt_readouts.get(seq)) and own.stop > own.start:
            seq.readout.take(step.result, own)
            finite = seq.readout.wanted.start
        seq.computed, seq.in_flight, gained = rows.stop, seq.in_flight - len(rows), []
        if own := step.samples.get(seq):
            gained = seq.accept(step.token_ids[own])
            if len(gained) < own.stop - own.start:  # a draft token was wrong, and so are the rows from it on
                seq.computed = self.cache.rewind(seq, seq.length - 1)
            finite = seq.computed
        self.cache.commit(seq, finite)
        return gained

    def _can_follow(self, previous: Step) -> bool:
        """Whether to plan beyond a step in flight. If so, placeholders stand for the tokens it samples."""
        if self.waiting and self._outranks(self.waiting[0]):  # a sequence in flight cannot be preempted
            return False
        for seq, own in previous.samples.items():
            if seq not in previous.rows:
                continue
            del seq.draft_ids[own.stop - own.start - 1 :]  # with any in flight, it sits the next step out
            # So does one whose mask may come too late, unless its row can then be undone.
            waits = seq.draft_ids or (seq.grammar and (seq.grammar.slow or not self._rewinds_in_place))
            if not waits and len(seq.output_ids) + 1 != seq.sampling.max_tokens:  # nothing follows the last
                seq.draft_ids = [pending_token(own.start)]
        return True

    def _reserve(self) -> bool:
        """Give each running sequence slots for its new tokens, at the cost of the least urgent."""
        for seq in self.running:  # preemption shortens the list from its end
            while not self.cache.reserve(seq):
                if self.in_flight:
                    return False
                if seq.draft_ids:
                    seq.draft_ids = []
                    continue
                self.preempt()
                if seq not in self.cache:
                    break
        return True

    def _admit(self) -> None:
        if not self.waiting:
            return
        prompts = [seq for seq in self.running if not seq.decoding and seq.computed < seq.goal]
        backlog = sum(seq.goal - seq.scheduled for seq in prompts)
        followers = 0  # those waiting for a longer hit stay first in the queue, and count as running
        while followers < len(self.waiting):
            seq = self.waiting[followers]
            seated = len(self.running) + followers < self._max_sequences
            if len(prompts) >= ENOUGH_PROMPTS and backlog >= self._max_tokens and not self._outranks(seq):
                break
            hit = self._hit_or_follow(seq, prompts) if seated else None
            if seated and not hit:
                followers += 1
            elif hit and self.cache.fits(seq, hit):
                self._start(self.waiting.pop(followers), hit)
                if not seq.decoding:
                    prompts.append(seq)
                    backlog += seq.goal - seq.computed
            elif self._outranks(seq) and not self.in_flight:
                self.preempt()
                prompts = [other for other in prompts if other in self.cache]
            else:
                break

    def _hit_or_follow(self, seq: Sequence, prompts: list[Sequence]) -> Hit | None:
        """None if it should wait for storage, or for a running leader to compute what they share."""
        if seq in self._leaders:
            leader, position = self._leaders[seq]
            if leader in self.cache and leader.computed < position:
                return None
            del self._leaders[seq]
        hit = self.cache.match(seq)
        if found := self.cache.find_leader(seq, hit, prompts):
            self._leaders[seq] = found
            return None
        if self.storage and self.cache.fits(seq, hit) and self.storage.fetching(seq, hit):
            return None
        return hit

    def _outranks(self, seq: Sequence) -> bool:
        return bool(self.running) and seq.priority < self.running[-1].priority

    def _start(self, seq: Sequence, hit: Hit) -> None:
        for scores in hit.scores:
            assert seq.readout
            seq.readout.add(scores)
        self.cache.admit(seq, hit)
        seq.computed = hit.start
        if seq.cached_tokens is None:
            seq.cached_tokens = min(hit.start, len(seq.prompt_ids))
        insort(self.running, seq)

    def _evict(self, seq: Sequence) -> None:
        for step in self.in_flight:
            step.rows.pop(seq, None)
        self.cache.release(seq)
        del self.running[bisect_left(self.running, seq)]
        seq.computed, seq.in_flight, seq.draft_ids = 0, 0, []

    def _share_tokens(self) -> dict[Sequence, int]:
        """How many rows each sequence gets. Decoding goes first."""
        shares: dict[Sequence, int] = {}
        budget, prompts = self._max_tokens, []
        for seq in self.running:
            if not seq.decoding:
                prompts.append(seq)
            elif budget and (rows := self._rows_ready(seq)) > 0:
                shares[seq] = min(rows, budget)
                budget -= shares[seq]
        if not prompts:
            return shares
        if any(seq.output_ids for seq in shares):
            budget = min(budget, int(self.paced_tokens))
        # Half goes to the oldest prompt and the rest to the shortest, so that neither kind starves.
        shortest = sorted(prompts, key=lambda seq: (seq.priority, seq.goal - seq.scheduled))
        for seq, most in [(prompts[0], (budget + 1) // 2), *((seq, budget) for seq in shortest)]:
            rows = min(self._rows_ready(seq) - shares.get(seq, 0), most, budget)
            if rows > 0 and seq.images:
                must_advance = seq is prompts[0] and seq not in shares
                rows = seq.images.fit_rows(seq.scheduled + shares.get(seq, 0), rows, must_advance)
            if rows > 0:
                shares[seq] = shares.get(seq, 0) + rows
                budget -= rows
        return shares

    def _rows_ready(self, seq: Sequence) -> int:
        stop = self.cache.next_stop(seq)
        if seq.grammar and seq.scheduled < seq.length:  # a sample needs its mask; a placeholder's comes later
            stop = min(stop, seq.length - 1 + seq.grammar.ready(seq.output_ids, seq.draft_ids))
        return stop - seq.scheduled

    def _share_whole_prompts(self) -> dict[Sequence, int]:
        """For a model whose tokens attend to later ones. A prompt above the budget runs alone."""
        shares: dict[Sequence, int] = {}
        budget = self._max_tokens
        for seq in self.running:
            if not seq.scheduled and (seq.goal <= budget or not shares):
                shares[seq] = seq.goal
                budget -= seq.goal
        return shares

    def _pace(self, step: Step) -> None:
        """Size steps by time, so that a long prompt does not freeze the streams beside it."""
        began, self._updated = max(step.started, self._updated), time.perf_counter()
        if step.size >= LEAST_PACED_TOKENS and self._updated > began:
            measured = PACED_SECONDS * step.size / (self._updated - began)
            self.paced_tokens = max((self.paced_tokens + measured) / 2, LEAST_PACED_TOKENS)
