"""The grouped expert kernel."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose

from tests.backends.native_harness import assert_same_bits, feed, matrix, normal, on_every_machine
from truestep.backends.protocol import Experts, LowRank
from truestep.backends.rounding import Balance, Moments, quantize
from truestep.errors import CheckpointError

COUNT, WIDTH, INNER, ROWS = 6, 37, 21, 40
GATE_UP, DOWN = normal(COUNT, 2 * INNER, WIDTH) / 4, normal(COUNT, WIDTH, INNER) / 4
X = normal(ROWS, WIDTH + COUNT)  # inputs, then logits
X[:5, WIDTH:] = X[:5, WIDTH:].round()  # ties
X[:, -2] = -9  # an expert that no row chooses


def load(store):
    return Experts(
        gate_up=[store(weight, f"gate_up.{i}") for i, weight in enumerate(GATE_UP)],
        down=[store(weight, f"down.{i}") for i, weight in enumerate(DOWN)],
        activation="silu",
    )


def compile_experts(backend, experts, top_k=3, renormalize=True):
    def forward(ops):
        x, logits = ops.split(ops.inputs(WIDTH + COUNT), [WIDTH, COUNT])
        return ops.experts(x, *ops.route(logits, top_k, renormalize), experts, add=x)

    program = backend.compile(forward, None, None)
    return lambda x, **fields: program.run(feed(x, **fields)).hidden


def mix(outputs, top_k=3, renormalize=True):
    """Weights each row's chosen experts, given all their outputs."""
    logits = X[:, WIDTH:].astype(np.float64)
    chosen = np.argsort(-logits, kind="stable").argsort() < top_k
    weights = np.exp(logits) * chosen
    weights /= (weights if renormalize else np.exp(logits)).sum(axis=1, keepdims=True)
    return np.einsum("re,ero->ro", weights, outputs) + X[:, :WIDTH]


def every_output(gate_up, down):
    gate, up = np.split(X[:, :WIDTH] @ gate_up.astype(np.float64).mT, 2, axis=2)
    return (gate / (1 + np.exp(-gate)) * up) @ down.astype(np.float64).mT


@pytest.mark.parametrize(
    ("dtype", "top_k", "renormalize"), [(np.float32, 1, False), (np.float16, 6, True), (bfloat16, 3, True)]
)
def test_experts_at_every_row_count(dtype, top_k, renormalize):
    def compute(backend):
        experts = load(lambda weight, name: matrix(backend, weight.astype(dtype), name))
        run = compile_experts(backend, experts, top_k, renormalize)
        whole = run(X)
        for count in range(1, ROWS):
            assert_same_bits(run(X[-count:]), whole[-count:])
        return whole

    expected = mix(every_output(GATE_UP.astype(dtype), DOWN.astype(dtype)), top_k, renormalize)
    assert_allclose(on_every_machine(compute), expected, atol=2e-5)


def test_quantised_experts_equal_their_own_linear_ops():
    def compute(backend):
        def store(weight, name):  # each in two formats
            parts = [
                backend.quantized_matrix(
                    name, rows.shape, [quantize(rows, bits, Balance.of([Moments.of(rows)]))]
                )
                for rows, bits in zip(np.split(weight, [7 + int(name[-1])]), (4, 8), strict=True)
            ]
            return backend.stack(name, parts)

        def alone(gate_up, down):
            def forward(ops):
                gate, up = ops.split(ops.linear(ops.inputs(WIDTH), gate_up), [INNER, INNER])
                return ops.linear(ops.activate(gate, "silu", up), down)

            return backend.compile(forward, None, None).run(feed(X[:, :WIDTH])).hidden

        experts = load(store)
        got = compile_experts(backend, experts)(X)
        assert_allclose(got, mix(list(map(alone, experts.gate_up, experts.down))), atol=1e-5)
        return got

    on_every_machine(compute)


def test_adapters_change_experts_for_their_own_rows(backend):
    run = compile_experts(backend, load(lambda weight, name: matrix(backend, weight, name)))
    first = LowRank(normal(3, WIDTH) / 4, normal(2 * INNER, 3) / 4)
    second = LowRank(normal(5, INNER) / 4, normal(WIDTH, 5) / 4)
    backend.set_adapter(0, {"gate_up.1": first, "down.2": second})
    gate_up, down = GATE_UP.copy(), DOWN.copy()
    gate_up[1] += first.up @ first.down
    down[2] += second.up @ second.down
    slots = np.random.default_rng(0).integers(-1, 1, ROWS).astype(np.int32)
    got = run(X, adapter_slots=slots)
    assert_allclose(got[slots == 0], mix(every_output(gate_up, down))[slots == 0], atol=2e-5)
    assert_same_bits(got[slots < 0], run(X)[slots < 0])

    backend.set_adapter(0, {"gate_up.1": second})
    with pytest.raises(IndexError, match="does not fit"):
        run(X, adapter_slots=slots)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_logit_spoils_only_its_own_row(backend, bad):
    run = compile_experts(backend, load(lambda weight, name: matrix(backend, weight, name)))
    x = X.copy()
    x[0, -1] = bad
    got = run(x)
    assert np.isnan(got[0]).all()
    assert_same_bits(got[1:], run(X)[1:])


def test_experts_that_do_not_fit_are_refused(backend):
    good = load(lambda weight, name: matrix(backend, weight, name))
    for top_k in (0, COUNT + 1):
        with pytest.raises(CheckpointError, match="do not fit"):
            compile_experts(backend, good, top_k)
    for changes in [
        {"down": good.down[1:]},
        {"gate_up": good.gate_up[1:], "down": good.down[1:]},
        {"down": [*good.down[1:], matrix(backend, normal(WIDTH, INNER + 1))]},
        {"gate_up": [*good.gate_up[1:], matrix(backend, normal(INNER, WIDTH))]},
    ]:
        with pytest.raises(CheckpointError, match="do not fit"):
            compile_experts(backend, replace(good, **changes))


@pytest.mark.parametrize("rows", [[], [2, 9]])
def test_experts_on_the_readout_rows_alone(backend, rows):
    experts = load(lambda weight, name: matrix(backend, weight, name))

    def forward(ops):
        x, logits = ops.split(ops.readout_rows(ops.inputs(WIDTH + COUNT)), [WIDTH, COUNT])
        return ops.experts(x, *ops.route(logits, 3, True), experts, add=x)

    got = backend.compile(forward, None, None).run(feed(X, readout_rows=rows)).hidden
    assert_same_bits(got, compile_experts(backend, experts)(X)[rows])
