"""Error feedback, against GPTQ as its paper gives it, in float64 with LAPACK."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from truestep.backends.native.backend import NativeBackend
from truestep.backends.rounding import quantize
from truestep.tools.quantizer.rounding import COMMON_DAMPING, OWN_DAMPING, Hessian, round_with_feedback

INPUTS = 96


@pytest.fixture
def backend():
    backend = NativeBackend(threads=1)
    yield backend
    backend.close()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def correlated(rows, seed):
    return (
        normal(rows, 12, seed=seed) @ normal(12, INPUTS, seed=1) + normal(rows, INPUTS, seed=seed + 1)
    ) / 3


def hessian_of(backend, *batches):
    hessian = Hessian(backend, INPUTS)
    for rows in batches:
        hessian.add(rows)
    return hessian


def damped(x):
    h = x.T.astype(np.float64) @ x
    return h + np.diag(OWN_DAMPING * h.diagonal() + COMMON_DAMPING * np.sort(h.diagonal())[INPUTS // 2])


def gptq(weights, h, steps, limit):
    order = np.argsort(-h.diagonal())
    weights, codes = weights[:, order].astype(np.float64), np.zeros(weights.shape)
    inverse = np.linalg.cholesky(np.linalg.inv(h[order][:, order])).T
    for k, column in enumerate(order):
        codes[:, column] = np.rint(weights[:, k] / steps[:, column]).clip(-limit, limit - 1)
        error = (weights[:, k] - codes[:, column] * steps[:, column]) / inverse[k, k]
        weights[:, k:] -= np.outer(error, inverse[k, k:])
    return codes


def test_the_factor_equals_lapack(backend):
    x = correlated(500, seed=2)
    order, r = hessian_of(backend, x[:123], x[123:]).factor()
    assert_allclose(r, np.linalg.cholesky(damped(x)[order][:, order]).T, atol=2e-4)


def test_codes_equal_those_of_gptq(backend):
    x, modules = correlated(500, seed=2), [(normal(40, INPUTS, seed=4), 4), (normal(23, INPUTS, seed=5), 5)]
    rounded = round_with_feedback(backend, hessian_of(backend, x), modules)
    for (weights, bits), (codes, scales) in zip(modules, rounded, strict=True):
        expected = gptq(weights, damped(x), scales.repeat(32, axis=1).astype(np.float64), 2 ** (bits - 1))
        # A near tie can round the other way, which changes the rest of its row.
        assert (codes == expected).all(axis=1).mean() > 0.9


def test_it_lowers_the_error_on_other_inputs(backend):
    weights, other = normal(64, INPUTS, seed=4), correlated(500, seed=6)
    [(codes, scales)] = round_with_feedback(
        backend, hessian_of(backend, correlated(500, seed=2)), [(weights, 4)]
    )
    ours, plain = (
        codes * scales.repeat(32, axis=1).astype(np.float32),
        quantize(weights, 4).dequantize(INPUTS),
    )
    assert np.square(other @ (ours - weights).T).sum() < 0.5 * np.square(other @ (plain - weights).T).sum()


def test_inputs_of_zeros_give_plain_rounding(backend):
    weights = normal(8, INPUTS)
    weights[3] = 0
    [(codes, _)] = round_with_feedback(backend, hessian_of(backend, 0 * weights), [(weights, 4)])
    assert_array_equal(codes, quantize(weights, 4).codes)
