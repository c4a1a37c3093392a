"""There are no prefill and decode phases: each step lets sequences catch up with their tokens."""

import heapq
from bisect import insort
from itertools import count
from typing import NamedTuple

from truestep.batch import ChunkResult, Step
from truestep.scheduling.ahead import assume_done
from truestep.scheduling.block_pool import BlockPool
from truestep.scheduling.prefix_cache import Hit, PrefixCache
from truestep.scheduling.sequence import Sequence
from truestep.scheduling.states import States

# A sequence waits for another that is about to compute at least this many of its tokens.
WORTH_WAITING = 4


class Plan(NamedTuple):
    sequences: list[Sequence]
    step: Step  # with a chunk for each


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        max_sequences: int,
        max_tokens: int,
        prefix_caching: bool,
        states: States | None = None,
        whole_prompts: bool = False,
    ) -> None:
        """A model whose tokens attend to later ones needs `whole_prompts`, even those above `max_tokens`."""
        self.pool = pool
        self.running: list[Sequence] = []  # most urgent first
        self.waiting: list[Sequence] = []  # a heap
        self.preemptions = 0
        self._max_sequences = min(max_sequences, states.capacity) if states else max_sequences
        self._max_tokens = max_tokens
        self._cache = PrefixCache(pool) if prefix_caching else None
        self._states = states
        self._whole_prompts = whole_prompts
        self._arrivals = count()
        self._copies: list[tuple[int, int]] = []

    def add(self, seq: Sequence) -> None:
        seq.arrival = next(self._arrivals)
        heapq.heappush(self.waiting, seq)

    def remove(self, sequences: set[Sequence]) -> None:
        """Drop sequences that have finished or were aborted."""
        running = [seq for seq in self.running if seq in sequences]
        for seq in running:
            self._evict(seq)
        if len(running) < len(sequences):
            self.waiting = [seq for seq in self.waiting if seq not in sequences]
            heapq.heapify(self.waiting)

    def schedule(self, paced_tokens: int) -> Plan:
        """Plan a step. While any sequence decodes, prompts get at most `paced_tokens` of it."""
        self._grow()
        self._admit()
        shares = self._share_whole() if self._whole_prompts else self._share(paced_tokens)
        if not shares:
            return Plan([], Step([], []))
        # Rows with the same adapter go side by side, to be multiplied together.
        sequences = sorted(shares, key=lambda seq: seq.adapter_slot)
        copies, self._copies = self._copies, []
        state_copies = self._states.take_copies() if self._states else []
        return Plan(sequences, Step([seq.chunk(shares[seq]) for seq in sequences], copies, state_copies))

    def schedule_after(self, flying: Plan, paced_tokens: int) -> Plan | None:
        """Plan the step after one whose results are not in yet, or return None if it must wait for them."""
        outranked = self.waiting and self.running and self.waiting[0].priority < self.running[-1].priority
        if outranked or self.pool.available < len(self.running):  # a sequence in flight cannot be preempted
            return None
        for seq, chunk in zip(flying.sequences, flying.step.chunks, strict=True):
            saves = self._states and self._states.due(seq, chunk.position + len(chunk.token_ids))
            if saves or (chunk.draws and seq.needs_last_token):
                return None
        with assume_done(flying.sequences, flying.step.chunks):
            return self.schedule(paced_tokens)

    def update(self, seq: Sequence, rows: int, result: ChunkResult) -> list[int]:
        """Take in a chunk's result, and return the tokens gained. After an anomaly, remove the sequence."""
        if result.anomaly:
            if self._cache:
                self._cache.purge(seq)
            return []
        if len(result.scored):
            seq.add_scores(result.scored)
        if result.hidden is not None:
            seq.add_hidden(result.hidden)
        gained = seq.advance(rows, result.drawn.token_ids.tolist())
        if self._cache:
            read = seq.scored - 1 if len(result.scored) else 0 if result.hidden is None else seq.pooled
            self._cache.publish(seq, attended=seq.computed if gained else read)
        if self._states:
            self._states.save(seq)
        return gained

    def _grow(self) -> None:
        """Give each running sequence blocks for its new tokens, at the cost of the least urgent."""
        for seq in self.running:  # preemption shortens the list from its end
            while seq.blocks and len(seq.blocks) < self._blocks_for(seq):
                if self.pool.available:
                    seq.blocks.append(self.pool.allocate())
                elif seq.draft_ids:
                    seq.draft_ids = []
                else:
                    self._preempt_last()

    def _admit(self) -> None:
        followers: list[Sequence] = []
        while self.waiting:
            seq = self.waiting[0]
            outranks = bool(self.running) and seq.priority < self.running[-1].priority
            seated = len(self.running) + len(followers) < self._max_sequences
            if not seated and not outranks:
                break
            hit = self._cache.match(seq) if self._cache else Hit()
            if seated and self._has_leader(seq, self._first_row(hit)):
                followers.append(heapq.heappop(self.waiting))
            elif seated and self._fits(seq, hit):
                self._start(heapq.heappop(self.waiting), hit)
            elif outranks:
                self._preempt_last()
            else:
                break
        for seq in followers:
            heapq.heappush(self.waiting, seq)

    def _first_row(self, hit: Hit) -> int:
        return self._states.rewind(hit) if self._states else hit.computed

    def _has_leader(self, seq: Sequence, computed: int) -> bool:
        """Whether a running sequence will soon put this one's next tokens in the cache."""
        stop = computed + WORTH_WAITING
        if self._cache is None or stop >= seq.goal:
            return False
        upcoming = seq.keys(computed, stop)
        # Tokens that a recurrent leader has passed may still lack a checkpoint, which it can make later on.
        horizon = seq.goal if self._states else stop
        return any(
            other.published < horizon
            and stop <= other.goal
            and other.priority <= seq.priority
            and other.namespace == seq.namespace
            and other.keys(computed, stop) == upcoming
            and other.keys(0, computed) == seq.keys(0, computed)
            and (not self._states or self._states.promise(other, seq, computed))
            for other in self.running
        )

    def _fits(self, seq: Sequence, hit: Hit) -> bool:
        needed = self._blocks_for(seq) - sum(block.users > 0 for block in hit.shared)
        # A spare block for each of the others, so that a newcomer is not preempted straight away.
        return needed + len(self.running) <= self.pool.available

    def _start(self, seq: Sequence, hit: Hit) -> None:
        for scores in hit.scores:
            seq.add_scores(scores)
        seq.blocks = [self.pool.acquire(block) for block in hit.shared]
        seq.sealed = len(seq.blocks)
        seq.blocks += [self.pool.allocate() for _ in range(self._blocks_for(seq) - seq.sealed)]
        seq.cached = min(hit.tokens, len(seq.blocks) * self.pool.block_size)
        if hit.partial and seq.sealed < len(seq.blocks):
            # Even if the source was just evicted, nothing overwrites it before this copy is made.
            self._copies.append((hit.partial.id, seq.blocks[seq.sealed].id))
        seq.copied_from = hit.partial
        seq.computed = seq.published = self._first_row(hit)
        if self._states:
            self._states.start(seq, hit)
        if seq.reused is None:
            seq.reused = min(seq.computed, len(seq.prompt_ids))
        insort(self.running, seq)

    def _share(self, paced_tokens: int) -> dict[Sequence, int]:
        """How many rows each sequence gets. Decoding goes first."""
        shares: dict[Sequence, int] = {}
        budget = self._max_tokens

        def give(seq: Sequence, most: int) -> int:
            stop = self._states.next_stop(seq) if self._states else seq.goal
            rows = min(stop - seq.computed - shares.get(seq, 0), most)
            if rows > 0:
                shares[seq] = shares.get(seq, 0) + rows
            return rows

        for seq in self.running:
            if seq.decoding:
                budget -= give(seq, budget)
        if any(seq.output_ids for seq in shares):
            budget = min(budget, paced_tokens)
        # Half goes to the oldest prompt and the rest to the shortest, so that neither kind starves.
        if prompts := [seq for seq in self.running if not seq.decoding]:
            budget -= give(prompts[0], (budget + 1) // 2)
            for seq in sorted(prompts, key=lambda seq: (seq.priority, seq.goal - seq.computed)):
                budget -= give(seq, budget)
        return shares

    def _share_whole(self) -> dict[Sequence, int]:
        shares: dict[Sequence, int] = {}
        budget = self._max_tokens
        for seq in self.running:
            if seq.computed < seq.goal and (seq.goal <= budget or not shares):
                shares[seq] = seq.goal
                budget -= seq.goal
        return shares

    def _preempt_last(self) -> None:
        """It will be recomputed, apart from what the prefix cache still holds by then."""
        seq = self.running[-1]
        self._evict(seq)
        heapq.heappush(self.waiting, seq)
        self.preemptions += 1

    def _evict(self, seq: Sequence) -> None:
        if self._cache:
            self._cache.retire(seq)
        if self._states:
            self._states.release(seq)
        self.running.remove(seq)
        self.pool.release(seq.blocks)
        seq.blocks, seq.draft_ids = [], []
        seq.computed = seq.cached = seq.published = seq.sealed = 0

    def _blocks_for(self, seq: Sequence) -> int:
        return -(-seq.goal // self.pool.block_size)
