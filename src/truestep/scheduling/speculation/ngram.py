"""Guesses that a sequence goes on as it did the last time that it ended in the same tokens."""

from array import array

from truestep.scheduling.sequence import Sequence
from truestep.scheduling.speculation.costs import StepCosts
from truestep.scheduling.speculation.drafter import Drafter
from truestep.scheduling.speculation.odds import Odds

ORDERS = (6, 3, 2, 1)  # the lengths of the suffixes that are indexed
SLOTS = 1 << 16
LONGEST_MATCH = 12  # longer ones count as this
PRIOR: dict[float, float] = {1: 0.15, 2: 0.35, 3: 0.5, 4: 0.65, 6: 0.8, LONGEST_MATCH: 0.9}  # by match length
LEAST_CHANCE = 0.1


class NgramIndex:
    """Takes constant time a token. Its table has a fixed size: a collision only loses an older entry."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.source = 0  # the tokens before this position match the last ones...
        self.matched = 0  # ...for this many
        self._ends = array("i", bytes(4 * SLOTS))

    def push(self, token: int) -> None:
        tokens = self.tokens
        if self.matched and tokens[self.source] == token:
            self.source, self.matched = self.source + 1, min(self.matched + 1, LONGEST_MATCH)
        else:
            self.matched = 0
        tokens.append(token)
        for order in ORDERS:
            slot = hash(tuple(tokens[-order:])) % SLOTS
            end, self._ends[slot] = self._ends[slot], len(tokens)
            # The match being followed wins a tie: a text is mostly copied in order.
            if 0 < end < len(tokens) and (length := self._match(end)) > self.matched:
                self.source, self.matched = end, length

    def continuation(self, count: int) -> list[int]:
        """What followed the match. If that runs into the present, the text is repeating itself."""
        period = self.tokens[self.source : self.source + count] if self.matched else []
        return (period * count)[:count]

    def _match(self, end: int) -> int:
        tokens, length, most = self.tokens, 0, min(end, LONGEST_MATCH)
        while length < most and tokens[end - 1 - length] == tokens[-1 - length]:
            length += 1
        return length


class NgramDrafter(Drafter):
    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs
        self._states: dict[Sequence, tuple[NgramIndex, Odds]] = {}

    def propose(self, rooms: dict[Sequence, int], rows: int) -> list[list[int]]:
        chances = [self._chances(seq, room) for seq, room in rooms.items()]
        lengths = self._costs.plan(chances, rows).lengths
        return [self._states[seq][0].continuation(n) for seq, n in zip(rooms, lengths, strict=True)]

    def retain(self, running: list[Sequence]) -> None:
        self._states = {seq: self._states[seq] for seq in running if seq in self._states}

    def _chances(self, seq: Sequence, room: int) -> list[float]:
        if seq not in self._states:
            self._states[seq] = NgramIndex(), Odds(PRIOR)
        index, odds = self._states[seq]
        for token in seq.tokens(len(index.tokens), seq.length):
            # Every new token shows whether a guess would have been right, so learning costs no rows.
            if index.matched and len(index.tokens) >= len(seq.prompt_ids):
                odds.record(index.matched, index.tokens[index.source] == token)
            index.push(token)
        chances, chance = [], 1.0
        for matched in range(index.matched, index.matched + room) if index.matched else ():
            chance *= odds(matched)
            if chance < LEAST_CHANCE:
                break
            chances.append(chance)
        return chances
