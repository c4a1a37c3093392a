"""Llama's scores against transformers, on each back end."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

from tests.models.harness import VOCAB, Chunk, LoadedModel, make_batch, random_ids
from tests.support.models import SMOL, reference_logprobs, save_tiny_llama

IDS = random_ids(150)
ORIGINAL = {"original_max_position_embeddings": 64, "factor": 8.0}
assert_close = partial(assert_allclose, atol=1e-4, rtol=0)

VARIANTS = {
    "bf16": {},
    "f16": {"dtype": torch.float16},
    "f32": {"dtype": torch.float32},
    "sharded": {"max_shard_size": "30KB"},
    "tied": {"tie_word_embeddings": True},
    "attention bias": {"attention_bias": True},
    "mlp bias": {"mlp_bias": True},
    "ungrouped": {"num_key_value_heads": 6, "head_dim": None},
    "large eps": {"rms_norm_eps": 0.1},
    **{name: {"hidden_act": name} for name in ("gelu", "gelu_pytorch_tanh", "relu")},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "llama3": {
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL
    },
    "yarn": {"rope_parameters": {"rope_type": "yarn"} | ORIGINAL},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_scores_equal_transformers(backend, tmp_path, variant):
    folder = save_tiny_llama(tmp_path, vocab_size=VOCAB, **VARIANTS[variant])
    model = LoadedModel(backend, folder)
    assert (model.decoder.head.weight is model.decoder.table) == (variant == "tied")
    assert_close(model.logprobs(Chunk(IDS)), reference_logprobs(folder, IDS))


def test_a_real_model_equals_transformers(backend):
    ids = [504, 3575, 282, 4649, 314, 7042, 30, 198]
    expected = reference_logprobs(SMOL, ids)[:, :VOCAB]
    assert_allclose(LoadedModel(backend, SMOL).logprobs(Chunk(ids)), expected, atol=1e-3)


@pytest.mark.parametrize("head", ["a copy", "different", "alone"])
def test_a_head_stored_in_a_tied_checkpoint(backend, tmp_path, head):
    folder = save_tiny_llama(tmp_path, vocab_size=VOCAB, tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (2 if head == "different" else 1)
    if head == "alone":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, folder / "model.safetensors")
    model = LoadedModel(backend, folder)
    assert (model.decoder.head.weight is model.decoder.table) == (head != "different")
    assert_close(model.logprobs(Chunk(IDS)), reference_logprobs(folder, IDS))


@pytest.mark.parametrize(("cache_type", "tolerance"), [(np.float32, 1e-4), (np.float16, 0.02)])
def test_chunks_of_two_sequences_share_steps(backend, small_model, cache_type, tolerance):
    model, other = LoadedModel(backend, small_model, cache_type), random_ids(40, seed=1)
    model.logprobs(Chunk(IDS[:21]), Chunk(other[:39], sequence=1), readout_rows=[])
    got = model.logprobs(Chunk(other[39:], 39, sequence=1), Chunk(IDS[21:], 21), readout_rows=[0, 1, 129])
    expected = [reference_logprobs(small_model, other)[39], *reference_logprobs(small_model, IDS)[[21, 149]]]
    assert_allclose(got, expected, atol=tolerance)


def test_given_embeddings_replace_tokens(backend, small_model):
    table = load_file(small_model / "model.safetensors")["model.embed_tokens.weight"].float().numpy()
    got = LoadedModel(backend, small_model).logprobs(
        Chunk([5, 0, 7, 0]), embedded_rows=np.array([1, 3], np.int32), embeddings=table[[6, 8]]
    )
    assert_close(got, reference_logprobs(small_model, [5, 6, 7, 8]))


def test_a_copied_block_continues_its_sequence(backend, small_model):
    model = LoadedModel(backend, small_model)
    model.logprobs(Chunk(IDS[:10]))
    batch = make_batch(Chunk(IDS[10:20], position=10, sequence=1))
    model.cache.copy(0, int(batch.blocks[0, 0]), int(batch.blocks[0, batch.segments["table"][0]]))
    got = model.program.run(batch).scores.candidate_logprobs
    assert_close(got, reference_logprobs(small_model, IDS[:20])[10:])


def test_a_nan_reaches_only_the_rest_of_its_own_sequence(make_backend, small_model):
    model = LoadedModel(make_backend(debug_anomalies=True), small_model)
    poison = {"embedded_rows": np.array([9], np.int32), "embeddings": np.full((1, 72), np.nan, np.float32)}
    result = model.program.run(make_batch(Chunk(IDS[:4], sequence=1), Chunk(IDS[:12]), **poison))
    assert result.finite.tolist() == [True] * 9 + [False] * 7
    assert result.anomalies == {1: "embed in the embedding"}
    # The poisoned block is used again, and its stale slots are not read.
    assert_close(model.logprobs(Chunk(IDS[:3])), reference_logprobs(small_model, IDS[:3]))


def test_the_first_bad_op_is_named(make_backend, tmp_path):
    folder = save_tiny_llama(tmp_path, vocab_size=VOCAB)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.2.mlp.down_proj.weight"][3, 5] = torch.inf
    save_file(tensors, folder / "model.safetensors")
    model = LoadedModel(make_backend(debug_anomalies=True), folder)
    result = model.program.run(make_batch(Chunk(IDS[:4]), Chunk(IDS[:4], sequence=1), readout_rows=[7]))
    assert not result.finite.any()
    assert result.anomalies == {1: "linear in layer 2"}
