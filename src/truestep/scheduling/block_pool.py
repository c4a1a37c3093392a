"""Cache blocks: who uses them, which tokens they hold, and which to evict next."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from truestep.scheduling.cached_scores import CachedScores

_by_tokens = attrgetter("tokens")


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


@dataclass(eq=False, slots=True)
class Block:
    """A node in a tree of prefixes. Whoever uses a block also uses all the blocks above it."""

    id: int
    users: int = 0
    parent: "Block | None" = None  # None until its tokens are published
    tokens: tuple[int, ...] = ()
    children: list["Block"] = field(default_factory=list)  # sorted by their tokens
    scores: CachedScores | None = None
    state: int | None = None  # the slot of a checkpoint: the recurrent state after its last token
    trusted: bool = False  # a later row has attended to all of it, and stayed finite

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


class BlockPool:
    def __init__(self, capacity: int, block_size: int) -> None:
        self.capacity = capacity
        self.block_size = block_size
        self._created = 0  # blocks beyond these have never been touched, and take no memory
        self._empty: list[Block] = []
        self._idle: OrderedDict[Block, None] = OrderedDict()  # cached and unused, least recent first
        self._roots: dict[Hashable, Block] = {}
        self._namespaces: dict[Block, Hashable] = {}

    @property
    def free(self) -> int:
        return self.untouched + len(self._empty)

    @property
    def untouched(self) -> int:
        return self.capacity - self._created

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def used(self) -> int:
        return self.capacity - self.available

    @property
    def available(self) -> int:
        return self.free + self.cached

    def allocate(self) -> Block:
        if not self.free:
            self.forget(next(iter(self._idle)))
        if not self._empty:
            self._empty.append(Block(self._created))
            self._created += 1
        return self.acquire(self._empty.pop())

    def grow(self, path: list[Block], tokens: int) -> bool:
        """Add blocks until the path can hold this many tokens, unless too few are available."""
        needed = -(-tokens // self.block_size) - len(path)
        if needed > self.available:
            return False
        path += [self.allocate() for _ in range(needed)]
        return True

    def acquire(self, block: Block) -> Block:
        self._idle.pop(block, None)
        block.users += 1
        return block

    def release(self, path: list[Block]) -> None:
        for block in reversed(path):  # so that a block is evicted before the one above it
            block.users -= 1
            if block.users == 0:
                self._idle[block] = None
                if block.parent is None:
                    self.forget(block)

    def root(self, namespace: Hashable) -> Block | None:
        return self._roots.get(namespace)

    def link(self, block: Block, tokens: tuple[int, ...], parent: Block | None, namespace: Hashable) -> None:
        """Make an unlinked block findable: below `parent`, or as the start of a sequence."""
        parent = parent or self._roots.get(namespace)
        if parent is None:
            parent = self._roots[namespace] = Block(-1)
            self._namespaces[parent] = namespace
        block.parent, block.tokens = parent, tokens
        insort(parent.children, block, key=_by_tokens)

    def unlink(self, block: Block) -> None:
        parent, block.parent = block.parent, None
        if parent is not None:
            first = bisect_left(parent.children, block.tokens, key=_by_tokens)
            del parent.children[parent.children.index(block, first)]
            if not parent.children and parent in self._namespaces:
                del self._roots[self._namespaces.pop(parent)]

    def forget(self, top: Block) -> None:
        """Take a block, and all below it, out of the tree. Those in use stay with their users."""
        self.unlink(top)
        below = [top]
        while below:
            block = below.pop()
            below += block.children
            block.parent = block.scores = block.state = None
            block.children, block.trusted = [], False
            if block in self._idle:
                del self._idle[block]
                self._empty.append(block)

    def forget_all(self) -> None:
        for block in list(self._namespaces):
            for child in reversed(block.children.copy()):
                self.forget(child)

    def check_integrity(self, paths: Iterable[list[Block]]) -> None:
        """Assert that every block is empty, idle, or held by exactly the given sequences."""
        holders: dict[Block, int] = {}
        for path in paths:
            for block in path:
                holders[block] = holders.get(block, 0) + 1
        blocks = [*self._empty, *self._idle, *holders]
        assert sorted(block.id for block in blocks) == list(range(self._created))
        assert all(block.users == holders.get(block, 0) for block in blocks)
        assert all(block.parent and block in block.parent.children for block in self._idle)
        assert not any(block.parent or block.children or block.scores for block in self._empty)
