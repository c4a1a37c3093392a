"""Real workers over gloo. Each launch imports PyTorch twice, so each checks several things."""

import os
import signal
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

from tests.encoders.helpers import working
from tests.models.harness import Chunk, LoadedModel
from tests.parallel.comparing import IDS, assert_matches_one_rank, image_scores, text_scores
from tests.support.models import SMOL, save_lora, save_tiny_llama
from tests.support.server import eventually, serving
from truestep import ConfigError, Engine, EngineStoppedError
from truestep.backends.cache import CacheSpec
from truestep.backends.parallel.messages import Held
from truestep.backends.selection import open_backend
from truestep.config import EngineConfig

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TWO_RANKS = {"backend": "eager", "tensor_parallel_size": 2}


def pids(backend):
    return [worker.process.pid for worker in backend._workers._workers]


def running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def open_files(pid):
    return [str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir()]


@pytest.fixture(scope="module")
def backend():
    with closing(open_backend(EngineConfig(model="unused", threads=2, **TWO_RANKS))) as backend:
        yield backend
    assert not any(map(running, pids(backend)))


def test_two_ranks_match_one_on_a_real_model(backend, tmp_path):
    """Its nine heads, over three KV heads, go six to one rank and three to the other."""
    assert_matches_one_rank(backend, text_scores, SMOL, save_lora(SMOL, tmp_path))


def test_two_ranks_match_one_on_a_vision_model(backend, vision_model):
    assert_matches_one_rank(backend, image_scores, *vision_model("idefics3"))


def test_workers_are_titled_listen_on_loopback_and_name_no_file(backend):
    sockets = [
        line.split()
        for table in ("tcp", "tcp6")
        if (path := Path("/proc/net", table)).exists()
        for line in path.read_text().splitlines()[1:]
    ]
    for rank, pid in enumerate(pids(backend)):
        assert Path(f"/proc/{pid}/cmdline").read_text().startswith(f"truestep rank {rank}")
        files = open_files(pid)
        assert {x[1].partition(":")[0] for x in sockets if f"socket:[{x[9]}]" in files} == {"0100007F"}
        named = [name for name in files[3:] if name.startswith("/") and not name.endswith("(deleted)")]
        assert set(named) <= {"/dev/null", "/dev/urandom"}


def test_a_command_that_fails_alone_and_sigterm_leave_the_workers_serving(backend, biased_model):
    model = LoadedModel(backend, biased_model[0])
    before = model.logprobs(Chunk(IDS))
    with pytest.raises(RuntimeError, match=r"worker 0 failed: .*allocate"):
        backend.cache(CacheSpec(model.decoder.cache_groups, 16, np.dtype(np.float32)), [2**45])
    os.kill(pids(backend)[1], signal.SIGTERM)
    assert np.array_equal(model.logprobs(Chunk(IDS)), before)


def test_workers_free_what_the_parent_drops(backend, biased_model):
    model = LoadedModel(backend, biased_model[0])
    number = model.decoder.table.loaded.held.number
    del model
    backend.free_device_memory()  # any command carries the news
    with pytest.raises(RuntimeError, match=f"KeyError: {number}"):
        backend._workers.call("use_cache", [(Held(number), "copy", 0, 0, 0)] * 2)


def test_a_server_drafts_adapts_and_updates_until_a_worker_dies(tiny_model, tmp_path):
    adapter, updated = save_lora(tiny_model, tmp_path / "adapter"), save_tiny_llama(tmp_path / "new", seed=1)
    settings = {"lora_modules": {"tuned": str(adapter)}, "enable_updates": True, "kv_cache_dtype": "float32"}
    options = {"max_tokens": 6, "temperature": 0, "logprobs": 0, "n": 2}
    prompts = [IDS[:20], IDS[:9]]  # they share part of a block, which is copied
    with (
        Engine(tiny_model, threads=1, kv_cache_tokens=512, **settings) as single,
        serving(tiny_model, speculate=str(tiny_model), **TWO_RANKS, **settings) as served,
    ):
        for weights in (None, updated):
            if weights:
                served.engine.updates.update_weights(str(weights))
                assert served.engine.weights_version == single.update_weights(weights)
            choices = [
                x for each in single.generate(prompts, adapter="tuned", **options) for x in each.choices
            ]
            replies = served.complete(prompts, model="tuned", **options)["choices"]
            for choice, reply in zip(choices, replies, strict=True):
                assert reply["text"] == choice.text
                assert reply["logprobs"]["token_logprobs"] == pytest.approx(
                    choice.scores.token_logprobs.tolist(), abs=1e-3
                )
        first, second = pids(served.engine.loader.backend)
        assert served.http.get("/health").status_code == 200
        os.kill(second, signal.SIGKILL)
        eventually(lambda: served.http.get("/health").status_code == 503)
        assert "worker 1 died (Killed)" in served.refusal("/v1/completions", 503, prompt=IDS)["message"]
        eventually(lambda: not running(first))


def test_an_encoder_fails_its_images_and_its_health_when_a_worker_dies(vision_model):
    with working(vision_model("idefics3")[0], **TWO_RANKS) as worker:
        assert worker.http.get("/health").status_code == 200
        backend = worker.core._backend
        first, second = pids(backend)
        os.kill(first, signal.SIGSTOP)
        (reply, _) = backend._workers.start("free_device_memory")
        os.kill(second, signal.SIGKILL)
        with pytest.raises(EngineStoppedError, match="worker 1 died"):
            reply.result(120)
        eventually(lambda: worker.http.get("/health").status_code == 503)
        assert not running(first)


@pytest.mark.parametrize("moment", ["starting", "in a collective"])
def test_no_worker_outlives_a_killed_parent(tmp_path, moment):
    command = [sys.executable, "-P", Path(__file__).with_name("parent.py"), moment]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as parent:
        try:
            workers = list(map(int, parent.stdout.readline().split()))
            assert len(workers) == 2 and all(map(running, workers))
        finally:
            parent.kill()
        eventually(lambda: not any(map(running, workers)))
    assert not [path for path in tmp_path.rglob("*") if not path.is_dir()]


def test_the_native_back_end_is_refused(tiny_model):
    with pytest.raises(ConfigError, match="--tensor-parallel-size needs GPUs, or --backend eager"):
        Engine(tiny_model, device="cpu", tensor_parallel_size=2)
