"""Images through the whole engine."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.support.vision import (
    FAMILIES,
    SMOL_VLM,
    random_image,
    reference_inputs,
    reference_logprobs,
    save_tiny_vlm,
    save_vlm_lora,
)
from truestep import ConfigError, Engine, InvalidRequestError

RESPONSE = [504, 2443, 2744, 253, 2382, 7419, 30]


def ask(*images, text="Describe the picture."):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def expected(folder, images, response=RESPONSE, adapter=None, **options):
    inputs = reference_inputs(folder, ask(*images), images, **options)
    ids = inputs["input_ids"][0].tolist()
    logprobs = reference_logprobs(folder, inputs, response, adapter)
    return ids, logprobs[np.arange(len(response)) + len(ids) - 1, response]


def count(engine, name, **labels):
    return engine._served.registry.get_sample_value(f"truestep:{name}", labels) or 0


def encoded(engine):
    return count(engine, "images_total", source="encoder")


def score(engine, *images, **options):
    return engine.score(messages=ask(*images), responses=[RESPONSE], **options)[0]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: save_tiny_vlm(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_match_transformers_and_keep_their_bits(folders, family):
    images = [random_image(90, 50, 1), random_image(40, 70, 2)]
    ids, reference = expected(folders[family], images)
    with Engine(folders[family], kv_cache_dtype="float32") as engine:
        cold = score(engine, *images)
        assert score(engine, *images) == cold
        reply = engine.chat(ask(*images), max_tokens=8, seed=3, logprobs=0, ignore_eos=True)
        assert encoded(engine) == 2
    assert reply.prompt_token_ids == ids
    np.testing.assert_allclose(cold.token_logprobs, reference, atol=1e-3)

    options = {"max_num_batched_tokens": 7, "enable_prefix_caching": False, "threads": 3}
    with Engine(folders[family], kv_cache_dtype="float32", **options) as engine:
        assert score(engine, *images) == cold
        (rescored,) = engine.score(ids, [reply.token_ids], images=images)
    assert rescored == reply.choices[0].scores


def test_images_of_one_size_do_not_share_cached_work(folders):
    red, blue = (Image.new("RGB", (64, 64), colour) for colour in ("red", "blue"))
    with Engine(folders["smolvlm"]) as engine:
        cold = [score(engine, image, cache_salt=str(salt)) for salt, image in enumerate((red, blue))]
        assert cold[0] != cold[1]
        assert [score(engine, image) for image in (red, blue, red)] == [*cold, cold[0]]


def test_duplicates_in_flight_are_encoded_once(folders):
    image = random_image(64, 64)
    with Engine(folders["qwen3_vl"]) as engine, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: score(engine, image, image), range(8)))
        assert encoded(engine) == 1
    assert all(result == results[0] for result in results)


def test_a_small_embedding_cache_serves_everything_in_turn(folders):
    images = [random_image(64, 64, seed) for seed in range(6)]
    with Engine(folders["qwen2_5_vl"]) as engine:
        alone = [score(engine, image) for image in images]
        one = int(count(engine, "encoder_cache_bytes")) // len(images)
    with Engine(folders["qwen2_5_vl"], encoder_cache_size=2 * one) as engine, ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda image: score(engine, image), images)) == alone
        assert count(engine, "encoder_cache_bytes") == 2 * one
        before = encoded(engine)
        for index in (0, 1, 0, 2, 0):  # the least recently used goes, which is never image 0
            score(engine, images[index], cache_salt="lru")
        assert encoded(engine) == before + 3
        with pytest.raises(InvalidRequestError, match="--encoder-cache-size"):
            score(engine, *images[:3])


def test_preempted_sequences_keep_their_images(folders):
    chats = [ask(random_image(56, 56, seed)) for seed in range(5)]
    options = {"max_tokens": 60, "seed": 1, "ignore_eos": True, "logprobs": 1}
    with Engine(folders["qwen3_vl"]) as engine:
        alone = [engine.chat(chat, **options) for chat in chats]
    room = 2 * (len(alone[0].prompt_token_ids) + 50)
    with Engine(folders["qwen3_vl"], kv_cache_tokens=room) as engine:
        assert [reply.choices for reply in engine.chat(chats, **options)] == [r.choices for r in alone]
        assert count(engine, "num_preemptions_total") > 0


def test_adapters_on_the_tower_have_their_own_embeddings(folders, tmp_path):
    folder, image = folders["smolvlm"], random_image(60, 40)
    adapters = {name: save_vlm_lora(folder, tmp_path / name, seed) for seed, name in enumerate("ab")}
    with Engine(folder, lora_modules=adapters, kv_cache_dtype="float32") as engine:
        for name in ("a", None, "b", "a"):
            _, reference = expected(folder, [image], adapter=adapters.get(name))
            np.testing.assert_allclose(
                score(engine, image, adapter=name).token_logprobs, reference, atol=1e-3
            )
        assert encoded(engine) == 3


def test_new_weights_encode_afresh(folders, tmp_path):
    image, other = random_image(60, 40), save_tiny_vlm(tmp_path, "smolvlm", seed=5)
    with Engine(folders["smolvlm"], enable_updates=True, kv_cache_dtype="float32") as engine:
        score(engine, image)
        engine.update_weights(other)
        np.testing.assert_allclose(
            score(engine, image).token_logprobs, expected(other, [image])[1], atol=1e-3
        )


def test_aborts_while_encoding_return_everything(folders):
    with Engine(folders["smolvlm"]) as engine:
        for seed in range(40):
            engine.stream_chat(ask(random_image(64, 64, seed % 7)), n=2).close()
        assert asyncio.run(engine.achat(ask(random_image(64, 64, 3)), max_tokens=2)).token_ids
        engine._served.reset_prefix_cache()
        assert count(engine, "encoder_cache_bytes") == count(engine, "kv_cache_blocks", state="used") == 0


def test_a_text_model_refuses_images(tiny_model):
    with Engine(tiny_model) as engine, pytest.raises(InvalidRequestError, match="takes no images"):
        engine.chat(ask(random_image(32, 32)))
    with pytest.raises(ConfigError, match="--mm-processor-kwargs"):
        Engine(tiny_model, mm_processor_kwargs={"do_resize": False})


def test_the_real_model_is_within_tolerance():
    image = Image.new("RGB", (800, 450), "white")
    image.paste("red", (300, 100, 550, 350))
    options = {"do_image_splitting": False}
    with Engine(SMOL_VLM, mm_processor_kwargs=options) as engine:
        reply = engine.chat(ask(image), temperature=0, max_tokens=24, logprobs=0)
    ids, reference = expected(SMOL_VLM, [image], reply.token_ids, **options)
    errors = np.abs(reply.choices[0].scores.token_logprobs - reference)
    assert reply.prompt_token_ids == ids
    assert "red" in reply.text.lower()
    assert errors.max() < 0.02
    assert errors.mean() < 0.002


def test_an_image_with_too_many_patches_is_scaled_down_unless_its_size_is_set(start, tmp_path):
    engine, image = start(save_tiny_vlm(tmp_path, "qwen3_vl"), max_image_patches=64), random_image(100, 100)
    with pytest.raises(InvalidRequestError, match=r"--max-image-patches.*lower max_pixels"):
        score(engine, image, mm_processor_kwargs={"max_pixels": 6400})
    assert not encoded(engine)
    assert score(engine, image) == score(engine, image, mm_processor_kwargs={"max_pixels": 1024})
    assert encoded(engine) == 1
