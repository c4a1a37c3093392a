import base64
import io

import numpy as np
import pytest
import torch

from tests.server.reference import Reference
from tests.support.families import load_reference, save_family
from tests.support.server import serving
from tests.support.training import slow
from tests.support.vision import random_image
from truestep import ConfigError, InvalidRequestError

PROMPT = [*range(100, 120), *range(100, 121)]  # it repeats, so that tokens are drafted
RECORDING = {"enable_return_routed_experts": True, "kv_cache_dtype": "float32"}
ASKED = {"return_routed_experts": True, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Its second layer is dense, and it has more experts than bfloat16 can count."""
    sizes = {"num_experts": 300, "moe_intermediate_size": 4}
    return save_family(tmp_path_factory.mktemp("mixture"), "qwen3_moe", **sizes)


def transformers_routes(model, ids):
    """What each layer's experts are told by its router, sorted."""
    routes, hooks = {}, []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            layer = int(name.partition("layers.")[2].partition(".")[0])
            hooks.append(module.register_forward_pre_hook(lambda _, x, at=layer: routes.update({at: x[1]})))
    with torch.no_grad():
        model(input_ids=torch.tensor([ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    dense = torch.zeros_like(next(iter(routes.values())))
    layers = range(model.config.get_text_config().num_hidden_layers)
    return torch.stack([routes.get(layer, dense) for layer in layers], 1).sort().values.numpy()


def assert_routes(model, completion):
    for choice in completion.choices:
        ids = (completion.prompt_token_ids + choice.token_ids)[:-1]
        np.testing.assert_array_equal(np.sort(choice.routed_experts), transformers_routes(model, ids))


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_routes_are_those_of_transformers_through_hits_drafts_and_preemption(start, mixture, backend):
    tight = {"kv_cache_tokens": 128, "max_num_batched_tokens": 16, "speculate": "ngram"}
    engine, model = start(mixture, backend=backend, **tight, **RECORDING), load_reference(mixture)
    assert engine.generate(PROMPT, max_tokens=1).choices[0].routed_experts is None
    hit = engine.generate([*PROMPT[:37], 7, 8], max_tokens=3, **ASKED)
    assert hit.cached_tokens == 37
    assert_routes(model, hit)
    assert hit.choices[0].routed_experts.max() > 256
    assert_routes(model, engine.generate(PROMPT, max_tokens=40, n=3, allowed_token_ids=[101, 102], **ASKED))
    assert engine._served.core.scheduler.preemptions
    assert_routes(model, engine.generate(PROMPT, max_tokens=0, **ASKED))


@pytest.mark.parametrize("family", ["deepseek_v3", *slow("gpt_oss", "gemma4", "nemotron_h", "qwen3_5_moe")])
def test_each_kind_of_router_is_recorded_and_no_bit_changes(start, tmp_path, family):
    engine, options = start(save_family(tmp_path, family), **RECORDING), {"max_tokens": 4, "logprobs": 0}
    first, again = (engine.generate(PROMPT, **options, **ASKED) for _ in range(2))
    for completion in (first, again):
        assert_routes(load_reference(tmp_path), completion)
    plain = start(tmp_path, kv_cache_dtype="float32").generate(PROMPT, seed=1, ignore_eos=True, **options)
    assert plain.choices[0].scores.token_logprobs.tolist() == first.choices[0].scores.token_logprobs.tolist()


def test_what_cannot_be_recorded_is_refused(start, mixture, tmp_path):
    with pytest.raises(InvalidRequestError, match="--enable-return-routed-experts"):
        start(mixture).generate(PROMPT, **ASKED)
    with pytest.raises(ConfigError, match="needs a mixture"):
        start(save_family(tmp_path, "llama"), **RECORDING)
    with pytest.raises(ConfigError, match="--prompt-cache-dir"):
        start(mixture, prompt_cache_dir=str(tmp_path), **RECORDING)


def test_routes_are_spelled_as_vllm_and_sglang_spell_them(mixture):
    def from_npy(choice):
        return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))

    with serving(mixture, **RECORDING) as api:
        sampling = {"max_tokens": 3, "seed": 1, "ignore_eos": True}
        [choice] = api.complete(PROMPT, return_token_ids=True, **sampling)["choices"]
        routes = from_npy(choice)
        expected = transformers_routes(load_reference(mixture), PROMPT + choice["token_ids"][:-1])
        np.testing.assert_array_equal(np.sort(routes), expected)
        chunks = api.events("/v1/completions", prompt=PROMPT, **sampling)
        np.testing.assert_array_equal(from_npy(chunks[-1]["choices"][0]), routes)
        later = sampling | {"routed_experts_prompt_start": 40}
        [choice] = api.post("/inference/v1/generate", token_ids=PROMPT, sampling_params=later)["choices"]
        np.testing.assert_array_equal(from_npy(choice), routes[40:])
        body = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 3, "seed": 1, "ignore_eos": True}}
        data = base64.b64decode(
            api.post("/generate", return_routed_experts=True, **body)["meta_info"]["routed_experts"]
        )
        np.testing.assert_array_equal(np.frombuffer(data, np.int32).reshape(routes.shape), routes)
        assert "routed_experts" not in api.post("/generate", **body)["meta_info"]
        assert "routed_experts" not in api.complete(PROMPT, return_routed_experts=False)["choices"][0]
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        assert "routed_experts" in Reference(api).check("/v1/chat/completions", chat)
        refusal = api.refusal("/generate", routed_experts_start_len=42, **body)
        assert refusal["param"] == "routed_experts_start_len"


def test_images_are_routed_too_and_no_bit_changes(start, tmp_path):
    messages = [{"role": "user", "content": [{"type": "image", "image": random_image(64, 64)}]}]
    options = {"max_tokens": 3, "logprobs": 0, "seed": 1, "ignore_eos": True}
    engine = start(save_family(tmp_path, "qwen3_vl_moe"), **RECORDING)
    first, again = (engine.chat(messages, return_routed_experts=True, **options) for _ in range(2))
    assert again.cached_tokens and len(first.choices[0].routed_experts) == len(first.prompt_token_ids) + 2
    np.testing.assert_array_equal(first.choices[0].routed_experts, again.choices[0].routed_experts)
    assert start(tmp_path, kv_cache_dtype="float32").chat(messages, **options).choices == first.choices
