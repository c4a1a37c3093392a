import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from tests.server.pictures import CHAT, QUESTION, RESPONSE, asking, data_url, expected, file_of
from tests.support.server import NAME, serving
from tests.support.vision import random_image, save_tiny_vlm
from truestep.config import Limits
from truestep.errors import EncoderUnavailableError

WIDE, TALL = random_image(50, 30, 1), random_image(24, 40, 2)
WHOLE = {"do_image_splitting": False}
SCORED = {"sampling_params": {"max_new_tokens": 0}, "return_logprob": True, "logprob_start_len": 0}


def scores(api, *images, **body):
    reply = api.post("/v1/logprobs", messages=asking(*images), responses=[RESPONSE], **body)
    return reply["data"][0]["token_logprobs"]


def input_scores(reply):
    return [row[0] for row in reply["meta_info"]["input_token_logprobs"][1:]]


@pytest.fixture(scope="module", params=["smolvlm", "qwen3_vl"])
def family(request, tmp_path_factory):
    """A server, options for its processor, and transformers' ids and scores for WIDE and TALL."""
    folder = save_tiny_vlm(tmp_path_factory.mktemp(request.param), request.param)
    options = WHOLE if request.param == "smolvlm" else {"size": {"shortest_edge": 256, "longest_edge": 900}}
    with serving(folder) as api:
        yield api, options, *expected(folder, [WIDE, TALL], **options)


def test_chat_scores_its_prompt_as_transformers_does(family):
    api, options, ids, logprobs = family
    extra = {"mm_processor_kwargs": options, "prompt_logprobs": 0, "return_token_ids": True}
    reply = api.openai.chat.completions.create(
        model=NAME, messages=asking(WIDE, TALL), max_tokens=1, extra_body=extra
    )
    assert (reply.prompt_token_ids, reply.usage.prompt_tokens) == (ids, len(ids))
    ours = [next(iter(entry.values()))["logprob"] for entry in reply.prompt_logprobs[1:]]
    np.testing.assert_allclose(ours, logprobs[: len(ids) - 1], atol=0.02)


def test_responses_are_scored_as_transformers_does(family):
    api, options, ids, logprobs = family
    np.testing.assert_allclose(scores(api, WIDE, TALL, mm_processor_kwargs=options), logprobs[-4:], atol=0.02)
    assert api.post("/tokenize", messages=asking(WIDE, TALL), mm_processor_kwargs=options)["tokens"] == ids
    assert api.post("/tokenize", messages=asking(WIDE, TALL))["count"] > len(ids)


def test_generate_takes_expanded_ids_and_bare_base64(family):
    api, options, ids, logprobs = family
    images = [data_url(WIDE), data_url(TALL).partition(",")[2]]
    body = {"image_data": images, "mm_processor_kwargs": options, **SCORED}
    reply = api.post("/generate", input_ids=ids + RESPONSE, **body)
    np.testing.assert_allclose(input_scores(reply), logprobs, atol=0.02)


