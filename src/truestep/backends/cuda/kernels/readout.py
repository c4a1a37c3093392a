"""From logits to tokens and scores. A batch's records reach the device as rows of 32-bit words."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from truestep.backends import batch
from truestep.backends.batch import ADJUSTMENT, READOUT, Records
from truestep.backends.cuda.kernels.counters import arrives_last, load_shared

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

# Sampling splits a row's logits among programs. Thresholds are searched a digit at a time, with no sort.
SAMPLING_TILE = 4096
DIGIT_BITS, DIGITS = tl.constexpr(4), tl.constexpr(16)
WEIGHT_BITS = tl.constexpr(30)  # no weight is above 1
# The words of a row's search: a counter, and where the states of top-k and top-p start.
ARRIVED, BY_LOGIT, BY_WEIGHT, SEARCH_WORDS = map(tl.constexpr, (0, 4, 8, 16))
# The words of such a state: the threshold so far, the count at the lowest that failed, whether more digits
# can change nothing, and the weight to reach.
FLOOR, TOO_FEW, SETTLED, GOAL = map(tl.constexpr, range(4))
# The words of a program's part: its best logit and fastest runner, each with its token, and digits' tallies.
LEADER, FASTEST, COUNTS, SUMS, PART_WORDS = map(tl.constexpr, (0, 2, 4, 20, 36))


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
def _weigh(logits, best, readout, lowest):
    """Zero for the tokens below `min_p`, or whose `ordered` logit is below `lowest`."""
    weights = tl.exp((logits - best) / load_float(readout + TEMPERATURE))
    return tl.where((weights >= load_float(readout + MIN_P)) & (ordered(logits) >= lowest), weights, 0)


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
def _own(logits, readouts, searches, parts, vocab, TILE: tl.constexpr):
    """Where a program's logits are, and their tokens; and its row's readout, search and parts."""
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * TILE + tl.arange(0, TILE)
    readout, search = readouts + row * READOUT_WORDS, searches + row * SEARCH_WORDS
    return (
        logits + row * vocab + tokens,
        tokens,
        readout,
        search,
        parts + row * tl.num_programs(1) * PART_WORDS,
    )


@triton.jit
def _store_winner(at, values, tokens):
    best, token = _winner(values, tokens)
    tl.store(at, best.to(tl.int32, bitcast=True))
    tl.store(at + 1, token)


@triton.jit
def _overall_winner(at, PARTS: tl.constexpr):
    """Of those that a row's programs have stored."""
    each, present = at + tl.arange(0, PARTS) * PART_WORDS, tl.arange(0, PARTS) < tl.num_programs(1)
    values = tl.where(present, load_shared(each, present, 0).to(tl.float32, bitcast=True), -float("inf"))
    return _winner(values, load_shared(each + 1, present, 0))


@triton.jit
def _find_leaders(logits, readouts, searches, parts, vocab, TILE: tl.constexpr):
    at, tokens, readout, search, parts = _own(logits, readouts, searches, parts, vocab, TILE)
    if tl.program_id(1) == 0:
        words = tl.arange(0, SEARCH_WORDS)
        tl.store(search + words, tl.where(words == BY_LOGIT + FLOOR, LOWEST_KEY, 0))
    values = tl.load(at, (tokens < vocab) & (tl.load(readout + TARGET) == SAMPLE), -float("inf"))
    # A NaN never leads, so even a void draw is a token that the next step can look up.
    values = tl.where(values == values, values, -float("inf"))
    _store_winner(parts + tl.program_id(1) * PART_WORDS + LEADER, values, tokens)


