"""What a sample depends on, besides the logits. All of it follows from the request and its tokens."""

import hashlib
import struct
from collections.abc import Collection

import numpy as np

from truestep.batch import ADJUSTMENT, Records
from truestep.request import SamplingParams

_NO_ADJUSTMENTS: Records = np.zeros(0, ADJUSTMENT)


def random_key(seed: int, choice: int, position: int) -> int:
    digest = hashlib.blake2b(struct.pack("<3Q", seed % 2**64, choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def penalizes(sampling: SamplingParams) -> bool:
    return bool(sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty)


def adjustments(
    sampling: SamplingParams, prompt_ids: list[int], output_ids: list[int], stop_ids: Collection[int]
) -> Records:
    """Penalties, biases and bans for the token that follows `output_ids`."""
    repeats = sampling.repetition_penalty != 1
    counted = output_ids if sampling.presence_penalty or sampling.frequency_penalty else []
    banned = list(stop_ids) if len(output_ids) < sampling.min_tokens else []
    if not (repeats or counted or banned or sampling.logit_bias):
        return _NO_ADJUSTMENTS

    groups = (prompt_ids + output_ids if repeats else [], counted, list(sampling.logit_bias), banned)
    tokens, places = np.unique(
        np.concatenate([np.array(ids, np.int32) for ids in groups]), return_inverse=True
    )
    seen, generated, biased, stopping = np.split(places, np.cumsum([len(ids) for ids in groups[:-1]]))
    counts = np.bincount(generated, minlength=len(tokens))
    offsets = -(sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)).astype(float)
    offsets[biased] += list(sampling.logit_bias.values())
    offsets[stopping] = -np.inf

    records = np.empty(len(tokens), ADJUSTMENT)
    records["token"], records["penalty"], records["offset"] = tokens, 1, offsets
    records["penalty"][seen] = min(max(sampling.repetition_penalty, 1e-30), 1e30)  # within float32
    return records
