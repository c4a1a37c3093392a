"""Sliding windows free their memory, and keep the bits."""

import json

import pytest

from tests.engine.helpers import assert_idle, metric, submit
from tests.support.families import save_family
from truestep import ConfigError
from truestep.models import decoder


def tokens(count, seed=0):
    return [3 + (seed + 7 * index * index) % 251 for index in range(count)]


def without_windows(start, monkeypatch, folder, **settings):
    """Its windowed layers keep every token, as full ones do."""
    group_layers = decoder.group_layers
    with monkeypatch.context() as patch:
        patch.setattr(decoder, "group_layers", lambda layers, _: group_layers(layers, 1))
        return start(folder, **settings)


@pytest.mark.parametrize("speculate", ["off", "self"])
def test_replies_are_the_same_when_windows_are_freed_and_shared(start, monkeypatch, tmp_path, speculate):
    folder = save_family(tmp_path, "gemma3_text")
    plain = without_windows(start, monkeypatch, folder, speculate="off", enable_prefix_caching=False)
    engine = start(folder, speculate=speculate, max_num_batched_tokens=24, max_num_seqs=2)
    assert (len(plain._served.loader.capacities), len(engine._served.loader.capacities)) == (1, 2)
    for prompt in (tokens(300), [*tokens(297), 5], tokens(300)):
        expected, got = (submit(own, prompt, n=3, max_tokens=40).result()[0] for own in (plain, engine))
        assert got.choices == expected.choices
    assert got.cached_tokens == 299
    assert_idle(engine)


@pytest.mark.slow
def test_gemma_holds_32000_tokens_in_a_quarter_of_the_memory(start, monkeypatch, tmp_path):
    layers = ["sliding_attention"] * 5 + ["full_attention"]
    shape = {"num_hidden_layers": 6, "layer_types": layers, "sliding_window": 512, "head_dim": 128}
    folder = save_family(tmp_path, "gemma3_text", max_position_embeddings=32_768, **shape)
    assert json.loads((folder / "config.json").read_text())["sliding_window"] == 512
    settings = {"max_model_len": 32_000, "max_logprobs": 2, "threads": 2}
    whole = without_windows(start, monkeypatch, folder, kv_cache_tokens=32_000, **settings)
    settings |= {"kv_cache_tokens": None, "max_cache_size": whole._served.loader.cache_bytes // 4}
    with pytest.raises(ConfigError, match="what the cache holds"):
        without_windows(start, monkeypatch, folder, **settings)
    engine = start(folder, **settings)
    expected, got = (submit(own, tokens(31_990), max_tokens=10).result()[0] for own in (whole, engine))
    assert got.choices == expected.choices and not metric(engine, "num_preemptions_total")
