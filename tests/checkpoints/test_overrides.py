"""--hf-overrides, --chat-template and --generation-config."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.checkpoints.editing import edit_json
from tests.support import families
from tests.support.server import serving
from truestep import Engine, SamplingParams
from truestep.errors import CheckpointError, ConfigError
from truestep.models.opening import open_checkpoint

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SMALL = {"threads": 1, "kv_cache_tokens": 256}
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its config is spelled as Qwen's published ones are."""
    folder = families.save_family(tmp_path_factory.mktemp("qwen"), "qwen3", max_position_embeddings=40)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 300.0, "rope_scaling": None}))
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6, top_k=1, top_p=1.0)
    return folder


def test_qwens_yarn_recipe_equals_an_edited_config(qwen, tmp_path):
    edited, ids = shutil.copytree(qwen, tmp_path / "edited"), list(range(3, 120))
    edit_json(edited / "config.json", rope_scaling=YARN)
    expected = families.logprobs(families.load_reference(edited), ids)[np.arange(len(ids) - 1), ids[1:]]
    options = SMALL | {
        "hf_overrides": {"rope_scaling": YARN},
        "kv_cache_dtype": "float32",
        "enable_updates": True,
    }
    with Engine(qwen, max_model_len=128, **options) as engine:
        for _ in range(2):
            scores = engine.generate(ids, max_tokens=0, prompt_logprobs=0).prompt_scores
            assert_allclose(scores.token_logprobs, expected, atol=2e-4)
            engine.update_weights(qwen)
    with pytest.raises(ConfigError, match="129 is above 128"):
        Engine(qwen, max_model_len=129, **options)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_text"])
def test_an_override_finds_the_rope_wherever_it_is(tmp_path, family):
    folder = str(families.save_family(tmp_path, family))
    plain = open_checkpoint(folder)
    for overrides in ({"rope_scaling": YARN}, {"text_config": {"rope_parameters": YARN}}):
        checkpoint = open_checkpoint(folder, overrides=overrides)
        assert (
            checkpoint.config.get_text_config().rope_parameters
            == plain.config.get_text_config().rope_parameters | YARN
        )
        assert checkpoint.version != plain.version


def test_a_chat_template_as_text_or_a_file(qwen, tmp_path):
    (path := tmp_path / "chat.jinja").write_text(template := "Q: {{ messages[0].content }} A:")
    for given in (template, str(path)):
        with Engine(qwen, chat_template=given, **SMALL) as engine:
            prompts = engine.chat(CHAT, max_tokens=1), engine.generate("Q: Hi A:", max_tokens=1)
            assert prompts[0].prompt_token_ids == prompts[1].prompt_token_ids
    for given, message in [
        ("absent.jinja", "neither a template nor a file"),
        ("{% if %}", "not valid Jinja"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Engine(qwen, chat_template=given, **SMALL)


def test_recommended_sampling_applies_only_when_asked_for(qwen, caplog):
    def reply(engine, *params, **options):
        return engine.generate("Hi", *params, max_tokens=12, seed=1, ignore_eos=True, **options).token_ids

    with Engine(qwen, **SMALL) as engine:
        sampled, greedy = reply(engine), reply(engine, temperature=0)
    assert sampled != greedy
    assert "recommends temperature=0.6, top_k=1: --generation-config auto" in caplog.text
    with Engine(qwen, generation_config="auto", **SMALL) as engine:
        assert reply(engine) == greedy
        assert reply(engine, temperature=1, top_k=0) == reply(engine, SamplingParams()) == sampled


def test_recommended_sampling_fills_what_a_request_leaves_out(qwen):
    with serving(qwen, generation_config="auto") as served:
        for route, prompt in {
            "completions": {"prompt": "Hi"},
            "chat/completions": {"messages": CHAT},
        }.items():
            body = prompt | {"max_tokens": 12, "seed": 1, "ignore_eos": True}
            usual, null, greedy, sampled = (
                served.post(f"/v1/{route}", **body | fields)["choices"]
                for fields in ({}, {"top_k": None}, {"temperature": 0}, {"top_k": 0})
            )
            assert usual == null == greedy != sampled


def test_a_bad_recommendation_is_named(qwen, tmp_path):
    edit_json(shutil.copytree(qwen, tmp_path / "bad") / "generation_config.json", top_p=7)
    with pytest.raises(CheckpointError, match="recommends, top_p must be"):
        Engine(tmp_path / "bad", generation_config="auto", **SMALL)


def test_the_family_is_refused_before_the_quantisation(folder):
    edit_json(
        folder / "config.json", model_type="stablelm", quantization_config={"quant_method": "bitsandbytes"}
    )
    with pytest.raises(CheckpointError, match=r"model_type 'stablelm' in config\.json\) is not supported"):
        open_checkpoint(str(folder))
