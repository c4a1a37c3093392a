"""What changes the logits before a token is sampled: penalties, biases, and a grammar's masks."""

import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor, Future
from typing import Self, cast

import numpy as np

from truestep.backends.batch import ADJUSTMENT, Records
from truestep.errors import InvalidRequestError
from truestep.request import Constraint, Mask, SamplingParams

MASK_SECONDS = 0.02  # how long a step waits for masks. A grammar that takes longer is slow
SLOW_GRAMMAR_REST = 4  # beside other sequences, a slow grammar rests this many times as long as it works


class Adjuster:
    """Penalties, biases and bans. Tokens are counted as they come, so that no step reads them all again."""

    def __init__(self, sampling: SamplingParams, prompt_ids: list[int], stop_ids: Collection[int]) -> None:
        self._penalizes = _penalizes(sampling)
        self._bans: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # by the tokens before them
        for *before, last in cast(list[list[int]], sampling.bad_words):  # validation has tokenised them
            self._bans[tuple(before)].append(last)
        self._ban_lengths = sorted({len(before) for before in self._bans})
        self.mask = _mask_of(sampling.allowed_token_ids) if sampling.allowed_token_ids else None
        self._sampling = sampling
        self._places: dict[int, int] = {}  # each token's index in `_tokens` and `_counts`
        self._tokens, self._counts = array("i"), array("i")
        self._counted = 0
        self._prompted = len(self._place_all(set(prompt_ids) if sampling.repetition_penalty != 1 else ()))
        self._biased = self._place_all(sampling.logit_bias)
        self._stopping = self._place_all(stop_ids if sampling.min_tokens else ())

    @classmethod
    def if_needed(
        cls, sampling: SamplingParams, prompt_ids: list[int], stop_ids: Collection[int]
    ) -> Self | None:
        needed = _penalizes(sampling) or sampling.min_tokens or sampling.logit_bias
        restricted = sampling.bad_words or sampling.allowed_token_ids
        return cls(sampling, prompt_ids, stop_ids) if needed or restricted else None

    def after(self, output_ids: list[int], draft_ids: list[int]) -> Records:
        """The adjustments for the token that follows these. `output_ids` may only grow from call to call."""
        sampling = self._sampling
        banned = self._place_all(self._banned(output_ids, draft_ids))
        self._count(output_ids[self._counted :] + draft_ids, 1)
        self._counted = len(output_ids)
        counts = np.array(self._counts)
        self._count(draft_ids, -1)

        offsets = -(float(sampling.frequency_penalty) * counts + sampling.presence_penalty * (counts > 0))
        offsets[self._biased] += list(sampling.logit_bias.values())
        if len(output_ids) + len(draft_ids) < sampling.min_tokens:
            offsets[self._stopping] = -np.inf
        offsets[banned] = -np.inf
        seen = counts > 0
        seen[: self._prompted] = True
        penalty = min(max(sampling.repetition_penalty, 1e-30), 1e30)  # within float32
        records = np.empty(len(counts), ADJUSTMENT)
        records["token"], records["offset"] = self._tokens, offsets
        records["penalty"] = np.where(seen, penalty, 1)
        return records

    def _banned(self, output_ids: list[int], draft_ids: list[int]) -> list[int]:
        """The tokens that would complete a bad word. The prompt starts none."""
        if not self._bans:
            return []
        recent = output_ids[-self._ban_lengths[-1] - 1 :] + draft_ids
        ends = (
            tuple(recent[len(recent) - length :]) for length in self._ban_lengths if length <= len(recent)
        )
        return [token for end in ends for token in self._bans.get(end, ())]

    def _count(self, tokens: list[int], change: int) -> None:
        for place in self._place_all(tokens if self._penalizes else ()):
            self._counts[place] += change

    def _place_all(self, tokens: Collection[int]) -> list[int]:
        for token in tokens:
            if token not in self._places:
                self._places[token] = len(self._tokens)
                self._tokens.append(token)
                self._counts.append(0)
        return [self._places[token] for token in tokens]


