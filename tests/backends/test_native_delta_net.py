"""The gated delta net and its slots of state."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.backends.native_harness import assert_same_bits, feed, normal, on_every_machine
from tests.models.harness import Chunk, open_cache
from truestep.backends.cache import Recurrence, group_layers
from truestep.backends.protocol import DeltaWeights

LENGTH = 40


class Net:
    """Two layers that see the same inputs, so that a state shared by mistake would show."""

    def __init__(self, backend, key_heads=2, value_heads=4, key_dim=10, value_dim=37, taps=4):
        sizes = {
            "key_heads": key_heads,
            "value_heads": value_heads,
            "key_dim": key_dim,
            "value_dim": value_dim,
        }
        specs = [Recurrence(**sizes, taps=taps, layer=layer) for layer in range(2)]
        self.spec, channels = specs[0], specs[0].channels
        self.weights = normal(channels, taps), normal(value_heads) - 1, normal(value_heads, seed=1)
        convolution, log_rate, step_bias = (backend.vector(values.ravel()) for values in self.weights)
        weights = DeltaWeights(convolution=convolution, log_rate=log_rate, step_bias=step_bias)
        self.width = channels + 2 * value_heads

        def forward(ops):
            inputs = ops.split(ops.inputs(self.width), [channels, value_heads, value_heads])
            return ops.scale(ops.add(*(ops.delta_net(*inputs, weights, spec) for spec in specs)), 0.5)

        self.cache = open_cache(backend, group_layers(specs))
        self.program = backend.compile(forward, None, self.cache)

    def run(self, *segments):
        """Each segment is its rows, its position and its slot."""
        rows, positions, slots = zip(*segments, strict=True)
        chunks = [Chunk([0] * len(x), position) for x, position in zip(rows, positions, strict=True)]
        return self.program.run(feed(np.concatenate(rows), *chunks, state_slots=np.int32(slots))).hidden

    def expected(self, x):
        spec, (convolution, log_rate, step_bias) = self.spec, self.weights
        qkv, a, b = np.split(x.astype(np.float64), [spec.channels, -spec.value_heads], axis=1)
        padded = np.pad(qkv, ((spec.taps - 1, 0), (0, 0)))
        mixed = sum(padded[tap : tap + len(x)] * convolution[:, tap] for tap in range(spec.taps))
        keys = spec.key_heads * spec.key_dim
        *directions, v = np.split(mixed / (1 + np.exp(-mixed)), [keys, 2 * keys], axis=1)
        q, k = (
            (part / np.sqrt((part**2).sum(2, keepdims=True) + 1e-6)).repeat(
                spec.value_heads // spec.key_heads, 1
            )
            for part in (part.reshape(len(x), -1, spec.key_dim) for part in directions)
        )
        v = v.reshape(len(x), -1, spec.value_dim)
        decay, strength = np.exp(-np.exp(log_rate) * np.logaddexp(0, a + step_bias)), (1 + np.tanh(b / 2)) / 2
        state, outputs = np.zeros((spec.value_heads, spec.key_dim, spec.value_dim)), []
        for t in range(len(x)):
            state *= decay[t, :, None, None]
            change = strength[t, :, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
            state += np.einsum("hk,hv->hkv", k[t], change)
            outputs.append(np.einsum("hk,hkv->hv", q[t], state).ravel() / np.sqrt(spec.key_dim))
        return np.array(outputs)


@pytest.mark.parametrize("sizes", [(2, 4, 10, 37, 4), (1, 1, 1, 1, 1), (1, 3, 48, 64, 2)])
def test_any_chunking_gives_the_same_bits(backend, sizes):
    reference = Net(backend, *sizes)
    x = normal(LENGTH, reference.width)
    x[3], x[20, reference.spec.channels :], x[25, reference.spec.channels :] = 0, 900, -900

    def compute(backend):
        net = Net(backend, *sizes)
        whole = net.run((x, 0, 1))
        for size in (1, 2, 7):  # each starts on the state that the last one left
            parts = [net.run((x[start : start + size], start, 1)) for start in range(0, LENGTH, size)]
            assert_same_bits(np.concatenate(parts), whole)
        return whole

    assert_allclose(on_every_machine(compute), reference.expected(x), atol=2e-6)


def test_states_are_kept_apart_and_can_be_copied(backend):
    net = Net(backend)
    x, y = normal(2, LENGTH, net.width)
    alone_x, alone_y = net.run((x, 0, 0)), net.run((y, 0, 0))
    first = net.run((x[:9], 0, 2), (np.full_like(x, np.nan), 0, 0))
    net.cache.copy(1, 2, 1)
    second = net.run((x[9:], 9, 1), (y, 0, 0), (x[9:10], 9, 2))
    assert_same_bits(np.concatenate([first[:9], second]), np.concatenate([alone_x, alone_y, alone_x[9:10]]))


@pytest.mark.parametrize("slots", [[], [0], [0, 0], [0, -1], [0, 3], [0, 1, 2]])
def test_bad_slots_are_refused(backend, slots):
    net = Net(backend)
    with pytest.raises(IndexError, match="state slot"):
        net.program.run(feed(normal(2, net.width), Chunk([0]), Chunk([0]), state_slots=np.int32(slots)))
