"""From logits to tokens and scores. A batch's records reach the device as rows of 32-bit words."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from truestep.backends import batch
from truestep.backends.batch import ADJUSTMENT, READOUT

LARGEST = tl.constexpr(float(np.finfo(np.float32).max))
READOUT_WORDS = tl.constexpr(READOUT.itemsize // 4)

# The columns of a readout's result. From TOKEN on come ids (its token, the top tokens and the candidates),
# and then as many log-probabilities.
FINITE, RANK, ENTROPY, TOKEN = map(tl.constexpr, range(4))


def word_of(record: np.dtype[np.void], field: str) -> Any:
    assert record.fields
    return tl.constexpr(record.fields[field][1] // 4)


KEY, TARGET, TEMPERATURE = (word_of(READOUT, name) for name in ("key", "target", "temperature"))
TOP_K, TOP_P, MIN_P = (word_of(READOUT, name) for name in ("top_k", "top_p", "min_p"))
BEGIN, END = (word_of(READOUT, name) for name in ("adjustments_begin", "adjustments_end"))
SCORE_TEMPERATURE = word_of(READOUT, "score_temperature")
ADJUSTED, PENALTY, OFFSET = (word_of(ADJUSTMENT, name) for name in ("token", "penalty", "offset"))
ADJUSTMENT_WORDS = tl.constexpr(ADJUSTMENT.itemsize // 4)
SAMPLE = tl.constexpr(batch.SAMPLE)
LOWEST_KEY = tl.constexpr(-(2**31))
KEY_TILE = 1024
IDS_AT_ONCE = tl.constexpr(256)


@triton.jit
def load_float(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def ordered(values):
    """Integers that are in the same order as these floats."""
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))  # -0 is 0
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def vocabulary_tiling(vocab: int) -> dict[str, int]:
    """One program walks a row of logits, so it takes much at a time."""
    tile = min(triton.next_power_of_2(vocab), 8192)
    return {"TILE": tile, "num_warps": max(tile // 512, 1)}


@triton.jit
def _clip(values):
    return tl.minimum(tl.maximum(values, -LARGEST), LARGEST)


@triton.jit
def _mask(source, target, mask, mask_words, vocab, TILE: tl.constexpr):
    """Bans the tokens that the mask lacks, and returns the largest logit that is left."""
    highest = tl.full((TILE,), -float("inf"), tl.float32)
    for start in range(0, vocab, TILE):
        tokens = start + tl.arange(0, TILE)
        words = tl.load(mask + tokens // 32, tokens // 32 < mask_words, 0)
        allowed = (tokens < vocab) & ((words >> tokens % 32) & 1 == 1)
        values = tl.load(source + tokens, allowed, -float("inf"))
        tl.store(target + tokens, values, tokens < vocab)
        highest = tl.maximum(highest, values)
    return tl.max(highest)


@triton.jit(do_not_specialize=["mask_words"])
def _adjust(logits, adjusted, readouts, adjustments, masks, mask_rows, vocab, mask_words, TILE: tl.constexpr):
    own = logits + tl.program_id(0).to(tl.int64) * vocab
    row = adjusted + tl.program_id(0).to(tl.int64) * vocab
    readout = readouts + tl.program_id(0) * READOUT_WORDS
    end = tl.load(readout + END)
    for start in range(tl.load(readout + BEGIN), end, TILE):
        index = start + tl.arange(0, TILE)
        record, live = adjustments + index * ADJUSTMENT_WORDS, index < end
        token = tl.load(record + ADJUSTED, live, 0)
        penalty = tl.load(record + PENALTY, live, 0).to(tl.float32, bitcast=True)
        offset = tl.load(record + OFFSET, live, 0).to(tl.float32, bitcast=True)
        values = tl.load(own + token, live, 0)
        values = _clip(tl.where(values > 0, tl.div_rn(values, penalty), values * penalty))
        tl.store(row + token, tl.where(offset == -float("inf"), offset, _clip(values + offset)), live)
    tl.debug_barrier()  # other threads read these stores
    mask_row = tl.load(mask_rows + tl.program_id(0)).to(tl.int64)
    if mask_row >= 0:
        mask = masks + mask_row * mask_words
        if _mask(row, row, mask, mask_words, vocab, TILE) == -float("inf"):
            tl.debug_barrier()
            _mask(own, row, mask, mask_words, vocab, TILE)  # the mask overrides bans that leave nothing


def adjust(logits: Tensor, readouts: Tensor, adjustments: Tensor, masks: Tensor, mask_rows: Tensor) -> Tensor:
    """A copy with penalties, biases and masks. `mask_rows` is -1 for a readout without a mask."""
    adjusted, (rows, vocab) = logits.clone(), logits.shape
    _adjust[(rows,)](
        logits,
        adjusted,
        readouts,
        adjustments,
        masks,
        mask_rows,
        vocab,
        masks.shape[1],
        TILE=2048,
        num_warps=8,
    )
    return adjusted


@triton.jit
def _weigh(row, tokens, vocab, best, temperature, min_p, lowest):
    """The tokens' weights; zero for those below `min_p`, or whose `ordered` logit is below `lowest`."""
    logits = tl.load(row + tokens, tokens < vocab, -float("inf"))
    weights = tl.exp((logits - best) / temperature)
    return tl.where((weights >= min_p) & (ordered(logits) >= lowest), weights, 0)


