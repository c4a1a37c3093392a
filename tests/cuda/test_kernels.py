"""Each op on the GPU against the eager back end's."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tests.checkpoints.gguf_files import encode
from tests.cuda.support import (
    DTYPES,
    assert_matches_eager,
    cuda_backend,
    given,
    make_cache,
    matrix,
    normal,
)
from tests.models.harness import BLOCK_SIZE, Chunk, LoadedModel, make_batch, open_cache
from truestep.backends.cache import Attention, Recurrence, group_layers
from truestep.backends.cuda.ops import fuse
from truestep.backends.eager.ops import ACTIVATIONS
from truestep.backends.formats import BLOCK_FORMATS, Blocks, nvfp4_blocks
from truestep.backends.protocol import DeltaWeights, Experts, LowRank, Rope, trace
from truestep.backends.quantized import Quantized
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


def attention_program(spec, pairs=0, cache_type="float32", **vectors):
    widths = [count * spec.head_dim for count in (spec.heads, spec.kv_heads, spec.kv_heads)]

    def forward(ops, options):
        q, k, v = ops.split(ops.inputs(sum(widths)), widths)
        if pairs:
            angles = ops.rope_angles(rope_of(pairs))
            q, k = ops.rope(q, angles, spec.head_dim), ops.rope(k, angles, spec.head_dim)
        return ops.attention(q, k, v, spec, **options)

    def build(backend):
        cache = None if spec.layer is None else make_cache(backend, [spec], dtype=cache_type)
        options = {name: backend.vector(values.ravel()) for name, values in vectors.items()}
        return backend.compile(lambda ops: forward(ops, options), None, cache)

    def batch(*runs):
        """Each run is (sequence, position, rows)."""
        chunks = [Chunk([0] * n, position, seq) for seq, position, n in runs]
        return given(normal(sum(run[2] for run in runs), sum(widths), seed=runs[0][1]), *chunks)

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
    steps = [batch((0, 0, 67), (1, 0, 5)), batch((1, 5, 34), (0, 67, 1), (2, 0, 1)), batch((0, 65, 6))]
    assert_matches_eager(build, steps, **settings)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_long_context_is_split(dtype):
    build, batch = attention_program(replace(ATTENTION, heads=3, kv_heads=1), cache_type="float16")
    assert_matches_eager(build, [batch((0, 0, 140)), batch((0, 140, 2), (1, 0, 1))], dtype)


@pytest.mark.parametrize("backend", ["triton", "sdpa"])
def test_without_a_cache_rows_see_their_whole_segment(backend):
    build, batch = attention_program(replace(ATTENTION, layer=None))
    assert_matches_eager(build, [batch((0, 0, 70), (1, 0, 5))], attention_backend=backend)


def test_a_sink_counts_once_however_a_context_is_split():
    build, batch = attention_program(replace(ATTENTION, heads=3, kv_heads=1), sinks=normal(1, 3) + 4)
    assert_matches_eager(build, [batch((0, 0, 140)), batch((0, 140, 2), (1, 0, 1))])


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


def quantized(backend, name, outputs, inputs, bits, group, offsets=False, order=False, e4m3=False, seed=0):
    random, groups, limit = np.random.default_rng(seed), -(-inputs // group), 2 ** (bits - 1)
    scales = normal(outputs, groups, seed=seed, scale=inputs**-0.5 / limit)
    values = Quantized(
        bits=bits,
        group=group,
        codes=random.integers(-limit, limit, (outputs, groups * group), np.int8),
        scales=scales if offsets else scales.astype(np.float16),
        offsets=normal(outputs, groups, seed=seed + 1, scale=0.05) if offsets else None,
        order=random.permutation(inputs).astype(np.int32) if order else None,
        input_scales=random.uniform(0.5, 1.5, inputs).astype(np.float32) if bits == 4 else None,
    )
    if e4m3:
        values = replace(
            values, codes=np.where(values.codes & 127 == 127, 0, values.codes), scales=scales, e4m3=True
        )
    return backend.quantized_matrix(name, (outputs, inputs), [values[:3], values[3:]])


@pytest.mark.parametrize("name", ["MXFP4", "NVFP4"])
def test_four_bit_floats_keep_their_size(name):
    """The halves of the second expert's matrices have different factors."""

    def rows(count, inputs, seed):
        random = np.random.default_rng(seed)
        if name == "MXFP4":
            return Blocks(BLOCK_FORMATS[name], encode(normal(count, inputs, seed=seed) / 12, name))
        codes = random.integers(0, 256, (count, inputs // 16, 8), np.uint8)
        return nvfp4_blocks(codes, random.integers(0, 48, codes.shape[:2], np.uint8), 0.1 + seed // 2 / 50)

    def build(backend):
        def stacked(count, inputs, seed):
            halves = [rows(count // 2, inputs, seed + half) for half in range(2)]
            return backend.quantized_matrix(f"matrix{seed}", (count, inputs), halves)

        table = stacked(70, 192, 0)
        if parts := getattr(table, "parts", None):
            assert sum(part.values.nbytes + part.scales.nbytes for part in parts) <= 70 * 192 * 4.5 / 8
        gate_up, down = (
            [stacked(*shape, 2 + index) for index in range(2)] for shape in [(64, 192), (192, 32)]
        )
        experts, router = (
            Experts(gate_up=gate_up, down=down, activation="silu"),
            matrix(backend, "router", 2, 192),
        )

        def forward(ops):
            x = ops.scale(ops.embed(table), 9)
            return ops.linear(ops.experts(x, *ops.route(ops.linear(x, router), 1, False), experts, x), table)

        return backend.compile(forward, None, None)

    assert_matches_eager(build, [make_batch(Chunk([69, 0, 7, 40]))])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "form", [(8, 32), (4, 32), (8, 16, True), (4, 96, True, True), (8, 128, False, False, True)]
)
def test_a_quantised_table_and_a_stack_of_formats(form, dtype):
    def build(backend):
        table, bias = quantized(backend, "table", 70, 150, *form), backend.vector(normal(75))
        stacked = backend.stack("stacked", [table, matrix(backend, "dense", 5, 150)])
        return backend.compile(
            lambda ops: ops.linear(ops.scale(ops.embed(table), 9), stacked, bias), None, None
        )

    assert_matches_eager(build, [make_batch(Chunk([69, 0, 7])), make_batch(Chunk(range(35)))], dtype)


def low_rank(outputs, inputs, rank):
    return LowRank(normal(rank, inputs, scale=0.2), normal(outputs, rank, scale=0.2))


@pytest.mark.parametrize("fixed", [False, True])
def test_given_embeddings_positions_and_a_mix_of_adapters(fixed):
    def build(backend):
        table, weight = matrix(backend, "table", 9, 20), matrix(backend, "weight", 20, 20)
        for slot, rank in enumerate([3, 17, 2]):
            backend.set_adapter(slot, {"weight": low_rank(20, 20, rank)})
        backend.set_adapter(0, {})

        def forward(ops):
            x = ops.add_embeddings(ops.add(ops.embed(table), ops.embed_positions(table)), 1)
            x = ops.readout_rows(ops.linear(x, weight))
            return ops.linear(x, weight, add=x)

        return backend.compile(forward, None, None)

    chunks = Chunk([1, 999, 3], adapter=2), Chunk([4, 5], sequence=1), Chunk([8], sequence=2, adapter=1)
    embedded = {"embedded_rows": np.array([1], np.int32), "embeddings": normal(1, 40)}
    batches = [make_batch(*chunks, readout_rows=wanted, **embedded) for wanted in ([1, 4, 5], [])]
    assert_matches_eager(build, batches, batch_invariant=fixed)


def test_a_shard_is_joined_before_its_bias_and_sum():
    def build(backend):
        table = backend.shard(matrix(backend, "table", 4, 20), lambda x: x + 1, first_row=3)
        weight, bias = (
            backend.shard(matrix(backend, "w", 20, 20), lambda x: x * 2),
            backend.vector(normal(20)),
        )
        return backend.compile(lambda ops: ops.linear(x := ops.embed(table), weight, bias, x), None, None)

    (result,) = assert_matches_eager(build, [make_batch(Chunk([2, 3, 6, 7]))])
    assert np.array_equal(result.hidden[0], result.hidden[3])


@pytest.mark.parametrize("mixed", [False, True])
def test_experts_route_anew_in_each_replay(mixed):
    def build(backend):
        def gate_up(index):
            if not mixed or index == 2:
                return matrix(backend, f"in{index}", 24, 40, index)
            gate = quantized(backend, "gate", 12, 40, 4, 32, True, True, seed=index)
            return backend.stack(f"in{index}", [gate, quantized(backend, "up", 12, 40, 8, 32, seed=index)])

        experts = Experts(
            gate_up=[gate_up(index) for index in range(5)],
            down=[matrix(backend, f"out{index}", 40, 12, index) for index in range(5)],
            activation="silu",
        )
        backend.set_adapter(0, {"in1": low_rank(24, 40, 2), "in4": low_rank(24, 40, 3)})
        backend.set_adapter(1, {"in1": low_rank(24, 40, 4), "out3": low_rank(40, 12, 2)})
        table, router = matrix(backend, "table", 99, 40), matrix(backend, "router", 5, 40)

        def forward(ops):
            x = ops.scale(ops.embed(table), 6)
            return ops.experts(x, *ops.route(ops.linear(x, router), 2, mixed), experts, x)

        return backend.compile(forward, None, make_cache(backend, []))

    batches = [make_batch(Chunk(range(n, n + 4), adapter=0), Chunk([7, 8, 9], 0, 1, 1)) for n in (0, 50)]
    assert [result.graphed for result in assert_matches_eager(build, batches)] == [False, True]


def test_a_delta_net_carries_its_state_through_steps_graphs_and_copies():
    spec = Recurrence(key_heads=1, value_heads=2, key_dim=6, value_dim=34, taps=4, layer=0)

    def build(backend):
        sizes = (spec.channels * spec.taps, 2, 2)
        convolution, rate, bias = (backend.vector(normal(n, seed=seed)) for seed, n in enumerate(sizes))
        weights = DeltaWeights(convolution=convolution, log_rate=rate, step_bias=bias)
        table, cache = (
            matrix(backend, "table", 30, spec.channels + 4),
            make_cache(backend, [spec]),
        )

        def forward(ops):
            parts = ops.split(ops.scale(ops.embed(table), 9), [spec.channels, 2, 2])
            return ops.delta_net(*parts, weights, spec)

        program = backend.compile(forward, None, cache)
        program.run(step((Chunk(range(18)), 1)))
        cache.copy(1, 1, 0)
        return program

    def step(*runs):
        chunks, slots = zip(*runs, strict=True)
        return make_batch(*chunks, state_slots=np.array(slots, np.int32))

    batches = [
        step((Chunk([3, 4], 18), 0), (Chunk([5]), 2)),
        step((Chunk([6], 1), 2), (Chunk([7, 8], 20), 0)),
    ]
    assert assert_matches_eager(build, batches)[1].graphed


def test_a_layers_sums_and_ropes_have_no_kernels_of_their_own(llama):
    decoder = LoadedModel(cuda_backend(), llama).decoder
    ops = Counter(node.op for node in fuse(trace(decoder.forward, decoder.head)).nodes)
    assert (ops["add"], ops["rope"], ops["rms_norm"], ops["add_and_norm"]) == (
        0,
        0,
        1,
        2 * len(decoder.layers),
    )
