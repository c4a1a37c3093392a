"""Published checkpoints were saved by older libraries, and have quirks that a fresh one lacks."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from transformers import AutoTokenizer

from tests.checkpoints.editing import edit_json
from tests.models.harness import random_ids
from tests.support.families import load_reference, logprobs, save_family
from truestep import CheckpointError, Engine, InvalidRequestError

IDS = random_ids(70)
SETTINGS = {"threads": 1, "kv_cache_tokens": 128, "kv_cache_dtype": "float32"}
NEWER_FIELDS = ("rope_parameters", "layer_types", "dtype", "tie_word_embeddings", "_sliding_window_pattern")
NO_WINDOW = {"sliding_window": 32, "use_sliding_window": False, "max_window_layers": 1}
FACTORS = {"short_factor": [1.0] * 6, "long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 9.0]}


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen2", NO_WINDOW | {"tie_word_embeddings": True, "use_mrope": False}),
        ("qwen2_5_vl", NO_WINDOW | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 4, 6]}}),
        ("gemma", {"hidden_act": "gelu", "hidden_activation": None, "rope_scaling": None}),
        ("gemma2", {"hidden_act": "gelu_pytorch_tanh", "cache_implementation": "hybrid"}),
        (
            "gemma3_text",
            {"sliding_window_pattern": 2, "rope_local_base_freq": 100}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        ("phi", {"partial_rotary_factor": 0.5, "rope_scaling": None}),
        ("phi3", {"rope_scaling": {"type": "longrope", **FACTORS}, "attention_bias": False}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_from_before_transformers_5(tmp_path, family, fields):
    file = save_family(tmp_path, family) / "config.json"
    config = json.loads(file.read_text())
    config = config.pop("text_config", {}) | config
    kept = {name: value for name, value in config.items() if name not in NEWER_FIELDS}
    file.write_text(json.dumps(kept | {"torch_dtype": "bfloat16", "rope_theta": 500} | fields))
    with Engine(tmp_path, **SETTINGS) as engine:
        got = engine.score(IDS[:1], [IDS[1:]])[0].token_logprobs
    expected = logprobs(load_reference(tmp_path), IDS)[np.arange(69), IDS[1:]]
    assert_allclose(got, expected, atol=2e-4, rtol=0)


def test_an_end_token_that_only_the_tokenizer_names(tmp_path):
    """As in the small Qwen3.5 models."""
    folder = save_family(tmp_path, "qwen3_5_text")
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", eos_token_id=0)
    with Engine(folder, **SETTINGS) as engine:
        for token in (0, 2):
            assert engine.generate("Hi", max_tokens=3, logit_bias={token: 100}).token_ids == [token]


def test_a_special_token_beyond_the_vocabulary(tmp_path):
    """As in Gemma 3 1B."""
    folder = save_family(tmp_path, "gemma3_text", vocab_size=259)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    with Engine(folder, **SETTINGS) as engine:
        assert engine.generate("Hi", max_tokens=9, structured_outputs={"choice": ["yes"]}).text == "yes"
        with pytest.raises(InvalidRequestError, match="259, outside the vocabulary"):
            engine.generate("<image_soft_token>", max_tokens=1)
    tokenizer.add_tokens(["word"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(CheckpointError, match="has 261 tokens, but the model's vocabulary has only 259"):
        Engine(folder, **SETTINGS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_real_weights_score_as_in_transformers(name):
    """The reference is in float32: for the larger model, that takes 13 GB."""
    with Engine(name, **SETTINGS) as engine:
        reply = engine.generate("The capital of France is", max_tokens=5, temperature=0, logprobs=0)
    assert "Paris" in reply.text
    start = len(reply.prompt_token_ids) - 1
    expected = logprobs(load_reference(name), reply.prompt_token_ids + reply.token_ids[:-1])[start:]
    assert expected.argmax(1).tolist() == reply.token_ids
    assert_allclose(reply.choices[0].scores.token_logprobs, expected.max(1), atol=1e-3, rtol=0)
