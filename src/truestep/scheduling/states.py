"""Recurrent state: a slot for each running sequence, and checkpoints that let prefix hits count."""

import sys
from collections import OrderedDict

from truestep.scheduling.block_pool import Block
from truestep.scheduling.prefix_cache import Hit
from truestep.scheduling.sequence import Sequence


class States:
    """A model without recurrent layers has none, and so can start and stop anywhere."""

    capacity = sys.maxsize

    def rewind(self, hit: Hit) -> int:
        """The last position of the hit that computing can start from."""
        return hit.computed

    def start(self, seq: Sequence, hit: Hit) -> None:
        """Give the sequence the state at `seq.computed`."""

    def promise(self, leader: Sequence, computed: int, reach: int) -> int:
        """The last position after `computed`, up to `reach`, that the leader will leave a start at; or 0."""
        return reach

    def next_stop(self, seq: Sequence) -> int:
        """The furthest that one chunk may take the sequence."""
        return seq.goal

    def due(self, seq: Sequence, position: int) -> bool:
        """Whether its state at this position is to be saved."""
        return False

    def save(self, seq: Sequence) -> None:
        """After a chunk is published: keep the state, if that is due and there is a slot."""

    def release(self, seq: Sequence) -> None:
        """When it stops running."""

    def take_copies(self) -> list[tuple[int, int]]:
        """To be made in order, before the next step computes anything."""
        return []


class RecurrentStates(States):
    """A state cannot be rewound, so a hit counts only up to a block whose final state was saved.

    Sequences save one where a later one is likely to part from them, and every `stride` tokens.
    """

    def __init__(self, slots: int, block_size: int, stride: int | None) -> None:
        """A stride of None saves no checkpoints."""
        self.capacity = slots
        self._copies: list[tuple[int, int]] = []
        self._size = block_size
        self._stride = stride and -(-stride // block_size) * block_size
        self._free = list(reversed(range(slots)))
        self._saved: OrderedDict[int, Block] = OrderedDict()  # least recent first

    def rewind(self, hit: Hit) -> int:
        blocks = hit.computed // self._size
        while blocks and hit.shared[blocks - 1].state is None:
            blocks -= 1
        return blocks * self._size

    def start(self, seq: Sequence, hit: Hit) -> None:
        source = hit.shared[seq.computed // self._size - 1].state if seq.computed else None
        if source is not None:
            self._saved.move_to_end(source)
        seq.state = self._allocate()
        if source is not None and source != seq.state:
            self._copies.append((source, seq.state))
        # Where it left the cache, where its responses part, and where the next turn or choice begins.
        partings = (hit.computed, seq.scoring.start - 1 if seq.scoring else 0, len(seq.prompt_ids) - 1)
        seq.checkpoints = {self._floor(position) for position in partings}

    def promise(self, leader: Sequence, computed: int, reach: int) -> int:
        position = self._floor(reach)
        if position > max(computed, leader.computed):
            leader.checkpoints.add(position)
        return (
            position if position > max(computed, leader.published) and position in leader.checkpoints else 0
        )

    def next_stop(self, seq: Sequence) -> int:
        if self._stride is None:
            return seq.goal
        regular = seq.computed - seq.computed % self._stride + self._stride
        return min(seq.goal, regular, *(stop for stop in seq.checkpoints if stop > seq.computed))

    def due(self, seq: Sequence, position: int) -> bool:
        return self._stride is not None and (position % self._stride == 0 or position in seq.checkpoints)

    def save(self, seq: Sequence) -> None:
        if seq.computed and self.due(seq, seq.computed) and (self._free or self._saved):
            block = seq.blocks[seq.computed // self._size - 1]
            if block.state is None:
                assert seq.state is not None
                block.state = self._allocate()
                self._saved[block.state] = block
                self._copies.append((seq.state, block.state))

    def release(self, seq: Sequence) -> None:
        assert seq.state is not None
        self._free.append(seq.state)
        seq.state = None

    def take_copies(self) -> list[tuple[int, int]]:
        copies, self._copies = self._copies, []
        return copies

    def _allocate(self) -> int:
        if self._free:
            return self._free.pop()
        slot, block = self._saved.popitem(last=False)
        if block.state == slot:  # else the block was forgotten since
            block.state = None
        return slot

    def _floor(self, position: int) -> int:
        return position - position % self._size
