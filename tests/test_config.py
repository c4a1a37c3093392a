import pytest

from truestep import config
from truestep.config import EngineConfig
from truestep.errors import ConfigError


@pytest.fixture(params=[False, True], ids=["without a GPU", "with a GPU"])
def has_gpu(request, monkeypatch):
    monkeypatch.setattr(config, "gpu_is_usable", lambda: request.param)
    return request.param


def test_auto_takes_a_gpu_if_there_is_one(has_gpu):
    settled = EngineConfig(model="m")
    expected = ("cuda", (0,), 4096) if has_gpu else ("native", (), 512)
    assert (settled.backend, settled.gpus, settled.max_num_batched_tokens) == expected


@pytest.mark.parametrize(
    ("settings", "backend", "gpus"),
    [
        ({"device": "cpu", "dtype": "float32", "batch_invariant": True, "enforce_eager": True}, "native", ()),
        ({"isa": "portable"}, "native", ()),
        ({"backend": "eager"}, "eager", ()),
        ({"device": "cuda", "tensor_parallel_size": 2}, "cuda", (0, 1)),
        ({"device": "cuda:3,1", "tensor_parallel_size": 2}, "cuda", (3, 1)),
    ],
)
def test_settings_choose_the_back_end(has_gpu, settings, backend, gpus):
    settled = EngineConfig(model="m", **settings)
    assert (settled.backend, settled.gpus) == (backend, gpus)


def test_graph_sizes_may_be_text():
    settled = EngineConfig(model="m", device="cuda", cudagraph_capture_sizes=("16", "2", 2))
    assert settled.cudagraph_capture_sizes == (2, 16)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "gpu"}, "--device must be"),
        ({"device": 0}, "--device must be"),
        ({"device": "cuda:0,1"}, "needs --tensor-parallel-size 2"),
        ({"device": "cuda:1,1", "tensor_parallel_size": 2}, "names a GPU twice"),
        ({"device": "cuda", "backend": "eager"}, "does not run on --device cuda"),
        ({"device": "cpu", "backend": "cuda"}, "does not run on --device cpu"),
        ({"device": "cuda", "isa": "avx2"}, "--isa applies to the native"),
        ({"device": "cpu", "dtype": "float16"}, "--dtype float16 needs a GPU"),
        ({"backend": "eager", "dtype": "bfloat16"}, "--dtype bfloat16 needs a GPU"),
        ({"device": "cpu", "kv_cache_dtype": "bfloat16"}, "needs a GPU"),
        ({"device": "cpu", "attention_backend": "sdpa"}, "needs a GPU"),
        ({"device": "cpu", "cudagraph_capture_sizes": [1]}, "needs a GPU"),
        ({"backend": "eager", "batch_invariant": True}, "cannot be kept"),
        ({"device": "cuda", "attention_backend": "sdpa", "batch_invariant": True}, "cannot be kept"),
        ({"device": "cuda", "cudagraph_capture_sizes": [1], "enforce_eager": True}, "needs graphs"),
        ({"device": "cuda", "cudagraph_capture_sizes": [0]}, "list of row counts"),
        ({"device": "cuda", "cudagraph_capture_sizes": "12"}, "must be a list"),
        ({"max_num_batched_tokens": 0}, "at least 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        EngineConfig(model="m", **settings)