def test_a_stream_equals_the_whole_reply_and_its_rescoring(family):
    api = family[0]
    body = {"model": NAME, "messages": asking(WIDE), "max_tokens": 6, "seed": 1, "logprobs": True}
    [whole] = api.post(CHAT, **body, return_token_ids=True)["choices"]
    chunks = api.openai.chat.completions.create(**body, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole["message"]["content"]
    [again] = api.post("/v1/logprobs", messages=asking(WIDE), responses=[whole["token_ids"]])["data"]
    assert again["token_logprobs"] == [entry["logprob"] for entry in whole["logprobs"]["content"]]


def test_generate_expands_a_placeholder_once(seeing):
    body = {"image_data": data_url(WIDE), **SCORED}
    text = "Look: <image> there"
    from_text = seeing.post("/generate", text=text, **body)
    expanded = [row[1] for row in from_text["meta_info"]["input_token_logprobs"]]
    assert len(expanded) > len(seeing.tokenize(text))
    for ids in (seeing.tokenize(text), expanded):
        assert input_scores(seeing.post("/generate", input_ids=ids, **body)) == input_scores(from_text)
    for wrong in ("Look", "<image><image>"):
        assert "<image> tokens" in seeing.refusal("/generate", text=wrong, **body)["message"]


def test_generate_gives_each_prompt_its_images(seeing):
    def run(text, images):
        return seeing.post("/generate", text=text, image_data=images, **SCORED)

    wide, tall = data_url(WIDE), data_url(TALL)
    texts, images = ["<image> a", "b c", "<image><image> d"], [wide, None, [tall, wide]]
    assert list(map(input_scores, run(texts, images))) == list(map(input_scores, map(run, texts, images)))
    assert list(map(input_scores, run(texts[:1] * 2, wide))) == [input_scores(run(texts[0], wide))] * 2
    for wrong in ([wide], 5, [[5]], {"url": wide}):
        assert seeing.refusal("/generate", text=texts, image_data=wrong)["param"] == "image_data"
    assert "--max-images" in seeing.refusal("/generate", text=["<image>"] * 33, image_data=wide)["message"]


def test_red_then_blue_each_equal_their_cold_run(seeing):
    red, blue = (Image.new("RGB", (40, 40), colour) for colour in ("red", "blue"))
    cold = []
    for image in (red, blue):
        seeing.post("/reset_prefix_cache")
        cold.append(scores(seeing, image))
    assert cold[0] != cold[1]
    assert [scores(seeing, image) for image in (red, blue, red)] == [*cold, cold[0]]
    usage = seeing.post(CHAT, messages=asking(red), max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0
    assert seeing.metric("truestep:encoder_cache_bytes") > 0
    seeing.post("/reset_encoder_cache")
    assert seeing.metric("truestep:encoder_cache_bytes") == 0


def test_every_exif_orientation_is_turned_upright(seeing):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        stored = WIDE.copy()
        stored.info["exif"] = exif.tobytes()
        assert scores(seeing, file_of(WIDE, exif=exif)) == scores(seeing, ImageOps.exif_transpose(stored))


def test_transparency_is_composited_on_white(seeing):
    clear, white = Image.new("RGBA", (40, 20), (0, 0, 0, 0)), Image.new("RGB", (40, 20), "white")
    for image in (clear, white):
        ImageDraw.Draw(image).rectangle((5, 5, 20, 12), "black")
    for mode in ("RGBA", "LA", "P"):
        assert scores(seeing, clear.convert(mode)) == scores(seeing, white), mode


def test_any_mode_or_shape_is_served_or_refused(seeing):
    files = [file_of(Image.new(mode, (9, 9)), "TIFF") for mode in ("1", "L", "CMYK", "I;16", "I", "F", "LAB")]
    files += [file_of(Image.new("RGB", size)) for size in ((1, 1), (3000, 1), (1, 3000))]
    for file in files:
        reply = seeing.http.post(CHAT, json={"messages": asking(file), "max_tokens": 1})
        assert reply.status_code in (200, 400), reply.text


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": asking(b"not an image")}, "damaged"),
        ({"messages": asking(file_of(WIDE)[:200])}, "image"),
        ({"messages": asking("data:image/png;base64,@@")}, "base64"),
        ({"messages": asking("")}, "image_url"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "image": [[1]]}]}]}, "image"),
        ({"messages": [{"role": "system", "content": "an <image>"}, *asking(WIDE)]}, "placeholders"),
        ({"messages": asking(*[WIDE] * 33)}, "--max-images"),
        ({"mm_processor_kwargs": {"do_splitting": False}}, "do_splitting"),
        ({"mm_processor_kwargs": {"size": {"longest_edge": 0}}}, "size.longest_edge"),
        ({"mm_processor_kwargs": []}, "mm_processor_kwargs"),
    ],
)
def test_a_bad_image_request_is_refused_before_its_stream(seeing, body, words):
    assert words in seeing.refusal(CHAT, **{"messages": asking(WIDE), "stream": True} | body)["message"]


