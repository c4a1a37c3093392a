"""What a draft model has guessed for one sequence in this step, and how far to believe it."""

from math import exp

from truestep.scheduling.speculation.odds import Odds

UNSEEN = -1.0  # in place of a guess's probability, before the guess is made


class Guesses:
    def __init__(self, odds: Odds) -> None:
        self.odds = odds  # by the probability that the draft gives its guess
        self.token_ids: list[int] = []
        self.chances: list[float] = []  # that each guess and all before it are right
        self._confidences: list[float] = []

    @property
    def next_chance(self) -> float:
        return self._chance(UNSEEN)

    def add(self, token: int, logprob: float) -> None:
        self.token_ids.append(token)
        self.chances.append(self._chance(exp(logprob)))
        self._confidences.append(exp(logprob))

    def settle(self, gained: list[int]) -> int:
        """Learn from the tokens that really came, and start afresh. Returns how many guesses were right."""
        right = 0
        for guess, confidence, token in zip(self.token_ids, self._confidences, gained, strict=False):
            self.odds.record(confidence, guess == token)
            self.odds.record(UNSEEN, guess == token)
            if guess != token:
                break
            right += 1
        self.token_ids, self.chances, self._confidences = [], [], []
        return right

    def _chance(self, confidence: float) -> float:
        return self.odds(confidence) * (self.chances[-1] if self.chances else 1)
