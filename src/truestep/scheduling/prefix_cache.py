"""Finds and records work that sequences can share, to the token. Keys are tokens, never hashes."""

from dataclasses import dataclass, field

from truestep.scheduling.block_pool import Block, BlockPool
from truestep.scheduling.cached_scores import CachedScores
from truestep.scheduling.sequence import Sequence
from truestep.scores import Scores


@dataclass
class Hit:
    shared: list[Block] = field(default_factory=list)  # whole blocks, used in place
    partial: Block | None = None  # starts with the next tokens, and is copied
    tokens: int = 0
    scores: list[Scores] = field(default_factory=list)  # the sequence's next wanted scores
    computed: int = 0  # where computing must start


class PrefixCache:
    def __init__(self, pool: BlockPool, enabled: bool) -> None:
        self.enabled = enabled  # else nothing is recorded, and so nothing is found
        self._pool = pool
        self._size = pool.block_size

    def match(self, seq: Sequence) -> Hit:
        hit, scored = Hit(), seq.scored
        parent = self._pool.root(seq.namespace)
        while parent and not hit.partial:
            start = hit.tokens
            block, length = parent.closest_child(tuple(seq.keys(start, min(start + self._size, seq.length))))
            if block is None:
                break
            hit.tokens += length
            if length == self._size:
                hit.shared.append(block)
            else:
                hit.partial = block
            stop = min(hit.tokens, len(seq.prompt_ids))
            if block.scores and seq.scoring and seq.scoring.candidates is None and start <= scored < stop:
                found = block.scores.lookup(scored - start, stop - start, seq.scoring)
                if len(found):
                    hit.scores.append(found)
                    scored += len(found)
            parent = block
        hit.computed = min(hit.tokens, seq.first_needed_row(scored))
        return hit

    def publish(self, seq: Sequence, attended: int) -> None:
        """Record the sequence's computed tokens. Finite logits came from the first `attended` of them."""
        if not self.enabled:
            return
        # Before linking, which may swap in twins that these logits say nothing about.
        for index in reversed(range(attended // self._size)):
            if seq.blocks[index].trusted:
                break
            seq.blocks[index].trusted = True
        for index in range(seq.published // self._size, -(-seq.computed // self._size)):
            start = index * self._size
            tokens = tuple(seq.keys(start, min(start + self._size, seq.cached)))
            if index >= seq.sealed:
                self._link(seq, index, tokens)
                seq.sealed += len(tokens) == self._size
            self._store_scores(seq, seq.blocks[index], start, start + len(tokens))
        seq.published = seq.computed

    def retire(self, seq: Sequence) -> None:
        """Before its blocks are released: drop an unfinished last block that another already covers."""
        index, length = divmod(seq.cached, self._size)
        if length and seq.blocks[index].parent:
            self._link(seq, index, seq.blocks[index].tokens, final=True)
            self._store_scores(seq, seq.blocks[index], seq.cached - length, seq.cached)

    def purge(self, seq: Sequence) -> None:
        """Forget whatever may hold the NaN or Inf that failed this sequence."""
        for block in (*seq.blocks, seq.copied_from):
            if block and not block.trusted:
                self._pool.forget(block)
        for block in seq.blocks:  # trust in a block's keys and values says nothing of a state saved later
            block.state = None

    def _link(self, seq: Sequence, index: int, tokens: tuple[int, ...], final: bool = False) -> None:
        block, parent = seq.blocks[index], seq.blocks[index - 1] if index else None
        self._pool.unlink(block)
        if final or len(tokens) == self._size:
            above = parent or self._pool.root(seq.namespace)
            twin, shared = above.closest_child(tokens) if above else (None, 0)
            if twin and shared == len(tokens):
                # The same tokens give the same bits, so one copy serves both.
                seq.blocks[index] = self._pool.acquire(twin)
                self._pool.release([block])
                return
        self._pool.link(block, tokens, parent, seq.namespace)

    def _store_scores(self, seq: Sequence, block: Block, start: int, stop: int) -> None:
        if seq.scoring is None or seq.prompt_scores is None:
            return
        offset = seq.scoring.start
        first, last = max(start, offset), min(stop, seq.scored)
        if first < last:
            if block.scores is None or block.scores.temperature != seq.scoring.temperature:
                block.scores = CachedScores(self._size, seq.scoring.temperature)
            block.scores.store(first - start, seq.prompt_scores[first - offset : last - offset])