@triton.jit
def _tally(row, vocab, best, temperature, min_p, lowest, floor, BY_WEIGHT: tl.constexpr, TILE: tl.constexpr):
    """How many tokens have weights, or logits, whose `ordered` form reaches the floor; and their weight."""
    counts, sums = tl.full((TILE,), 0, tl.int32), tl.full((TILE,), 0, tl.float32)
    for start in range(0, vocab, TILE):
        tokens = start + tl.arange(0, TILE)
        if BY_WEIGHT:
            weights = _weigh(row, tokens, vocab, best, temperature, min_p, lowest)
            reached = weights.to(tl.int32, bitcast=True) >= floor
            sums += tl.where(reached, weights, 0)
        else:
            reached = ordered(tl.load(row + tokens, tokens < vocab, -float("inf"))) >= floor
        counts += reached.to(tl.int32)
    count = tl.sum(counts)
    return count, tl.sum(sums) if BY_WEIGHT else count.to(tl.float32)


@triton.jit
def _floor(row, vocab, best, temperature, min_p, lowest, top, BY_WEIGHT: tl.constexpr, TILE: tl.constexpr):
    """The threshold of top-p (`BY_WEIGHT`) or top-k, by a binary search over its bits, with no sort."""
    floor = tl.full((), 0 if BY_WEIGHT else LOWEST_KEY, tl.int32)
    bit = tl.full((), 29 if BY_WEIGHT else 31, tl.int32)  # no weight is above 1
    kept, whole = _tally(row, vocab, best, temperature, min_p, lowest, floor, BY_WEIGHT, TILE)
    goal = whole * top if BY_WEIGHT else top.to(tl.float32)
    too_few = tl.full((), 0, tl.int32)
    while (bit >= 0) & (kept > too_few + 1):
        trial = floor ^ (1 << bit)
        count, weight = _tally(row, vocab, best, temperature, min_p, lowest, trial, BY_WEIGHT, TILE)
        if (weight >= goal) & (count > 0):
            floor, kept = trial, count
        else:
            too_few = count
        bit -= 1
    return floor


@triton.jit
def _exponentials(key, tokens):
    z = key + (tokens + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    z ^= z >> 31
    # -log1p(-u) in float32, since most GPUs have few float64 units. The small draws, which win, stay precise.
    u = tl.minimum(((z >> 11).to(tl.float32) + 0.5) * 2.0**-53, 1 - 2.0**-24)
    return tl.where(u < 1 / 16, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5)))), -tl.log(1 - u))


@triton.jit
def _winner(values, tokens):
    """The largest value, and the first token that has it."""
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, tokens, 0x7FFFFFFF))


@triton.jit
def _race(row, readout, vocab, best, temperature, TILE: tl.constexpr):
    """Samples by exponential race: the winner has the largest weight over its own exponential draw."""
    top_k, top_p, min_p = tl.load(readout + TOP_K), load_float(readout + TOP_P), load_float(readout + MIN_P)
    lowest, lightest = tl.full((), LOWEST_KEY, tl.int32), tl.full((), 0, tl.int32)
    if (top_k > 0) & (top_k < vocab):
        lowest = _floor(row, vocab, best, temperature, min_p, lowest, top_k, False, TILE)
    if top_p < 1:
        lightest = _floor(row, vocab, best, temperature, min_p, lowest, top_p, True, TILE)
    key = tl.load((readout + KEY).to(tl.pointer_type(tl.uint64)))
    speeds, leaders = tl.full((TILE,), 0, tl.float32), tl.full((TILE,), 0, tl.int32)
    for start in range(0, vocab, TILE):
        tokens = start + tl.arange(0, TILE)
        weights = _weigh(row, tokens, vocab, best, temperature, min_p, lowest)
        speed = weights / _exponentials(key, tokens)
        ahead = (speed > speeds) & (weights.to(tl.int32, bitcast=True) >= lightest)
        speeds, leaders = tl.where(ahead, speed, speeds), tl.where(ahead, tokens, leaders)
    return _winner(speeds, leaders)[1]


@triton.jit(do_not_specialize=["width"])
def _sample(logits, readouts, results, vocab, width, TILE: tl.constexpr):
    row = logits + tl.program_id(0).to(tl.int64) * vocab
    readout, result = readouts + tl.program_id(0) * READOUT_WORDS, results + tl.program_id(0) * width
    token, best = tl.load(readout + TARGET), tl.full((), 0, tl.float32)
    if token == SAMPLE:
        # A NaN never leads, so even a void draw is a token that the next step can look up.
        highest, leaders = tl.full((TILE,), -float("inf"), tl.float32), tl.full((TILE,), 0, tl.int32)
        for start in range(0, vocab, TILE):
            tokens = start + tl.arange(0, TILE)
            values = tl.load(row + tokens, tokens < vocab, -float("inf"))
            ahead = values > highest
            highest, leaders = tl.where(ahead, values, highest), tl.where(ahead, tokens, leaders)
        best, token = _winner(highest, leaders)
        temperature = load_float(readout + TEMPERATURE)
        if temperature > 0:
            token = _race(row, readout, vocab, best, temperature, TILE)
    tl.store(result + TOKEN, token)
    tl.store(result + FINITE, (best > -float("inf")).to(tl.int32))


def sample(logits: Tensor, readouts: Tensor, results: Tensor) -> None:
    """Set each result's token, and whether there was one to draw."""
    rows, vocab = logits.shape
    _sample[(rows,)](logits, readouts, results, vocab, results.shape[1], **vocabulary_tiling(vocab))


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
    temperature = load_float(readouts + tl.program_id(0) * READOUT_WORDS + SCORE_TEMPERATURE)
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
