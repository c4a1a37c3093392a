"""`Engine.embed` against sentence-transformers."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.embedders import (
    E5,
    POSITIONS,
    TEXTS,
    assert_alike,
    edit_json,
    reference,
    save_tiny_embedder,
    save_tiny_model,
)
from truestep import CheckpointError, Engine, InvalidRequestError

EVERY_MODE = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
LARGER = ("sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base")
LONG = " ".join(TEXTS) * 3


def load(model, **options):
    return Engine(str(model), **{"threads": 1} | options)


@pytest.mark.parametrize("model", [E5, *(pytest.param(name, marks=pytest.mark.slow) for name in LARGER)])
def test_real_weights_match(model):
    texts = [f"query: {text}" for text in (*TEXTS, " ".join(TEXTS) * 2)]
    with load(model) as engine:
        assert_alike(engine.embed(texts), reference(model).encode(texts))


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("bert", "cls"),
        ("roberta", "max"),
        ("xlm-roberta", "mean"),
        ("nomic_bert", "mean"),
        ("mpnet", "mean"),
        ("modernbert", "mean"),
        ("gemma3_text", "mean"),
        ("qwen3", "lasttoken"),
        ("mistral", "lasttoken"),
    ],
)
def test_each_family_matches_with_the_same_bits_in_any_company(tmp_path, family, mode):
    folder = save_tiny_embedder(tmp_path / "model", family, [mode])
    theirs, texts = reference(folder), [*TEXTS, LONG]
    with load(folder) as engine:
        together = engine.embed(texts, truncate=True)
        assert_alike(together, theirs.encode(texts))
        assert_alike(engine.embed(TEXTS, prompt_name="query"), theirs.encode(TEXTS, prompt_name="query"))
    with load(folder, threads=2, isa="portable", max_num_batched_tokens=16) as engine:
        alone = [engine.embed([text], truncate=True)[0] for text in texts]
    assert np.array_equal(together, alone)
    with load(folder, backend="eager") as engine:
        assert_alike(engine.embed(texts, truncate=True), together)


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_every_pooling_mode_leaves_out_the_default_prompt(tmp_path, family):
    folder = save_tiny_embedder(tmp_path / "model", family, EVERY_MODE, False, default_prompt_name="query")
    theirs = reference(folder)
    with load(folder, max_num_batched_tokens=16) as engine:
        for name in (None, None, "document"):  # the second time, a decoder has the tokens in its cache
            vectors = engine.embed(TEXTS, prompt_name=name), theirs.encode(TEXTS, prompt_name=name)
            assert_alike(*(each.reshape(len(TEXTS), len(EVERY_MODE), -1) for each in vectors))


@pytest.mark.parametrize(
    ("family", "auto_class"),
    [
        ("bert", "AutoModelForPreTraining"),
        ("xlm-roberta", "AutoModelForMaskedLM"),
        ("qwen3", "AutoModelForCausalLM"),
    ],
)
def test_a_pretrained_model_without_the_files_is_pooled_as_sentence_transformers_would(
    tmp_path, family, auto_class
):
    folder = save_tiny_model(tmp_path, family, auto_class)
    theirs = reference(folder)
    theirs.max_seq_length = longest = POSITIONS - 2 * (family == "xlm-roberta")
    with load(folder, task="embed") as engine:
        assert_alike(engine.embed([*TEXTS, LONG], truncate=True), theirs.encode([*TEXTS, LONG]))
        with pytest.raises(InvalidRequestError, match=f"limit is {longest}"):
            engine.embed([LONG])


def test_lower_casing_truncating_on_the_left_and_cutting_dimensions(tiny_embedder, tmp_path):
    folder = shutil.copytree(tiny_embedder, tmp_path / "model")
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True, max_seq_length=20)
    edit_json(folder / "tokenizer_config.json", truncation_side="left")
    edit_json(folder / "config_sentence_transformers.json", truncate_dim=24)
    texts = [*TEXTS, LONG * 20]
    with load(folder) as engine:
        assert_alike(
            engine.embed(texts, truncate=True), reference(folder).encode(texts, normalize_embeddings=True)
        )


def test_a_setting_truncates_for_callers_that_cannot_ask(tiny_embedder):
    with load(tiny_embedder, truncate_inputs=True) as engine:
        assert_alike(engine.embed([LONG]), reference(tiny_embedder).encode([LONG]))


def test_norms_under_their_names_in_tensorflow_load(tmp_path):
    folder = save_tiny_model(tmp_path, "bert")
    expected, weights = reference(folder).encode(TEXTS), folder / "model.safetensors"
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(weights).items()
    }
    save_file(renamed | {"embeddings.position_ids": torch.arange(POSITIONS)[None]}, weights)
    with load(folder) as engine:
        assert_alike(engine.embed(TEXTS), expected)


def test_lora_int8_and_the_eager_back_end(tiny_embedder, tmp_path):
    from peft import LoraConfig, get_peft_model

    theirs = reference(tiny_embedder)
    plain = theirs.encode(TEXTS)
    torch.manual_seed(0)
    settings = LoraConfig(r=4, target_modules=["query", "value", "dense"], init_lora_weights=False)
    get_peft_model(theirs[0].auto_model, settings).save_pretrained(str(tmp_path))
    adapted = theirs.encode(TEXTS)
    assert (plain * adapted).sum(1).max() < 0.99
    with load(tiny_embedder, lora_modules={"tuned": str(tmp_path)}) as engine:
        assert_alike(engine.embed(TEXTS, adapter="tuned"), adapted)
        assert_alike(exact := engine.embed(TEXTS), plain)
    with load(tiny_embedder, backend="eager") as engine:
        assert_alike(engine.embed(TEXTS), plain)
    with load(tiny_embedder, quantization="int8") as engine:
        assert_alike(rounded := engine.embed(TEXTS), plain, cosine=0.999)
        assert not np.array_equal(rounded, exact)
        assert np.array_equal(engine.embed(TEXTS[:1]), rounded[:1])


@pytest.mark.parametrize(
    "change", [{"is_decoder": True}, {"position_embedding_type": "relative_key"}, {"hidden_act": "mish"}]
)
def test_an_option_that_changes_the_maths_is_refused(tiny_embedder, tmp_path, change):
    folder = shutil.copytree(tiny_embedder, tmp_path / "model")
    edit_json(folder / "config.json", **change)
    with pytest.raises(CheckpointError, match=next(iter(change))):
        load(folder)


@pytest.mark.parametrize("kind", ["Sequence", "Token"])
def test_a_classifier_is_not_taken_for_an_embedder(tmp_path, kind):
    with pytest.raises(CheckpointError, match="classifier"):
        load(save_tiny_model(tmp_path, "bert", f"AutoModelFor{kind}Classification"))


def test_dense_modules(tmp_path):
    folder = save_tiny_embedder(tmp_path / "model", "bert", ["mean"], dense=True)
    with load(folder) as engine:
        np.testing.assert_allclose(engine.embed(TEXTS), reference(folder).encode(TEXTS), atol=1e-5)
    for key, value, message in [
        ("in_features", 91, "3_Dense/model.safetensors .* must hold"),
        ("activation_function", "torch.nn.modules.activation.ReLU", "must be Tanh or Identity"),
        ("use_residual", True, "use_residual"),
    ]:
        edit_json(folder / "3_Dense/config.json", **{key: value})
        with pytest.raises(CheckpointError, match=message):
            load(folder)
