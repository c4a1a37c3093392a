"""Adapters' scores against PEFT, on each back end."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.models.harness import VOCAB, Chunk, LoadedModel, random_ids
from tests.support.models import reference_logprobs, save_lora, save_tiny_llama
from truestep.checkpoints.adapters import load_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = random_ids(20)
OPTIONS = {
    "every matrix": {"lora_dropout": 0.5},
    "part of a fused matrix": {"target_modules": ["q_proj", "v_proj", "up_proj"]},
    "a pattern": {"target_modules": r".*\.[02]\.mlp\..*_proj"},
    "rslora": {"use_rslora": True, "r": 9},
    "rank_pattern": {"rank_pattern": {"k_proj": 7, r"layers\.1\..*": 2}, "use_rslora": True},
    "alpha_pattern": {"alpha_pattern": {"v_proj": 1.5, "^model.layers.0.mlp.up_proj": 20}},
    "excluded names": {"target_modules": ["q_proj", "o_proj"], "exclude_modules": ["1.self_attn.q_proj"]},
    "an excluded pattern": {"target_modules": ["q_proj", "o_proj"], "exclude_modules": r".*\.1\..*"},
    "one layer": {"target_modules": ["v_proj"], "layers_to_transform": 0},
    "some layers": {"target_modules": ["v_proj"], "layers_to_transform": [0, 2], "layers_pattern": "layers"},
    "the head": {"target_modules": ["lm_head", "k_proj"]},
    "fan_in_fan_out": {"fan_in_fan_out": True},
    **{init: {"init_lora_weights": init} for init in ("gaussian", "eva", "orthogonal", "mica", "nora")},
}


def check_against_peft(backend, base, adapter):
    model = LoadedModel(backend, base)
    backend.set_adapter(0, load_adapter(str(adapter), model.sites, max_rank=16).changes)
    expected = reference_logprobs(base, IDS, adapter)
    assert np.abs(model.logprobs(Chunk(IDS)) - expected).max() > 0.1
    assert_allclose(model.logprobs(Chunk(IDS, adapter=0)), expected, atol=1e-4)


@pytest.mark.parametrize("option", OPTIONS)
def test_scores_equal_peft(backend, small_model, tmp_path, option):
    check_against_peft(backend, small_model, save_lora(small_model, tmp_path, **OPTIONS[option]))


def test_an_adapter_on_a_tied_head_leaves_the_embeddings_alone(backend, tmp_path):
    base = save_tiny_llama(tmp_path / "base", vocab_size=VOCAB, tie_word_embeddings=True)
    check_against_peft(backend, base, save_lora(base, tmp_path / "lora", target_modules=["lm_head"]))


def test_each_row_has_its_own_adapter(backend, small_model, tmp_path):
    model = LoadedModel(backend, small_model)
    first = save_lora(small_model, tmp_path / "first")
    second = save_lora(small_model, tmp_path / "second", seed=1, r=3, target_modules=["lm_head", "o_proj"])
    for slot, folder in enumerate([first, second]):
        backend.set_adapter(slot, load_adapter(str(folder), model.sites, max_rank=16).changes)
    chunks = Chunk(IDS, adapter=1), Chunk(IDS, sequence=1), Chunk(IDS, sequence=2, adapter=0)
    expected = [reference_logprobs(small_model, IDS, folder)[-1] for folder in (second, None, first)]
    assert_allclose(model.logprobs(*chunks, readout_rows=[19, 39, 59]), expected, atol=1e-4)

    backend.set_adapter(0, load_adapter(str(second), model.sites, max_rank=16).changes)
    assert_allclose(model.logprobs(chunks[2])[-1], expected[0], atol=1e-4)
