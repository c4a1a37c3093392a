"""The kinds of attention that Llama does not use, against plain numpy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.models.harness import Chunk, make_batch, open_cache
from truestep.backends.cache import Attention, group_layers

X = np.random.default_rng(0).normal(size=(200, 80)).astype(np.float32)  # q, k and v, side by side


def expected(x, visible):
    q, k, v = (part.reshape(len(x), -1, 10) for part in np.split(x.astype(np.float64), [40, 60], axis=1))
    weights = np.exp(0.3 * np.einsum("qhd,khd->hqk", q, k.repeat(2, axis=1))) * visible
    weights /= weights.sum(axis=-1, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, v.repeat(2, axis=1)).reshape(len(x), 40)


def compile_attention(backend, layer, window=None):
    spec = Attention(heads=4, kv_heads=2, head_dim=10, scale=0.3, layer=layer, window=window)
    cache = None if layer is None else open_cache(backend, group_layers([spec]))
    program = backend.compile(
        lambda ops: ops.attention(*ops.split(ops.inputs(80), [40, 20, 20]), spec), None, cache
    )

    def run(x, *chunks):
        rows = np.arange(len(x), dtype=np.int32)
        return program.run(make_batch(*chunks, embedded_rows=rows, embeddings=x)).hidden

    return run


@pytest.mark.parametrize("window", [1, 21, 500])
def test_a_window(backend, window):
    run = compile_attention(backend, layer=0, window=window)
    got = [run(X[a:b], Chunk([0] * (b - a), position=a)) for a, b in [(0, 45), (45, 46), (46, 200)]]
    distance = np.arange(200)[:, None] - np.arange(200)
    assert_allclose(np.concatenate(got), expected(X, (distance >= 0) & (distance < window)), atol=1e-5)


def test_without_a_cache_rows_see_their_whole_segment(backend):
    got = compile_attention(backend, layer=None)(X, Chunk([0] * 37), Chunk([0] * 163, sequence=1))
    segment = np.arange(200) < 37
    assert_allclose(got, expected(X, segment[:, None] == segment), atol=1e-5)
