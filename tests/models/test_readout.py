"""Scores and samples from given logits, by the rules that every back end shares."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.models.harness import Chunk, make_batch
from truestep.backends.batch import ADJUSTMENT, READOUT, SAMPLE
from truestep.backends.protocol import Head

LOGITS = np.log([0.1, 0.4, 0.2, 0.2, 0.06, 0.04]).astype(np.float32)
DRAWS = 400


def read(backend, logits=LOGITS, rows=DRAWS, adjustments=(), **settings):
    width = len(logits)
    head = backend.matrix("head", (width, 1), np.dtype(np.float32), [np.float32(logits)[:, None]])
    readouts = np.zeros(rows, READOUT)
    usual = {"key": np.arange(rows), "target": SAMPLE, "score_temperature": 1, "temperature": 1, "top_p": 1}
    for name, value in (usual | settings | {"adjustments_end": len(adjustments)}).items():
        readouts[name] = value
    batch = make_batch(
        Chunk([0] * rows),
        readouts=readouts,
        adjustments=np.array(list(adjustments), ADJUSTMENT),
        candidates=np.tile(np.int32([4, 0]), (rows, 1)),
        embedded_rows=np.arange(rows, dtype=np.int32),
        embeddings=np.ones((rows, 1), np.float32),
    )
    return backend.compile(lambda ops: ops.readout_rows(ops.inputs(1)), Head(head), None).run(batch)


def test_scores(backend):
    scores = read(backend, rows=3, target=[1, 3, 5], top_logprobs=[4, 0, 2], score_temperature=2).scores
    logprobs = LOGITS / 2 - np.log(np.exp(LOGITS / 2).sum())
    assert_allclose(scores.token_logprobs, logprobs[[1, 3, 5]], atol=1e-6)
    assert_allclose(scores.entropy, -(np.exp(logprobs) * logprobs).sum(), atol=1e-6)
    assert_allclose(scores.top_logprobs[0], logprobs[[1, 2, 3, 0]], atol=1e-6)
    assert_allclose(scores.candidate_logprobs[1], logprobs[[4, 0]], atol=1e-6)
    assert scores.ranks.tolist() == [1, 2, 6]
    assert scores.top_ids[0].tolist() == [1, 2, 3, 0]
    assert scores.top_ids[2, :2].tolist() == [1, 2]


def test_samples_follow_from_the_key(backend):
    def clock(key, token):
        z = (key + (token + 1) * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return -math.log1p(-(((z ^ z >> 31) >> 11) + 0.5) / 2**53)

    keys = np.random.default_rng(0).integers(0, 2**64, DRAWS, np.uint64)
    expected = [np.argmax(np.exp(LOGITS) / [clock(key, t) for t in range(6)]) for key in keys.tolist()]
    assert read(backend, key=keys).scores.token_ids.tolist() == expected
    assert_allclose(np.bincount(expected) / DRAWS, np.exp(LOGITS), atol=0.06)


@pytest.mark.parametrize(
    ("settings", "possible"),
    [
        ({"temperature": 0}, {1}),
        ({"temperature": 1e-30}, {1}),
        ({"temperature": 1e30}, {0, 1, 2, 3, 4, 5}),
        ({"top_k": 2}, {1, 2, 3}),
        ({"top_k": 10**9}, {0, 1, 2, 3, 4, 5}),
        ({"top_p": 1e-30}, {1}),
        ({"top_p": 0.5}, {1, 2, 3}),
        ({"top_p": 0.85}, {0, 1, 2, 3}),
        ({"top_p": 0.85, "top_k": 4}, {1, 2, 3}),
        ({"min_p": 0.2}, {0, 1, 2, 3}),
        ({"min_p": 1}, {1}),
        ({"adjustments": [(1, 1, -np.inf)], "temperature": 0}, {2}),
        ({"adjustments": [(1, 1, -np.inf)], "temperature": 1e30}, {0, 2, 3, 4, 5}),
        ({"adjustments": [(1, 2, 0)], "temperature": 0}, {2}),
        ({"adjustments": [(5, 1, 100)]}, {5}),
        ({"adjustments": [(4, 1e-38, 0)], "logits": LOGITS + 100}, {4}),
    ],
)
def test_which_tokens_can_be_drawn(backend, settings, possible):
    scores = read(backend, **settings).scores
    assert set(scores.token_ids.tolist()) == possible
    assert_allclose(scores.token_logprobs, LOGITS[scores.token_ids], atol=1e-4)  # the model's own


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_reported(backend, value):
    assert not read(backend, [*LOGITS, value], rows=2).finite.any()