def test_a_user_may_write_the_image_tag(seeing):
    [placeholder] = seeing.tokenize("<image>")
    texts = ["What does the <image> tag do in SVG?", "What does it do?"]
    with_tag, without = (
        seeing.post("/tokenize", messages=asking(WIDE, text=text))["tokens"] for text in texts
    )
    assert with_tag.count(placeholder) == without.count(placeholder)
    assert texts[0] in seeing.post("/detokenize", tokens=with_tag)["prompt"]


def test_a_text_model_refuses_images_on_every_route(api):
    for path, body in [
        (CHAT, {"messages": asking(WIDE)}),
        (CHAT, {"messages": asking(), "mm_processor_kwargs": WHOLE}),
        ("/tokenize", {"messages": asking(WIDE)}),
        ("/v1/logprobs", {"messages": asking(WIDE), "responses": [RESPONSE]}),
        ("/generate", {"text": QUESTION, "image_data": data_url(WIDE)}),
    ]:
        assert "takes no images" in api.refusal(path, **body)["message"]


def test_a_prompt_with_images_is_never_truncated(seeing):
    body = {"messages": asking(WIDE), "max_tokens": 1}
    count = seeing.post(CHAT, **body)["usage"]["prompt_tokens"]
    for keep in (count, -1):
        assert seeing.post(CHAT, **body, truncate_prompt_tokens=keep)["usage"]["prompt_tokens"] == count
    for keep in (count - 1, 2):
        assert seeing.refusal(CHAT, **body, truncate_prompt_tokens=keep)["param"] == "truncate_prompt_tokens"


@pytest.fixture(scope="module")
def small(vlm):
    limits = Limits(max_images=12, max_image_pixels=2000, max_image_bytes=5000)
    with serving(vlm, max_model_len=64, limits=limits, mm_processor_kwargs=WHOLE) as served:
        yield served


def test_image_tokens_count_towards_the_context(small):
    count = small.post("/tokenize", messages=asking(WIDE))["count"]
    for total in (63, 64, 65):
        reply = small.post(CHAT, messages=asking(WIDE), max_tokens=total - count, ignore_eos=True)
        assert reply["usage"]["total_tokens"] == min(total, 64)
    count = small.post("/tokenize", messages=asking(*[WIDE] * 12))["count"]
    error = small.refusal(CHAT, messages=asking(*[WIDE] * 12))
    assert error["param"] == "messages" and f"{count} tokens" in error["message"] and "64" in error["message"]


def test_image_limits_name_their_flags(small):
    for images, flag in [
        ([WIDE] * 13, "--max-images"),
        ([Image.new("RGB", (50, 41))], "--max-image-pixels"),
        ([random_image(50, 40)], "--max-image-bytes"),
    ]:
        assert flag in small.refusal(CHAT, messages=asking(*images))["message"]


def test_a_request_overrides_the_server_s_processor_options(small, seeing):
    def count(api, **options):
        return api.post("/tokenize", messages=asking(WIDE), mm_processor_kwargs=options)["count"]

    assert count(small) == count(seeing, **WHOLE) < count(seeing) == count(small, do_image_splitting=True)
    assert (
        small.refusal("/tokenize", prompt="Hi", mm_processor_kwargs=WHOLE)["param"] == "mm_processor_kwargs"
    )


@pytest.mark.parametrize("stream", [False, True])
def test_without_an_encoder_the_client_is_told_to_retry(seeing, monkeypatch, stream):
    def submit(requests):
        raise EncoderUnavailableError("no worker is live")

    monkeypatch.setattr(seeing.engine, "submit", submit)
    reply = seeing.http.post(CHAT, json={"messages": asking(WIDE), "stream": stream})
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    assert reply.json()["error"]["code"] == "encoder_unavailable"
