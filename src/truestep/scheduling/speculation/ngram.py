"""Guesses that a sequence goes on as it did, or as an earlier reply did, after the same tokens."""

import hashlib
from dataclasses import dataclass

from truestep.scheduling.sequence import Sequence
from truestep.scheduling.speculation.costs import StepCosts
from truestep.scheduling.speculation.drafter import Drafter
from truestep.scheduling.speculation.ngram_index import LONGEST_MATCH, NO_MATCH, NgramIndex, SharedReplies
from truestep.scheduling.speculation.odds import Odds

# How often a guess is right, by the length of its match. Among many replies, short matches are accidents.
OWN_PRIOR: dict[float, float] = {1: 0.15, 2: 0.35, 3: 0.5, 4: 0.65, 6: 0.8, LONGEST_MATCH: 0.9}
SHARED_PRIOR: dict[float, float] = {1: 0.08, 2: 0.2, 3: 0.35, 4: 0.5, 6: 0.7, LONGEST_MATCH: 0.85}
LEAST_CHANCE = 0.1


@dataclass(frozen=True, slots=True)
class Proposal:
    token_ids: list[int]
    chances: list[float]  # that each guess and all before it are right


class _Source:
    """How one text has matched a sequence."""

    def __init__(self, prior: dict[float, float]) -> None:
        self.odds = Odds(prior)
        self.match = NO_MATCH


class Matcher:
    """Follows one sequence through its own text, and through the replies that it may see."""

    def __init__(self, seq: Sequence, replies: SharedReplies) -> None:
        self._seq, self._replies = seq, replies
        self._key = hashlib.sha256(repr(seq.namespace).encode()).digest()  # a salt may be of any length
        self._text = NgramIndex()
        self._text.extend(seq.tokens(0, seq.length - 1))
        self._first = seq.length - 1
        self._own, self._shared = _Source(OWN_PRIOR), _Source(SHARED_PRIOR)

    def follow(self) -> None:
        """Each new token shows whether a guess would have been right, so learning costs no rows."""
        for token in self._seq.tokens(len(self._text.tokens), self._seq.length):
            self._text.extend([token])
            tail = self._tail()
            for source, index in self._sources():
                if source.match.length:
                    source.odds.record(source.match.length, source.match.token == token)
                source.match = index.find(tail, source.match.end + 1)

    def propose(self, room: int, after: list[int] | None = None) -> Proposal:
        """The likeliest continuation of the sequence; or of it and some guesses, if they are given."""
        best = Proposal([], [])
        for source, index in self._sources():
            match = index.find(self._tail() + after, source.match.end + len(after)) if after else source.match
            chances, chance = [], 1.0
            for length in range(match.length, match.length + room) if match.length else ():
                chance *= source.odds(length)
                if chance < LEAST_CHANCE:
                    break
                chances.append(chance)
            if sum(chances) > sum(best.chances):
                token_ids = index.continuation(match, len(chances))
                best = Proposal(token_ids, chances[: len(token_ids)])
        return best

    def share_reply(self) -> None:
        """With a few tokens before it, by which a later request finds its start."""
        self._replies.add(self._key, self._seq.tokens(max(self._first - LONGEST_MATCH, 0), self._seq.length))

    def _sources(self) -> list[tuple[_Source, NgramIndex]]:
        replies = self._replies.get(self._key)
        return [(self._own, self._text), (self._shared, replies)] if replies else [(self._own, self._text)]

    def _tail(self) -> list[int]:
        return self._text.tokens[-LONGEST_MATCH:].tolist()


class NgramDrafter(Drafter):
    def __init__(self, costs: StepCosts, sharing: bool) -> None:
        """With `sharing`, sequences that may share cached prompts also guess from each other's replies."""
        self.replies = SharedReplies()
        self._costs = costs
        self._sharing = sharing
        self._matchers: dict[Sequence, Matcher] = {}

    def propose(self, rooms: dict[Sequence, int], rows: int) -> list[list[int]]:
        proposals = [self.follow(seq).propose(room) for seq, room in rooms.items()]
        lengths = self._costs.plan([proposal.chances for proposal in proposals], rows).lengths
        return [proposal.token_ids[:length] for proposal, length in zip(proposals, lengths, strict=True)]

    def follow(self, seq: Sequence) -> Matcher:
        if seq not in self._matchers:
            self._matchers[seq] = Matcher(seq, self.replies)
        self._matchers[seq].follow()
        return self._matchers[seq]

    def retain(self, running: list[Sequence]) -> None:
        for seq in sorted(self._matchers.keys() - running):
            matcher = self._matchers.pop(seq)
            if self._sharing:
                matcher.share_reply()

    def forget_all(self) -> None:
        self.replies.clear()
