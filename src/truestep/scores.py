"""Log-probabilities for a run of tokens, and the form in which a cache block keeps them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True, eq=False)
class Scores:
    """One row for each token, from the model's distribution over that token given all before it.

    `ranks` starts at 1. `entropy` is in nats. `top_ids` and `top_logprobs` are `[tokens, K]`, best first,
    and `candidate_logprobs` is `[tokens, candidates]`.
    """

    token_ids: Ints
    token_logprobs: Floats
    ranks: Ints
    entropy: Floats
    top_ids: Ints
    top_logprobs: Floats
    candidate_logprobs: Floats

    @classmethod
    def zeros(cls, tokens: int, top_k: int = 0, candidates: int = 0) -> Self:
        return cls(
            token_ids=np.zeros(tokens, np.int32),
            token_logprobs=np.zeros(tokens, np.float32),
            ranks=np.zeros(tokens, np.int32),
            entropy=np.zeros(tokens, np.float32),
            top_ids=np.zeros((tokens, top_k), np.int32),
            top_logprobs=np.zeros((tokens, top_k), np.float32),
            candidate_logprobs=np.zeros((tokens, candidates), np.float32),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(part._columns() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.token_ids)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(*[column[rows] for column in self._columns()])

    def __setitem__(self, rows: slice, source: Self) -> None:
        """Copy rows in. The source may have more top tokens and candidates than fit."""
        narrowed = source.narrow(self.top_ids.shape[1], self.candidate_logprobs.shape[1])
        for column, values in zip(self._columns(), narrowed._columns(), strict=True):
            column[rows] = values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scores) and all(map(np.array_equal, self._columns(), other._columns()))

    def narrow(self, top_k: int, candidates: int = 0) -> Self:
        return replace(
            self,
            top_ids=self.top_ids[:, :top_k],
            top_logprobs=self.top_logprobs[:, :top_k],
            candidate_logprobs=self.candidate_logprobs[:, :candidates],
        )

    def _columns(self) -> tuple[NDArray[Any], ...]:
        return _COLUMNS(self)


_COLUMNS = attrgetter(*Scores.__slots__)


def score_bytes(top_k: int) -> int:
    """The most that the scores of one cached token can take."""
    return 20 + 8 * top_k


class CachedScores:
    """The scores of a block's own tokens, at one temperature."""

    def __init__(self, tokens: int, temperature: float) -> None:
        self.temperature = temperature
        self.scores = Scores.zeros(tokens)
        self.top_k = np.full(tokens, -1, np.int32)  # how many alternatives each token has; -1 is no score

    def lookup(self, start: int, stop: int, top_k: int, temperature: float) -> Scores:
        """The scores from `start`, up to `stop` or the first that is missing."""
        usable = (self.top_k[start:stop] >= top_k) & (temperature == self.temperature)
        return self.scores[start : stop if usable.all() else start + int(usable.argmin())]

    def store(self, start: int, scores: Scores) -> None:
        top_k = scores.top_ids.shape[1]
        if top_k > self.scores.top_ids.shape[1]:
            narrow, self.scores = self.scores, Scores.zeros(len(self.scores), top_k)
            self.scores.narrow(narrow.top_ids.shape[1])[:] = narrow
        rows = slice(start, start + len(scores))
        # A token's shorter list of alternatives is a prefix of its longer one, which so stays valid.
        self.scores.narrow(top_k)[rows] = scores
        np.maximum(self.top_k[rows], top_k, out=self.top_k[rows])
