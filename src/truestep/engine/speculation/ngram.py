"""Drafts that a sequence goes on as it did, or as an earlier reply did, after the same tokens."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from truestep.core.sequence import Sequence
from truestep.engine.speculation.policy import AcceptanceRates, StepCosts

ORDERS = (1, 2, 3, 6)  # the lengths of the n-grams that are indexed
LONGEST_MATCH = 12  # longer ones count as this
BREAK = -1  # ends a reply, so that a draft token does not run on into the next one
LEAST_SLOTS, MOST_SLOTS = 1 << 10, 1 << 18
FEW_TOKENS = 16  # more are indexed faster by numpy
REPLY_TOKENS = 1 << 17  # kept for one salt
REPLY_BYTES = 32 << 20  # kept for all salts together

# Acceptance rates by the length of the match. Among many replies, short matches are accidents.
OWN_PRIOR: dict[float, float] = {1: 0.15, 2: 0.35, 3: 0.5, 4: 0.65, 6: 0.8, LONGEST_MATCH: 0.9}
SHARED_PRIOR: dict[float, float] = {1: 0.08, 2: 0.2, 3: 0.35, 4: 0.5, 6: 0.7, LONGEST_MATCH: 0.85}
LEAST_CHANCE = 0.1


_MULTIPLIER, _WORD = 0x9E3779B97F4A7C15, (1 << 64) - 1  # Fibonacci hashing: the top bits are well mixed


class Match(NamedTuple):
    end: int  # the tokens before this position equal the last ones...
    length: int  # ...for this many
    token: int  # what came next


NO_MATCH = Match(0, 0, BREAK)


class NgramIndex:
    """A hash table from n-grams to where they last ended. A collision only loses an older entry."""

    def __init__(self) -> None:
        self.tokens = array("i")
        self._ends = array("i", bytes(4 * LEAST_SLOTS))

    @property
    def nbytes(self) -> int:
        return 4 * (len(self.tokens) + len(self._ends))

    def extend(self, tokens: list[int]) -> None:
        """Takes constant time a token, on average. An n-gram is indexed once a token follows it."""
        start = len(self.tokens)
        self.tokens.extend(tokens)
        wanted = min(len(ORDERS) * len(self.tokens), MOST_SLOTS)
        if wanted > len(self._ends):
            self._rebuild(slots=1 << (wanted - 1).bit_length())
        elif len(tokens) > FEW_TOKENS:
            self._index_from(start)
        else:
            for end in range(start, len(self.tokens)):
                for slot in self._slots(self.tokens[max(end - ORDERS[-1], 0) : end].tolist()):
                    self._ends[slot] = end

    def keep_last(self, count: int) -> None:
        del self.tokens[:-count]
        self._rebuild(len(self._ends))

    def find(self, tail: list[int], expected_end: int = 0) -> Match:
        """The longest match of a text's last tokens. `expected_end` wins a tie: texts are copied in order."""
        tokens, best = self.tokens, NO_MATCH
        for end in (expected_end, *(self._ends[slot] for slot in self._slots(tail))):
            if 0 < end < len(tokens) and end != best.end and tokens[end] != BREAK:
                length, most = 0, min(end, len(tail), LONGEST_MATCH)
                while length < most and tokens[end - 1 - length] == tail[-1 - length]:
                    length += 1
                if length > best.length:
                    best = Match(end, length, tokens[end])
        return best

    def continuation(self, match: Match, count: int) -> list[int]:
        """What followed the match. If that runs into the present, the text is repeating itself."""
        period = self.tokens[match.end : match.end + count].tolist() if match.length else []
        return period[: period.index(BREAK)] if BREAK in period else (period * count)[:count]

    @property
    def _shift(self) -> int:
        return 65 - len(self._ends).bit_length()

    def _slots(self, tail: list[int]) -> Iterator[int]:
        """Of the n-grams that end `tail`."""
        value, shift = 0, self._shift
        for order in range(1, min(len(tail), ORDERS[-1]) + 1):
            value = (value + tail[-order] + 1) * _MULTIPLIER & _WORD
            if order in ORDERS:
                yield value >> shift

    def _index_from(self, start: int) -> None:
        """The hash of `_slots`, for many positions at once."""
        first = max(start - ORDERS[-1], 0)
        tokens = (np.array(self.tokens[first:-1]) + 1).astype(np.uint64)
        ends = np.arange(first + 1, len(self.tokens), dtype=np.int32)
        values, table = np.zeros_like(tokens), np.frombuffer(self._ends, np.int32)
        for order in range(1, min(len(tokens), ORDERS[-1]) + 1):
            whole = values[order - 1 :]  # the positions that have this many tokens before them
            whole += tokens[: len(whole)]
            whole *= np.uint64(_MULTIPLIER)
            if order in ORDERS:
                table[whole >> np.uint64(self._shift)] = ends[order - 1 :]

    def _rebuild(self, slots: int) -> None:
        self._ends = array("i", bytes(4 * slots))
        self._index_from(0)


