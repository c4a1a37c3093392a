"""Finding a GPU, choosing types and graph sizes, and sizing the cache."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.cuda.support import cuda_backend, matrix
from tests.models.harness import Chunk, make_batch
from truestep import Engine
from truestep.backends.cuda.backend import CudaBackend
from truestep.backends.cuda.device import Gpu
from truestep.backends.cuda.inputs import UNPADDED, describe, empty_batch, graph_shapes, smallest_shape
from truestep.backends.cuda.program import CudaProgram
from truestep.checkpoints.checkpoint import Checkpoint, with_types
from truestep.config import EngineConfig
from truestep.errors import ConfigError
from truestep.version import source_hash

GIB = 1 << 30


@pytest.mark.parametrize(
    ("count", "index", "message"),
    [
        (0, 0, "cannot use a GPU"),
        (2, 2, "the last GPU is cuda:1"),
        (1, 0, r"Tesla T4\) has compute capability 7.5"),
    ],
)
def test_a_missing_or_old_gpu_is_named(monkeypatch, count, index, message):
    turing = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: turing)
    with pytest.raises(ConfigError, match=message):
        Gpu(index)


@pytest.mark.slow
def test_a_server_and_these_tests_can_be_imported_without_the_native_module():
    """`benchmarks/gpu.py` runs from a checkout that may never have been built."""
    here = Path(__file__).parent
    modules = ", ".join(
        ["truestep.tools.cli.servers", *(f"tests.cuda.{x.stem}" for x in here.glob("test_*"))]
    )
    code = f"import sys; sys.modules['truestep.backends.native'] = None; import {modules}"
    assert subprocess.run([sys.executable, "-c", code], cwd=here.parents[1]).returncode == 0


def test_float32_is_not_swapped_for_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        with pytest.raises(ConfigError, match="TF32"):
            cuda_backend("float32")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("settings", "types"),
    [
        ({"device": "cuda"}, ("float32", "float32")),  # as it is stored
        ({"device": "cuda", "dtype": "bfloat16"}, ("bfloat16", "bfloat16")),
        ({"device": "cuda", "kv_cache_dtype": "float16"}, ("float32", "float16")),
        ({"device": "cpu"}, ("float32", "float16")),
    ],
)
def test_what_auto_means(llama, settings, types):
    config = with_types(EngineConfig(model="", **settings), Checkpoint.open(str(llama)))
    assert (config.dtype, config.kv_cache_dtype) == types


def test_graphs_reach_the_largest_step_of_up_to_1024_rows():
    def shapes(**settings):
        return graph_shapes(EngineConfig(model="", device="cuda", **settings))

    assert [x.rows for x in shapes() if not x.long_tiles] == [1, 2, 4, 8, 16, 24, 32, 48, 64]
    assert [x.rows for x in shapes() if x.long_tiles][::4] == [48, 160, 320, 640]
    assert shapes()[-1].rows == 1024 and shapes(max_num_batched_tokens=3)[-1].rows == 4
    assert max(x.rows for x in shapes(speculate="ngram", num_speculative_tokens=2) if not x.long_tiles) == 192
    assert shapes(enforce_eager=True) == shapes(attention_backend="sdpa") == []


@pytest.mark.parametrize("invariant", [False, True])
def test_every_batch_that_a_shape_takes_has_the_same_layout(invariant):
    rng = np.random.default_rng(0)
    shapes = graph_shapes(EngineConfig(model="", device="cuda", max_num_seqs=12, batch_invariant=invariant))
    for _ in range(300):
        lengths = rng.choice([1, 1, 5, 17, 32, 33, 65, 81], rng.integers(1, 13))
        batch = make_batch(*(Chunk([0] * length) for length in lengths), readout_rows=lengths.cumsum() - 1)
        shape = smallest_shape(shapes, batch)
        assert shape != UNPADDED
        real, padding = (describe(each, None, invariant, shape) for each in (batch, empty_batch(None)))
        assert {name for name in real if real[name].shape != padding[name].shape} == {"blocks"}


@pytest.fixture
def memory(monkeypatch):
    """A GPU with 1 GiB free, of which the weights take a quarter, and the largest step an eighth."""
    taken = {}

    def taking(share, method):
        return lambda *arguments: taken.setdefault(method, share(*arguments)) and method(*arguments)

    def step(program, batch):
        assert len(batch.token_ids) == len(batch.readouts) == 6 or taken.get(launch)
        return 1 / 8

    launch = CudaProgram.launch
    monkeypatch.setattr(CudaBackend, "matrix", taking(lambda *_: 1 / 4, CudaBackend.matrix))
    monkeypatch.setattr(CudaProgram, "launch", taking(step, launch))
    monkeypatch.setattr(CudaBackend, "free_device_memory", lambda _: int(GIB * (1 - sum(taken.values()))))


@pytest.mark.parametrize(("updates", "share"), [(False, 0.376), (True, 0.626), (True, 0.624)])
def test_a_trial_step_sizes_the_cache(memory, llama, updates, share):
    settings = {"max_num_batched_tokens": 6, "enforce_eager": True, "enable_prefix_caching": False}
    settings |= {"device": "cuda", "enable_updates": updates, "max_memory_utilization": share}
    if share == 0.624:
        with pytest.raises(ConfigError, match=r"twice, to allow updates\) and a step .* need 640 MiB"):
            Engine(llama, **settings)
        return
    with Engine(llama, **settings) as engine:
        assert engine._served.loader.cache_bytes == pytest.approx(GIB / 1000, rel=0.01)


def test_weights_that_do_not_fit_are_named(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("truestep.backends.cuda.weights.dense", full)
    with pytest.raises(ConfigError, match="no memory left for lm_head: see --quantization"):
        matrix(cuda_backend(), "lm_head", 1, 1)


def test_a_pending_token_must_name_a_readout():
    program = cuda_backend().compile(lambda ops: ops.inputs(1), None, None)
    with pytest.raises(ValueError, match="awaits readout 0"):
        program.launch(make_batch(Chunk([-1])))


def test_a_gpu_may_use_more_of_its_memory_than_a_host():
    shares = [EngineConfig(model="", device=device).max_memory_utilization for device in ("cpu", "cuda")]
    assert shares == [0.8, 0.9]


def test_only_batch_invariance_names_the_arithmetic():
    with closing(cuda_backend(batch_invariant=True)) as fixed, closing(cuda_backend()) as free:
        assert (
            source_hash("backends/cuda", "backends/eager") in fixed.arithmetic
            and "float32" in fixed.arithmetic
        )
        assert free.arithmetic is None
