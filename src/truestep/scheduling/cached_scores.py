"""The scores of a cached block's own tokens."""

import numpy as np

from truestep.request import Scoring
from truestep.scores import Scores

_UNKNOWN = -1


def bytes_per_token(top_k: int) -> int:
    """The most that the scores of one cached token can take."""
    return 20 + 8 * top_k


class CachedScores:
    def __init__(self, tokens: int, temperature: float) -> None:
        self.temperature = temperature
        self._scores = Scores.zeros(tokens)
        self._top_k = np.full(tokens, _UNKNOWN, np.int32)  # how many alternatives each token has

    def lookup(self, start: int, stop: int, wanted: Scoring) -> Scores:
        """The scores from `start`, up to `stop` or the first that is missing."""
        usable = (self._top_k[start:stop] >= wanted.top_k) & (wanted.temperature == self.temperature)
        return self._scores[start : stop if usable.all() else start + int(usable.argmin())]

    def store(self, start: int, scores: Scores) -> None:
        top_k = scores.top_ids.shape[1]
        if top_k > self._scores.top_ids.shape[1]:
            narrow, self._scores = self._scores, Scores.zeros(len(self._scores), top_k)
            self._scores.narrow(narrow.top_ids.shape[1])[:] = narrow
        rows = slice(start, start + len(scores))
        # A token's shorter list of alternatives is a prefix of its longer one, which so stays valid.
        self._scores.narrow(top_k)[rows] = scores
        np.maximum(self._top_k[rows], top_k, out=self._top_k[rows])
