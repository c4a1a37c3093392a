"""The native kernels for quantised weights, against numpy and the gguf package's dequantiser."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.backends.native_harness import apply, assert_same_bits, feed, matrix, normal, on_every_machine
from tests.checkpoints.gguf_files import encode
from tests.models.harness import VOCAB, Chunk, make_batch
from tests.support.rounding import rounded_to_bytes
from truestep.backends.formats import BLOCK_FORMATS, Blocks, nvfp4_blocks
from truestep.backends.protocol import Head
from truestep.backends.quantized import Quantized
from truestep.errors import CheckpointError

BYTE_CODES = {"Q8_0", "IQ4_NL", "IQ4_XS"}


def awkward_inputs(rows, inputs):
    """The first few give the largest products, on which sums in 16 bits could overflow."""
    x = normal(rows, inputs)
    x[0], x[1] = 3, -3
    x[2] = np.resize([31.51, 31.51, -31.51, -31.51, 31.51, 32.37, -31.51, -32.37], inputs) / 32
    x[3] = np.resize([2, 2, -2, -2], inputs)
    return x


def random_codes(bits, outputs, inputs, group=32, fancy=False):
    rng, groups, limit = np.random.default_rng(bits + group), -(-inputs // group), 2 ** (bits - 1)
    codes = rng.integers(-limit, limit, (outputs, groups * group), np.int8)
    codes[0], codes[1] = -limit, limit - 1
    return Quantized(
        bits=bits,
        group=group,
        codes=codes,
        scales=(normal(outputs, groups) / limit).astype(np.float32 if fancy else np.float16),
        offsets=normal(outputs, groups, seed=1) if fancy else None,
        order=rng.permutation(inputs).astype(np.int32) if fancy else None,
        input_scales=2.0 ** rng.integers(-1, 2, inputs).astype(np.float32) if fancy else None,
    )


def multiply_everywhere(weight, values, x, counts):
    """Also checks the weights as a table, that rows do not affect each other, and that NaN gets through."""
    outputs, inputs = values.shape

    def compute(backend):
        packed = backend.quantized_matrix("matrix", values.shape, [weight[:7], weight[7:40], weight[40:]])
        table = backend.compile(lambda ops: ops.embed(packed), None, None)
        assert_array_equal(table.run(make_batch(Chunk(list(range(outputs))))).hidden, values)
        program = backend.compile(lambda ops: ops.linear(ops.inputs(inputs), packed), None, None)
        whole = program.run(feed(x)).hidden
        for count in counts:
            assert_same_bits(program.run(feed(x[-count:])).hidden, whole[-count:])
        for bad in (np.nan, np.inf, -np.inf):
            spoilt = program.run(feed(np.where(np.arange(inputs) == 70, bad, x[:1]))).hidden
            assert not np.isfinite(spoilt).any()
        return whole

    return on_every_machine(compute)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("group", "fancy"), [(32, False), (16, False), (16, True), (64, True)])
def test_groups_at_every_row_count(bits, group, fancy):
    weight, x = random_codes(bits, 83, 75, group, fancy), awkward_inputs(70, 75)
    values = weight.dequantize(75)
    order, factors = (weight.order, weight.input_scales) if fancy else (np.arange(75), 1)
    expected = (
        rounded_to_bytes((x * factors)[:, order], min(group, 32), bits == 8) @ (values / factors)[:, order].T
    )
    assert_allclose(multiply_everywhere(weight, values, x, range(1, 70)), expected, atol=4e-4)


def test_a_group_may_straddle_the_chunks_of_a_long_product():
    weight, x = random_codes(8, 45, 2100, group=96), awkward_inputs(130, 2100)
    values = weight.dequantize(2100)
    got = multiply_everywhere(weight, values, x, [1, 50])
    assert_allclose(got, rounded_to_bytes(x, 32, True) @ values.T, atol=0.03)  # a tie may round either way


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_block_formats(name):
    entry, x = BLOCK_FORMATS[name], awkward_inputs(50, 512)
    data = encode(normal(45, 512) / 20, name).copy()
    for row, extreme in enumerate([0, 0xFF, 0x80, 0x7F]):
        blocks = data[row].reshape(-1, entry.bytes)
        scales = [at + i for at, size in entry.narrow_fields.items() for i in range(size)]
        blocks[:, np.setdiff1d(np.arange(entry.bytes), scales)] = extreme
    weight, values = Blocks(entry, data), gguf.dequantize(data, gguf.GGMLQuantizationType[name])
    assert_allclose(weight.dequantize(512), values, atol=1e-7)
    expected = rounded_to_bytes(x, weight.widen().group, name in BYTE_CODES) @ values.T
    assert_allclose(multiply_everywhere(weight, values, x, [1, 2, 5]), expected, atol=1e-4)


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_blocks_keep_their_size(backend, name):
    data = encode(normal(48, 256), name)
    packed = backend.quantized_matrix("matrix", (48, 256), [Blocks(BLOCK_FORMATS[name], data)])
    assert sum(array.nbytes for array in backend.export_matrix(packed)[1]) == data.nbytes
    with pytest.raises(CheckpointError, match="do not fit its 512 inputs"):
        backend.quantized_matrix("matrix", (48, 512), [Blocks(BLOCK_FORMATS[name], data)])


@pytest.mark.parametrize(("inputs", "group"), [(75, 96), (2100, 128)])
def test_fp8_is_float32_arithmetic_on_its_values(inputs, group):
    rng, groups = np.random.default_rng(0), -(-inputs // group)
    codes = rng.integers(0, 256, (83, groups * group), np.uint8)
    codes[codes & 127 == 127] = 0  # NaN
    scales, x = normal(83, groups) / 448, normal(70, inputs)
    weight = Quantized(bits=8, group=group, codes=codes.view(np.int8), scales=scales, e4m3=True)
    values = (codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales.repeat(group, 1))[:, :inputs]
    assert_array_equal(weight.dequantize(inputs), values)
    assert_allclose(multiply_everywhere(weight, values, x, [1, 2, 13]), x @ values.T, atol=2e-4)


def test_nvfp4_with_a_last_block_that_is_not_full():
    rng, x = np.random.default_rng(0), awkward_inputs(50, 320)
    data = rng.integers(0, 256, (45, 5, 36), np.uint8)
    data[..., :4] %= 127
    values = gguf.dequantize(data.reshape(45, -1), gguf.GGMLQuantizationType.NVFP4) * np.float32(2**-11)
    weight = nvfp4_blocks(data[..., 4:].reshape(45, 20, 8), data[..., :4].reshape(45, 20), 2**-11)
    assert_array_equal(weight.dequantize(320), values)
    expected = rounded_to_bytes(x, 16, False) @ values.T
    assert_allclose(multiply_everywhere(weight, values, x, [1, 2, 5]), expected, atol=1e-4)


def test_stacked_formats_equal_their_parts(backend):
    x, bias = normal(9, 40), normal(71)
    parts = [
        backend.quantized_matrix("a", (21, 40), [random_codes(4, 21, 40)]),
        matrix(backend, normal(45, 40)),
        backend.quantized_matrix("c", (5, 40), [random_codes(8, 5, 40)]),
    ]
    apart = np.hstack(
        [apply(backend, x, lambda ops, rows, part=part: ops.linear(rows, part)) for part in parts]
    )
    stacked, shift = backend.stack("all", parts), backend.vector(bias)
    assert_same_bits(apply(backend, x, lambda ops, rows: ops.linear(rows, stacked, shift)), apart + bias)


@pytest.mark.parametrize("name", ["int8", "Q8_0"])
def test_an_eight_bit_head_rounds_its_inputs_by_sixteen(name):
    weight, x = random_codes(8, VOCAB, 64), normal(5, 64)
    if name == "Q8_0":
        weight = Blocks(BLOCK_FORMATS[name], encode(normal(VOCAB, 64), name))

    def compute(backend):
        head = Head(backend.quantized_matrix("head", (VOCAB, 64), [weight]))
        return backend.compile(lambda ops: ops.inputs(64), head, None).run(feed(x)).scores.candidate_logprobs

    logits = rounded_to_bytes(x, 16, True) @ weight.dequantize(64).T
    assert_allclose(
        on_every_machine(compute), logits - np.logaddexp.reduce(logits, axis=1)[:, None], atol=1e-4
    )


def test_a_long_product_is_cut_between_blocks():
    entry, x = BLOCK_FORMATS["Q6_K"], awkward_inputs(6, 2816)
    data = encode(normal(45, 2816) / 20, "Q6_K")
    values = gguf.dequantize(data, gguf.GGMLQuantizationType.Q6_K)
    got = multiply_everywhere(Blocks(entry, data), values, x, [1])
    assert_allclose(got, rounded_to_bytes(x, 16, False) @ values.T, atol=0.03)
