"""What the host asks of a GPU, counted on the null GPU with models of a real width."""

import asyncio
import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

from benchmarks.gpu_host_time import step_counts, under_arrivals
from tests.cuda.support import save_adapter
from tests.engine.helpers import metric
from tests.null_gpu import LLAMA_3_8B, QWEN3_30B_A3B, null_gpu, save_hollow
from tests.support import families
from tests.support.gemma import save_gemma
from tests.support.server import serving
from tests.support.vision import random_image
from truestep import Engine
from truestep.backends.cuda.backend import CudaBackend

GIB = 1 << 30
SMALL = {
    "device": "cuda",
    "kv_cache_tokens": 256,
    "max_num_batched_tokens": 8,
    "cudagraph_capture_sizes": [8],
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_hollow(tmp_path_factory.mktemp("wide"), LLAMA_3_8B, num_hidden_layers=2)


@pytest.fixture
def narrow(tmp_path):
    sizes = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8}
    return save_hollow(tmp_path, LLAMA_3_8B | sizes, num_hidden_layers=1, head_dim=16)


def test_steps_replay_graphs_while_requests_arrive_over_http(narrow):
    """Which steps have a graph does not depend on the model's size."""
    with null_gpu(tracked=False) as gpu, serving(narrow, device="cuda", kv_cache_tokens=32768) as server:
        ready, port = (len(gpu.compiles), len(gpu.graphs)), int(server.url.rpartition(":")[2])
        _, counts = asyncio.run(under_arrivals(port, 64, 128, 128, 1, lambda: step_counts(port)))
        assert (len(gpu.compiles), len(gpu.graphs)) == ready
    assert counts["graph"] >= 0.95 * (counts["graph"] + counts.get("eager", 0)) > 128


def test_a_step_wakes_the_servers_loop_once_and_runs_none_of_its_code(narrow, monkeypatch):
    modules, wakes = set(), []
    with null_gpu(tracked=False, step_seconds=0.002), serving(narrow, **SMALL) as server:
        core, loop, port = server.engine.core, server.server._loop, int(server.url.rpartition(":")[2])
        wake = loop.call_soon_threadsafe
        monkeypatch.setattr(loop, "call_soon_threadsafe", lambda *x: wakes.append(x) or wake(*x))
        core.post(lambda: sys.setprofile(lambda at, *_: modules.add(at.f_globals.get("__name__", ""))))
        asyncio.run(under_arrivals(port, 8, 1, 16, 1, list))
        core.between_steps(lambda: sys.setprofile(None)).result()
        woken = sum(getattr(function, "__module__", "") == "truestep.core.output" for function, *_ in wakes)
        assert 0 < woken <= step_counts(port)["graph"] + 24  # a call that ends may wake it once more
    assert "truestep.core.output" in modules
    assert not [x for x in modules if x.startswith(("truestep.server", "uvicorn", "starlette", "pydantic"))]


def save_wide_adapter(folder):
    down, up = np.zeros((8, 4096), np.float32), np.zeros((4096, 8), np.float32)
    name = "base_model.model.model.layers.0.self_attn.o_proj"
    save_file(
        {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}, folder / "adapter_model.safetensors"
    )
    config = '{"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["layers.0.self_attn.o_proj"]}'
    (folder / "adapter_config.json").write_text(config)
    return folder


def assorted_requests(engine, **shared):
    def prompt(length, first=3):
        return [3 + (first + index) % 290 for index in range(length)]

    for length in (1, 17, 100, 600, 1100, 4001):
        engine.generate(prompt(length, length), max_tokens=2, **shared)
    engine.generate([prompt(30, first) for first in range(40)], max_tokens=3, **shared)
    engine.generate(prompt(300, 7), max_tokens=1, prompt_logprobs=3, **shared)
    for options in ({"top_k": 5}, {"top_p": 0.9, "logprobs": 15}, {"presence_penalty": 1}, {"min_p": 0.1}):
        engine.generate(prompt(5), n=3, max_tokens=2, **options, **shared)
    engine.generate(prompt(5), max_tokens=2, allowed_token_ids=[1, 9], logprob_token_ids=[4], **shared)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (LLAMA_3_8B, {}),
        pytest.param(LLAMA_3_8B, {"batch_invariant": True}, marks=pytest.mark.slow),
        pytest.param(LLAMA_3_8B, {"enforce_eager": True}, marks=pytest.mark.slow),
        pytest.param(LLAMA_3_8B | {"vocab_size": 2048}, {"quantization": "int4"}, marks=pytest.mark.slow),
        pytest.param(QWEN3_30B_A3B, {}, marks=pytest.mark.slow),
    ],
)
def test_nothing_compiles_or_is_captured_for_a_request(tmp_path, config, settings):
    model = save_hollow(tmp_path / "model", config, num_hidden_layers=2)
    with null_gpu() as gpu, Engine(model, device="cuda", kv_cache_tokens=8192, **settings) as engine:
        compiled, captured = len(gpu.compiles), len(gpu.graphs)
        assorted_requests(engine)
        assert len(gpu.graphs) == captured
        if config["model_type"] == "llama":
            engine.load_adapter("a", save_wide_adapter(tmp_path))
            assorted_requests(engine, adapter="a")
        assert gpu.compiles[compiled:] == [] and "truestep-engine" not in gpu.capturing_threads


