"""The check against the eager back end, on a model's first start."""

import logging
from contextlib import closing

import pytest

from tests.cuda.stand_in import rehearse, require_agreement
from tests.cuda.support import SLOW_ON_CPU
from tests.support import embedders, families
from truestep import ConfigError, Engine
from truestep.backends.cuda.ops import CudaOps
from truestep.backends.cuda.program import CudaProgram
from truestep.config import EngineConfig
from truestep.engine import gpu_check
from truestep.engine.model_files import ModelFiles
from truestep.engine.served import ServedModel

SETTINGS = {
    "device": "cuda",
    "kv_cache_tokens": 64,
    "max_num_batched_tokens": 2,
    "cudagraph_capture_sizes": [1],
}


@pytest.fixture
def checks(monkeypatch, tmp_path):
    """The error that each check found."""
    found, largest_error = [], gpu_check.largest_error
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(gpu_check, "TEXT", "t5 t290 t7")
    monkeypatch.setattr(gpu_check, "DECODED_TOKENS", 1)
    monkeypatch.setattr(gpu_check, "require_agreement", require_agreement)
    monkeypatch.setattr(gpu_check, "largest_error", lambda *x: found.append(largest_error(*x)) or found[-1])
    return found


def test_a_pass_is_remembered_and_the_start_says_what_is_promised(llama, checks, caplog):
    files = ModelFiles.open(EngineConfig(model=str(llama), dtype="float16", **SETTINGS))
    with caplog.at_level(logging.WARNING), closing(ServedModel(files)) as served:
        gpu_check.check_gpu(served.loader, files.checkpoint, served.tokenizer, 64)  # as a second start would
    assert len(checks) == 1 and 0 < checks[0] < 0.02
    assert caplog.text.count("back end is unproven") == caplog.text.count("same bits are not promised") == 2


def test_a_wrong_kernel_refuses_to_serve(llama, checks, monkeypatch, tmp_path):
    activate = CudaOps.activate
    monkeypatch.setattr(CudaOps, "activate", lambda *x, **named: -activate(*x, **named))
    with pytest.raises(
        ConfigError, match=r"gives wrong results on .* differ from the eager back end's by \d+%"
    ):
        Engine(llama, **SETTINGS)
    assert checks[0] > gpu_check.TOLERANCE
    assert not list(tmp_path.glob("**/gpu-checks/*.truestep"))


@SLOW_ON_CPU
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "qwen3_5_text", "deepseek_v3", "nemotron_h"])
def test_a_whole_start_with_every_kernel_of_its_warm_up(tmp_path, checks, monkeypatch, family):
    monkeypatch.setattr(CudaProgram, "_rehearse", rehearse)
    monkeypatch.setattr(gpu_check, "TEXT", "The sea")
    Engine(families.save_family(tmp_path / "model", family), dtype="float32", **SETTINGS).close()
    assert len(checks) == 1 and 0 < checks[0] < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", [*families.FAMILIES, *(f"embedding {x}" for x in embedders.FAMILIES)])
def test_the_check_can_run_every_family(tmp_path, family):
    """The native back end takes the GPU's place, as the interpreter would take minutes."""
    if family.startswith("embedding "):
        embedders.save_tiny_model(tmp_path, family.removeprefix("embedding "))
    else:
        families.save_family(tmp_path, family)
    task = "embed" if family.startswith("embedding ") else "auto"
    files = ModelFiles.open(EngineConfig(model=str(tmp_path), device="cpu", task=task, max_cache_size="8MiB"))
    with closing(ServedModel(files)) as served:
        prompt = gpu_check.short_prompt(served.loader, served.tokenizer, served.max_model_len)
        assert 0 < gpu_check.largest_error(served.loader, files.checkpoint, prompt) < 0.05
