"""Cache blocks: who uses them, which tokens they hold, and which to evict next."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from truestep.scores import CachedScores

_by_tokens = attrgetter("tokens")


def shared_length(one: Sequence[int], other: Sequence[int], start: int = 0) -> int:
    """Where two lists first differ, from `start` on. It compares whole slices, since prompts can be long."""
    stop, width = min(len(one), len(other)), 1
    while start < stop and one is not other:
        end = min(start + width, stop)
        if one[start:end] == other[start:end]:
            start, width = end, min(8 * width, 4096)
        elif width > 1:
            width = 1
        else:
            return start
    return stop


@dataclass(eq=False, slots=True)
class Block:
    """A node in a tree of prefixes. Whoever uses a block also uses all the blocks above it.

    When its slot is evicted, a new `Block` takes the slot, so a stale reference never finds other tokens.
    """

    slot: int
    users: int = 0
    parent: "Block | None" = None  # None until its tokens are published, and once they are forgotten
    tokens: tuple[int, ...] = ()
    children: list["Block"] = field(default_factory=list)  # sorted by their tokens
    scores: CachedScores | None = None
    trusted: bool = False  # a later row has attended to all of it and stayed finite, so it holds no NaN
    digest: bytes = b""  # a hash of a whole block's prefix, once the cache on disk has needed it

    def closest_child(self, tokens: tuple[int, ...]) -> tuple["Block | None", int]:
        """The child that shares the longest prefix with these tokens, and that prefix's length."""
        place = bisect_left(self.children, tokens, key=_by_tokens)
        best, longest = None, 0
        for child in self.children[max(place - 1, 0) : place + 1]:  # it is a neighbour in sorted order
            if child.tokens == tokens:
                return child, len(tokens)
            if (shared := shared_length(child.tokens, tokens)) > longest:
                best, longest = child, shared
        return best, longest


class FreeSlots:
    """Slots that have been written are reused first, since the others take no memory yet."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.untouched = capacity
        self._empty: list[int] = []

    @property
    def free(self) -> int:
        return self.untouched + len(self._empty)

    def _take_free(self) -> int:
        if self._empty:
            return self._empty.pop()
        self.untouched -= 1
        return self.capacity - self.untouched - 1


class BlockPool(FreeSlots):
    """The slots of the `Full` cache group, and the tree that finds them by their tokens."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.roots: dict[Hashable, Block] = {}
        self._namespaces: dict[Block, Hashable] = {}
        self._idle: OrderedDict[Block, None] = OrderedDict()  # cached and unused, least recent first

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.free + self.cached

    @property
    def used(self) -> int:
        return self.capacity - self.available

    def allocate(self) -> Block:
        if not self.free:
            self.forget(next(iter(self._idle)))
        return Block(self._take_free(), users=1)

    def acquire(self, path: list[Block]) -> None:
        for block in path:
            if not block.users:
                del self._idle[block]
            block.users += 1

    def release(self, path: list[Block]) -> None:
        for block in reversed(path):  # so that a block is evicted before the one above it
            block.users -= 1
            if not block.users:
                self._idle[block] = None
                if block.parent is None:
                    self.forget(block)

    def link(self, block: Block, tokens: tuple[int, ...], parent: Block | None, namespace: Hashable) -> None:
        """Make an unlinked block findable: below `parent`, or as the start of a sequence."""
        parent = parent or self.roots.get(namespace)
        if parent is None:
            parent = self.roots[namespace] = Block(-1)
            self._namespaces[parent] = namespace
        block.parent, block.tokens = parent, tokens
        insort(parent.children, block, key=_by_tokens)

    def unlink(self, block: Block) -> None:
        parent, block.parent = block.parent, None
        if parent is not None:
            first = bisect_left(parent.children, block.tokens, key=_by_tokens)
            del parent.children[parent.children.index(block, first)]
            if not parent.children and parent in self._namespaces:
                del self.roots[self._namespaces.pop(parent)]

    def forget(self, top: Block) -> None:
        """Take a block, and all below it, out of the tree. Those in use stay with their users."""
        self.unlink(top)
        below = [top]
        while below:
            block = below.pop()
            below += block.children
            block.parent = block.scores = None
            block.children = []
            if block in self._idle:
                del self._idle[block]
                self._empty.append(block.slot)

    def forget_all(self) -> None:
        for root in list(self._namespaces):
            for child in reversed(root.children.copy()):
                self.forget(child)
