import functools

import pytest

from tests.models.harness import VOCAB
from tests.support.models import save_lora, save_tiny_llama
from tests.support.vision import save_tiny_vlm, save_vlm_lora


@pytest.fixture(scope="session")
def biased_model(tmp_path_factory):
    """Six heads over two KV heads, a bias on every matrix, and an adapter on those and on the head."""
    folder = tmp_path_factory.mktemp("biased")
    model = save_tiny_llama(folder / "model", vocab_size=VOCAB, attention_bias=True, mlp_bias=True)
    return model, save_lora(model, folder / "adapter", target_modules=".*_proj|lm_head")


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Three heads over one KV head, and an adapter on the tower and the decoder."""

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        model = save_tiny_vlm(folder / "model", family)
        return model, save_vlm_lora(model, folder / "adapter")

    return save
