"""How often one sequence's guesses have been right."""

from bisect import bisect_right

MEMORY = 10  # guesses


class Odds:
    """Hit rates by the strength of the evidence for a guess. `prior` maps where a band starts to its rate."""

    def __init__(self, prior: dict[float, float], memory: int = MEMORY) -> None:
        self._memory = memory
        self._starts, self._prior = list(prior), list(prior.values())
        self._rates = self._prior

    def __call__(self, strength: float) -> float:
        return self._rates[bisect_right(self._starts, strength) - 1]

    def record(self, strength: float, right: bool) -> None:
        band = bisect_right(self._starts, strength) - 1
        self._rates = self._rates.copy()  # copies of this object share the list
        self._rates[band] += (right - self._rates[band]) / self._memory

    def fade(self, share: float) -> None:
        """Move back towards the prior."""
        pairs = zip(self._rates, self._prior, strict=True)
        self._rates = [rate + (prior - rate) * share for rate, prior in pairs]
