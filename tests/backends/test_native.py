"""The native kernels: right against numpy, and the same bits whatever the rows, threads and ISA."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.backends.native_harness import (
    ISAS,
    WEIGHT_TYPES,
    apply,
    assert_same_bits,
    feed,
    matrix,
    normal,
    on_every_machine,
)
from tests.models.harness import BLOCKS_EACH, SEQUENCES, Chunk, make_batch, open_cache
from truestep.backends.batch import ADJUSTMENT, SAMPLE
from truestep.backends.cache import Attention, group_layers
from truestep.backends.native import _core
from truestep.backends.native.backend import NativeBackend
from truestep.backends.protocol import Head, LowRank, Rope
from truestep.errors import CheckpointError, ConfigError


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 17), (150, 35)])
def test_linear_at_every_row_count(dtype, outputs, inputs):
    weight, bias = normal(outputs, inputs).astype(dtype), normal(outputs)
    x = normal(70, inputs + outputs)

    def compute(backend):
        packed, shift = matrix(backend, weight), backend.vector(bias)

        def forward(ops):
            rows, residual = ops.split(ops.inputs(inputs + outputs), [inputs, outputs])
            return ops.linear(rows, packed, shift, residual)

        program = backend.compile(forward, None, None)
        whole = program.run(feed(x)).hidden
        for count in range(1, 70):
            assert_same_bits(program.run(feed(x[-count:])).hidden, whole[-count:])
        return whole

    expected = x[:, :inputs] @ weight.astype(np.float64).T + bias + x[:, inputs:]
    assert_allclose(on_every_machine(compute), expected, atol=1e-4)


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(3, 530, 2100), (203, 70, 1100)])
def test_linear_beyond_one_block_of_rows_or_inputs(dtype, rows, outputs, inputs):
    weight, x = normal(outputs, inputs).astype(dtype), normal(rows, inputs, seed=1)
    got = on_every_machine(lambda b: apply(b, x, lambda ops, rows: ops.linear(rows, matrix(b, weight))))
    assert_allclose(got, x @ weight.astype(np.float64).T, atol=1e-3)


def test_adapters_change_only_their_own_rows():
    weight, x = normal(37, 21), normal(30, 21)
    changes = [LowRank(normal(rank, 21), normal(37, rank)) for rank in (3, 18)]
    slots = np.random.default_rng(0).integers(-1, 2, 30).astype(np.int32)

    def compute(backend):
        packed = matrix(backend, weight)
        for slot, change in enumerate(changes):
            backend.set_adapter(slot, {"matrix": change})
        program = backend.compile(lambda ops: ops.linear(ops.inputs(21), packed), None, None)
        whole = program.run(feed(x, adapter_slots=slots)).hidden
        alone = [program.run(feed(x[[i]], adapter_slots=slots[[i]])).hidden for i in range(30)]
        assert_same_bits(np.concatenate(alone), whole)
        return whole

    merged = np.array([*(weight + change.up @ change.down for change in changes), weight])
    assert_allclose(on_every_machine(compute), np.einsum("roi,ri->ro", merged[slots], x), atol=1e-4)


@pytest.mark.parametrize("width", [1, 15, 16, 50, 131])
def test_row_wise_ops(width):
    x, weight = 4 * normal(9, width), normal(width)
    x[0], x[1], x[2] = 0, x[1] * 100, x[2] * 1e-41  # zeros, saturation and subnormals
    wide = x.astype(np.float64)
    got = on_every_machine(lambda b: apply(b, x, lambda ops, x: ops.rms_norm(x, b.vector(weight), 1e-5)))
    assert_allclose(got, wide / np.sqrt((wide**2).mean(1, keepdims=True) + 1e-5) * weight, atol=1e-5)
    for name, gate, tolerance in [
        ("silu", (1 + np.tanh(wide / 2)) / 2, 1e-5),
        ("gelu_tanh", (1 + np.tanh((2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3))) / 2, 1e-5),
        ("gelu", (1 + np.tanh((2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3))) / 2, 2e-3),
        ("relu", wide > 0, 0),
    ]:
        got = on_every_machine(lambda b, f=name: apply(b, x, lambda ops, x: ops.activate(x, f, times=x)))
        assert_allclose(got, wide * gate * wide, rtol=1e-5, atol=tolerance + 1e-30)


def test_sigmoid_add_and_scale():
    x = 10 * normal(9, 2 * 21)
    x[0] *= 100
    got = on_every_machine(lambda b: apply(b, x, lambda ops, x: ops.activate(x, "sigmoid")))
    assert_allclose(got, (1 + np.tanh(x.astype(np.float64) / 2)) / 2, atol=2e-7)
    got = on_every_machine(
        lambda b: apply(b, x, lambda ops, x: ops.scale(ops.add(*ops.split(x, [21, 21])), 0.3))
    )
    assert_same_bits(got, (x[:, :21] + x[:, 21:]) * np.float32(0.3))


def test_positions_are_looked_up_within_their_table(backend):
    table = normal(20, 7)
    no_layers = open_cache(backend, group_layers([]))
    no_layers.copy(0, 0, 3)
    program = backend.compile(lambda ops: ops.embed_positions(matrix(backend, table)), None, no_layers)
    got = program.run(make_batch(Chunk([0] * 3, 17), Chunk([0] * 2))).hidden
    assert_same_bits(got, table[[17, 18, 19, 0, 1]])
    for position in (-1, 20):
        with pytest.raises(IndexError, match="position"):
            program.run(make_batch(Chunk([0]), rope_positions=np.full((1, 3), position, np.int32)))


def test_rope_at_far_positions_on_three_axes():
    x, axes = normal(20, 2 * 42), np.arange(19, dtype=np.int32) % 3
    rope = Rope(frequencies=np.geomspace(1, 1e-5, 19, dtype=np.float32), axes=axes, magnitude=1.5)
    positions = np.random.default_rng(0).integers(0, 10**6, (20, 3)).astype(np.int32)

    def compute(backend):
        program = backend.compile(lambda ops: ops.rope(ops.inputs(84), ops.rope_angles(rope), 42), None, None)
        return program.run(feed(x, rope_positions=positions)).hidden

    angles = (positions[:, axes].astype(np.float32) * rope.frequencies).astype(np.float64)
    first, second, rest = np.split(x.reshape(20, 2, 42), [19, 38], axis=2)
    turned = (first + 1j * second) * 1.5 * np.exp(1j * angles)[:, None]
    expected = np.concatenate([turned.real, turned.imag, rest], axis=2).reshape(20, 84)
    assert_allclose(on_every_machine(compute), expected, atol=1e-5)


def attend(backend, x, spec, dtype, sizes, block_size=16):
    """Feeds `x` (q, k and v side by side) in chunks of the given sizes."""
    blocks = -(-len(x) // block_size)
    cache = open_cache(backend, group_layers([spec]), dtype, blocks, block_size)
    widths = [count * spec.head_dim for count in (spec.heads, spec.kv_heads, spec.kv_heads)]
    program = backend.compile(
        lambda ops: ops.attention(*ops.split(ops.inputs(sum(widths)), widths), spec), None, cache
    )
    table, parts, start = (
        np.tile(np.random.default_rng(0).permutation(blocks).astype(np.int32), (2, 1)),
        [],
        0,
    )
    for rows in np.split(x, np.cumsum(sizes, dtype=int)):
        parts.append(program.run(feed(rows, Chunk([0] * len(rows), start), blocks=table)).hidden)
        start += len(rows)
    return np.concatenate(parts)


def cached(x, dtype):
    if dtype != np.int8:
        return x.astype(dtype).astype(np.float64)
    scales = np.abs(x).max(axis=-1, keepdims=True) / 127
    return np.rint(x / scales).astype(np.float64) * scales


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "length", "cap"),
    [
        (3, 1, 10, None, 790, None),
        (2, 2, 16, 300, 790, None),
        (7, 1, 24, 5, 530, None),
        (1, 1, 136, None, 270, None),
        (2, 1, 80, 100, 270, 1.5),
        (1, 1, 256, None, 270, 50),
    ],
)
def test_attention_across_spans(backend, dtype, heads, kv_heads, dim, window, length, cap):
    spec = Attention(
        heads=heads, kv_heads=kv_heads, head_dim=dim, scale=dim**-0.5, layer=0, window=window, softcap=cap
    )
    x = normal(length, (heads + 2 * kv_heads) * dim)
    got = on_every_machine(lambda b: attend(b, x, spec, dtype, [255, 1, 1, length - 259, 1]))
    for sizes, block_size in [([], 48), ([1] * (length - 1), 32)]:
        assert_same_bits(attend(backend, x, spec, dtype, sizes, block_size), got)

    q, k, v = np.split(x.reshape(length, -1, dim).transpose(1, 0, 2), [heads, heads + kv_heads])
    k, v = (cached(part, dtype).repeat(heads // kv_heads, axis=0) for part in (k, v))
    distance = np.arange(length)[:, None] - np.arange(length)
    scores = spec.scale * q @ k.mT
    weights = np.exp(cap * np.tanh(scores / cap) if cap else scores) * (
        (distance >= 0) & (distance < (window or length))
    )
    expected = (weights / weights.sum(axis=2, keepdims=True) @ v).transpose(1, 0, 2)
    assert_allclose(got, expected.reshape(length, -1), atol=1e-5)


@pytest.mark.parametrize(("dim", "window"), [(32, None), (96, None), (20, 9)])
def test_attention_without_a_cache_stays_within_segments(backend, dim, window):
    spec = Attention(heads=2, kv_heads=2, head_dim=dim, scale=dim**-0.5, layer=None, window=window)
    counts = [1, 15, 16, 47, 270]
    x = normal(sum(counts), 6 * dim)

    def compute(backend, x, counts):
        program = backend.compile(
            lambda ops: ops.attention(*ops.split(ops.inputs(6 * dim), [2 * dim] * 3), spec), None, None
        )
        return program.run(feed(x, *(Chunk([0] * count) for count in counts))).hidden

    whole = on_every_machine(lambda backend: compute(backend, x, counts))
    for rows, got in zip(*(np.split(part, np.cumsum(counts)[:-1]) for part in (x, whole)), strict=True):
        assert_same_bits(compute(backend, rows, [len(rows)]), got)
        q, k, v = rows.astype(np.float64).reshape(-1, 3, 2, dim).transpose(1, 2, 0, 3)
        distance = abs(np.arange(len(rows))[:, None] - np.arange(len(rows)))
        weights = np.exp(spec.scale * q @ k.mT) * (distance < (window or len(rows)))
        expected = (weights / weights.sum(axis=2, keepdims=True) @ v).transpose(1, 0, 2)
        assert_allclose(got, expected.reshape(len(rows), -1), atol=1e-5)


@pytest.mark.parametrize("isa", ISAS)
def test_attention_at_every_row_count(backend, isa):
    spec = Attention(heads=3, kv_heads=1, head_dim=10, scale=0.3, layer=0, window=40)
    x = normal(sum(range(71)), 50)
    with closing(NativeBackend(2, isa)) as chunked:
        got = attend(chunked, x, spec, np.float16, range(1, 70))
    assert_same_bits(got, attend(backend, x, spec, np.float16, []))


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_an_int8_cache_keeps_zeros_and_faults_with_their_own_tokens(backend, fault):
    spec = Attention(heads=1, kv_heads=1, head_dim=20, scale=1, layer=0, window=1)
    x = normal(4, 60)
    x[0], x[1, 25], x[2, 59] = 0, fault, fault
    got = attend(backend, x, spec, np.int8, [])
    assert not got[0].any() and np.isnan(got[1:3]).all()
    assert_allclose(got[3], cached(x[3, 40:], np.int8), atol=1e-6)


def every_finite_half():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    return halves[np.isfinite(halves)]


def test_the_cache_rounds_to_float16_as_numpy_does():
    exact = np.unique(every_finite_half().astype(np.float32))
    ties = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    values = np.resize(values, (len(values) // 128 + 1, 128))
    # A row that sees only itself gives back its own cached value.
    spec = Attention(heads=1, kv_heads=1, head_dim=128, scale=1, layer=0, window=1)
    got = on_every_machine(lambda b: attend(b, np.pad(values, ((0, 0), (256, 0))), spec, np.float16, []))
    assert_array_equal(got, values.astype(np.float16))


def test_every_float16_weight_widens_exactly():
    table = every_finite_half().reshape(-1, 64)

    def compute(backend):
        program = backend.compile(lambda ops: ops.embed(matrix(backend, table)), None, None)
        return program.run(make_batch(Chunk(range(len(table))))).hidden

    assert_same_bits(on_every_machine(compute), table.astype(np.float32))


def test_readouts_at_every_row_count():
    head, x, rng = normal(333, 9), normal(150, 9), np.random.default_rng(0)
    readouts = feed(x).readouts
    readouts["key"], readouts["top_logprobs"] = np.arange(150), 5
    for name, values in {
        "target": [SAMPLE, SAMPLE, 332],
        "temperature": [0, 0.7, 2],
        "score_temperature": [1, 3],
        "top_k": [0, 7],
        "top_p": [1, 0.8],
        "min_p": [0, 0.05],
    }.items():
        readouts[name] = rng.choice(values, 150)

    def compute(backend):
        program = backend.compile(lambda ops: ops.inputs(9), Head(matrix(backend, head)), None)
        whole = program.run(feed(x, readouts=readouts)).scores
        for count in range(1, 71):
            assert program.run(feed(x[-count:], readouts=readouts[-count:])).scores == whole[-count:]
        return np.column_stack(list(whole._columns())).astype(np.float32)

    on_every_machine(compute)


@pytest.mark.parametrize("cap", [None, 2.0, 30.0, 1e4])
def test_a_head_adds_its_bias_and_then_caps(cap):
    weight, bias, x = normal(301, 9), normal(301), normal(6, 9)
    x[5, 0] = np.inf

    def compute(backend):
        head = Head(matrix(backend, weight), backend.vector(bias), cap)
        result = backend.compile(lambda ops: ops.inputs(9), head, None).run(feed(x))
        assert result.finite.tolist() == [True] * 5 + [False]  # the cap must not hide an Inf
        return result.scores.candidate_logprobs[:5]

    logits = x[:5].astype(np.float64) @ weight.T + bias
    logits = cap * np.tanh(logits / cap) if cap else logits
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert_allclose(on_every_machine(compute), expected, atol=1e-5)


def as_masks(allowed):
    padded = np.pad(allowed, ((0, 0), (0, -allowed.shape[1] % 32)), constant_values=True)
    return np.packbits(padded, axis=1, bitorder="little").view(np.uint32)


def test_a_mask_bans_tokens_as_adjustments_do():
    head, x, rng = normal(333, 9), normal(100, 9), np.random.default_rng(0)
    readouts = feed(x).readouts
    readouts["key"], readouts["target"], readouts["top_logprobs"] = np.arange(100), SAMPLE, 3
    for name, values in {"temperature": [0, 2], "top_k": [0, 7], "top_p": [1, 0.8]}.items():
        readouts[name] = rng.choice(values, 100)
    masked = np.flatnonzero(rng.random(100) < 0.7).astype(np.int32)
    allowed = np.ones((100, 333), bool)
    allowed[masked] = rng.random((len(masked), 333)) < rng.choice([0.003, 0.3], (len(masked), 1))
    allowed[:, 332] = True
    bans = np.array([(token, 1, -np.inf) for token in np.nonzero(~allowed)[1]], ADJUSTMENT)
    banning, ends = readouts.copy(), np.cumsum((~allowed).sum(axis=1))
    banning["adjustments_begin"][1:], banning["adjustments_end"] = ends[:-1], ends

    def compute(backend):
        run = backend.compile(lambda ops: ops.inputs(9), Head(matrix(backend, head)), None).run
        got = run(feed(x, readouts=readouts, masked_readouts=masked, masks=as_masks(allowed[masked]))).scores
        assert got == run(feed(x, readouts=banning, adjustments=bans)).scores
        assert_same_bits(got.top_logprobs, run(feed(x, readouts=readouts)).scores.top_logprobs)
        return got.token_ids

    assert allowed[np.arange(100), on_every_machine(compute)].all()


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_mask_outranks_bans_that_leave_nothing(backend, temperature):
    program = backend.compile(lambda ops: ops.inputs(9), Head(matrix(backend, normal(301, 9))), None)
    allowed = np.zeros((3, 301), bool)
    allowed[:2, 70] = allowed[1, 80] = True
    batch = feed(
        normal(3, 9),
        adjustments=np.array([(70, 1, -np.inf)], ADJUSTMENT),
        masked_readouts=np.arange(3, dtype=np.int32),
        masks=as_masks(allowed),
    )
    settings = {"target": SAMPLE, "temperature": temperature, "top_k": 5, "top_p": 0.5, "adjustments_end": 1}
    for name, value in settings.items():
        batch.readouts[name] = value
    result = program.run(batch)
    assert result.scores.token_ids[:2].tolist() == [70, 80]
    assert result.finite.tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("masked", "shape"),
    [([-1], (1, 10)), ([3], (1, 10)), ([1, 1], (2, 10)), ([0], (1, 9)), ([0, 1], (1, 10))],
)
def test_a_mask_that_does_not_fit_is_refused(backend, masked, shape):
    program = backend.compile(lambda ops: ops.inputs(9), Head(matrix(backend, normal(301, 9))), None)
    with pytest.raises(IndexError, match="mask"):
        program.run(feed(normal(3, 9), masked_readouts=np.int32(masked), masks=np.ones(shape, np.uint32)))


@pytest.mark.parametrize(
    "forward",
    [
        lambda ops, x: ops.add(x, ops.readout_rows(x)),
        lambda ops, x: ops.add(*ops.split(x, [3, 5])),
        lambda ops, x: ops.split(x, [9, -1])[0],
        lambda ops, x: ops.scale(ops.split(x, [0, 8])[0], 2),
        lambda ops, x: ops.rope_angles(Rope(frequencies=np.ones(1, np.float32), axes=np.int32([3]))),
        lambda ops, x: ops.attention(
            *[ops.readout_rows(x)] * 3, Attention(heads=1, kv_heads=1, head_dim=8, scale=1, layer=None)
        ),
    ],
)
def test_shapes_that_do_not_fit_are_refused(backend, forward):
    with pytest.raises(CheckpointError, match="do not fit"):
        apply(backend, normal(2, 8), forward)


@pytest.mark.parametrize(
    ("name", "column", "value"),
    [
        *(("token_ids", ..., value) for value in (-1, 301)),
        *(("blocks", ..., value) for value in (-1, SEQUENCES * BLOCKS_EACH)),
        *(("readout_rows", ..., value) for value in (-1, 3)),
        *(("candidates", ..., value) for value in (-1, 301)),
        *(("adjustments", "token", value) for value in (-1, 301)),
        *(("segments", "row", value) for value in (-1, 1)),
        *(("segments", "rows", value) for value in (0, 2, 4)),
        *(("segments", "position", value) for value in (-1, 10**6)),
        *(("segments", "table", value) for value in (-1, SEQUENCES * BLOCKS_EACH)),
        ("readouts", "target", 301),
        ("readouts", "top_logprobs", 302),
        ("readouts", "adjustments_begin", -1),
        ("readouts", "adjustments_end", 2),
    ],
)
def test_a_bad_index_is_refused(backend, name, column, value):
    spec = Attention(heads=1, kv_heads=1, head_dim=8, scale=1, layer=0)
    cache = open_cache(backend, group_layers([spec]), "float16")
    table = matrix(backend, normal(301, 8))
    program = backend.compile(lambda ops: ops.attention(*[ops.embed(table)] * 3, spec), Head(table), cache)
    good = make_batch(Chunk([1, 2, 3]), adjustments=np.zeros(1, ADJUSTMENT))
    before, bad = program.run(good).scores, getattr(good, name).copy()
    bad[column] = value
    with pytest.raises(IndexError):
        program.run(replace(good, **{name: bad}))
    assert program.run(good).scores == before


def test_the_arithmetic_does_not_name_the_isa_or_the_threads(backend):
    with closing(NativeBackend(1, "portable")) as other:
        assert other.arithmetic == backend.arithmetic == "native"


def test_an_isa_that_the_cpu_lacks_is_refused():
    with pytest.raises(ConfigError, match="runs only"):
        NativeBackend(1, "avx2" if "neon" in ISAS else "neon")


def test_a_build_for_another_cpu_says_what_it_lacks(caplog, monkeypatch):
    assert set(ISAS) <= set(_core.runnable_isas())
    monkeypatch.setattr(_core, "runnable_isas", lambda: ["wider", *ISAS])
    NativeBackend(1).close()
    assert "lacks the wider kernels, and is slow" in caplog.text
    NativeBackend(1, "wider").close()
    assert f"--isa wider is not in this build, so {ISAS[0]} is used" in caplog.text


def test_start_up_warns_of_unused_instructions(caplog, monkeypatch):
    monkeypatch.setattr(_core, "unused_features", list)
    NativeBackend(1).close()
    assert not caplog.text or "only --dtype bfloat16 uses" in caplog.text
    NativeBackend(1, "portable").close()
    assert f"--isa portable leaves this CPU's faster {ISAS[0]} kernels unused" in caplog.text
    monkeypatch.setattr(_core, "unused_features", lambda: ["AMX"])
    NativeBackend(1).close()
    assert "This CPU has AMX" in caplog.text
