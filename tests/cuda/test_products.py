"""Quantised weights, adapters and experts on the GPU, against the eager back end's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from tests.cuda.quantized import FORMS, exact, weights_in
from tests.cuda.real_models import Mode
from tests.cuda.real_ops import Case, product
from tests.cuda.support import (
    ON_GPU,
    assert_close,
    assert_matches_eager,
    cuda_backend,
    given,
    make_cache,
    matrix,
    normal,
)
from tests.models.harness import Chunk, LoadedModel, make_batch
from tests.null_gpu import QWEN3_30B_A3B, null_gpu, save_hollow
from truestep.backends.cuda import weights
from truestep.backends.cuda.adapters import FIRST_SLOTS, CudaAdapters
from truestep.backends.cuda.kernels import linear
from truestep.backends.eager.backend import EagerBackend
from truestep.backends.protocol import Clamp, Experts, LowRank
from truestep.errors import CheckpointError

BOTH_TYPES = ["float32", "bfloat16", *(["float16"] if ON_GPU else [])]  # float32 decodes as float16 does


def low_rank(outputs, inputs, rank):
    return LowRank(normal(rank, inputs, scale=0.2), normal(outputs, rank, scale=0.2))


@pytest.mark.parametrize("dtype", BOTH_TYPES)
@pytest.mark.parametrize("form", FORMS)
def test_a_quantised_table_and_a_stack_of_formats(form, dtype):
    inputs = 160 if form in ("small zero points", "mxfp4", "nvfp4") else 150

    def build(backend):
        table, bias = weights_in(form, backend, "table", 20, inputs), backend.vector(normal(25))
        stacked = backend.stack("stacked", [table, weights_in(None, backend, "dense", 5, inputs)])
        return backend.compile(lambda ops: ops.linear(ops.embed(table), stacked, bias), None, None)

    assert_matches_eager(build, [make_batch(Chunk([19, 0, 7]))], dtype)


def test_large_steps_widen_the_weights_once(monkeypatch):
    monkeypatch.setattr(linear, "linear", None)

    def build(backend):
        weight = weights_in("groups of 96", backend, "weight", 20, 150)
        return backend.compile(lambda ops: ops.linear(ops.inputs(150), weight), None, None)

    x = normal(weights.PACKED_ROWS + 1, 150)
    assert_matches_eager(build, [given(x, Chunk([0] * len(x)))])


def test_fp8_by_row_goes_to_scaled_mm(monkeypatch):
    if ON_GPU and not weights.has_fp8(torch.device("cuda")):
        pytest.skip("needs a GPU with FP8")
    rows, scaled_mm = [], torch._scaled_mm
    monkeypatch.setattr(weights, "PACKED_ROWS", 17)
    monkeypatch.setattr(torch, "_scaled_mm", lambda x, *a, **k: rows.append(len(x)) or scaled_mm(x, *a, **k))
    case = Case(product, Mode(form="fp8 by row"), (0, False))
    for got, expected in zip(case.run(case.mode.backend()), case.run(EagerBackend(1)), strict=True):
        assert_close(got.hidden, expected.hidden, "bfloat16")
    assert rows == [17, 18]


def test_split_inputs_give_the_same_bits_in_one_program_as_in_several(monkeypatch):
    monkeypatch.setattr(linear, "PROGRAMS_PER_SPLIT", 1)  # so that four tiles of rows are too many to split
    monkeypatch.setattr(linear, "FEWEST_STEPS", 1)
    backend, x = cuda_backend("float32", batch_invariant=True), normal(97, 384)
    weight = weights_in("int4", backend, "weight", 16, 384)
    program = backend.compile(lambda ops: ops.linear(ops.inputs(384), weight), None, None)
    few, many = (program.run(given(x[:rows], Chunk([0] * rows))).hidden for rows in (2, 97))
    assert_array_equal(few, many[:2])
    assert_close(many, x @ FORMS["int4"](16, 384, 0).dequantize(384).T, "float32")


@pytest.mark.parametrize(
    ("form", "file_bits"),
    [("small zero points", 4 + 20 / 32), ("awq", 4 + 20 / 128), ("mxfp4", 4.25), ("nvfp4", 4.5)],
)
def test_four_bit_weights_keep_their_size(form, file_bits):
    (part,) = weights_in(form, cuda_backend(), "weight", 8, 1024).parts
    assert sum(each.nbytes for each in part.tensors.values()) <= 1.1 * 8 * 1024 * file_bits / 8


@pytest.mark.parametrize("fixed", [False, True])
def test_given_embeddings_positions_and_a_mix_of_adapters(fixed):
    def build(backend):
        table, weight = matrix(backend, "table", 9, 20), matrix(backend, "weight", 20, 20)
        for slot, rank in enumerate([3, 37, 2]):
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


def test_an_adapter_leaves_the_others_and_the_graphs_alone_until_the_table_grows():
    backend, x = cuda_backend("float16"), exact(3, 20)
    adapters, changes = CudaAdapters(torch.float16, backend.device), {0: low_rank(8, 20, 2)}
    adapters.set(0, {"w": changes[0]})
    version, first = adapters.version, adapters._weights[0]

    changes[1] = low_rank(8, 20, 70)
    for change in ({"w": changes[0]}, {}, {"w": changes[1]}):
        adapters.set(1, change)
    with pytest.raises(CheckpointError, match="change to other is not finite"):
        adapters.set(1, {"other": LowRank(normal(1, 4), normal(4, 1, scale=1e9))})
    assert adapters.version == version
    assert adapters._weights[0] is first
    experts = adapters.of_experts(["other", "w"])
    with adapters.rehearsing():  # as when new weights warm up, while the old ones' graphs still run
        assert adapters.of_experts(["unchanged"]) is not None
    assert adapters.of_experts(["other", "w"]) is experts
    assert adapters.of_experts(["unchanged"]) is None

    changes[FIRST_SLOTS] = low_rank(8, 20, 5)
    adapters.set(FIRST_SLOTS, {"other": changes[0], "w": changes[FIRST_SLOTS]})
    assert adapters.version == version + 1
    y, slots = torch.zeros(3, 8, device=backend.device), torch.tensor(list(changes), dtype=torch.int32)
    adapters.apply("w", torch.tensor(x).half().to(backend.device), slots.to(backend.device), y)
    expected = [row @ change.down.T @ change.up.T for row, change in zip(x, changes.values(), strict=True)]
    assert_close(y.cpu().numpy(), np.array(expected), "float16")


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


def mixture(backend, count, form=None):
    return Experts(
        gate_up=[weights_in(form, backend, f"in{index}", 64, 32, index) for index in range(count)],
        down=[weights_in(form, backend, f"out{index}", 32, 32, index) for index in range(count)],
        activation="silu",
    )


def test_experts_of_mixed_formats_and_adapters_route_anew_in_each_replay():
    def build(backend):
        def gate_up(index):
            halves = [weights_in(form, backend, form, 32, 32, index) for form in ("groups of 96", "int8")]
            return backend.stack(f"in{index}", halves)

        experts = mixture(backend, 3)
        experts = replace(experts, gate_up=[gate_up(0), experts.gate_up[1], gate_up(2)])
        backend.set_adapter(0, {"in1": low_rank(64, 32, 2), "in2": low_rank(64, 32, 3)})
        backend.set_adapter(1, {"in1": low_rank(64, 32, 4), "out0": low_rank(32, 32, 2)})
        table, router = matrix(backend, "table", 99, 32), matrix(backend, "router", 3, 32)

        def forward(ops):
            x = ops.scale(ops.embed(table), 6)
            return ops.experts(x, *ops.route(ops.linear(x, router), 2, True), experts, x)

        program = backend.compile(forward, None, make_cache(backend, []))
        program.warm_up(4, adapters=True)
        return program

    batches = [make_batch(Chunk([n, n + 1], adapter=0), Chunk([7], 0, 1, 1)) for n in (0, 50)]
    assert assert_matches_eager(build, batches, cudagraph_capture_sizes=[4])[1].graphed


@pytest.mark.parametrize(("form", "rows", "dtype"), [(None, 17, "bfloat16"), ("nvfp4", 2, "float32")])
def test_clamped_experts_with_biases_are_gated_in_the_product(form, rows, dtype):
    """Every row chooses the last expert, which may then need two tiles."""

    def build(backend):
        ins, outs = ([backend.vector(normal(n, seed=seed)) for seed in range(3)] for n in (64, 32))
        experts = replace(
            mixture(backend, 3, form), gate_up_biases=ins, down_biases=outs, clamp=Clamp(1.5, 1.7)
        )

        def forward(ops):
            x, logits = ops.split(ops.inputs(35), [32, 3])
            return ops.experts(x, *ops.route(logits, 2, False), experts)

        return backend.compile(forward, None, None)

    x = exact(rows, 35)
    x[:, -1] = 2
    assert_matches_eager(build, [given(x, Chunk([0] * rows))], dtype)


@pytest.mark.parametrize(("groups", "top_groups", "renormalize"), [(1, 1, False), (4, 2, True)])
def test_a_sigmoid_router_chooses_within_the_best_groups(groups, top_groups, renormalize):
    def build(backend):
        bias, numbers = backend.vector(normal(12, scale=0.3).round(1)), backend.vector(np.arange(12))

        def forward(ops):
            chosen, shares = ops.sigmoid_route(ops.inputs(12), bias, 3, groups, top_groups, renormalize)
            return ops.concat(ops.gather(numbers, chosen), shares)

        return backend.compile(forward, None, None)

    x = normal(4, 12)
    x[0] = 0  # ties go to the first
    assert_matches_eager(build, [given(x, Chunk([0] * 4))])


def test_a_matrix_for_each_head():
    def build(backend):
        heads = [matrix(backend, f"head{index}", 5, 7, index) for index in range(3)]
        return backend.compile(lambda ops: ops.linear_by_head(ops.inputs(21), heads), None, None)

    assert_matches_eager(build, [given(normal(2, 21), Chunk([0] * 2))])


def test_a_layers_experts_share_one_tensor_as_soon_as_they_are_loaded(tmp_path):
    save_hollow(tmp_path, QWEN3_30B_A3B, num_hidden_layers=1, num_experts=8)
    with null_gpu(tracked=False):
        experts = LoadedModel(cuda_backend("bfloat16"), tmp_path).decoder.layers[0].mlp.experts
    for matrices in (experts.gate_up, experts.down):
        assert len(matrices) == 8
        assert len({x.parts[0].values.untyped_storage().data_ptr() for x in matrices}) == 1
