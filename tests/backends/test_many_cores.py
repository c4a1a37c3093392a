"""What many threads would do, counted from the real task lists. `pytest -s` prints the counts."""

import os
from contextlib import closing

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.backends.native_harness import assert_same_bits, feed, matrix, normal
from tests.models.harness import Chunk, LoadedModel, open_cache, random_ids
from tests.support.models import save_tiny_llama
from truestep.backends.cache import Attention, group_layers
from truestep.backends.formats import BLOCK_FORMATS, Blocks
from truestep.backends.native.backend import NativeBackend
from truestep.backends.protocol import Rope
from truestep.models.blocks import GatedMlp, Linear, RmsNorm, SelfAttention
from truestep.models.decoder import Layer

WIDTH, INNER = 4096, 14336  # as in Llama-3-8B
SPEC = Attention(heads=32, kv_heads=8, head_dim=128, scale=128**-0.5, layer=0)
CPUS = sorted(os.sched_getaffinity(0))


class ZeroWeights:
    """In bfloat16, or with Q4_K_M's mix of formats."""

    def __init__(self, backend, quantized):
        self.backend, self.quantized = backend, quantized

    def matrix(self, modules, inputs):
        outputs = sum(modules.values())
        if not self.quantized:
            rows = [np.zeros((64, inputs), bfloat16)] * (outputs // 64)
            return self.backend.matrix("", (outputs, inputs), np.dtype(bfloat16), rows)
        wide = sum(count for name, count in modules.items() if name.endswith(("v_proj", "down_proj")))
        parts = []
        for entry, count in [(BLOCK_FORMATS["Q4_K"], outputs - wide), (BLOCK_FORMATS["Q6_K"], wide)]:
            rows = [Blocks(entry, np.zeros((64, inputs // 256 * entry.bytes), np.uint8))] * (count // 64)
            parts += [self.backend.quantized_matrix("", (count, inputs), rows)] if count else []
        return self.backend.stack("", parts)


def one_layer(backend, quantized):
    weights, norm = ZeroWeights(backend, quantized), RmsNorm(backend.vector(np.ones(WIDTH)), 1e-5)
    rope = Rope(frequencies=np.ones(64, np.float32), axes=np.zeros(64, np.int32))
    attention = SelfAttention(
        spec=SPEC,
        qkv=Linear.load(weights, "", {"q_proj": WIDTH, "k_proj": 1024, "v_proj": 1024}, WIDTH, False),
        output=Linear.load(weights, "", {"o_proj": WIDTH}, WIDTH, False),
    )
    mlp = GatedMlp(weights, "", WIDTH, INNER, "silu")
    layer = Layer(attention_norm=norm, attention=attention, rope=rope, mlp_norm=norm, mlp=mlp)
    cache = open_cache(backend, group_layers([SPEC]), "float16")
    return backend.compile(
        lambda ops: layer(ops, ops.inputs(WIDTH), ops.rope_angles(rope), False), None, cache
    )


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("threads", [16, 64])
def test_a_layer_of_llama_3_8b(threads, quantized):
    with closing(NativeBackend(threads)) as backend:
        program, machine = one_layer(backend, quantized), backend.machine
        for rows, position in [(512, 0), (1, 40), (1, 1400)]:
            machine.census, before = [], machine.joins
            program.run(feed(np.ones((rows, WIDTH), np.float32), Chunk([0] * rows, position)))
            products, joins = machine.census, machine.joins - before
            weights = sum(product.weight_bytes for product in products)
            reads = sum(product.weights_read for product in products) / weights
            inputs = sum(product.inputs_read for product in products) / weights
            tasks = min(product.tasks for product in products) / threads
            print(
                f"\n{rows} rows at {position}: {joins=} {tasks=} weight {reads=:.2f}, {inputs=:.1f}", end=""
            )
            assert len(products) == 4 and tasks >= 4
            assert reads < 3 if rows > 1 else (reads == 1 and joins <= 6)


@pytest.mark.parametrize(
    "domains",
    [
        [(64, 0, [])],
        [
            (20, node, [CPUS[node % len(CPUS)]]) for node in (1, 0, 1)
        ],  # where node 1 is missing, no page moves
    ],
    ids=["flat", "pinned on two nodes"],
)
def test_far_more_threads_than_cores_give_the_same_bits(tmp_path, backend, domains):
    folder, ids = save_tiny_llama(tmp_path, vocab_size=9000, intermediate_size=96), random_ids(303)
    steps = [Chunk(ids[:300]), *(Chunk([ids[at]], at) for at in range(300, 303))]
    expected = LoadedModel(backend, folder)
    with closing(NativeBackend(sum(count for count, _, _ in domains), domains=domains)) as crowded:
        model = LoadedModel(crowded, folder)
        for step in steps:
            assert_same_bits(model.logprobs(step), expected.logprobs(step))
    assert sorted(os.sched_getaffinity(0)) == CPUS


def test_the_caller_finishes_the_tasks_of_a_node_whose_workers_are_gone():
    x, weight = normal(3, 40), normal(500, 40)
    backend = NativeBackend(4, domains=[(2, 0, []), (2, 1, [])])
    program = backend.compile(lambda ops: ops.linear(ops.inputs(40), matrix(backend, weight)), None, None)
    together = program.run(feed(x)).hidden
    backend.close()
    assert_same_bits(program.run(feed(x)).hidden, together)


def test_workers_stay_on_their_domain():
    before = set(os.listdir("/proc/self/task"))  # noqa: PTH208
    with closing(NativeBackend(3, domains=[(1, 0, CPUS[:1]), (2, 0, CPUS[-1:])])):
        workers = set(os.listdir("/proc/self/task")) - before  # noqa: PTH208
        assert [os.sched_getaffinity(int(worker)) for worker in workers] == [{CPUS[-1]}] * 2