def test_updates_and_adapters_have_their_graphs_when_they_return(llama, tmp_path):
    with null_gpu() as gpu, Engine(llama, enable_updates=True, **SMALL) as engine:
        for change in (
            lambda: engine.load_adapter("a", save_adapter(tmp_path / "a", 1)),
            lambda: engine.update_weights(llama),
        ):
            before = len(gpu.graphs)
            change()
            captured = len(gpu.graphs)
            for adapter in (None, "a"):
                engine.generate([5, 6], max_tokens=3, adapter=adapter)
            assert len(gpu.graphs) == captured > before
        engine.load_adapter("b", save_adapter(tmp_path / "b", 2))  # it changes the same matrices
        engine.generate([5, 6], max_tokens=3, adapter="b")
        assert len(gpu.graphs) == captured and metric(engine, "steps_total", mode="eager") == 0
        assert "truestep-engine" not in gpu.capturing_threads


@pytest.mark.slow
def test_streams_go_on_while_an_adapters_graphs_are_captured(llama, tmp_path, monkeypatch):
    with null_gpu(checks_order=True) as gpu, Engine(llama, **SMALL) as engine, ThreadPoolExecutor() as other:
        replies, capture = [], gpu.CUDAGraph

        def capture_after_a_reply():
            replies.append(other.submit(engine.generate, [5], max_tokens=2, adapter="a").result(60))
            return capture()

        monkeypatch.setattr(gpu, "CUDAGraph", capture_after_a_reply)
        engine.load_adapter("a", save_adapter(tmp_path / "a", 1))
        assert replies and gpu.races == []


def test_after_a_failed_capture_steps_run_op_by_op(llama, caplog):
    with null_gpu() as gpu, Engine(llama, enable_updates=True, **SMALL) as engine:
        gpu.spoils_captures = True
        with caplog.at_level(logging.WARNING):
            engine.update_weights(llama)
        assert "Steps of up to 8 rows run without CUDA graphs: CUDA error" in caplog.text
        replays = gpu.replays
        assert engine.generate([5], max_tokens=3).token_ids == [1, 1, 1] and gpu.replays == replays
        gpu.spoils_captures = False  # the next capture takes a new pool, or the null GPU would object
        engine.update_weights(llama)
        assert engine.generate([5], max_tokens=3).token_ids == [1, 1, 1] and gpu.replays > replays


@pytest.mark.parametrize(
    "family",
    ["qwen2_5_vl", *(pytest.param(x, marks=pytest.mark.slow) for x in ("qwen3_vl", "gemma3", "gemma4 E"))],
)
def test_an_image_crosses_to_the_device_once_and_compiles_nothing(tmp_path, family):
    (save_gemma if "gemma" in family else families.save_family)(tmp_path, family)
    settings = {"kv_cache_tokens": 1024, "max_num_batched_tokens": 128, "cudagraph_capture_sizes": [1]}
    with null_gpu() as gpu, Engine(tmp_path, device="cuda", dtype="bfloat16", **settings) as engine:
        compiled = len(gpu.compiles)
        gpu.launches.clear()
        engine.chat(
            [{"role": "user", "content": [{"type": "image", "image": random_image(90, 60)}]}], max_tokens=1
        )
        steps = metric(engine, "steps_total", mode="eager") + metric(engine, "steps_total", mode="graph")
        assert gpu.launches.count("a download") == 1 + steps
        assert gpu.compiles[compiled:] == []


def test_another_process_that_loads_meanwhile_is_not_counted_as_our_need(wide, monkeypatch):
    # With prefix caching, the host's free memory could limit the cache too.
    settings = {"enforce_eager": True, "max_memory_utilization": 0.45, "enable_prefix_caching": False}

    def cache_bytes(taken):
        with null_gpu() as gpu, monkeypatch.context() as patch:
            vector = CudaBackend.vector
            patch.setattr(
                CudaBackend, "vector", lambda *x: setattr(gpu, "taken_by_others", taken) or vector(*x)
            )
            with Engine(wide, device="cuda", **settings) as engine:
                assert 0.44 < gpu.memory_reserved(0) / (80500 << 20) <= 0.451
                return engine._served.loader.cache_bytes

    assert cache_bytes(35 * GIB) == cache_bytes(0)


@pytest.mark.slow
def test_qwen3_30b_a3b_fits_an_80_gb_card_at_the_defaults(tmp_path):
    model = save_hollow(tmp_path, QWEN3_30B_A3B)
    with null_gpu() as gpu, Engine(model, device="cuda") as engine:
        engine.generate([5] * 5000, max_tokens=2, prompt_logprobs=20)
        assert engine._served.max_model_len == QWEN3_30B_A3B["max_position_embeddings"]
        assert engine._served.loader.cache_bytes > 11 * GIB
        assert gpu.memory_reserved(0) <= 0.905 * (80500 << 20)
