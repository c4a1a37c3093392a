"""The cache groups beside `Full`: sliding windows and recurrent state. A new kind is one more class here."""

from abc import ABC, abstractmethod
from array import array
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeAlias

from truestep.backends.cache import Cache, CacheSpec, State, Window
from truestep.backends.formats import Bytes
from truestep.core.block_pool import Block, FreeSlots
from truestep.core.sequence import Sequence

Copy = tuple[int, int, int]  # a group's index, a source slot and a destination slot
Holds = Callable[["Group", Block], bool]  # whether a group's slot for a block can be had
Table: TypeAlias = "array[int]"  # of slots

LEAST_STRIDE = 256  # tokens between the regular snapshots of a recurrent state


class SlotPool(FreeSlots):
    """One group's slots. A slot that is attached to a block stays cached after its last user has gone."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.cached: dict[Block, int] = {}
        self._owners: dict[int, Block] = {}  # `cached`, by slot
        self.users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first

    @property
    def available(self) -> int:
        return self.capacity - len(self.users)

    def allocate(self) -> int:
        if not self.free:
            self.detach(self._owners[next(iter(self._idle))])
        return self.acquire(self._take_free())

    def acquire(self, slot: int) -> int:
        self._idle.pop(slot, None)
        self.users[slot] = self.users.get(slot, 0) + 1
        return slot

    def release(self, slot: int, evict_first: bool = False) -> None:
        self.users[slot] -= 1
        if self.users[slot]:
            return
        del self.users[slot]
        if slot in self._owners:
            self._idle[slot] = None
            self._idle.move_to_end(slot, last=not evict_first)
        else:
            self._empty.append(slot)

    def attach(self, slot: int, block: Block) -> None:
        """Cache a slot that is in use, unless the block cannot be found or has one already."""
        if block.parent and block not in self.cached:
            if slot in self._owners:  # its block was swapped for this twin
                del self.cached[self._owners[slot]]
            self.cached[block], self._owners[slot] = slot, block

    def detach(self, block: Block) -> None:
        if (slot := self.cached.pop(block, None)) is not None:
            del self._owners[slot]
            if slot in self._idle:
                del self._idle[slot]
                self._empty.append(slot)


class Group(ABC):
    """What `CacheManager` asks of each kind; its methods of the same names say what these are for.

    `path` is a prefix's blocks in the tree.
    """

    rewinds_in_place = True  # rows may be computed again without a `rewind`

    def __init__(self, index: int, capacity: int, block_size: int, copies: list[Copy]) -> None:
        self.index = index
        self.slots = SlotPool(capacity)
        self._size = block_size
        self._copies = copies
        self.forks: dict[Sequence, set[int]] = {}  # positions where later prompts are likely to part from it

    def holds(self, block: Block) -> bool:
        return block in self.slots.cached

    def resumable(self, path: list[Block], position: int, holds: Holds) -> int:
        index = -(-position // self._size) - 1
        while index >= self.needed_at(position).start:
            if not holds(self, path[index]):
                position = index * self._size
            index -= 1
        return position

    @abstractmethod
    def needed_at(self, position: int) -> range:
        """The blocks of a path whose slots it takes to start from this position."""

    def cached_slots(self, path: list[Block], position: int) -> list[int]:
        return [self.slots.cached[path[index]] for index in self.needed_at(position)]

    def write(self, blocks: list[Block], data: Bytes, memory: Cache) -> bool:
        if not len(blocks) == len(data) <= self.slots.available:
            return False
        slots = [self.slots.allocate() for _ in blocks]
        memory.write(self.index, slots, data)
        for slot, block in zip(slots, blocks, strict=True):
            self.slots.attach(slot, block)
            self.slots.release(slot)
        return True

    @abstractmethod
    def fits(self, seq: Sequence, path: list[Block], start: int) -> bool: ...

    def admit(self, seq: Sequence, path: list[Block], start: int, matched: int) -> None:
        # Its forks: where its hit ended; where scoring starts, as other responses to its prompt will; and a
        # little before its prompt's end, which the next turn's template may write differently.
        responses = seq.readout.wanted.start if seq.readout else 0
        self.forks[seq] = {min(matched, seq.goal - 1), responses, len(seq.prompt_ids) - self._size}

    def promise(self, leader: Sequence, position: int) -> int:
        """The last position, up to this one, that the leader will leave resumable."""
        self.forks[leader].add(position)
        return position

    def reserve(self, seq: Sequence) -> bool:
        return True

    def next_stop(self, seq: Sequence, stop: int) -> int:
        return stop

    @abstractmethod
    def add_tables(self, blocks: dict[Sequence, int], tables: list[Table], states: Table) -> None:
        """Add its part of a batch, for sequences with this many blocks."""

    def snapshots(self, rows: dict[Sequence, range]) -> list[Copy]:
        return []

    def mark(self, seq: Sequence) -> bool:
        return True

    def rewind(self, seq: Sequence, position: int) -> int:
        return position

    @abstractmethod
    def commit(self, seq: Sequence, path: list[Block], changed: range) -> None:
        """The `changed` blocks of the sequence's path have just been published."""

    def release(self, seq: Sequence) -> None:
        del self.forks[seq]


