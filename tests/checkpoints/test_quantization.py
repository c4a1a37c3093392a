"""Quantising at load: what is rounded, how large it is, and what version it has."""

from dataclasses import replace

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.models import save_tiny_llama
from tests.support.vision import save_tiny_vlm
from truestep import Engine
from truestep.backends.eager.backend import EagerBackend
from truestep.backends.quantized import Quantized
from truestep.backends.rounding import Balance, Moments, quantize
from truestep.checkpoints import quantization
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.naming import Naming
from truestep.checkpoints.quantization import OnlineQuantization, OnlineTensor, Stack
from truestep.checkpoints.weights import Weights
from truestep.errors import ConfigError
from truestep.models import FAMILIES, bytes_to_load, load_parts, tower_version


def rounded(folder, bits, *ignore):
    return Checkpoint.open(str(folder), quantization=OnlineQuantization(bits, ignore))


def bits_by_module(checkpoint):
    tensors = checkpoint.tensors_to_load(FAMILIES[checkpoint.config.model_type].naming)
    return {name[: -len(".weight")]: x.bits for name, x in tensors.items() if isinstance(x, OnlineTensor)}


def test_pieces_equal_the_whole_on_any_number_of_threads(wide, odd_spans, monkeypatch):
    monkeypatch.setattr(quantization, "PIECE_WEIGHTS", 3000)
    tensor = rounded(wide, 4).tensors_to_load(Naming())["model.layers.0.mlp.down_proj.weight"]
    balance = Stack([tensor]).balance
    assert_allclose(balance.input_scales, Balance.of([Moments.of(tensor.read())]).input_scales, rtol=1e-5)
    for threads in (1, 5):
        pieces = Quantized.concatenate(list(replace(tensor, threads=threads).quantized_groups()))
        assert_array_equal(pieces.dequantize(512), quantize(tensor.read(), 4, balance).dequantize(512))


def test_int4_keeps_the_table_and_head_at_eight_bits(wide):
    bits = bits_by_module(rounded(wide, 4, "*.down_proj", "model.layers.1.*"))
    assert (bits.pop("lm_head"), bits.pop("model.embed_tokens")) == (8, 8)
    assert list(bits.values()) == [4] * 6


def test_ignoring_a_tied_head_ignores_the_table(tmp_path):
    folder = save_tiny_llama(tmp_path, vocab_size=100, tie_word_embeddings=True)
    assert "model.embed_tokens" not in bits_by_module(rounded(folder, 8, "lm_head"))


def test_the_size_is_that_of_the_codes(wide):
    checkpoint, steps = rounded(wide, 4), []
    load_parts(checkpoint.config, Weights(checkpoint, EagerBackend(threads=1), steps.append))
    layers, vocabulary, norms = 2 * 256 * (2 * 256 + 2 * 128 + 3 * 512), 2 * 256 * 301, 5 * 256
    assert sum(steps) == bytes_to_load(checkpoint) == (layers * 4.5 + vocabulary * 8.5 + norms * 16) / 8


def test_the_tower_is_int8_and_its_version_covers_only_its_own_rounding(tmp_path):
    folder = save_tiny_vlm(tmp_path, "qwen3_vl")
    assert {bits for name, bits in bits_by_module(rounded(folder, 4)).items() if "visual" in name} == {8}
    alike = [rounded(folder, 8), rounded(folder, 4), rounded(folder, 4, "lm_head")]
    others = [Checkpoint.open(str(folder)), rounded(folder, 8, "*.merger.*")]
    assert len({each.version for each in alike + others}) == 5
    assert len(set(map(tower_version, alike))) == 1
    assert len(set(map(tower_version, alike + others))) == 3


def test_an_update_is_rounded_like_the_first_weights(tiny_model, tmp_path):
    other = save_tiny_llama(tmp_path, seed=1)
    settings = {
        "quantization": "int4",
        "quantization_ignore": ["*.v_proj"],
        "kv_cache_tokens": 64,
        "threads": 1,
    }
    with Engine(tiny_model, enable_updates=True, **settings) as updated, Engine(other, **settings) as fresh:
        assert updated.update_weights(other) == rounded(other, 4, "*.v_proj").version
        ours, theirs = (each.generate([5, 6, 7], max_tokens=8, seed=0) for each in (updated, fresh))
        assert ours.token_ids == theirs.token_ids


def test_refusals(wide):
    with pytest.raises(ConfigError, match="--quantization-ignore needs --quantization"):
        Engine(wide, quantization_ignore=["lm_head"])
    with pytest.raises(ConfigError, match="'down_proj' matches no matrix"):
        bytes_to_load(rounded(wide, 8, "lm_head", "down_proj"))
