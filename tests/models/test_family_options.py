"""Config options, file layouts and real weights, beyond the one checkpoint of each family that all share."""

import functools
import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from peft import PeftModel
from safetensors.torch import load_file, save_file

from tests.checkpoints.editing import edit_json, edit_tensors
from tests.checkpoints.packers import pack_module
from tests.engine.helpers import metric
from tests.models.harness import Chunk, LoadedModel, random_ids
from tests.models.test_vision import CHAT, IMAGES
from tests.support import vision
from tests.support.families import (
    MIXED_LAYERS,
    ORIGINAL_LENGTH,
    load_reference,
    logprobs,
    marked,
    save_family,
)
from tests.support.models import save_random_lora
from truestep import Engine
from truestep.backends.eager.backend import EagerBackend
from truestep.backends.native.backend import NativeBackend
from truestep.checkpoints.adapters import load_adapter
from truestep.errors import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = random_ids(70)
GPT2 = "openai-community/gpt2"
assert_close = functools.partial(assert_allclose, atol=2e-4, rtol=0)


@pytest.fixture
def native():
    made = NativeBackend(threads=1)
    yield made
    made.close()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save_family(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def copy(saved, tmp_path):
    return lambda family: shutil.copytree(saved(family), tmp_path / "copy")


def scores(backend, folder):
    return LoadedModel(backend, folder).logprobs(Chunk(IDS))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mistral", {"sliding_window": None, "head_dim": None}),
        ("mistral", MIXED_LAYERS),
        ("qwen2", {"use_sliding_window": False, "head_dim": 20}),
        ("qwen3", {"attention_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 3, "use_sliding_window": False}),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 2, "linear_num_key_heads": 6, "rms_norm_eps": 0.1}),
        ("gemma", {"hidden_act": "gelu", "attention_bias": True, "tie_word_embeddings": False}),
        ("gemma3_text", {"final_logit_softcapping": 4.0, "hidden_activation": "relu"}),
        ("phi", {"partial_rotary_factor": 0.4, "tie_word_embeddings": True, "layer_norm_eps": 0.1}),
        ("phi3", {"rope_parameters": {"rope_type": "default"}, "sliding_window": None}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 100, "tie_word_embeddings": False}),
        ("mistral3", {"model_type": "mistral", "rope_parameters": None, "sliding_window": None}),
        ("nemotron_h", {"moe_latent_size": 40, "n_groups": 1, "n_group": 1, "topk_group": 1}),
        (
            "granitemoehybrid",
            {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2},
        ),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu", "n_head": 12}),
    ],
    ids=str,
)
def test_an_option_equals_transformers(native, tmp_path, family, config):
    folder = save_family(tmp_path, family, **config)
    assert_close(scores(native, folder), logprobs(load_reference(folder), IDS))


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("mistral", "sliding_window", 0),
        ("mistral", "attention_bias", True),
        ("mistral", "per_layer_config", {"1": {"sliding_window": 5}}),
        ("mixtral", "num_experts_per_tok", 6),
        ("qwen2", "is_causal", False),
        ("qwen2", "layer_types", ["chunked_attention"] * 3),
        ("qwen3_5_text", "layer_types", ["linear_attention"] * 4),
        ("qwen3_5_text", "hidden_act", "gelu"),
        ("qwen3_5_text", "attention_bias", True),
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma2", "final_logit_softcapping", 0.0),
        ("gemma2", "hidden_activation", "mish"),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("phi", "qk_layernorm", True),
        ("gpt2", "add_cross_attention", True),
        ("glm4_moe", "scoring_func", "softmax"),
        ("glm4_moe", "topk_group", 5),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "num_kv_shared_layers", 3),
        ("nemotron_h", "time_step_limit", [0.1, 9.0]),
    ],
    ids=str,
)
def test_an_unsupported_option_is_named(native, copy, family, field, value):
    folder = copy(family)
    edit_json(folder / "config.json", **{field: value})
    with pytest.raises(CheckpointError, match=field):
        LoadedModel(native, folder)


