"""From one row of logits to a token and its scores. The native kernels follow the same rules."""

import numpy as np
from numpy.typing import NDArray

from truestep.backends.batch import SAMPLE, Batch, Records
from truestep.scores import Floats, Scores

LARGEST = np.finfo(np.float32).max


@np.errstate(over="ignore", divide="ignore")  # extreme settings overflow, to values that are right
def read_out(logits: Floats, batch: Batch, index: int, scores: Scores) -> bool:
    """Fill one row of the scores, from finite logits. False if there is no token left to draw."""
    readout = batch.readouts[index]
    token = int(readout["target"])
    if token == SAMPLE:
        adjustments = batch.adjustments[readout["adjustments_begin"] : readout["adjustments_end"]]
        adjusted = adjust(logits, adjustments)
        for mask in batch.masks[batch.masked_readouts == index]:
            allowed = np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little")
            if (adjusted[allowed == 1] == -np.inf).all():
                adjusted = logits.copy()  # the mask wins over bans that would leave nothing
            adjusted[allowed == 0] = -np.inf
        if adjusted.max() == -np.inf:
            return False
        token = sample(adjusted, readout)
    shifted = np.maximum((logits - logits.max()) / readout["score_temperature"], -LARGEST)
    logprobs = shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))
    top = _best(logits, int(readout["top_logprobs"]))
    scores.token_ids[index] = token
    scores.token_logprobs[index] = logprobs[token]
    scores.ranks[index] = 1 + np.count_nonzero(logits > logits[token])
    scores.entropy[index] = (np.exp(logprobs) * -logprobs).sum(dtype=np.float64)
    scores.top_ids[index, : len(top)] = top
    scores.top_logprobs[index, : len(top)] = logprobs[top]
    if batch.candidates.size:
        scores.candidate_logprobs[index] = logprobs[batch.candidates[index]]
    return True


def adjust(logits: Floats, adjustments: Records) -> Floats:
    """Apply penalties and biases. Only a ban makes a logit infinite."""
    tokens, penalties, offsets = adjustments["token"], adjustments["penalty"], adjustments["offset"]
    values = logits[tokens]
    values = np.where(values > 0, values / penalties, values * penalties).clip(-LARGEST, LARGEST)
    adjusted = logits.copy()
    adjusted[tokens] = np.where(offsets == -np.inf, -np.inf, (values + offsets).clip(-LARGEST, LARGEST))
    return adjusted


def sample(logits: Floats, readout: np.void) -> int:
    best = int(logits.argmax())
    if readout["temperature"] == 0:
        return best
    weights = np.exp((logits - logits[best]) / readout["temperature"])
    tokens = np.flatnonzero((weights >= readout["min_p"]) & (weights > 0))
    if 0 < readout["top_k"] < len(tokens):
        threshold = np.partition(logits[tokens], -readout["top_k"])[-readout["top_k"]]
        tokens = tokens[logits[tokens] >= threshold]
    if readout["top_p"] < 1:
        descending = np.sort(weights[tokens])[::-1]
        mass = descending.cumsum(dtype=np.float64)
        threshold = descending[np.searchsorted(mass, mass[-1] * readout["top_p"])]
        tokens = tokens[weights[tokens] >= threshold]
    # A race of exponential clocks: each token wins with a chance in proportion to its weight.
    return int(tokens[np.argmax(weights[tokens] / _exponentials(readout["key"], tokens))])


def _exponentials(key: np.uint64, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    """One draw for each token, from splitmix64, that depends on nothing but the key and the token."""
    z = key + (tokens.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    z ^= z >> 31
    return -np.log1p(-((z >> 11).astype(np.float64) + 0.5) / 2.0**53)


def _best(logits: Floats, count: int) -> NDArray[np.intp]:
    """The tokens with the largest logits, best first, and the lower id first among equals."""
    count = min(count, len(logits))
    if count == 0:
        return np.zeros(0, np.intp)
    tokens = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return tokens[np.argsort(-logits[tokens], kind="stable")[:count]]
