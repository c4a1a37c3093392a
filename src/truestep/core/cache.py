"""The cache manager: which slots each running sequence holds, and which work it need not repeat.

The `Full` group's blocks form a tree of prefixes. Every other group (`groups.py`) hangs its slots on those
blocks. A hit is the longest prefix that every group can serve, exact to the token.
"""

from array import array
from bisect import bisect_left
from dataclasses import dataclass, field

import numpy as np

from truestep.backends.cache import Cache, CacheSpec
from truestep.backends.formats import Bytes
from truestep.core.block_pool import Block, BlockPool, shared_length
from truestep.core.groups import Copy, Group, Holds, Table, open_groups
from truestep.core.sequence import Sequence
from truestep.scores import Ints, Scores

WORTH_WAITING = 4  # the fewest shared tokens for which a sequence lets another compute them


@dataclass(slots=True)
class Hit:
    path: list[Block]  # the blocks that hold the matching tokens; the last may match only in part
    matched: int  # how many tokens match
    start: int  # where computing can start: earlier, if scores or another group's slots are missing
    scores: list[Scores] = field(default_factory=list)  # the sequence's next wanted scores


@dataclass(slots=True)
class _Entry:
    """A running sequence's blocks."""

    blocks: list[Block]
    table: Table  # their slots, kept from step to step
    published: int  # the tree knows the tokens before this position
    copied_from: Block | None  # the cached block that one of them began as