@pytest.mark.parametrize("served", [ORIGINAL_LENGTH, ORIGINAL_LENGTH + 1])
def test_the_served_length_picks_the_long_rope_factors(saved, served):
    with Engine(
        saved("phi3"), max_model_len=served, kv_cache_tokens=128, threads=1, kv_cache_dtype="float32"
    ) as engine:
        got = engine.score(IDS[:1], [IDS[1:30]])[0].token_logprobs
    expected = logprobs(load_reference(saved("phi3")), IDS[:served])
    assert_close(got, expected[np.arange(29), IDS[1:30]])


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen3_5_moe", "gemma3"])
def test_both_of_transformers_layouts_give_the_same_bits(native, saved, copy, family):
    folder = copy(family)
    tensors = load_reference(folder).to(torch.bfloat16).state_dict()
    assert tensors.keys() != load_file(folder / "model.safetensors").keys() or family == "qwen3_5_moe"
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    assert_array_equal(scores(native, folder), scores(native, saved(family)))


def test_experts_that_are_stored_by_inputs_give_the_same_bits(native, saved, copy):
    """As Qwen3-VL's mixtures are published."""
    folder = copy("qwen3_vl_moe")
    tensors = load_file(folder / "model.safetensors")
    turned = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    assert {tensor.ndim for tensor in turned.values()} == {3}
    save_file(tensors | turned, folder / "model.safetensors")
    assert_array_equal(scores(native, folder), scores(native, saved("qwen3_vl_moe")))


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("glm4_moe", ["model.layers.3.eh_proj.weight", "model.layers.3.self_attn.q_proj.weight"]),
        ("gemma4_text", ["model.layers.3.self_attn.k_proj.weight", "model.layers.2.self_attn.k_norm.weight"]),
    ],
)
def test_published_tensors_that_transformers_leaves_out(native, saved, copy, family, names):
    file = copy(family) / "model.safetensors"
    save_file(load_file(file) | {name: torch.ones(4, 4) for name in names}, file)
    assert_array_equal(scores(native, file.parent), scores(native, saved(family)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning:peft")
def test_an_adapter_on_interleaved_experts_equals_peft(native, saved, tmp_path):
    folder, targets = saved("gpt_oss"), ["experts.gate_up_proj", "experts.down_proj"]
    adapter = save_random_lora(
        load_reference(folder), tmp_path, 0, target_modules=[], target_parameters=targets
    )
    check_adapter(native, folder, adapter)


def test_draft_layers_are_left_out(native, saved, copy):
    folder = copy("qwen3_5")
    edit_tensors(folder / "model.safetensors", {"mtp.fc.weight": torch.ones(4, 4)})
    assert_array_equal(scores(native, folder), scores(native, saved("qwen3_5")))


@pytest.mark.parametrize(
    ("family", "method"),
    [("gpt2", "gptq"), ("phi3", "awq"), ("mixtral", "gptq"), ("qwen3_5_text", "awq")],
)
def test_gptq_and_awq_equal_transformers_on_the_same_values(tmp_path, family, method):
    inner = {"n_inner" if family == "gpt2" else "intermediate_size": 96}
    plain = save_family(tmp_path / "plain", family, **inner)
    packed = shutil.copytree(plain, tmp_path / "packed")
    config = {"quant_method": method, "bits": 4, "group_size": 32}
    codes, rounded = {}, {}
    for name, tensor in load_file(plain / "model.safetensors").items():
        if tensor.ndim == 2 and (".h." in name or ".layers." in name) and len(tensor) % 8 == 0:
            turn = np.transpose if family == "gpt2" else np.asarray
            parts, values = pack_module(turn(tensor.float().numpy()), config)
            codes |= {name.replace("weight", part): torch.tensor(x).contiguous() for part, x in parts.items()}
            codes[name], rounded[name] = None, torch.tensor(turn(values)).contiguous()
    edit_tensors(packed / "model.safetensors", codes)
    edit_tensors(plain / "model.safetensors", rounded)
    edit_json(packed / "config.json", quantization_config=config)
    assert_close(scores(EagerBackend(threads=1), packed), logprobs(load_reference(plain), IDS))


def check_adapter(backend, folder, adapter):
    model = LoadedModel(backend, folder)
    backend.set_adapter(0, load_adapter(str(adapter), model.sites, max_rank=8).changes)
    expected = logprobs(PeftModel.from_pretrained(load_reference(folder), adapter), IDS)
    assert_close(model.logprobs(Chunk(IDS, adapter=0)), expected)
    assert np.abs(model.logprobs(Chunk(IDS)) - expected).mean() > 0.01


@pytest.mark.parametrize("targets", [["gate_up_proj"], ["experts.down_proj", "1.mlp.gate.weight"]])
def test_an_adapter_on_some_parameters_of_a_mixture_equals_peft(native, saved, tmp_path, targets):
    folder = saved("qwen3_5_moe")
    options = {"target_modules": [], "target_parameters": targets, "alpha_pattern": {targets[-1]: 3}}
    check_adapter(native, folder, save_random_lora(load_reference(folder), tmp_path, 0, **options))


def test_an_adapter_with_a_module_for_each_expert_equals_peft(native, saved, tmp_path):
    """As PEFT saved them before transformers 5."""
    folder, targets, tensors = saved("mixtral"), ["w1", "w2", "w3", "gate", "q_proj"], {}
    torch.manual_seed(0)
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.split(".")[-2] in targets:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(4, weight.shape[1]) / 10
            tensors[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], 4) / 10
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8}
    edit_json(tmp_path / "adapter_config.json", **config, target_modules=targets)
    check_adapter(native, folder, tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_hybrid_sees_images_as_transformers_does(saved, family):
    folder, images = saved(family), IMAGES[:2]
    inputs = vision.reference_inputs(folder, CHAT, images)
    ids = inputs["input_ids"][0].tolist()
    settings = {"threads": 1, "kv_cache_dtype": "float32", "kv_cache_tokens": 512}
    with Engine(folder, **settings, max_num_batched_tokens=19) as engine:
        cold, cached = (engine.generate(ids, images=images, max_tokens=5, seed=0, logprobs=0) for _ in "ab")
    expected = vision.reference_logprobs(folder, inputs, cold.token_ids)[len(ids) - 1 :]
    assert_close(cold.choices[0].scores.token_logprobs, expected[np.arange(5), cold.token_ids])
    assert cached.cached_tokens > 0
    assert cached.choices == cold.choices


@pytest.mark.parametrize("family", marked(["nemotron_h", "lfm2", "gemma4_text", "deepseek_v3"]))
def test_drafts_change_no_bit(saved, family):
    def choices(speculate):
        with Engine(saved(family), speculate=speculate, threads=1, kv_cache_tokens=256) as engine:
            options = {"logit_bias": {5: 9, 6: 9}, "seed": 1, "logprobs": 1, "ignore_eos": True}
            done = engine.generate([5, 6, 5, 5, 6, 6] * 5, max_tokens=60, **options)
            return done.choices, speculate != "off" and metric(engine, "spec_decode_num_draft_tokens_total")

    drafted, drafts = choices("ngram")
    assert drafts > 0 and drafted == choices("off")[0]


def test_the_real_gpt2_writes_what_transformers_writes():
    with Engine(GPT2, threads=2, kv_cache_tokens=64, kv_cache_dtype="float32") as engine:
        reply = engine.generate("The capital of France is", max_tokens=8, temperature=0, logprobs=0)
    ids = [464, 3139, 286, 4881, 318, *reply.token_ids]
    expected = logprobs(load_reference(GPT2), ids)[4:-1]
    assert reply.token_ids == expected.argmax(1).tolist()
    assert_allclose(reply.choices[0].scores.token_logprobs, expected.max(1), atol=1e-3)