@triton.jit(do_not_specialize=["shift"])
def _narrow(
    logits, readouts, searches, parts, vocab, shift,
    WEIGHED: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr
):  # fmt: skip
    """Finds the next bits of the threshold of top-p (`WEIGHED`) or top-k, by trying all their values."""
    at, tokens, readout, search, parts = _own(logits, readouts, searches, parts, vocab, TILE)
    state = search + (BY_WEIGHT if WEIGHED else BY_LOGIT)
    top_k, top_p = tl.load(readout + TOP_K), load_float(readout + TOP_P)
    drawn = (tl.load(readout + TARGET) == SAMPLE) & (load_float(readout + TEMPERATURE) > 0)
    filtered = top_p < 1 if WEIGHED else (top_k > 0) & (top_k < vocab)
    if ~(drawn & filtered) | (tl.load(state + SETTLED) != 0):
        return
    digits = tl.arange(0, DIGITS)
    floor, values = tl.load(state + FLOOR), tl.load(at, tokens < vocab, -float("inf"))
    own = parts + tl.program_id(1) * PART_WORDS + digits
    if WEIGHED:
        best = _overall_winner(parts + LEADER, PARTS)[0]
        weights = _weigh(values, best, readout, tl.load(search + BY_LOGIT + FLOOR))
        keys = weights.to(tl.int32, bitcast=True)
    else:
        keys = ordered(values)
    reached = keys[None, :] >= (floor + (digits << shift))[:, None]
    tl.store(own + COUNTS, tl.sum(reached.to(tl.int32), 1))
    if WEIGHED:
        tl.store(own + SUMS, tl.sum(tl.where(reached, weights[None, :], 0), 1).to(tl.int32, bitcast=True))
    if arrives_last(search + ARRIVED, tl.num_programs(1)):
        each = tl.arange(0, PARTS)[:, None]
        tallies, present = parts + each * PART_WORDS + digits[None, :], each < tl.num_programs(1)
        counts = tl.sum(load_shared(tallies + COUNTS, present, 0), 0)
        if WEIGHED:
            sums = tl.sum(load_shared(tallies + SUMS, present, 0).to(tl.float32, bitcast=True), 0)
            goal = tl.where(shift == WEIGHT_BITS - DIGIT_BITS, tl.max(sums) * top_p, load_float(state + GOAL))
            tl.store(state + GOAL, goal.to(tl.int32, bitcast=True))
            enough = (sums >= goal) & (counts > 0)
        else:
            enough = counts >= top_k
        digit = tl.max(tl.where(enough, digits, 0))
        kept = tl.max(tl.where(digits == digit, counts, 0))
        too_few = tl.maximum(tl.max(tl.where(digits > digit, counts, 0)), tl.load(state + TOO_FEW))
        tl.debug_barrier()  # every thread has read the old state
        tl.store(state + FLOOR, floor + (digit << shift))
        tl.store(state + TOO_FEW, too_few)
        tl.store(state + SETTLED, (kept <= too_few + 1).to(tl.int32))


@triton.jit(do_not_specialize=["width"])
def _draw(logits, readouts, searches, parts, vocab, results, width, TILE: tl.constexpr, PARTS: tl.constexpr):
    """Samples by exponential race: the winner has the largest weight over its own exponential draw."""
    at, tokens, readout, search, parts = _own(logits, readouts, searches, parts, vocab, TILE)
    target, reports = tl.load(readout + TARGET), tl.program_id(1) == 0
    best, token = _overall_winner(parts + LEADER, PARTS)
    if (target == SAMPLE) & (load_float(readout + TEMPERATURE) > 0):
        values = tl.load(at, tokens < vocab, -float("inf"))
        weights = _weigh(values, best, readout, tl.load(search + BY_LOGIT + FLOOR))
        speeds = weights / _exponentials(tl.load((readout + KEY).to(tl.pointer_type(tl.uint64))), tokens)
        runs = (speeds > 0) & (weights.to(tl.int32, bitcast=True) >= tl.load(search + BY_WEIGHT + FLOOR))
        _store_winner(parts + tl.program_id(1) * PART_WORDS + FASTEST, tl.where(runs, speeds, 0), tokens)
        reports = arrives_last(search + ARRIVED, tl.num_programs(1))
        if reports:
            token = _overall_winner(parts + FASTEST, PARTS)[1]
    result = results + tl.program_id(0) * width
    tl.store(result + TOKEN, tl.where(target == SAMPLE, token, target), reports)
    tl.store(result + FINITE, ((target != SAMPLE) | (best > -float("inf"))).to(tl.int32), reports)


def sample(logits: Tensor, readouts: Tensor, results: Tensor, records: Records | None = None) -> None:
    """Set each result's token, and whether there was one to draw.

    With the host's `records` of the same readouts, it leaves out the searches that none of them needs.
    """
    rows, vocab = logits.shape
    tile = min(triton.next_power_of_2(vocab), SAMPLING_TILE)
    grid = rows, triton.cdiv(vocab, tile)
    searches = readouts.new_empty(rows, SEARCH_WORDS.value)
    shared = logits, readouts, searches, readouts.new_empty(*grid, PART_WORDS.value), vocab
    warps, parts = max(tile // 512, 1), triton.next_power_of_2(grid[1])
    by_logit = by_weight = True
    if records is not None:
        drawn = records[records["temperature"] > 0]
        by_logit, by_weight = bool((drawn["top_k"] > 0).any()), bool((drawn["top_p"] < 1).any())
    _find_leaders[grid](*shared, tile, num_warps=warps)
    for weighed, bits, needed in ((False, 32, by_logit), (True, WEIGHT_BITS.value, by_weight)):
        for left in range(bits if needed else 0, 0, -DIGIT_BITS.value):
            _narrow[grid](*shared, max(left - DIGIT_BITS.value, 0), weighed, tile, parts, num_warps=warps)
    _draw[grid](*shared, results, results.shape[1], tile, parts, num_warps=warps)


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
