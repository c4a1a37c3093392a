"""Sampling and scoring on the device, against the eager back end's, from the same logits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.cuda.support import cuda_backend, given, normal
from tests.models.harness import Chunk
from truestep.backends.batch import ADJUSTMENT, READOUT, SAMPLE
from truestep.backends.cuda import program
from truestep.backends.cuda.kernels import readout
from truestep.backends.eager.backend import EagerBackend
from truestep.backends.protocol import Head

VOCAB = 8300  # more than one tile
BASIS = 8


def logit_rows(seed=0):
    """Rounded, so that many tie."""
    return normal(BASIS, VOCAB, seed=seed, scale=2).round(1)


def compare(logits, settings, softcap=None, **fields):
    """Readout i has the settings `settings[i]`, and row `i % BASIS` of the logits."""
    readouts = np.zeros(len(settings), READOUT)
    readouts["key"] = np.random.default_rng(0).integers(0, 2**64, len(settings), np.uint64)
    for record, own in zip(readouts, settings, strict=True):
        for name, value in ({"target": SAMPLE, "score_temperature": 1, "top_p": 1} | own).items():
            record[name] = value
    x = np.eye(BASIS, dtype=np.float32)[np.arange(len(settings)) % BASIS] * fields.pop("factors", 1)
    candidates = np.random.default_rng(1).integers(0, VOCAB, (len(x), 3), np.int32)
    batch = given(
        x.astype(np.float32), Chunk([0] * len(x)), readouts=readouts, candidates=candidates, **fields
    )
    results = []
    for backend in (cuda_backend(), EagerBackend(1)):
        weight = backend.matrix("head", (VOCAB, BASIS), np.float32, [logits.T])
        head = Head(weight, backend.vector(normal(VOCAB)) if softcap else None, softcap)
        results.append(backend.compile(lambda ops: ops.inputs(BASIS), head, None).run(batch))
    got, expected = results
    assert_array_equal(got.finite, expected.finite)
    assert ((got.scores.token_ids >= 0) & (got.scores.token_ids < VOCAB)).all()
    for name in (
        "token_ids",
        "ranks",
        "top_ids",
        "token_logprobs",
        "entropy",
        "top_logprobs",
        "candidate_logprobs",
    ):
        ours, theirs = (getattr(result.scores, name)[got.finite] for result in results)
        assert_allclose(ours, theirs, rtol=1e-6, atol=1e-4, err_msg=name)
    return got


def test_the_same_keys_draw_the_same_tokens():
    settings = [{}, {"temperature": 1e30}, {"temperature": 1e-5}, {"temperature": 1, "min_p": 0.3}]
    settings += [{"temperature": 0.5 + index / 8} for index in range(8)]
    assert len(set(compare(logit_rows(), settings).scores.token_ids.tolist())) > 8


def test_top_k_and_top_p():
    filters = [{"top_k": 1}, {"top_k": 40}, {"top_p": 1e-45}, {"top_p": 0.3}, {"top_p": 0.9}]
    filters += [{"top_k": 50, "top_p": 0.5, "min_p": 0.2}, {"top_k": 3, "temperature": 1e30}]
    compare(logit_rows() - 9, [{"temperature": 2} | each for each in filters])


@pytest.mark.parametrize("setting", [{"top_k": 5}, {"top_p": 0.55}])
def test_a_threshold_parts_logits_that_differ_only_in_their_last_bits(monkeypatch, setting):
    """Ten tokens, in different programs, of which five or six are kept. Any other would soon be drawn."""
    monkeypatch.setattr(readout, "SAMPLING_TILE", 8192)
    logits = np.full((BASIS, VOCAB), -50, np.float32)
    logits[:, 8187:8197] = 1 + np.arange(10) * 2.0**-21
    drawn = compare(logits, [{"temperature": 1} | setting] * 5).scores.token_ids
    assert drawn.min() >= 8191


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_scores_in_tiles_of_rows(monkeypatch, softcap):
    monkeypatch.setattr(program, "TILE_READOUTS", 4)
    temperatures = [1, 0.7, 5, 1e-30, 1, 1] if softcap is None else [1]
    settings = [
        {"target": 8299 - n, "top_logprobs": 9, "score_temperature": t} for n, t in enumerate(temperatures)
    ]
    compare(logit_rows(), settings, softcap)


def test_adjustments_and_masks_change_the_draw_but_not_its_scores():
    logits = logit_rows()
    best = logits.argmax(1)
    changes = [(best[0], 1, -np.inf), (best[1], 9, 0), (8250, 2, 50), (7, 1, 50), (33, 1, -np.inf)]
    spans = [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (0, 0)]
    masks = np.zeros((3, -(-VOCAB // 32)), np.uint32)
    masks[0, 258], masks[1, 1], masks[2, 100] = (
        0xFFFFFFFF,
        2,
        1 << 31,
    )  # the second allows only a banned token
    result = compare(
        logits,
        [{"adjustments_begin": begin, "adjustments_end": end} for begin, end in spans],
        adjustments=np.array(changes, ADJUSTMENT),
        masked_readouts=np.array([3, 4, 5], np.int32),
        masks=masks,
    )
    assert result.scores.token_ids[[2, 4, 5]].tolist() == [8250, 33, 3231]
    assert (result.scores.token_ids != best[:6]).all()


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_logits_that_are_not_finite_fail_only_their_row(softcap):
    factors = np.array([[np.nan], [1], [3e38], [np.nan]])
    result = compare(logit_rows(), [{}, {}, {"temperature": 1}, {"temperature": 1}], softcap, factors=factors)
    assert result.finite.tolist() == [False, True, False, False]
