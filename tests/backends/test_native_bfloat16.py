"""`--dtype bfloat16` on a CPU: the instruction, its portable twin and plain numpy give the same bits."""

from contextlib import closing, suppress

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.backends.native_harness import ISAS, apply, assert_same_bits, matrix, normal
from truestep import ConfigError, Engine
from truestep.backends.native.backend import NativeBackend


def backends():
    for isa, threads in (("portable", 1), (ISAS[0], 1), (ISAS[0], 3)):
        with suppress(ConfigError), closing(NativeBackend(threads, isa, bfloat16=True)) as backend:
            yield backend


def reference(x, weights):
    """Products of two bfloat16 values are exact in float32, so only the sums round."""
    x, weights = (np.where(abs(a) < 2.0**-50, 0, a).astype(bfloat16).astype(np.float32) for a in (x, weights))
    sums = np.zeros((len(x), len(weights)), np.float32)
    for column in sorted(range(x.shape[1]), key=lambda column: column ^ 1):
        sums += x[:, column, None] * weights[:, column]
    return sums


@pytest.mark.parametrize(("rows", "inputs"), [(1, 33), (13, 96), (70, 701)])
@pytest.mark.parametrize("scale", [1, 2.0**-48, 2.0**-70])
def test_products_round_their_inputs_and_never_meet_a_subnormal(rows, inputs, scale):
    x, weights = normal(rows, inputs) * np.float32(scale), (normal(45, inputs) * scale).astype(bfloat16)
    for backend in backends():
        weight = matrix(backend, weights)
        got = apply(backend, x, lambda ops, rows, weight=weight: ops.linear(rows, weight))
        assert_same_bits(got, reference(x, weights))


def test_a_nan_stays_one():
    x = normal(2, 32)
    x[0, 5] = np.uint32(0x7FFFFFFF).view(np.float32)
    for backend in backends():
        weight = matrix(backend, normal(16, 32))
        got = apply(backend, x, lambda ops, rows, weight=weight: ops.linear(rows, weight))
        assert np.isnan(got).all(axis=1).tolist() == [True, False]


def test_a_model_scores_nearly_the_same_under_another_fingerprint(tiny_model):
    def run(**settings):
        with Engine(tiny_model, isa="portable", kv_cache_tokens=64, **settings) as engine:
            return engine.score([5], [range(100, 120)])[0].token_logprobs, engine._served.fingerprint()

    (exact, first), (rounded, second) = run(), run(dtype="bfloat16")
    assert 0 < abs(rounded - exact).max() < 0.2 and first != second


@pytest.mark.parametrize("isa", [isa for isa in ISAS if isa not in ("avx512", "portable")])
def test_other_instruction_sets_refuse_it(isa):
    with pytest.raises(ConfigError, match="AVX512-BF16"):
        NativeBackend(1, isa, bfloat16=True)
