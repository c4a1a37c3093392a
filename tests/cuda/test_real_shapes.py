"""The kernels that real models get: how many a layer launches, and that each is checked against eager."""

import functools
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.cuda.real_models import CONFIGS, SETTINGS, Mode, RealModel
from tests.cuda.real_ops import cases_of, sampling
from tests.cuda.stand_in import StandIn
from tests.cuda.support import SLOW_ON_CPU, assert_close
from tests.null_gpu import null_gpu
from truestep.backends.eager.backend import EagerBackend


def load(setting, folder):
    name, mode = SETTINGS[setting]
    return RealModel(folder, CONFIGS[name], mode)


@pytest.mark.parametrize(
    ("name", "mode", "most"),
    [
        ("Llama-3-8B", Mode(), 10),
        ("Llama-3-8B", Mode(form="int4"), 10),
        ("Llama-3-8B", Mode(adapted=True), 14),
        ("Qwen3-30B-A3B", Mode(), 13),
    ],
)
def test_launches_for_a_layer(tmp_path, name, mode, most):
    """In a step with a prompt and a decoding row. PyTorch's own kernels count."""
    counts = []
    for layers in (1, 2):
        with null_gpu() as gpu:
            model = RealModel(tmp_path / str(layers), CONFIGS[name] | {"num_hidden_layers": layers}, mode)
            model.step(40, 1)
            gpu.launches.clear()
            model.step(40, 1)
            counts.append(len(gpu.launches))
    assert 9 <= counts[1] - counts[0] <= most


@pytest.mark.parametrize(
    "setting", [pytest.param(name, marks=() if name == "int4" else SLOW_ON_CPU) for name in SETTINGS]
)
def test_every_variant_that_a_model_compiles_is_among_those_checked(tmp_path, setting):
    """A variant is Triton's own key: the types, tiles, constants and alignments of a launch."""
    with null_gpu() as real:
        model = load(setting, tmp_path)
        model.step_at_every_size()
        compiled = set(real.compiles)
        for lengths in ([2], [16], [7, 33, 1], [64] * 3, [500] * 5):
            model.step(*lengths)
        assert set(real.compiles) == compiled, "`row_classes` misses a variant"
    with null_gpu() as checked, patch("truestep.backends.cuda.weights.has_fp8", lambda device: True):
        for case in cases_of(model):
            case.run(case.mode.backend())
    assert len(compiled) > 10
    assert not compiled - set(checked.compiles)


@functools.cache  # models share many of their cases
def check(case):
    for got, expected in zip(case.run(case.mode.backend()), case.run(EagerBackend(1)), strict=True):
        assert got.finite.all()
        if case.make is sampling:
            assert_array_equal(got.scores.token_ids, expected.scores.token_ids)
            assert_array_equal(got.scores.top_ids, expected.scores.top_ids)
            assert_close(got.scores.candidate_logprobs, expected.scores.candidate_logprobs, "float32")
        elif got.hidden is None:
            logits = [x.scores.candidate_logprobs for x in (got, expected)]
            assert_close(*(x - np.mean(x, axis=1, keepdims=True) for x in logits), case.mode.dtype, case)
        else:
            assert_close(got.hidden, expected.hidden, case.mode.dtype, case)


@pytest.mark.parametrize("setting", [pytest.param(name, marks=SLOW_ON_CPU) for name in SETTINGS])
def test_a_models_ops_match_the_eager_back_end(tmp_path, monkeypatch, setting):
    monkeypatch.setattr(StandIn, "processors", 4)  # enough to split a context, as 132 would
    with null_gpu():
        cases = cases_of(load(setting, tmp_path))
    for case in cases:
        check(case)
