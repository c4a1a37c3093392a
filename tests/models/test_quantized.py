"""Scores from quantised weights, against transformers on the same values in float32."""

import functools
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file

from tests.checkpoints.editing import edit_tensors
from tests.checkpoints.gguf_files import save_gguf
from tests.checkpoints.packers import save_packed
from tests.models.harness import WIDE, Chunk, LoadedModel, random_ids
from tests.models.test_vision import finish
from tests.support import vision
from tests.support.models import reference_logprobs, save_lora, save_tiny_llama
from tests.support.rounding import round_in_place
from truestep.backends.batch import NO_ADAPTER
from truestep.backends.eager.backend import EagerBackend
from truestep.backends.native.backend import NativeBackend
from truestep.checkpoints.adapters import load_adapter
from truestep.checkpoints.quantization import OnlineQuantization
from truestep.vision.tower import VisionEncoder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = random_ids(40)
ROUNDINGS = {"int8": OnlineQuantization(8), "int4": OnlineQuantization(4, ("*.k_proj",))}
PACKINGS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 96, "desc_act": True},
    "gptq8": {"quant_method": "gptq", "bits": 8, "group_size": -1, "sym": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "modules_to_not_convert": ["up_proj"]},
}
GGUF_TYPES = {
    "Q4_K_M": {"*": "Q4_K", "attn_v": "Q6_K", "ffn_down": "Q6_K", "output": "Q6_K"},
    "mixed": {"*": "Q4_0", "attn_q": "Q5_0", "attn_k": "Q8_0", "ffn_up": "Q5_K", "token_embd": "Q6_K"},
}
CASES = [*ROUNDINGS, *PACKINGS, *GGUF_TYPES]


def save_rounded(source, folder, bits_of):
    """A float32 copy with the values that rounding gives."""
    tensors = load_file(source / "model.safetensors")
    names = sorted(tensors, key=lambda name: "q_proj" not in name)  # queries, keys, values
    changes = {name: tensors[name].float().contiguous() for name in names if tensors[name].ndim > 1}
    round_in_place({name: tensor.flatten(1) for name, tensor in changes.items()}, bits_of)
    edit_tensors(shutil.copytree(source, folder / "plain") / "model.safetensors", changes)
    return folder / "plain"


@pytest.fixture(scope="module")
def saved(tmp_path_factory, small_model):
    """For each case: the model to load, its values in float32, and their scores."""
    wide = save_tiny_llama(tmp_path_factory.mktemp("wide"), **WIDE)

    def bits_of(case, name):
        return 8 if case == "int8" or "layers" not in name else None if "k_proj" in name else 4

    @functools.cache
    def save(case):
        folder = tmp_path_factory.mktemp(case)
        if case in ROUNDINGS:
            model, plain = small_model, save_rounded(small_model, folder, functools.partial(bits_of, case))
        elif case in PACKINGS:
            model, plain = save_packed(wide, folder, **PACKINGS[case])
        else:
            model, plain = save_gguf(wide, folder, GGUF_TYPES[case])
        return model, plain, reference_logprobs(plain, IDS)

    return save


def assert_close(backend, got, expected, share=0.04):
    if isinstance(backend, EagerBackend):
        assert_allclose(got, expected, atol=2e-4, rtol=0)
    else:  # the integer kernels round the activations too
        assert np.abs(got - expected).mean() < share * expected.std()


@pytest.mark.parametrize("case", CASES)
def test_scores(backend, saved, case):
    path, _, expected = saved(case)
    assert_close(
        backend, LoadedModel(backend, path, quantization=ROUNDINGS.get(case)).logprobs(Chunk(IDS)), expected
    )


@pytest.mark.parametrize("case", CASES)
def test_batching_does_not_change_a_bit(saved, case, request):
    backend = NativeBackend(threads=2)
    request.addfinalizer(backend.close)
    model = LoadedModel(backend, saved(case)[0], quantization=ROUNDINGS.get(case))
    alone = model.logprobs(Chunk(IDS))
    together = model.logprobs(Chunk(random_ids(7, seed=1), sequence=1), Chunk(IDS[:38], sequence=2))[7:]
    stepped = [model.logprobs(Chunk(IDS[at : at + 1], at, sequence=2)) for at in (38, 39)]
    assert_array_equal(np.vstack([together, *stepped]), alone)


@pytest.mark.parametrize("case", ["int8", "gptq", "Q4_K_M"])
def test_an_adapter_equals_peft(backend, saved, tmp_path, case):
    path, plain, _ = saved(case)
    model, adapter = LoadedModel(backend, path, quantization=ROUNDINGS.get(case)), save_lora(plain, tmp_path)
    backend.set_adapter(0, load_adapter(str(adapter), model.sites, max_rank=16).changes)
    got, expected = model.logprobs(Chunk(IDS, adapter=0)), reference_logprobs(plain, IDS, adapter)
    assert_close(backend, got, expected, 0.043 if case == "int8" else 0.04)  # its inputs are the coarsest


def test_an_int8_tower(backend, tmp_path):
    folder = vision.save_tiny_vlm(tmp_path / "model", "qwen3_vl")
    plain = save_rounded(folder, tmp_path, lambda name: None if "pos_embed" in name else 8)
    images = [vision.preprocess(folder, vision.random_image(70, 45))]
    encoder = VisionEncoder(LoadedModel(backend, folder, quantization=OnlineQuantization(4)).tower, backend)
    assert_close(
        backend, finish(encoder.encode(images, NO_ADAPTER))[0], vision.reference_embeddings(plain, images)[0]
    )


@pytest.mark.parametrize("kind", ["linear", "yarn", "llama3"])
def test_gguf_rope_scaling_with_biases_and_a_tied_head(tmp_path, kind):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    rope = {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0}
    rope |= {} if kind == "linear" else {"original_max_position_embeddings": 128}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    options = {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}
    source = save_tiny_llama(tmp_path / "source", **WIDE, **options, rope_parameters=rope)
    if kind == "llama3":
        scaled = LlamaRotaryEmbedding(LlamaConfig.from_pretrained(source)).inv_freq.numpy()
        written = {"extra": {"rope_freqs.weight": (500.0 ** -(np.arange(32) / 32) / scaled).astype("f4")}}
    else:
        scaling = {"type": kind, "factor": 4.0, "original_context_length": 128}
        written = {"keys": {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}}
    path, plain = save_gguf(source, tmp_path, {"*": "BF16"}, **written)
    backend = EagerBackend(threads=1)
    assert_close(backend, LoadedModel(backend, path).logprobs(Chunk(IDS)), reference_logprobs(plain, IDS))
