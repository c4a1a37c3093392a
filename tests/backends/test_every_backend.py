"""What the native, eager, CUDA and parallel back ends must all do alike."""

from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.backends.native_harness import apply, feed, matrix, normal
from tests.cuda.stand_in import StandIn, prepare_interpreter
from tests.cuda.support import ON_GPU, cuda_backend
from tests.models.harness import BLOCK_SIZE, BLOCKS_EACH, Chunk, open_cache, shuffled_blocks
from tests.parallel.threads import threaded_backend
from truestep.backends.cache import Attention, Full, Recurrence, State, Window, group_layers
from truestep.backends.eager.backend import EagerBackend
from truestep.backends.native.backend import NativeBackend
from truestep.backends.protocol import DeltaWeights, Head
from truestep.errors import CheckpointError

BACKENDS = {
    "native": lambda: NativeBackend(1),
    "eager": lambda: EagerBackend(1),
    "cuda": cuda_backend,
    "parallel": lambda: threaded_backend(2),
}


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    if request.param == "cuda" and not ON_GPU:
        prepare_interpreter()
        monkeypatch.setattr("truestep.backends.cuda.backend.Gpu", StandIn)
    with closing(BACKENDS[request.param]()) as opened:
        yield opened


def test_slots_that_are_read_and_written_elsewhere_continue_a_sequence(backend):
    heads = {"heads": 3, "kv_heads": 3, "head_dim": 4, "scale": 0.5}  # two ranks get unequal shares
    full, windowed = Attention(**heads, layer=0), Attention(**heads, layer=1, window=5)
    recurrent = Recurrence(key_heads=3, value_heads=3, key_dim=2, value_dim=4, taps=3, layer=0)
    groups = group_layers([full, windowed, recurrent])
    assert [type(group) for group in groups] == [Full, Window, State]
    convolution, rate, bias = (backend.vector(normal(n) - 1) for n in (recurrent.channels * 3, 3, 3))
    weights = DeltaWeights(convolution=convolution, log_rate=rate, step_bias=bias)

    def forward(ops):
        q, k, v, qkv, a, b = ops.split(ops.inputs(66), [12, 12, 12, recurrent.channels, 3, 3])
        attended = ops.add(ops.attention(q, k, v, full), ops.attention(q, k, v, windowed))
        return ops.add(attended, ops.delta_net(qkv, a, b, weights, recurrent))

    def slots(group, sequence):
        return [sequence] if group == 2 else shuffled_blocks(group)[sequence * BLOCKS_EACH :][:2].tolist()

    source, destination = open_cache(backend, groups), open_cache(backend, groups)
    original, resumed = (backend.compile(forward, None, cache) for cache in (source, destination))
    length = BLOCK_SIZE + 2
    original.run(feed(normal(length, 66)))
    for group in range(3):
        destination.write(group, slots(group, 2), source.read(group, slots(group, 0)))

    x = normal(2, 66)
    expected = original.run(feed(x, Chunk([0, 0], length))).hidden
    assert np.isfinite(expected).all()
    assert_array_equal(resumed.run(feed(x, Chunk([0, 0], length, sequence=2))).hidden, expected)


def test_mul_broadcasts_one_column(backend):
    def forward(ops, rows):
        x, y, gate = ops.split(rows, [20, 20, 1])
        return ops.mul(ops.mul(x, y), gate)

    x = normal(3, 41)
    assert_allclose(apply(backend, x, forward), x[:, :20] * x[:, 20:40] * x[:, 40:], rtol=1e-6)


def test_shapes_that_do_not_fit_are_refused_before_any_step(backend):
    weight, vector = matrix(backend, normal(5, 8), "up_proj"), backend.vector(normal(3))
    spec = Attention(heads=2, kv_heads=1, head_dim=4, scale=1, layer=None)
    for subject, op in [
        ("up_proj", lambda ops, x: ops.linear(x, weight, vector)),
        ("up_proj", lambda ops, x: ops.linear(x, weight, add=x)),
        ("split", lambda ops, x: ops.split(x, [4, 5])[0]),
        ("rms_norm", lambda ops, x: ops.rms_norm(x, vector, 1e-6)),
        ("mul", lambda ops, x: ops.mul(x, ops.split(x, [2, 6])[0])),
        ("add", lambda ops, x: ops.add(x, ops.readout_rows(x))),
        ("attention", lambda ops, x: ops.attention(x, x, x, spec)),
    ]:
        with pytest.raises(CheckpointError, match=f"do not fit together in {subject}"):
            apply(backend, normal(1, 8), op)
    with pytest.raises(CheckpointError, match="do not fit together in up_proj"):
        backend.compile(lambda ops: ops.inputs(9), Head(weight), None)
