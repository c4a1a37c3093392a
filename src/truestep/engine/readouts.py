"""What is read from a prompt's own rows: the scores of its tokens, or one pooled vector."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from truestep.backends.batch import StepResult
from truestep.core.block_pool import Block
from truestep.core.sequence import PromptReadout
from truestep.request import Pooling, PoolingMode, Request, Scoring
from truestep.scores import CachedScores, Floats, Ints, Scores

_NO_SAMPLING = (0, 0, 1, 0, 0, 0)  # a READOUT's fields from `temperature` on


def open_readout(request: Request) -> PromptReadout | None:
    if request.pooling:
        return Pooler(request.pooling, len(request.prompt_ids))
    return PromptScores(request.scoring, request.prompt_ids) if request.scoring else None


class PromptScores(PromptReadout):
    """Collects the scores of a prompt's own tokens. The row at each position scores the next token."""

    scores: Scores

    def __init__(self, scoring: Scoring, prompt_ids: Sequence[int]) -> None:
        self.scoring, self._prompt_ids = scoring, prompt_ids
        self.cacheable = scoring.candidates is None  # blocks keep no scores of candidates
        self.wanted = range(scoring.start - 1, len(prompt_ids) - 1)
        candidates = 0 if scoring.candidates is None else scoring.candidates.shape[1]
        self.scores = Scores.zeros(len(self.wanted), scoring.top_k, candidates)

    def describe(self, positions: range) -> tuple[list[tuple[float, ...]], Ints | None]:
        scoring, first, stop = self.scoring, positions.start + 1, positions.stop + 1
        records: list[tuple[float, ...]] = [
            (0, token, scoring.temperature, scoring.top_k, *_NO_SAMPLING)
            for token in self._prompt_ids[first:stop]
        ]
        if scoring.candidates is None:
            return records, None
        return records, scoring.candidates[first - scoring.start : stop - scoring.start]

    def take(self, result: StepResult, own: slice) -> None:
        self.add(result.scores[own])

    def add(self, scores: Scores) -> None:
        done = len(self.scores) - len(self.wanted)
        self.scores[done : done + len(scores)] = scores
        self.wanted = self.wanted[len(scores) :]

    def recall(self, path: list[Block], matched: int, block_size: int) -> list[Scores]:
        scoring, found = self.scoring, []
        token, stop = self.wanted.start + 1, min(matched, len(self._prompt_ids))
        while self.cacheable and token < stop and (cached := path[token // block_size].scores):
            offset = token % block_size
            end = min(offset + stop - token, block_size)
            scores = cached.lookup(offset, end, scoring.top_k, scoring.temperature)
            if not len(scores):
                break
            found.append(scores)
            token += len(scores)
        return found

    def keep(self, block: Block, tokens: range, block_size: int) -> None:
        offset, temperature = self.scoring.start, self.scoring.temperature
        first, last = (
            max(tokens.start, offset),
            min(tokens.stop, offset + len(self.scores) - len(self.wanted)),
        )
        if first < last:
            if block.scores is None or block.scores.temperature != temperature:
                block.scores = CachedScores(block_size, temperature)
            block.scores.store(first - tokens.start, self.scores[first - offset : last - offset])

    def follows(self, leader: PromptReadout | None) -> bool:
        return (
            self.cacheable
            and isinstance(leader, PromptScores)
            and leader.scoring.start <= self.scoring.start
            and leader.scoring.top_k >= self.scoring.top_k
            and leader.scoring.temperature == self.scoring.temperature
        )


class Pooler(PromptReadout):
    """Folds a prompt's hidden states into one vector. Rows are summed in order, wherever chunks are cut."""

    needs_last_row = True

    def __init__(self, pooling: Pooling, length: int) -> None:
        self._modes = pooling.modes
        first = min(pooling.skip, length - 1)
        self.wanted = self._positions = range(
            length - 1 if set(self._modes) == {"lasttoken"} else first,
            first + 1 if set(self._modes) == {"cls"} else length,
        )
        self._totals: dict[PoolingMode, NDArray[np.float64]] = {}

    def take(self, result: StepResult, own: slice) -> None:
        assert result.hidden is not None
        self.fold(result.hidden[own])

    def fold(self, hidden: Floats) -> None:
        for mode in set(self._modes):
            rows: NDArray[np.floating] = hidden
            if mode == "weightedmean":
                rows = hidden * (np.arange(len(hidden))[:, None] + self.wanted.start + 1.0)
            before = [self._totals[mode]] if mode in self._totals else []
            self._totals[mode] = _reduce(mode, np.vstack([*before, rows], dtype=np.float64))
        self.wanted = self.wanted[len(hidden) :]
        if not self.wanted:
            self.pooled = self._vector()

    def _vector(self) -> Floats:
        count = len(self._positions)
        divisors = {
            "mean": count,
            "mean_sqrt_len_tokens": np.sqrt(count),
            "weightedmean": sum(self._positions) + count,
        }
        parts = [self._totals[mode] / divisors.get(mode, 1) for mode in self._modes]
        return np.concatenate(parts, dtype=np.float32)


def _reduce(mode: PoolingMode, rows: NDArray[np.float64]) -> NDArray[np.float64]:
    if mode in ("cls", "lasttoken"):
        return np.array(rows[0 if mode == "cls" else -1])
    return np.asarray(rows.max(axis=0) if mode == "max" else rows.sum(axis=0))