class WindowGroup(Group):
    """Slots are taken a step ahead and freed once the window has passed them, so a sequence holds few."""

    def __init__(
        self, index: int, capacity: int, block_size: int, copies: list[Copy], window: int, step_tokens: int
    ) -> None:
        super().__init__(index, capacity, block_size, copies)
        self._window, self._step_tokens = window, step_tokens
        self._tables: dict[Sequence, Table] = {}  # entries behind the window are stale, and never read
        self._first_held: dict[Sequence, int] = {}  # the first entry of each table that is not stale

    @staticmethod
    def most_slots(window: int, step_tokens: int, block_size: int) -> int:
        """For one sequence. Both ends may lie inside a block, and slots are freed up to a block late."""
        return (window + step_tokens) // block_size + 3

    def needed_at(self, position: int) -> range:
        """Those with earlier tokens that the row at this position attends to."""
        return range(max(position - self._window + 1, 0) // self._size, -(-position // self._size))

    def fits(self, seq: Sequence, path: list[Block], start: int) -> bool:
        seen = self.needed_at(start)
        most = self.most_slots(self._window, self._step_tokens, self._size)
        shared = self.cached_slots(path, start)[: start // self._size - seen.start]
        needed = min(-(-seq.goal // self._size) - seen.start, most) - len(self.slots.users.keys() & shared)
        return needed + len(self._tables) <= self.slots.available

    def admit(self, seq: Sequence, path: list[Block], start: int, matched: int) -> None:
        super().admit(seq, path, start, matched)
        slots, first = self.cached_slots(path, start), self.needed_at(start).start
        partial = slots.pop() if start % self._size else None
        table = self._tables[seq] = array("i", [0] * first + [self.slots.acquire(slot) for slot in slots])
        self._first_held[seq] = first
        self._grow(table, min(seq.goal, start + self._step_tokens))
        if partial is not None:
            self._copies.append((self.index, partial, table[start // self._size]))

    def reserve(self, seq: Sequence) -> bool:
        return self._grow(self._tables[seq], min(seq.goal, seq.scheduled + self._step_tokens))

    def add_tables(self, blocks: dict[Sequence, int], tables: list[Table], states: Table) -> None:
        tables.append(array("i"))
        for seq, count in blocks.items():
            tables[-1] += self._tables[seq][:count]

    def commit(self, seq: Sequence, path: list[Block], changed: range) -> None:
        table, first = self._tables[seq], self.needed_at(seq.computed).start
        for index in range(max(changed.start, self._first_held[seq]), changed.stop):
            self.slots.attach(table[index], path[index])
        near_forks = [range(self.needed_at(fork).start, fork // self._size + 2) for fork in self.forks[seq]]
        for index in range(self._first_held[seq], first):
            # So that one long prompt does not flush what other conversations will go on from.
            self.slots.release(table[index], evict_first=not any(index in near for near in near_forks))
        self._first_held[seq] = first

    def release(self, seq: Sequence) -> None:
        super().release(seq)
        for slot in reversed(self._tables.pop(seq)[self._first_held.pop(seq) :]):
            self.slots.release(slot)

    def _grow(self, table: Table, tokens: int) -> bool:
        while len(table) * self._size < tokens:
            if not self.slots.available:
                return False
            table.append(self.slots.allocate())
        return True


class StateGroup(Group):
    """A state cannot be cut short, so a hit counts only up to a block with a snapshot of the state after it.

    A sequence leaves snapshots at its forks, every `stride` tokens, and at the last whole block of its reply.
    """

    rewinds_in_place = False

    def __init__(self, index: int, capacity: int, block_size: int, copies: list[Copy], stride: int) -> None:
        """A stride of 0 leaves no snapshots."""
        super().__init__(index, capacity, block_size, copies)
        self._stride = -(-stride // block_size) * block_size
        self._states: dict[Sequence, int] = {}  # the slot that each one's rows advance
        self._taken: dict[Sequence, dict[int, int]] = {}  # by position: snapshots whose rows are unconfirmed
        self._marks: dict[Sequence, tuple[int, int]] = {}  # the position and slot that `rewind` goes back to
        self._reply_ends: dict[Sequence, Block] = {}  # a reply keeps only its latest snapshot

    def resumable(self, path: list[Block], position: int, holds: Holds) -> int:
        return super().resumable(path, position - position % self._size, holds)

    def needed_at(self, position: int) -> range:
        return range(position // self._size)[-1:]

    def fits(self, seq: Sequence, path: list[Block], start: int) -> bool:
        return self.slots.available > 0

    def admit(self, seq: Sequence, path: list[Block], start: int, matched: int) -> None:
        super().admit(seq, path, start, matched)
        self.forks[seq] = {fork - fork % self._size for fork in self.forks[seq]}
        sources = self.cached_slots(path, start)
        for source in sources:  # it has just been used, so it is the last to be evicted
            self.slots.release(self.slots.acquire(source))
        self._states[seq], self._taken[seq] = self.slots.allocate(), {}
        self._copies += [(self.index, source, self._states[seq]) for source in sources]

    def promise(self, leader: Sequence, position: int) -> int:
        position -= position % self._size
        if position > leader.scheduled:
            self.forks[leader].add(position)
        return position if position in self.forks[leader] else 0

    def next_stop(self, seq: Sequence, stop: int) -> int:
        if not self._stride:
            return stop
        start, stride = seq.scheduled, self._size if seq.decoding else self._stride
        return min(stop, start - start % stride + stride, *(x for x in self.forks[seq] if x > start))

    def add_tables(self, blocks: dict[Sequence, int], tables: list[Table], states: Table) -> None:
        states.extend(self._states[seq] for seq in blocks)

    def snapshots(self, rows: dict[Sequence, range]) -> list[Copy]:
        copies = []
        for seq, own in rows.items() if self._stride else ():
            in_reply = own.stop > len(seq.prompt_ids) and own.stop % self._size == 0
            if (in_reply or self._is_kept(seq, own.stop)) and self.slots.available:
                self._taken[seq][own.stop] = slot = self.slots.allocate()
                copies.append((self.index, self._states[seq], slot))
        return copies

    def mark(self, seq: Sequence) -> bool:
        if seq not in self._marks and not self.slots.available:
            return False
        position, slot = self._marks.get(seq) or (-1, self.slots.allocate())
        if position != seq.scheduled:
            self._marks[seq] = seq.scheduled, slot
            self._copies.append((self.index, self._states[seq], slot))
        return True

    def rewind(self, seq: Sequence, position: int) -> int:
        position, slot = self._marks[seq]
        self._copies.append((self.index, slot, self._states[seq]))
        for undone in [stop for stop in self._taken[seq] if stop > position]:
            self.slots.release(self._taken[seq].pop(undone))
        return position

    def commit(self, seq: Sequence, path: list[Block], changed: range) -> None:
        for position in [stop for stop in self._taken[seq] if stop <= seq.computed]:
            slot, block = self._taken[seq].pop(position), path[position // self._size - 1]
            if block not in self.slots.cached and not self._is_kept(seq, position):
                if seq in self._reply_ends:
                    self.slots.detach(self._reply_ends[seq])
                self._reply_ends[seq] = block
            self.slots.attach(slot, block)
            self.slots.release(slot)
        if seq in self._marks:
            self.slots.release(self._marks.pop(seq)[1])

    def release(self, seq: Sequence) -> None:
        super().release(seq)
        self._reply_ends.pop(seq, None)
        if seq in self._marks:
            self.slots.release(self._marks.pop(seq)[1])
        for slot in (*self._taken.pop(seq).values(), self._states.pop(seq)):
            self.slots.release(slot)

    def _is_kept(self, seq: Sequence, position: int) -> bool:
        return position % self._stride == 0 or position in self.forks[seq]


def open_groups(
    spec: CacheSpec, capacities: list[int], step_tokens: int, caching: bool, copies: list[Copy]
) -> list[Group]:
    groups: list[Group] = []
    for index, (kind, capacity) in enumerate(zip(spec.groups, capacities, strict=True)):
        if isinstance(kind, Window):
            groups.append(WindowGroup(index, capacity, spec.block_size, copies, kind.size, step_tokens))
        elif isinstance(kind, State):
            stride = max(step_tokens, LEAST_STRIDE) if caching else 0
            groups.append(StateGroup(index, capacity, spec.block_size, copies, stride))
    return groups