class SharedReplies:
    """An index for each key. They share no table, since collisions would show one key's text to another."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._indexes: OrderedDict[bytes, NgramIndex] = OrderedDict()  # least recently added to first

    def get(self, key: bytes) -> NgramIndex | None:
        return self._indexes.get(key)

    def add(self, key: bytes, reply: list[int]) -> None:
        if index := self._indexes.pop(key, None):
            self.nbytes -= index.nbytes
        self._indexes[key] = index = index or NgramIndex()
        index.extend([*reply, BREAK])
        if len(index.tokens) > REPLY_TOKENS:
            index.keep_last(REPLY_TOKENS // 2)
        self.nbytes += index.nbytes
        while self.nbytes > REPLY_BYTES:
            self.nbytes -= self._indexes.popitem(last=False)[1].nbytes

    def clear(self) -> None:
        self._indexes.clear()
        self.nbytes = 0


class Proposal(NamedTuple):
    token_ids: list[int]
    chances: list[float]  # that each draft token and all before it are right


class _Source:
    """How one text has matched a sequence."""

    def __init__(self, prior: dict[float, float]) -> None:
        self.rates = AcceptanceRates(prior)
        self.match = NO_MATCH


def _reply_key(seq: Sequence) -> bytes:
    return hashlib.sha256(repr(seq.namespace).encode()).digest()  # a salt may be of any length


class Matcher:
    """Follows one sequence through its own text, and through the replies that it may see."""

    def __init__(self, seq: Sequence, replies: SharedReplies) -> None:
        self._seq, self._replies = seq, replies
        self._key = _reply_key(seq)
        self._text = NgramIndex()
        self._text.extend(seq.tokens(0, seq.length - 1))
        self._own, self._shared = _Source(OWN_PRIOR), _Source(SHARED_PRIOR)

    def follow(self) -> None:
        """Each new token shows whether a draft token would have been right, so learning costs no rows."""
        new = self._seq.tokens(len(self._text.tokens), self._seq.length)
        if len(new) > FEW_TOKENS:  # after steps without drafts, it is quicker not to learn from them
            self._text.extend(new[:-1])
            new, self._own.match, self._shared.match = new[-1:], NO_MATCH, NO_MATCH
        for token in new:
            self._text.extend([token])
            tail = self._tail()
            for source, index in self._sources():
                if source.match.length:
                    source.rates.record(source.match.length, source.match.token == token)
                source.match = index.find(tail, source.match.end + 1)

    def propose(self, budget: int, after: list[int] | None = None) -> Proposal:
        """The likeliest continuation of the sequence; or of it and some draft tokens, if they are given."""
        best = Proposal([], [])
        for source, index in self._sources():
            match = index.find(self._tail() + after, source.match.end + len(after)) if after else source.match
            chances, chance = [], 1.0
            for length in range(match.length, match.length + budget) if match.length else ():
                chance *= source.rates(length)
                if chance < LEAST_CHANCE:
                    break
                chances.append(chance)
            if sum(chances) > sum(best.chances):
                token_ids = index.continuation(match, len(chances))
                best = Proposal(token_ids, chances[: len(token_ids)])
        return best

    def _sources(self) -> list[tuple[_Source, NgramIndex]]:
        replies = self._replies.get(self._key)
        return [(self._own, self._text), (self._shared, replies)] if replies else [(self._own, self._text)]

    def _tail(self) -> list[int]:
        return self._text.tokens[-LONGEST_MATCH:].tolist()


class NgramDrafter:
    def __init__(self, costs: StepCosts, sharing: bool) -> None:
        """With `sharing`, sequences that may share cached prompts also draft from each other's replies."""
        self.replies = SharedReplies()
        self._costs = costs
        self._sharing = sharing
        self._matchers: dict[Sequence, Matcher] = {}

    def propose(self, budgets: dict[Sequence, int], rows: int) -> list[list[int]]:
        proposals = [self.follow(seq).propose(budget) for seq, budget in budgets.items()]
        lengths = self._costs.plan([proposal.chances for proposal in proposals], rows).lengths
        return [proposal.token_ids[:length] for proposal, length in zip(proposals, lengths, strict=True)]

    def follow(self, seq: Sequence) -> Matcher:
        if seq not in self._matchers:
            self._matchers[seq] = Matcher(seq, self.replies)
        self._matchers[seq].follow()
        return self._matchers[seq]

    def release(self, seq: Sequence) -> None:
        self._matchers.pop(seq, None)
        if self._sharing and len(seq.output_ids) > 1:
            # With a few tokens before the reply, by which a later request finds its start.
            self.replies.add(
                _reply_key(seq), seq.tokens(max(len(seq.prompt_ids) - LONGEST_MATCH, 0), seq.length)
            )

    def forget_all(self) -> None:
        self.replies.clear()