class CacheManager:
    def __init__(self, spec: CacheSpec, capacities: list[int], step_tokens: int, caching: bool) -> None:
        self.pool = BlockPool(capacities[0])
        self.keeps_context = spec.keeps_context
        self._size = spec.block_size
        self._caching = caching and spec.keeps_context
        self._copies: list[Copy] = []
        self.groups: list[Group] = open_groups(spec, capacities, step_tokens, self._caching, self._copies)
        self._entries: dict[Sequence, _Entry] = {}
        # The last match, which spares those that share a long prompt from walking the tree for all of it.
        self._recent: tuple[object, list[int], list[Block]] = (None, [], [])

    def __contains__(self, seq: Sequence) -> bool:
        return seq in self._entries

    def match(self, seq: Sequence) -> Hit:
        return self.hit_on(seq, *self._walk(seq), Group.holds)

    def hit_on(self, seq: Sequence, path: list[Block], matched: int, holds: Holds) -> Hit:
        scores = seq.readout.recall(path, matched, self._size) if seq.readout else []
        start = min(matched, seq.first_needed_row(sum(map(len, scores))))
        return Hit(path, matched, self.resumable(path, start, holds), scores)

    def resumable(self, path: list[Block], position: int, holds: Holds) -> int:
        """The last position, up to this one, that every group can start from."""
        limit = -1
        while position != limit:
            limit = position
            for group in self.groups:
                position = group.resumable(path, position, holds)
        return position

    def find_leader(self, seq: Sequence, hit: Hit, prompts: list[Sequence]) -> tuple[Sequence, int] | None:
        """A running prompt that is about to extend this hit, and the position to wait for it to reach."""
        for leader in prompts if self._caching else ():
            reach = self._reach(leader, seq, hit)
            if reach >= hit.start + WORTH_WAITING:
                for group in self.groups:
                    reach = group.promise(leader, reach)
                if reach > max(hit.start, leader.computed):
                    return leader, reach
        return None

    def fits(self, seq: Sequence, hit: Hit) -> bool:
        """With a spare block for each running sequence, so that a newcomer is not preempted straight away."""
        in_use = bisect_left(hit.path, True, hi=hit.start // self._size, key=lambda block: not block.users)
        needed = self._blocks_for(seq.goal) - in_use + len(self._entries)
        return needed <= self.pool.available and all(g.fits(seq, hit.path, hit.start) for g in self.groups)

    def admit(self, seq: Sequence, hit: Hit) -> None:
        """Give a sequence that `fits` all that it needs to go on from `hit.start`."""
        shared, partial = divmod(hit.start, self._size)
        blocks = hit.path[:shared]
        self.pool.acquire(blocks)
        blocks += [self.pool.allocate() for _ in range(self._blocks_for(seq.goal) - shared)]
        source = hit.path[shared] if partial else None
        if source:  # even if it was just evicted, nothing overwrites it before this copy is made
            self._copies.append((0, source.slot, blocks[shared].slot))
        self._entries[seq] = _Entry(blocks, array("i", [block.slot for block in blocks]), hit.start, source)
        for group in self.groups:
            group.admit(seq, hit.path, hit.start, hit.matched)

    def reserve(self, seq: Sequence) -> bool:
        """Find slots for the sequence's next rows, unless too few are available."""
        entry, goal = self._entries[seq], seq.goal
        while len(entry.blocks) * self._size < goal:
            if not self.pool.available:
                return False
            entry.blocks.append(self.pool.allocate())
            entry.table.append(entry.blocks[-1].slot)
        return not self.groups or all(group.reserve(seq) for group in self.groups)

    def next_stop(self, seq: Sequence) -> int:
        """The furthest that one step may take the sequence."""
        stop = seq.goal
        for group in self.groups:
            stop = group.next_stop(seq, stop)
        return stop

    def tables(self, rows: dict[Sequence, range]) -> tuple[Ints, list[int], Ints]:
        """For a `Batch`: the block tables, where each sequence's starts, and the slots of recurrent state."""
        full, starts = array("i"), []
        lengths = {seq: self._blocks_for(own.stop) for seq, own in rows.items()}
        for seq, length in lengths.items():
            starts.append(len(full))
            full += self._entries[seq].table[:length]
        tables, states = [full], array("i")
        for group in self.groups:
            group.add_tables(lengths, tables, states)
        blocks = np.array([np.frombuffer(table, np.int32) for table in tables])
        return blocks, starts, np.array(states, np.int32)

    def take_copies(self, rows: dict[Sequence, range]) -> tuple[list[Copy], list[Copy]]:
        """The copies to make, in order, before a step computes these rows, and after."""
        before = self._copies.copy()
        self._copies.clear()  # in place, since the groups share the list
        return before, [copy for group in self.groups for copy in group.snapshots(rows)]

    def mark(self, seq: Sequence) -> bool:
        """Before rows that may be wrong: make sure that `rewind` can come back here."""
        return all(group.mark(seq) for group in self.groups)

    def rewind(self, seq: Sequence, position: int) -> int:
        """Undo the rows from a position on. Returns where to go on from, which may be the last `mark`."""
        for group in self.groups:
            position = group.rewind(seq, position)
        return position

    def commit(self, seq: Sequence, finite: int) -> None:
        """Let others find what the sequence has computed. Its first `finite` tokens gave finite logits."""
        entry = self._entries[seq]
        in_reply = entry.published >= len(seq.prompt_ids)
        if in_reply and entry.published // self._size == seq.computed // self._size:
            return  # a reply is published as its blocks fill, and when it ends
        # Trust first: publishing may swap a block for its twin, which these logits say nothing about.
        for index in reversed(range(finite // self._size)):
            if entry.blocks[index].trusted:
                break
            entry.blocks[index].trusted = True
        self._publish(seq, entry)

    def release(self, seq: Sequence) -> None:
        """Its blocks stay cached until they are needed for something else."""
        entry = self._entries.pop(seq)
        if entry.published < seq.computed:
            self._publish(seq, entry)
        last, partial = divmod(seq.computed, self._size)
        if partial and entry.blocks[last].parent:
            self._link(seq, entry, last, seq.computed, final=True)
        for group in self.groups:
            group.release(seq)
        self.pool.release(entry.blocks)

    def purge(self, seq: Sequence) -> None:
        """Forget whatever may hold the NaN or Inf that failed this sequence, which must be released next."""
        entry = self._entries[seq]
        entry.published = seq.computed
        for block in filter(None, [*entry.blocks, entry.copied_from]):
            if not block.trusted:
                self.pool.forget(block)
            for group in self.groups:  # trust in a block does not cover what hangs on it
                group.slots.detach(block)

    def forget_all(self) -> None:
        self.pool.forget_all()
        self._recent = (None, [], [])

    def whole_blocks(self, seq: Sequence) -> list[Block]:
        """Those that a running sequence has computed."""
        return self._entries[seq].blocks[: seq.computed // self._size]

    def read(self, group: int, blocks: list[Block], memory: Cache) -> dict[Block, Bytes]:
        """Between steps: one group's bytes for those of these whole blocks that are still cached."""
        cached = self.groups[group - 1].slots.cached if group else {block: block.slot for block in blocks}
        found = [block for block in blocks if block.parent and block in cached]
        slots = [cached[block] for block in found]
        return dict(zip(found, memory.read(group, slots), strict=True)) if slots else {}

    def write(self, seq: Sequence, group: int, first: int, data: Bytes, memory: Cache) -> bool:
        """Between steps: cache what `read` gave, here or elsewhere, for a waiting sequence's blocks.

        They start at index `first`. It fails if there is no room, or the blocks that they hang on are gone.
        """
        path, matched = self._walk(seq)
        path = path[: matched // self._size]
        for copy in self.take_copies({})[0]:  # their sources may be among the slots that are evicted now
            memory.copy(*copy)
        if group:
            return self.groups[group - 1].write(path[first : first + len(data)], data, memory)
        self.pool.acquire(path)
        new = range(len(path), first + len(data))
        fits = first <= len(path) and len(new) <= self.pool.available
        if fits and new:
            for index in new:
                tokens = tuple(seq.keys(index * self._size, (index + 1) * self._size))
                path.append(self.pool.allocate())
                self.pool.link(path[index], tokens, path[index - 1] if index else None, seq.namespace)
            memory.write(0, [path[index].slot for index in new], data[new.start - first :])
        self.pool.release(path)
        return fits

    def _walk(self, seq: Sequence) -> tuple[list[Block], int]:
        """The cached blocks that start with the sequence's tokens, and how many of its tokens they hold."""
        namespace, keys, path = self._recent
        shared = shared_length(keys, seq.prompt_keys) // self._size if namespace == seq.namespace else 0
        path = path[: bisect_left(path, True, hi=min(shared, len(path)), key=lambda block: not block.parent)]
        parent, matched = path[-1] if path else self.pool.roots.get(seq.namespace), len(path) * self._size
        while parent and matched == len(path) * self._size:
            tokens = tuple(seq.keys(matched, min(matched + self._size, seq.length)))
            parent, length = parent.closest_child(tokens)
            if parent:
                path.append(parent)
                matched += length
        self._recent = seq.namespace, seq.prompt_keys, path[: matched // self._size]
        return path, matched

    def _reach(self, leader: Sequence, seq: Sequence, hit: Hit) -> int:
        """The position that `seq` could start from, once the leader has computed its prompt."""
        whole = leader.computed // self._size
        if (
            leader.priority > seq.priority
            or leader.namespace != seq.namespace
            or hit.matched < leader.computed
        ):
            return 0
        if whole and hit.path[whole - 1] is not self._entries[leader].blocks[whole - 1]:
            return 0
        shared = min(shared_length(leader.prompt_keys, seq.prompt_keys, whole * self._size), leader.goal)
        known = sum(map(len, hit.scores))
        if seq.readout and seq.readout.follows(leader.readout):
            known = max(known, shared - 1 - seq.readout.wanted.start)
        return min(shared, seq.first_needed_row(known))

    def _publish(self, seq: Sequence, entry: _Entry) -> None:
        changed = range(entry.published // self._size, self._blocks_for(seq.computed))
        for index in changed if self._caching else ():
            self._link(seq, entry, index, seq.computed)
        entry.published = seq.computed
        for group in self.groups:
            group.commit(seq, entry.blocks, changed)

    def _link(self, seq: Sequence, entry: _Entry, index: int, stop: int, final: bool = False) -> None:
        """Put a block in the tree. A finished one gives way to a twin there, which has the same tokens."""
        block, parent = entry.blocks[index], entry.blocks[index - 1] if index else None
        start = index * self._size
        tokens = tuple(seq.keys(start, min(start + self._size, stop)))
        self.pool.unlink(block)
        above = parent or self.pool.roots.get(seq.namespace)
        twin, shared = above.closest_child(tokens) if above else (None, 0)
        if twin and shared == len(tokens) and (final or shared == self._size):
            self.pool.acquire([twin])  # the same tokens give the same bits, so one copy serves both
            self.pool.release([block])
            entry.blocks[index], entry.table[index] = twin, twin.slot
        else:
            self.pool.link(block, tokens, parent, seq.namespace)
        if seq.readout:
            seq.readout.keep(entry.blocks[index], range(start, start + len(tokens)), self._size)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._size)
