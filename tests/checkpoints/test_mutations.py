"""A damaged file is refused by its name, or else the model runs. Nothing else may happen.

TRUESTEP_TEST_MUTATIONS=500 makes a longer run.
"""

import contextlib
import functools
import os
import random

import pytest

from tests.checkpoints import mutations
from tests.checkpoints.compressing import save_compressed
from tests.checkpoints.gguf_files import save_gguf
from tests.checkpoints.packers import save_packed
from tests.support.families import load_reference, save_family
from tests.support.models import save_random_lora
from tests.support.vision import random_image
from truestep import CheckpointError, Engine, NumericalError
from truestep.text.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

COUNT = int(os.environ.get("TRUESTEP_TEST_MUTATIONS", 20))
SETTINGS = {"threads": 1, "kv_cache_tokens": 128, "max_num_seqs": 1}
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"head_dim": 32, "rope_parameters": None}
EDITS = {
    ".json": mutations.edit_json,
    ".safetensors": mutations.edit_safetensors_header,
    ".gguf": mutations.edit_gguf_header,
}


@pytest.fixture(autouse=True)
def read_the_tokenizer_once(monkeypatch):
    load = functools.cache(Tokenizer.load)
    monkeypatch.setattr(Tokenizer, "load", lambda folder, store=None: load(folder))


def survive(file, use):
    whole, faults, refusals = file.read_bytes(), [], 0
    use()
    for seed in range(COUNT):
        mutate = EDITS[file.suffix] if seed % 4 else mutations.truncate
        damaged, what = mutate(whole, random.Random(f"{file.parent.name} {file.name} {seed}"))
        file.write_bytes(damaged)
        try:
            with contextlib.suppress(
                NumericalError
            ):  # a header that still holds together may give any values
                use()
            assert mutate is not mutations.truncate, "it was accepted"
        except CheckpointError as error:
            refusals += 1
            if file.name not in str(error):
                faults.append(f"{what}: {error}")
        except Exception as error:
            faults.append(f"{what}: {error!r}")
    file.write_bytes(whole)
    assert refusals and not faults, "\n".join(faults)


def serve(model):
    with Engine(model, **SETTINGS) as engine:
        if engine._served.prompter.takes_images:
            image = {"type": "image", "image": random_image(20, 20)}
            engine.chat([{"role": "user", "content": [image]}], max_tokens=2, seed=0)
        else:
            engine.generate([0, 1, 2], max_tokens=2, seed=0)


@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "mixtral", "gpt2", "qwen3_5_moe"])
def test_a_checkpoint(tmp_path, family):
    folder = save_family(tmp_path / family, family)
    for name in ("config.json", "model.safetensors"):
        survive(folder / name, lambda: serve(folder))


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_packed_checkpoint(tmp_path, method):
    source = save_family(tmp_path / "source", "llama", **SMALL)
    folder, _ = save_packed(
        source, tmp_path, quant_method=method, bits=4, group_size=32, desc_act=method == "gptq"
    )
    for name in ("config.json", "model.safetensors"):
        survive(folder / name, lambda: serve(folder))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["W8A16", "FP8_DYNAMIC", "NVFP4", "MXFP4"])
def test_a_compressed_checkpoint(tmp_path, preset):
    source = save_family(
        tmp_path / "source", "llama", **SMALL | {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    )
    folder, _ = save_compressed(source, tmp_path, preset)
    for name in ("config.json", "model.safetensors"):
        survive(folder / name, lambda: serve(folder))


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
def test_a_small_file_that_is_cut_short(tmp_path, name):
    file = save_family(tmp_path, "gpt2") / name
    file.write_bytes(file.read_bytes()[:40])
    with pytest.raises(CheckpointError, match=f"cannot read {name}"):
        serve(tmp_path)


def test_a_gguf_file(tmp_path):
    source = save_family(tmp_path / "source", "llama", **SMALL)
    (tmp_path / "gguf").mkdir()
    file, _ = save_gguf(source, tmp_path / "gguf", {"*": "Q4_0", "attn_q": "Q8_0", "output": "F16"})
    survive(file, lambda: serve(file))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_adapter(tmp_path, family):
    model = save_family(tmp_path / family, family)
    folder = save_random_lora(load_reference(model), tmp_path / "adapter", 0)
    with Engine(model, **SETTINGS) as engine:

        def use():
            engine._served.updates.load_adapter("a", str(folder), replace=True)
            engine.generate([0, 1, 2], max_tokens=2, seed=0, adapter="a")

        for name in ("adapter_config.json", "adapter_model.safetensors"):
            survive(folder / name, use)
