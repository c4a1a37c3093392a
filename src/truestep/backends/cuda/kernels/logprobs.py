"""Log-probabilities, ranks and entropy, from logits read a tile at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from truestep.backends.batch import READOUT
from truestep.backends.cuda.kernels.records import (
    ENTROPY,
    FINITE,
    LARGEST,
    RANK,
    READOUT_WORDS,
    TOKEN,
    load_float,
    ordered,
    vocabulary_tiling,
    word_of,
)

TEMPERATURE = word_of(READOUT, "score_temperature")
KEY_TILE = 1024
IDS_AT_ONCE = tl.constexpr(256)


@triton.jit
def _sort_keys(logits, keys, vocab, TILE: tl.constexpr):
    tokens = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at = tl.program_id(0).to(tl.int64) * vocab + tokens
    values = tl.load(logits + at, tokens < vocab, 0)
    tl.store(keys + at, (ordered(values).to(tl.int64) << 32) - tokens, tokens < vocab)


def best_tokens(logits: Tensor, count: int) -> Tensor:
    """Best first, and the lower id first among equals, which `topk` of the logits does not promise."""
    rows, vocab = logits.shape
    keys = torch.empty_like(logits, dtype=torch.int64)
    _sort_keys[rows, triton.cdiv(vocab, KEY_TILE)](logits, keys, vocab, KEY_TILE)
    return keys.topk(count).indices


@triton.jit
def _shift(values, best, temperature):
    return tl.maximum((values - best) / temperature, -LARGEST)


@triton.jit(do_not_specialize=["ids"])
def _score(logits, readouts, results, vocab, ids, TILE: tl.constexpr):
    row = logits + tl.program_id(0).to(tl.int64) * vocab
    result = results + tl.program_id(0) * (ids * 2 + TOKEN)
    temperature = load_float(readouts + tl.program_id(0) * READOUT_WORDS + TEMPERATURE)
    own, drawn = tl.load(row + tl.load(result + TOKEN)), tl.load(result + FINITE)

    highest = tl.full((TILE,), -float("inf"), tl.float32)
    finite, above = tl.full((TILE,), 0, tl.int32), tl.full((TILE,), 0, tl.int32)
    for start in range(0, vocab, TILE):
        tokens = start + tl.arange(0, TILE)
        values = tl.load(row + tokens, tokens < vocab, -float("inf"))
        highest = tl.maximum(highest, values)
        finite += (tl.abs(values) <= LARGEST).to(tl.int32)
        above += (values > own).to(tl.int32)
    best = tl.max(highest)

    sums, surprises = tl.full((TILE,), 0, tl.float32), tl.full((TILE,), 0, tl.float32)
    for start in range(0, vocab, TILE):
        tokens = start + tl.arange(0, TILE)
        shifted = _shift(tl.load(row + tokens, tokens < vocab, -float("inf")), best, temperature)
        weights = tl.exp(shifted)
        sums, surprises = sums + weights, surprises - weights * shifted
    total = tl.sum(sums)
    log_total = tl.log(total)

    tl.store(result + FINITE, tl.where(tl.sum(finite) == vocab, drawn, 0))
    tl.store(result + RANK, 1 + tl.sum(above))
    tl.store(result + ENTROPY, (log_total + tl.sum(surprises) / total).to(tl.int32, bitcast=True))
    for start in range(0, ids, IDS_AT_ONCE):
        index = start + tl.arange(0, IDS_AT_ONCE)
        picked = tl.load(row + tl.load(result + TOKEN + index, index < ids, 0))
        logprobs = _shift(picked, best, temperature) - log_total
        tl.store(result + TOKEN + ids + index, logprobs.to(tl.int32, bitcast=True), index < ids)


def score(logits: Tensor, readouts: Tensor, results: Tensor) -> None:
    """Fill in the rest of results that have their ids."""
    rows, vocab = logits.shape
    ids = (results.shape[1] - TOKEN.value) // 2
    _score[(rows,)](logits, readouts, results, vocab, ids, **vocabulary_tiling(vocab))
