"""What a sample depends on, besides the logits. All of it follows from the request and its tokens."""

import hashlib
import struct
from array import array
from collections.abc import Collection

import numpy as np

from truestep.backends.batch import ADJUSTMENT, Records
from truestep.request import SamplingParams

_NO_ADJUSTMENTS: Records = np.zeros(0, ADJUSTMENT)


def random_key(seed: int, choice: int, position: int) -> int:
    digest = hashlib.blake2b(struct.pack("<3Q", seed % 2**64, choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def penalizes(sampling: SamplingParams) -> bool:
    return bool(sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty)


class Adjuster:
    """Penalties, biases and bans. Tokens are counted as they come, so a draw does not read them all again."""

    def __init__(self, sampling: SamplingParams, prompt_ids: list[int], stop_ids: Collection[int]) -> None:
        self._sampling = sampling
        self._penalizes = penalizes(sampling)
        self._places: dict[int, int] = {}  # of each token in the next two
        self._tokens, self._counts = array("i"), array("i")
        self._counted = 0
        self._prompted = len(self._place_all(set(prompt_ids) if sampling.repetition_penalty != 1 else ()))
        self._biased = self._place_all(sampling.logit_bias)
        self._stopping = self._place_all(stop_ids if sampling.min_tokens else ())

    def after(self, output_ids: list[int], guesses: list[int]) -> Records:
        """For the token that follows these. `output_ids` may only have grown, but for `rewind`."""
        sampling = self._sampling
        too_short = len(output_ids) + len(guesses) < sampling.min_tokens
        if not (self._penalizes or too_short or sampling.logit_bias):
            return _NO_ADJUSTMENTS
        self._count(output_ids[self._counted :] + guesses, 1)
        self._counted = len(output_ids)
        counts = np.array(self._counts)
        self._count(guesses, -1)

        offsets = -(float(sampling.frequency_penalty) * counts + sampling.presence_penalty * (counts > 0))
        offsets[self._biased] += list(sampling.logit_bias.values())
        if too_short:
            offsets[self._stopping] = -np.inf
        seen = counts > 0
        seen[: self._prompted] = True
        penalty = min(max(sampling.repetition_penalty, 1e-30), 1e30)  # within float32
        records = np.empty(len(counts), ADJUSTMENT)
        records["token"], records["offset"] = self._tokens, offsets
        records["penalty"] = np.where(seen, penalty, 1)
        return records

    def rewind(self, output_ids: list[int], length: int) -> None:
        """Before the tokens beyond `length` are taken back."""
        self._count(output_ids[length : self._counted], -1)
        self._counted = min(self._counted, length)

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
