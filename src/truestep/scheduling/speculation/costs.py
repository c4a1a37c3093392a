"""What a step costs for its number of rows, and so how many guesses are worth checking."""

from bisect import bisect_right
from dataclasses import dataclass
from math import log

# Where each band of rows starts, and a first guess at what one more row costs in it. The first rows are
# nearly free, since the step waits for the weights; later ones wait for arithmetic.
BANDS = {1: 0.03, 4: 0.05, 6: 0.1, 8: 0.14, 12: 0.15, 16: 0.15, 32: 0.15, 64: 0.15}
CHEAPEST_ROW = 0.015
LEARNING_RATE = 0.1
OUTLIER = 0.25  # a step that is further off than this was probably interrupted
PROBE_EVERY = 32  # steps. One offers rows at half price, or a band that once seemed dear is never retried
LEAST_SPEEDUP = 1.1  # from a draft model; a smaller expected gain is within the error of the estimates
FADE = 1 / 512  # of bad news, in each step without a draft model. That leads to a probe now and then


@dataclass(frozen=True, slots=True)
class Plan:
    lengths: list[int]  # how many of each sequence's guesses to check
    rate: float  # expected tokens for a unit of cost


class StepCosts:
    """The unit of cost is a step of one row."""

    def __init__(self, bands: dict[int, float] = BANDS) -> None:
        self.unit_seconds = 0.0  # until a step is measured
        self._starts, self._slopes = list(bands), list(bands.values())
        self._bases = [1.0] * len(bands)
        self._previous = (0, 0, 0.0)
        self._steps = 0
        self._settle()

    def __call__(self, rows: int) -> float:
        band = bisect_right(self._starts, rows) - 1
        return self._bases[band] + self._slopes[band] * (rows - self._starts[band])

    def plan(self, chances: list[list[float]], rows: int, spent: float = 0.0) -> Plan:
        """The best guesses to add to a step of `rows`, after `spent` went into making them.

        `chances` has, for each sequence, the chance that each guess and all before it are right.
        """
        plain, price = self(rows), 0.5 if self._steps % PROBE_EVERY == PROBE_EVERY - 1 else 1
        ranked = sorted(((chance, i) for i, own in enumerate(chances) for chance in own), reverse=True)
        tokens, taken, best = float(rows), 0, rows / (plain + spent)
        for count, (chance, _) in enumerate(ranked, 1):
            tokens += chance
            rate = tokens / (plain + spent + price * (self(rows + count) - plain))
            if rate > best:
                taken, best = count, rate
        lengths = [0] * len(chances)
        for _, index in ranked[:taken]:
            lengths[index] += 1
        return Plan(lengths, best)

    def observe(self, sequences: int, rows: int, seconds: float) -> None:
        """Learn from a step in which every sequence decoded."""
        self._steps += 1
        unit = seconds / self(rows)
        self.unit_seconds = blend(self.unit_seconds, unit) if self.unit_seconds else unit
        sequences_before, rows_before, seconds_before = self._previous
        self._previous = sequences, rows, seconds
        if sequences != sequences_before or rows == rows_before:
            return
        # Only the ratio of two steps in a row is used: the machine's speed and the contexts both drift.
        error = log(seconds / seconds_before * self(rows_before) / self(rows))
        gradient = [a - b for a, b in zip(self._gradient(rows), self._gradient(rows_before), strict=True)]
        stride = LEARNING_RATE * max(-OUTLIER, min(error, OUTLIER)) / (1 + sum(g * g for g in gradient))
        self._slopes = [slope + stride * g for slope, g in zip(self._slopes, gradient, strict=True)]
        self._settle()

    def _gradient(self, rows: int) -> list[float]:
        """Of the cost's logarithm, by each band's slope."""
        cost, stops = self(rows), [*self._starts[1:], rows]
        return [max(min(rows, b) - a, 0) / cost for a, b in zip(self._starts, stops, strict=True)]

    def _settle(self) -> None:
        """Join the bands up. One more row is never free, and never dearer than the average before it."""
        for band, start in enumerate(self._starts):
            if band:
                width = start - self._starts[band - 1]
                self._bases[band] = self._bases[band - 1] + self._slopes[band - 1] * width
            self._slopes[band] = min(max(self._slopes[band], CHEAPEST_ROW), self._bases[band] / start)


class DraftPrice:
    """What a draft model's step costs. It is learned as a share of the served model's with as many rows."""

    def __init__(self, costs: StepCosts, size: float) -> None:
        self.share = self._size = size
        self._costs = costs

    def __call__(self, rows: int) -> float:
        return self.share * self._costs(rows)

    def observe(self, rows: int, seconds: float) -> None:
        if unit := self._costs.unit_seconds:
            self.share = blend(self.share, seconds / (unit * self._costs(rows)))

    def fade(self) -> None:
        self.share += (min(self._size, self.share) - self.share) * FADE


def blend(average: float, measured: float) -> float:
    """A moving average of times, which one stall cannot upset."""
    return average + (min(measured, 2 * average) - average) / 4