def _penalizes(sampling: SamplingParams) -> bool:
    return bool(sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty)


def _mask_of(token_ids: Sequence[int]) -> Mask:
    allowed = np.zeros(32 * (max(token_ids) // 32 + 1), np.bool_)
    allowed[token_ids] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)


class GrammarMasks:
    """One sequence's masks. Other threads compute them, so that a costly grammar holds up only itself.

    A sequence whose masks are late sits the step out, which changes none of its tokens.
    """

    def __init__(
        self, start: Callable[[], Constraint], threads: Executor, on_done: Callable[[], None]
    ) -> None:
        self._start, self._threads, self._on_done = start, threads, on_done
        self._constraint: Constraint | None = None
        self._job: Future[None] | None = None
        self._early = False  # whether the job is from `request_early`
        self._seconds = 0.0  # how long the last mask took
        self._outputs = -1  # the length of the output that `_masks` follow
        self._masks: dict[tuple[int, ...], Mask | None] = {}  # by the draft tokens after that output

    @property
    def busy(self) -> bool:
        return self._job is not None and not self._job.done()

    @property
    def slow(self) -> bool:
        return self.busy or self._seconds > MASK_SECONDS

    @property
    def error(self) -> BaseException | None:
        if () in self._masks and self._masks[()] is None:
            message = f"the grammar cannot go on after {self._outputs} tokens"
            return InvalidRequestError(message, "structured_outputs")
        return self._job.exception() if self._job and self._job.done() else None

    def request_early(self, output_ids: list[int], threads: Executor) -> None:
        """Start on a waiting sequence's first mask, on threads that running sequences do not need."""
        if self._job is None:
            self._outputs, self._masks, self._early = len(output_ids), {}, True
            self._job = threads.submit(self._compute, output_ids.copy(), [()], 0)
            self._job.add_done_callback(lambda _: self._on_done())

    def cancel(self) -> None:
        """Drop a job that has not started."""
        if self._job and self._job.cancel():
            self._job = None
        self._early = False

    def request(self, output_ids: list[int], draft_ids: list[int], alone: bool) -> Future[None] | None:
        """Start on the masks after the output and each draft token. Returns the job, if it is quick."""
        if self._early:
            self.cancel()  # it runs now, so it must not queue behind those that wait
        if self.busy or self.error:
            return None
        if self._outputs != len(output_ids):
            self._outputs, self._masks = len(output_ids), {}
        drafts = (tuple(draft_ids[:count]) for count in range(len(draft_ids) + 1))
        if not (missing := [draft for draft in drafts if draft not in self._masks]):
            return None
        slow = self.slow
        rest = SLOW_GRAMMAR_REST * self._seconds if slow and not alone else 0
        self._job = self._threads.submit(self._compute, output_ids.copy(), missing, min(rest, 1))
        self._job.add_done_callback(lambda _: self._on_done())
        return None if slow else self._job

    def ready(self, output_ids: list[int], draft_ids: list[int]) -> int:
        """How many samples in a row have a mask: the one after the output, then one for each draft token."""
        count = 0
        while count <= len(draft_ids) and self.after(output_ids, draft_ids[:count]) is not None:
            count += 1
        return count

    def after(self, output_ids: list[int], draft_ids: list[int]) -> Mask | None:
        """None if it is not ready, or if these tokens have left the grammar."""
        return self._masks.get(tuple(draft_ids)) if self._outputs == len(output_ids) else None

    def _compute(self, output_ids: list[int], drafts: list[tuple[int, ...]], rest: float) -> None:
        if rest:
            time.sleep(rest)
        self._constraint = self._constraint or self._start()
        for draft in drafts:
            started = time.perf_counter()
            mask = self._constraint.mask([*output_ids, *draft])
            self._seconds = time.perf_counter() - started
            self._masks[draft] = mask
