import json
import os
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

from tests.cuda.stand_in import NeverWaits
from tests.models.harness import VOCAB, make_batch, open_cache
from tests.support.models import randomise
from truestep.backends.cache import group_layers
from truestep.backends.cuda.backend import CudaBackend
from truestep.backends.eager.backend import EagerBackend
from truestep.config import EngineConfig

ON_GPU = os.environ.get("TRITON_INTERPRET") != "1"
NEEDS_GPU = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
SLOW_ON_CPU = pytest.mark.skipif(False, reason="quick on a GPU") if ON_GPU else pytest.mark.slow
DTYPES = ["float32", "float16", "bfloat16"]
# Of a value's size plus its row's. In 16 bits, that is eight times the error of rounding once.
TOLERANCES = {"float32": 2e-5, "float16": 2**-8, "bfloat16": 2**-5}

LLAMA = {"vocab_size": VOCAB, "hidden_size": 40, "intermediate_size": 52, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 24, "max_position_embeddings": 256}


def save_llama(folder, seed=0, **config):
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**LLAMA | config))
    randomise(model, seed).save_pretrained(folder)
    save_tokenizer(folder, VOCAB)
    return folder


def save_adapter(folder, seed):
    """In PEFT's layout, for `save_llama`."""
    tensors, width = {}, LLAMA["hidden_size"]
    for module, outputs in (("model.layers.0.self_attn.v_proj", LLAMA["head_dim"]), ("lm_head", VOCAB)):
        for half, shape in (("A", (2, width)), ("B", (outputs, 2))):
            tensors[f"base_model.model.{module}.lora_{half}.weight"] = normal(*shape, seed=seed, scale=0.3)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 2,
        "target_modules": ["layers.0.self_attn.v_proj", "lm_head"],
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def save_tokenizer(folder, size):
    """Token i is the word `ti`."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"t{token}": token for token in range(size)}, unk_token="t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t2").save_pretrained(folder)


def normal(*shape, seed=0, scale=1.0):
    return np.random.default_rng([seed, *shape]).normal(0, scale, shape).astype(np.float32)


def cuda_backend(dtype="float32", **settings):
    return CudaBackend(EngineConfig(model="", device="cuda", dtype=dtype, **settings), 1, 0)


def matrix(backend, name, outputs, inputs, seed=0):
    return backend.matrix(
        name, (outputs, inputs), np.float32, [normal(outputs, inputs, seed=seed, scale=inputs**-0.5)]
    )


def make_cache(backend, layers, dtype="float32"):
    """Full of NaN, as a used one may be."""
    cache = open_cache(backend, group_layers(layers), dtype)
    for store in (store for stores in cache._stores for store in stores):
        store.fill_(torch.nan if store.is_floating_point() else 99)
    if ON_GPU:
        torch.cuda.synchronize()
    return cache


@contextmanager
def refusing_to_wait():
    """Whatever would synchronise the host with a GPU raises."""
    if not ON_GPU:
        with NeverWaits():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def given(x, *chunks, **fields):
    """A batch whose rows have x as their inputs."""
    return replace(
        make_batch(*chunks, **fields), embedded_rows=np.arange(len(x), dtype=np.int32), embeddings=x
    )


def assert_close(got, expected, dtype, subject=""):
    sizes = np.abs(expected) + np.sqrt(np.square(expected).mean(axis=1, keepdims=True)) + 1e-30
    assert got.shape == expected.shape
    assert_allclose((got - expected) / sizes, 0, atol=TOLERANCES[dtype], err_msg=str(subject))


def assert_matches_eager(build, batches, dtype="float32", **settings):
    """`build` makes a program without a head from a back end. Returns the GPU's results."""
    plain, program = build(EagerBackend(1)), build(cuda_backend(dtype, **settings))
    results = [program.run(batch) for batch in batches]
    for batch, result in zip(batches, results, strict=True):
        expected = plain.run(batch)
        assert expected.finite.all()
        assert_close(result.hidden, expected.hidden, dtype)
    return results
