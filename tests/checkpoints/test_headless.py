"""A decoder as an embedder: loaded without its head, maybe from files that never had one."""

import pytest
import torch
from numpy.testing import assert_allclose
from peft import LoraConfig, get_peft_model
from transformers import AutoModel

from tests.models.harness import VOCAB, Chunk, make_batch, open_cache, random_ids
from tests.support.models import save_tiny_llama
from truestep.backends.eager.backend import EagerBackend
from truestep.checkpoints.adapters import load_adapter
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models import bytes_to_load, load_parts

IDS = random_ids(9)


@pytest.mark.parametrize("files", ["whole", "base"])
def test_hidden_states_equal_those_of_the_base_model_with_its_adapter(tmp_path, files):
    base = AutoModel.from_pretrained(save_tiny_llama(tmp_path / "whole", vocab_size=VOCAB), dtype="float32")
    base.save_pretrained(tmp_path / "base")
    config = LoraConfig(
        task_type="FEATURE_EXTRACTION", target_modules="layers.*_proj", init_lora_weights=False
    )
    reference = get_peft_model(base, config)
    reference.save_pretrained(tmp_path / "lora")

    checkpoint, backend, steps = Checkpoint.open(str(tmp_path / files)), EagerBackend(threads=1), []
    weights = Weights(checkpoint, backend, steps.append)
    decoder = load_parts(checkpoint.config, weights, head=False).decoder
    assert decoder.head is None
    assert sum(steps) == bytes_to_load(checkpoint, head=False)
    backend.set_adapter(0, load_adapter(str(tmp_path / "lora"), weights.sites, 8).changes)
    cache = open_cache(backend, decoder.cache_groups)
    hidden = backend.compile(decoder.forward, None, cache).run(make_batch(Chunk(IDS, adapter=0))).hidden
    with torch.inference_mode():
        assert_allclose(hidden, reference(input_ids=torch.tensor([IDS])).last_hidden_state[0], atol=1e-4)


def test_a_base_model_cannot_be_given_a_head(tmp_path):
    whole = save_tiny_llama(tmp_path / "whole", vocab_size=VOCAB)
    AutoModel.from_pretrained(whole).save_pretrained(tmp_path / "base")
    checkpoint = Checkpoint.open(str(tmp_path / "base"))
    with pytest.raises(CheckpointError, match=r"lm_head\.weight is missing"):
        load_parts(checkpoint.config, Weights(checkpoint, EagerBackend(threads=1)))
