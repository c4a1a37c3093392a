"""The search for scales and the balancing of columns, against plain rounding by the gguf package."""

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from truestep.backends.rounding import Balance, Moments, quantize, round_weights

PLAIN = {4: gguf.GGMLQuantizationType.Q4_0, 8: gguf.GGMLQuantizationType.Q8_0}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def plainly_rounded(rows, bits):
    return gguf.dequantize(gguf.quantize(rows, PLAIN[bits]), PLAIN[bits])


def balanced(rows, bits):
    return quantize(rows, bits, Balance.of([Moments.of(rows)]))


@pytest.mark.parametrize("bits", [4, 8])
def test_the_search_beats_plain_rounding(bits):
    rows = normal(200, 256)
    ours, plain = quantize(rows, bits).dequantize(256), plainly_rounded(rows, bits)
    assert np.square(ours - rows).sum() < 0.93 * np.square(plain - rows).sum()


@pytest.mark.parametrize("bits", [4, 5, 8])
@pytest.mark.parametrize("size", [1e-4, 1, 1e4])  # the smallest has scales below float16's normal range
def test_each_code_is_the_nearest_at_the_stored_scale(bits, size):
    rows, ones, limit = normal(50, 64) * np.float32(size), np.ones(64, np.float32), 2 ** (bits - 1)
    codes, scales = round_weights(rows, bits, ones, ones)
    exact = rows / scales.astype(np.float64).repeat(32, axis=1)
    assert np.abs(codes - exact.clip(-limit, limit - 1)).max() < 0.5001


def test_an_important_input_gets_a_smaller_error():
    rows, ones = normal(500, 32), np.ones(32, np.float32)
    codes, scales = round_weights(rows, 4, ones, np.where(np.arange(32) == 7, 100, ones))
    errors = np.square(codes * scales.astype(np.float32) - rows).mean(axis=0)
    assert errors[7] < 0.2 * errors.mean()


@pytest.mark.parametrize("bits", [4, 8])
def test_balancing_saves_the_small_weights_of_large_inputs(bits):
    sizes = np.where(np.arange(256) % 50 == 0, np.float32(20), np.float32(1))
    rows, x = normal(200, 256) / sizes, normal(64, 256, seed=1) * sizes
    ours, plain = balanced(rows, bits).dequantize(256), plainly_rounded(rows, bits)
    assert np.square(x @ (ours - rows).T).sum() < 0.3 * np.square(x @ (plain - rows).T).sum()


def test_moments_equal_numpy():
    rows = normal(30, 70)
    relative = np.abs(rows) / np.abs(rows).mean(axis=1, keepdims=True)
    moments = Moments.total([Moments.of(rows[:7]), Moments.of(rows[7:])])
    assert moments.rows == 30
    assert_allclose([moments.sums, moments.squares], [relative.sum(0), np.square(relative).sum(0)], 1e-5)


def test_zeros_stay_zeros():
    rows = normal(20, 70)
    rows[3], rows[:, 5] = 0, 0
    assert_array_equal(balanced(rows, 8).dequantize(70)[rows == 0], 0)
    assert_allclose(balanced(rows, 8).dequantize(70), rows, atol=0.03)
    assert_array_equal(balanced(0 * rows, 4).dequantize(70), 0)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_nan_or_inf_spoils_only_its_group(bad):
    rows = normal(20, 96)
    rows[3, 40] = bad
    rounded = balanced(rows, 4)
    assert np.argwhere(~np.isfinite(rounded.scales)).tolist() == [[3, 1]]
    assert np.isfinite(rounded.input_scales).all()
