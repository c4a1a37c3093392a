"""Gemma's images, whose tokens attend to each other both ways."""

import functools
import shutil

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.checkpoints.editing import edit_json
from tests.engine.helpers import assert_idle, metric, paused
from tests.support.families import load_reference
from tests.support.gemma import KINDS, reference_inputs, reference_logprobs, rename_as_published, save_gemma
from tests.support.models import save_random_lora
from tests.support.vision import random_image
from truestep import InvalidRequestError, SamplingParams
from truestep.request import Request

IMAGES = [random_image(60, 41), random_image(20, 90, seed=1), random_image(33, 33, seed=2)]
FIRST, SECOND, THIRD = ({"type": "image", "image": image} for image in IMAGES)
TEXT = {"type": "text", "text": "\nAnd this one, which is not like the others?"}
MESSAGES = [{"role": "user", "content": [FIRST, SECOND, TEXT, THIRD]}]
SAMPLED = {"max_tokens": 6, "seed": 1, "logprobs": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda kind: save_gemma(tmp_path_factory.mktemp("gemma"), kind))


def logprobs(reply):
    return reply.choices[0].scores.token_logprobs


@pytest.mark.parametrize("backend", ["native", "eager"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_matches_transformers(start, saved, kind, backend):
    options = {"max_soft_tokens": 140} if (kind, backend) == ("gemma4", "eager") else {}
    engine = start(saved(kind), backend=backend, kv_cache_dtype="float32")
    reply = engine.chat(MESSAGES, mm_processor_kwargs=options, **SAMPLED)
    inputs = reference_inputs(saved(kind), MESSAGES, IMAGES, **options)
    assert reply.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert_allclose(logprobs(reply), reference_logprobs(saved(kind), inputs, reply.token_ids), atol=2e-4)


@pytest.mark.parametrize("kind", ["gemma3", "gemma4 E"])
def test_an_adapter_on_the_tower_matches_peft(start, saved, tmp_path, kind):
    adapter = save_random_lora(load_reference(saved(kind)), tmp_path / "lora", seed=0)
    published = shutil.copytree(adapter, tmp_path / "published")
    if kind == "gemma3":
        rename_as_published(published / "adapter_model.safetensors")
    engine = start(saved(kind), kv_cache_dtype="float32")
    engine.load_adapter("lora", published)
    reply = engine.chat(MESSAGES, adapter="lora", **SAMPLED)
    inputs = reference_inputs(saved(kind), MESSAGES, IMAGES)
    assert_allclose(
        logprobs(reply), reference_logprobs(saved(kind), inputs, reply.token_ids, adapter), atol=2e-4
    )


def test_an_adapter_whose_patterns_fit_a_tower_that_it_leaves_alone(start, saved, tmp_path):
    explicit = save_random_lora(
        load_reference(saved("gemma3")), tmp_path / "lora", seed=0, target_modules=".*language_model.*q_proj"
    )
    loose = shutil.copytree(explicit, tmp_path / "loose")
    edit_json(loose / "adapter_config.json", target_modules=["q_proj"])
    engine, replies = start(saved("gemma3")), []
    for adapter in (explicit, loose):
        engine.load_adapter(adapter.name, adapter)
        replies.append(engine.chat(MESSAGES, adapter=adapter.name, **SAMPLED))
    assert_array_equal(*map(logprobs, replies))


@pytest.mark.parametrize("kind", ["gemma3", "gemma4"])
def test_the_same_bits_however_steps_are_cut(start, saved, kind):
    alone = start(saved(kind), enable_prefix_caching=False)
    chats = [[{"role": "user", "content": [x, TEXT, y]}] for x in (FIRST, SECOND) for y in (FIRST, THIRD)]
    sampling = SAMPLED | {"max_tokens": 80}
    expected = [alone.chat(chat, **sampling) for chat in chats]
    blocks = -(-len(expected[0].prompt_token_ids) // 16)
    engine = start(
        saved(kind), max_num_batched_tokens=70, block_size=16, kv_cache_tokens=16 * (2 * blocks + 4)
    )
    prompts = [engine._served.prompter.chat(chat) for chat in chats]
    requests = [
        Request(prompt_ids=x.ids, images=x.images, sampling=SamplingParams(**sampling)) for x in prompts
    ]
    with paused(engine):
        calls = [engine._served.submit([each]) for each in requests]
    for call, reply in zip(calls, expected, strict=True):
        assert_array_equal(logprobs(call.result()[0]), logprobs(reply))
    assert metric(engine, "num_preemptions_total") > 0
    assert_idle(engine)


@pytest.mark.parametrize("kind", ["gemma3", "gemma4"])
def test_a_hit_that_ends_inside_an_image(start, saved, kind):
    engine = start(saved(kind), max_num_batched_tokens=70, block_size=16)
    chat = [{"role": "user", "content": [FIRST, TEXT]}]
    first = engine.chat(chat, **SAMPLED)
    cache = engine._served.core.scheduler.cache
    assert_array_equal(logprobs(engine.chat(chat, **SAMPLED)), logprobs(first))
    *_, path = cache._recent  # the blocks of that hit
    engine._served.core.between_steps(lambda: cache.pool.forget(path[1])).result()
    again = engine.chat(chat, **SAMPLED)
    assert again.cached_tokens == 16
    assert_array_equal(logprobs(again), logprobs(first))


def test_what_cannot_be_computed_is_refused(start, saved):
    engine = start(saved("gemma3"), max_num_batched_tokens=35)
    with pytest.raises(InvalidRequestError, match=r"36 tokens .* 35 \(--max-num-batched-tokens"):
        engine.chat(MESSAGES)
    assert len(engine.chat([{"role": "user", "content": "Hi"}], **SAMPLED).token_ids) == 6
    engine = start(saved("gemma3"))
    with pytest.raises(InvalidRequestError, match="may not end inside an image"):
        engine.generate("<start_of_image>" + "<image_soft_token>" * 36, images=IMAGES[:1])
    with pytest.raises(InvalidRequestError, match="do_pan_and_scan"):
        engine.chat(MESSAGES, mm_processor_kwargs={"do_pan_and_scan": True})
    with pytest.raises(InvalidRequestError, match="outside the vocabulary"):
        engine.generate([10**6, engine._served.tokenizer.encode("<start_of_image>")[0]], images=IMAGES[:1])
    with pytest.raises(InvalidRequestError, match="one of 70, 140"):
        start(saved("gemma4")).chat(MESSAGES, mm_processor_kwargs={"max_soft_tokens": 100})


@pytest.mark.parametrize("kind", ["gemma3", "gemma4"])
def test_without_an_image_processor_text_is_the_same(start, saved, tmp_path, kind):
    bare = shutil.copytree(
        saved(kind), tmp_path / "bare", ignore=shutil.ignore_patterns("*processor_config.json")
    )
    chat = [{"role": "user", "content": [TEXT, TEXT]}]
    whole, text_only = start(saved(kind), enable_updates=True), start(bare)
    expected = text_only.chat(chat, **SAMPLED)
    assert_array_equal(logprobs(whole.chat(chat, **SAMPLED)), logprobs(expected))
    with pytest.raises(InvalidRequestError, match="takes no images"):
        text_only.chat(MESSAGES)
    before = whole.chat(MESSAGES, **SAMPLED)
    whole.update_weights(bare)  # a trainer need not save the processor
    assert_array_equal(logprobs(whole.chat(MESSAGES, **SAMPLED)), logprobs(before))
