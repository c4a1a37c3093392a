"""A model of PyTorch's caching allocator, with the default sizes of c10/core/AllocatorConfig.h."""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

import torch

MIB = 1 << 20


@dataclass(order=True)
class Block:
    """A part of a segment, which is what the allocator takes from the driver."""

    size: int
    address: int
    pool: tuple
    free: bool = False
    before: "Block | None" = None
    after: "Block | None" = None


def _round_up(size, unit):
    return -(-size // unit) * unit


class Allocator:
    def __init__(self, capacity):
        self.capacity = capacity
        self.reserved = 0
        self._next_address = 0
        self._free = defaultdict(list)  # by pool, smallest first

    def allocate(self, size, stream, in_graph):
        """Streams do not share blocks, nor do graphs with other work, nor small tensors with large ones."""
        size = _round_up(size, 512)
        small = size <= MIB
        pool = stream, in_graph, small
        free = self._free[pool]
        place = bisect_left(free, size, key=lambda block: block.size)
        block = free.pop(place) if place < len(free) else self._new_segment(size, pool)
        block.free, spare = False, block.size - size
        if spare > (0 if small else MIB):
            rest = Block(spare, block.address + size, pool, True, block, block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            insort(free, rest)
        return block

    def release(self, block):
        free, block.free = self._free[block.pool], True
        for neighbour in (block.before, block.after):
            if neighbour and neighbour.free:
                del free[bisect_left(free, (neighbour.size, neighbour.address), key=_place)]
                block = _merge(*sorted((block, neighbour), key=lambda each: each.address))
        insort(free, block)

    def empty_cache(self):
        """Only whole segments go back to the driver, and none that graphs use."""
        for (_, in_graph, _), free in self._free.items():
            if not in_graph:
                self.reserved -= sum(block.size for block in free if not (block.before or block.after))
                free[:] = [block for block in free if block.before or block.after]

    def _new_segment(self, size, pool):
        size = 2 * MIB if size <= MIB else 20 * MIB if size < 10 * MIB else _round_up(size, 2 * MIB)
        if self.reserved + size > self.capacity:
            self.empty_cache()
        if self.reserved + size > self.capacity:
            raise torch.OutOfMemoryError(f"{size:,} bytes do not fit beside {self.reserved:,}")
        self.reserved += size
        self._next_address += size
        return Block(size, self._next_address - size, pool)


def _place(block):
    return block.size, block.address


def _merge(first, second):
    first.size, first.after = first.size + second.size, second.after
    if second.after:
        second.after.before = first
    return first
