"""Each op on the GPU, but the products, against the eager back end's."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.cuda.quantized import exact
from tests.cuda.support import (
    DTYPES,
    assert_close,
    assert_matches_eager,
    cuda_backend,
    given,
    make_cache,
    matrix,
    normal,
)
from tests.models.harness import BLOCK_SIZE, Chunk, make_batch, open_cache
from truestep.backends.cache import Attention, Recurrence, group_layers
from truestep.backends.eager.backend import EagerBackend
from truestep.backends.eager.ops import ACTIVATIONS
from truestep.backends.protocol import MambaWeights, Rope
from truestep.errors import ConfigError


def rows(count, width, **fields):
    return given(normal(count, width), Chunk([0] * count), **fields)


def rope_of(pairs):
    frequencies = (100.0 ** -np.linspace(0, 1, pairs)).astype(np.float32)
    return Rope(frequencies=frequencies, axes=np.arange(pairs, dtype=np.int32) % 3, magnitude=1.1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_norms_with_and_without_a_sum_before_them(dtype):
    def build(backend):
        wide, bias, narrow = (backend.vector(normal(n, seed=seed)) for seed, n in enumerate([30, 30, 10]))

        def forward(ops):
            x, y = ops.split(ops.inputs(60), [30, 30])
            first = ops.add(x, ops.rms_norm(y, narrow, 1e-6))
            second = ops.add(ops.rms_norm(first, wide, 1e-6), ops.scale(first, 0.5))
            return ops.add(ops.layer_norm(second, wide, bias, 1e-5), second)

        return backend.compile(forward, None, None)

    assert_matches_eager(build, [rows(3, 60)], dtype)


@pytest.mark.parametrize("function", ACTIVATIONS)
def test_activations_gated_and_plain(function):
    def forward(ops):
        x, y = ops.split(ops.inputs(2060), [1030, 1030])
        return ops.activate(ops.scale(x, 4), function, ops.activate(y, function))

    assert_matches_eager(lambda backend: backend.compile(forward, None, None), [rows(2, 2060)])


@pytest.mark.parametrize("pairs", [3, 5])
def test_rope_alone_on_three_axes(pairs):
    def forward(ops):
        return ops.rope(ops.inputs(30), ops.rope_angles(rope_of(pairs)), 10)

    batch = rows(3, 30, rope_positions=np.arange(9, dtype=np.int32).reshape(3, 3) * 7)
    assert_matches_eager(lambda backend: backend.compile(forward, None, None), [batch])


def attention_program(spec, pairs=0, cache_type="float32", normed=False, **vectors):
    widths = [count * spec.head_dim for count in (spec.heads, spec.kv_heads, spec.kv_heads)]

    def forward(ops, norms, options):
        q, k, v = ops.split(ops.inputs(sum(widths)), widths)
        if normed:
            q, k = ops.rms_norm(q, norms[0], 1e-6), ops.rms_norm(k, norms[1], 1e-6)
        if pairs:
            angles = ops.rope_angles(rope_of(pairs))
            q, k = ops.rope(q, angles, spec.head_dim), ops.rope(k, angles, spec.head_dim)
        return ops.attention(q, k, v, spec, **options)

    def build(backend):
        cache = None if spec.layer is None else make_cache(backend, [spec], dtype=cache_type)
        options = {name: backend.vector(values.ravel()) for name, values in vectors.items()}
        norms = [backend.vector(normal(spec.head_dim, seed=seed)) for seed in range(2)]
        return backend.compile(lambda ops: forward(ops, norms, options), None, cache)

    def batch(*runs):
        """Each run is (sequence, position, rows)."""
        chunks = [Chunk([0] * n, position, seq) for seq, position, n in runs]
        return given(exact(sum(run[2] for run in runs), sum(widths), seed=runs[0][1]), *chunks)

    return build, batch


ATTENTION = Attention(heads=6, kv_heads=2, head_dim=10, scale=0.3, layer=0)


@pytest.mark.parametrize(
    ("changes", "pairs", "settings"),
    [
        ({}, 5, {}),
        ({"window": 21, "softcap": 1.5}, 3, {}),
        ({"kv_heads": 1, "heads": 20}, 0, {"batch_invariant": True}),
        ({"window": 21}, 5, {"attention_backend": "sdpa"}),
    ],
)
def test_a_ragged_batch_of_prompts_and_decodes(changes, pairs, settings):
    build, batch = attention_program(replace(ATTENTION, **changes), pairs)
    # The last step writes over earlier rows, as after a rejected draft.
    steps = [batch((0, 0, 35), (1, 0, 2)), batch((1, 2, 33), (0, 35, 1), (2, 0, 1)), batch((0, 33, 6))]
    assert_matches_eager(build, steps, **settings)


@pytest.mark.parametrize("pairs", [0, 3])
def test_heads_are_normalised_as_they_are_cached(pairs):
    build, batch = attention_program(ATTENTION, pairs, normed=True)
    assert_matches_eager(build, [batch((0, 0, 3), (1, 0, 2))])


@pytest.mark.parametrize(("dtype", "cache_type"), [("float32", "float16"), ("bfloat16", "int8")])
def test_a_long_context_is_split_and_its_sink_counts_once(dtype, cache_type):
    spec = replace(ATTENTION, heads=3, kv_heads=1)
    build, batch = attention_program(spec, cache_type=cache_type, sinks=normal(1, 3) + 4)
    assert_matches_eager(build, [batch((0, 0, 130)), batch((0, 130, 2), (1, 0, 1))], dtype)


@pytest.mark.parametrize("backend", ["triton", "sdpa"])
def test_an_int8_cache_holds_the_eager_back_ends_bytes(backend):
    """Even for ties, which round to even, and for zeros. A NaN is not lost."""
    x = exact(5, 100)
    x[0, 60:70], x[1, 80:90], x[4, 95] = [127, 0.5, 1.5, 2.5, -0.5, -1.5, 3, 4, 5, -127], 0, np.nan
    batch, rows, kept = given(x, Chunk([0] * 4), Chunk([0], sequence=1)), [], []
    for each in (cuda_backend(attention_backend=backend), EagerBackend(1)):
        cache = make_cache(each, [ATTENTION], "int8")
        program = each.compile(
            lambda ops: ops.attention(*ops.split(ops.inputs(100), [60, 20, 20]), ATTENTION), None, cache
        )
        result = program.run(batch)
        assert result.finite.tolist() == [True] * 4 + [False]
        rows.append(result.hidden[:4])
        kept.append(cache.read(0, [batch.blocks[0, 0]]))
    assert_close(*rows, "float32")
    assert_array_equal(*kept)


@pytest.mark.parametrize("backend", ["triton", "sdpa"])
def test_without_a_cache_rows_see_their_whole_segment(backend):
    build, batch = attention_program(replace(ATTENTION, layer=None))
    assert_matches_eager(build, [batch((0, 0, 70), (1, 0, 5))], attention_backend=backend)


@pytest.mark.parametrize(("backend", "biased"), [("triton", True), ("sdpa", False)])
def test_without_a_cache_a_window_reaches_both_ways(backend, biased):
    vectors = {"distance_bias": normal(3, 2 * 74 + 1)} if biased else {}
    build, batch = attention_program(replace(ATTENTION, heads=3, kv_heads=1, layer=None, window=9), **vectors)
    assert_matches_eager(build, [batch((1, 0, 5), (0, 0, 75))], attention_backend=backend)


def test_a_block_beyond_two_billion_elements():
    spec = replace(ATTENTION, heads=1, kv_heads=1, head_dim=128)
    blocks = 2**31 // (BLOCK_SIZE * 2 * 128) + 2  # 4 GB, of which a CPU commits only what is written

    def build(backend):
        cache = open_cache(backend, group_layers([spec]), "float16", blocks)
        return backend.compile(
            lambda ops: ops.attention(*ops.split(ops.inputs(384), [128] * 3), spec), None, cache
        )

    assert_matches_eager(build, [rows(3, 384, blocks=np.array([[blocks - 1]], np.int32))])


def test_sdpa_refuses_a_soft_cap():
    build, batch = attention_program(replace(ATTENTION, softcap=2.0))
    with pytest.raises(ConfigError, match="sdpa cannot"):
        build(cuda_backend(attention_backend="sdpa")).run(batch((0, 0, 1)))


@pytest.mark.parametrize(("op", "fixed"), [("delta_net", False), ("delta_net", True), ("mamba", False)])
def test_a_recurrence_carries_its_state_through_chunks_steps_and_copies(monkeypatch, op, fixed):
    spec = Recurrence(key_heads=1, value_heads=2, key_dim=6, value_dim=34, taps=4, layer=0)
    if fixed:  # the bits of chunks would depend on where a segment starts
        monkeypatch.setattr("truestep.backends.cuda.kernels.recurrence._recur_in_chunks", None)

    def build(backend):
        vectors = {
            "convolution": normal(spec.channels * spec.taps),
            "convolution_bias": normal(spec.channels),
        }
        vectors |= {"log_rate": np.array([-3, 2]), "step_bias": normal(2), "skip": normal(2, seed=1)}
        weights = MambaWeights(**{name: backend.vector(values) for name, values in vectors.items()})
        table, cache = matrix(backend, "table", 30, spec.channels + 4), make_cache(backend, [spec])

        def forward(ops):
            x, a, b = ops.split(ops.scale(ops.embed(table), 9), [spec.channels, 2, 2])
            return ops.mamba(x, a, weights, spec) if op == "mamba" else ops.delta_net(x, a, b, weights, spec)

        program = backend.compile(forward, None, cache)
        program.run(step((Chunk(range(5)), 1)))
        cache.copy(1, 1, 0)
        return program

    def step(*runs):
        chunks, slots = zip(*runs, strict=True)
        return make_batch(*chunks, state_slots=np.array(slots, np.int32))

    batches = [  # equal keys are the hardest for a chunk's inverse
        step((Chunk([3] * 18 + [*range(17)], 5), 0), (Chunk([5]), 2)),
        step((Chunk([6], 1), 2), (Chunk([7, 8], 40), 0)),
    ]
    assert_matches_eager(build, batches, batch_invariant=fixed)
