"""There are no prefill and decode phases: each step lets sequences catch up with their tokens."""

from bisect import bisect_left, insort
from itertools import count
from typing import NamedTuple

from truestep.backends.batch import ChunkResult, Step
from truestep.scheduling.ahead import assume_done
from truestep.scheduling.block_pool import BlockPool
from truestep.scheduling.leaders import follows
from truestep.scheduling.prefix_cache import Hit, PrefixCache
from truestep.scheduling.sequence import Sequence
from truestep.scheduling.states import States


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
        states: States,
        whole_prompts: bool = False,
    ) -> None:
        """A model whose tokens attend to later ones needs `whole_prompts`, even those above `max_tokens`."""
        self.pool = pool
        self.running: list[Sequence] = []  # most urgent first
        self.waiting: list[Sequence] = []  # likewise
        self.preemptions = 0
        self._max_sequences = min(max_sequences, states.capacity)
        self._max_tokens = max_tokens
        self._cache = PrefixCache(pool, prefix_caching)
        self._states = states
        self._whole_prompts = whole_prompts
        self._arrivals = count()
        self._copies: list[tuple[int, int]] = []

    def add(self, seq: Sequence) -> None:
        seq.arrival = next(self._arrivals)
        insort(self.waiting, seq)

    def remove(self, sequences: set[Sequence]) -> None:
        """Drop sequences that have finished or were aborted."""
        for seq in sorted(sequences):
            if seq.blocks:
                self._evict(seq)
            else:
                del self.waiting[self.waiting.index(seq, bisect_left(self.waiting, seq))]

    def schedule(self, paced_tokens: int) -> Plan:
        """Plan a step. While any sequence decodes, prompts get at most `paced_tokens` of it."""
        self._grow()
        self._admit()
        shares = self._share_whole() if self._whole_prompts else self._share(paced_tokens)
        if not shares:
            return Plan([], Step([], []))
        # Rows with the same adapter go side by side, to be multiplied together.
        sequences = sorted(shares, key=lambda seq: seq.adapter_slot)
        chunks = [seq.chunk(shares[seq]) for seq in sequences]
        copies, self._copies = self._copies, []
        return Plan(sequences, Step(chunks, copies, self._states.take_copies()))

    def schedule_after(self, flying: Plan, paced_tokens: int) -> Plan | None:
        """Plan the step after one whose results are not in yet, or return None if it must wait for them."""
        outranked = self.waiting and self._outranks(self.waiting[0])
        if outranked or self.pool.available < len(self.running):  # a sequence in flight cannot be preempted
            return None
        for seq, chunk in zip(flying.sequences, flying.step.chunks, strict=True):
            saves = self._states.due(seq, chunk.position + len(chunk.token_ids))
            if saves or (chunk.draws and seq.needs_last_token):
                return None
        with assume_done(flying.sequences, flying.step.chunks):
            return self.schedule(paced_tokens)

    def update(self, seq: Sequence, rows: int, result: ChunkResult) -> list[int]:
        """Take in a chunk's result, and return the tokens gained. After an anomaly, remove the sequence."""
        if result.anomaly:
            self._cache.purge(seq)
            return []
        attended = 0  # the tokens that have been shown to give a finite output
        if len(result.scored):
            seq.add_scores(result.scored)
            attended = seq.scored - 1
        if result.hidden is not None:
            seq.add_hidden(result.hidden)
            attended = seq.pooled
        gained = seq.advance(rows, result.drawn.token_ids.tolist())
        self._cache.publish(seq, seq.computed if gained else attended)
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
        followers = 0  # they stay at the head of the queue, and each keeps a seat
        while followers < len(self.waiting):
            seq = self.waiting[followers]
            seated = len(self.running) + followers < self._max_sequences
            if seated and follows(seq, self.running, self._cache, self._states):
                followers += 1
            elif seated and self._fits(seq, hit := self._cache.match(seq)):
                self._start(self.waiting.pop(followers), hit)
            elif self._outranks(seq):
                self._preempt_last()
            else:
                break

    def _outranks(self, seq: Sequence) -> bool:
        return bool(self.running) and seq.priority < self.running[-1].priority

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
        seq.computed = seq.published = self._states.rewind(hit)
        self._states.start(seq, hit)
        if seq.reused is None:
            seq.reused = min(seq.computed, len(seq.prompt_ids))
        insort(self.running, seq)

    def _share(self, paced_tokens: int) -> dict[Sequence, int]:
        """How many rows each sequence gets. Decoding goes first."""
        shares: dict[Sequence, int] = {}
        budget = self._max_tokens

        def give(seq: Sequence, most: int) -> int:
            rows = min(self._states.next_stop(seq) - seq.computed - shares.get(seq, 0), most)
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
        insort(self.waiting, seq)
        self.preemptions += 1

    def _evict(self, seq: Sequence) -> None:
        self._cache.retire(seq)
        self._states.release(seq)
        self.running.remove(seq)
        self.pool.release(seq.blocks)
        seq.blocks, seq.draft_ids = [], []
        seq.computed = seq.cached = seq.published = seq.sealed = 0

    def _blocks_for(self, seq: Sequence) -> int:
        return -(-seq.goal // self.pool.block_size)
