import json
import re
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.server.pictures import CHAT, asking, data_url
from tests.support.server import ENDLESS, eventually, serving
from tests.support.tools import tool
from truestep.config import Limits
from truestep.engine.validation import Validator
from truestep.server.bodies import LARGE_BODY
from truestep.server.dialects.completions import CompletionBody
from truestep.server.settings import ServerSettings

PATH = "/v1/completions"
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def small(tiny_model):
    lowered = ("max_choices", "max_stop_strings", "max_stop_length", "max_schema_depth")
    limits = Limits(max_n=1, max_score_entries=1000, max_logprobs=10, **dict.fromkeys(lowered, 2))
    options = {"kv_cache_tokens": 256, "max_body_size": 4096, "max_json_depth": 6}
    with serving(tiny_model, limits=limits, **options) as served:
        yield served


@pytest.mark.parametrize(
    ("allowed", "refused", "flag"),
    [
        ({"n": 128}, {"n": 129}, "--max-n"),
        ({"prompt": [[300]] * 16, "n": 128}, {"prompt": ["Hi"] * 2049}, "--max-choices"),
        ({"stop": ["a"] * 16}, {"stop": ["a"] * 17}, "--max-stop-strings"),
        ({"stop": "a" * 256}, {"stop": "a" * 257}, "--max-stop-length"),
        ({"logprobs": 256}, {"logprobs": 257}, "--max-logprobs"),
        ({"prompt_logprobs": 256}, {"prompt_logprobs": 257}, "--max-logprobs"),
        ({}, {"prompt": [[300] * 500] * 128, "prompt_logprobs": 256}, "--max-score-entries"),
    ],
)
def test_a_default_limit_is_named_in_its_error(api, allowed, refused, flag):
    body = {"prompt": [300, 301], "max_tokens": 0}
    api.post(PATH, **body | allowed)
    assert flag in api.refusal(PATH, **body | refused)["message"]


def test_the_defaults_that_are_too_slow_to_reach():
    limits = Limits()
    assert (limits.max_waiting_calls, limits.max_lora_rank, ServerSettings().drain_seconds) == (1024, 256, 30)


def test_the_default_limits_on_images_and_schemas(seeing):
    def refusal(messages, **fields):
        return seeing.refusal(CHAT, messages=messages, **fields)["message"]

    assert "32 (--max-images)" in refusal(asking(*["never opened"] * 33))
    assert "--max-image-pixels is 64000000" in refusal(asking(b"P4 8001 8000 "))  # a header and no pixels
    deep = json.loads('{"items": ' * 32 + "{}" + "}" * 32)
    for fields in ({"structured_outputs": {"json": deep}}, {"tools": [tool("f", parameters=deep)]}):
        assert "32 deep (--max-schema-depth)" in refusal(asking(Image.new("RGB", (32, 32))), **fields)


def over_the_limits():
    """Bodies of the other dialects, each with the flag that must refuse it."""
    url, deep = data_url(Image.new("RGB", (8, 8))), json.loads('{"items": ' * 32 + "{}" + "}" * 32)
    png, stops = url.partition(",")[2], ["a"] * 17

    def saying(content="Hi", **fields):
        return [{"role": "user", "content": content, **fields}]

    images = saying([{"type": "input_image", "image_url": url}] * 33)
    yield "/v1/responses", {"input": images}, "--max-images"
    format = {"type": "json_schema", "schema": deep}
    yield "/v1/responses", {"input": "Hi", "text": {"format": format}}, "--max-schema-depth"

    images = saying(
        [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png}}] * 33
    )
    tools = [{"name": "f", "input_schema": deep}]
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        yield path, {"messages": images, "max_tokens": 1}, "--max-images"
    yield "/v1/messages", {"messages": saying(), "max_tokens": 1, "tools": tools}, "--max-schema-depth"
    yield (
        "/v1/messages",
        {"messages": saying(), "max_tokens": 1, "stop_sequences": stops},
        "--max-stop-strings",
    )

    yield "/api/chat", {"messages": saying(images=[png] * 33)}, "--max-images"
    yield "/api/generate", {"prompt": "Hi", "images": [png] * 33}, "--max-images"
    for path, body in (("/api/chat", {"messages": saying()}), ("/api/generate", {"prompt": "Hi"})):
        yield path, body | {"format": deep}, "--max-schema-depth"
        yield path, body | {"options": {"stop": stops}}, "--max-stop-strings"

    yield "/generate", {"text": "<image>" * 33, "image_data": [url] * 33}, "--max-images"
    yield "/generate", {"text": "Hi", "return_logprob": True, "top_logprobs_num": 257}, "--max-logprobs"
    for path, body in (("/generate", {"text": "Hi"}), ("/inference/v1/generate", {"token_ids": [5]})):
        yield path, body | {"sampling_params": {"n": 129}}, "--max-n"
        yield path, body | {"sampling_params": {"stop": stops}}, "--max-stop-strings"


def test_every_dialect_is_within_the_limits(seeing):
    for path, body, flag in over_the_limits():
        reply = seeing.http.post(path, json=body)
        assert reply.status_code == 400 and flag in reply.text, (path, flag, reply.text)


@pytest.mark.parametrize(
    ("refused", "flag"),
    [
        ({"prompt": [300] * 102, "prompt_logprobs": 10}, "--max-score-entries"),
        ({"n": 2}, "--max-n"),
        ({"prompt": ["a"] * 3}, "--max-choices"),
        ({"stop": ["a"] * 3}, "--max-stop-strings"),
        ({"stop": "abc"}, "--max-stop-length"),
        ({"logprobs": 11}, "--max-logprobs"),
        ({"structured_outputs": {"json": {"items": {"items": {}}}}}, "--max-schema-depth"),
        ({"metadata": [[[[[[]]]]]]}, "--max-json-depth"),
    ],
)
def test_a_limit_can_be_changed(small, refused, flag):
    assert flag in small.refusal(PATH, **{"prompt": "Hi"} | refused)["message"]


def test_a_body_over_32_mib_is_refused_before_it_is_sent(api):
    with socket.create_connection(api.server.listener.getsockname(), timeout=60) as connection:
        connection.sendall(f"POST {PATH} HTTP/1.1\r\nHost: x\r\nContent-Length: {2**25 + 1}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_body_of_countless_arrays_is_refused_before_they_are_built(api):
    body = b'{"prompt": [%s[]]}' % (b"[]," * 2**20)
    tracemalloc.start()
    reply = api.http.post(PATH, content=body, headers=JSON)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert reply.status_code == 413 and "--max-body-size" in reply.text
    assert peak < 12 * len(body)


def test_a_large_body_is_checked_off_the_event_loop_and_answered_alike(api, monkeypatch):
    threads = []

    def note(kind, name):
        usual = getattr(kind, name)
        monkeypatch.setattr(
            kind, name, lambda *x, **y: threads.append(threading.current_thread()) or usual(*x, **y)
        )

    def post(body, padding):
        reply = api.http.post(PATH, content=body.ljust(padding), headers=JSON).json()
        return reply.get("choices") or reply["error"]

    bodies = ['{"prompt": "Hi", "seed": 1}', '{"prompt": "Hi", "n": "1"}', '{"oops": 1}', "[]", "{}"]
    expected = [post(body, 0) for body in bodies]
    note(CompletionBody, "model_validate")
    note(Validator, "complete")
    assert [post(body, LARGE_BODY + 1) for body in bodies] == expected
    assert len(threads) == 5 and all(re.match("asyncio|uvloop", thread.name) for thread in threads)


def test_options_that_prompts_share_are_checked_once(api, monkeypatch):
    checked, usual = [], Validator.token_ids
    monkeypatch.setattr(Validator, "token_ids", lambda *given: checked.append(given[1]) or usual(*given))
    api.events(PATH, prompt=[[300]] * 3, max_tokens=1, logit_bias={"5": 1}, resume={"seed": 1})
    assert sorted(checked) == ["logit_bias", "prompt", "prompt", "prompt", "stop_token_ids"]


def test_of_many_prompts_the_one_that_is_too_long_is_named(api):
    message = api.refusal(PATH, prompt=["Hi", " a" * 600, " a" * 700])["message"]
    assert re.findall(r"\d+", message) == ["1", "600", "512"]


def test_more_messages_than_tokens_are_refused_before_the_template_runs(api):
    messages = [{"role": "user", "content": ""}] * 513
    assert "513 messages" in api.refusal(CHAT, messages=messages)["message"]
    api.post(CHAT, messages=messages, truncate_prompt_tokens=10, max_tokens=1)


def test_a_large_call_is_fed_gradually_so_a_later_one_gets_its_turn(tiny_model):
    large = ENDLESS | {"max_tokens": 20, "stream": True}
    with serving(tiny_model, max_num_seqs=2) as api, api.http.stream("POST", PATH, json=large):
        api.complete("Hi", max_tokens=1)
        assert api.metric("truestep:num_requests_waiting") > 2048 / 2


def test_the_body_limit_holds_with_or_without_a_declared_length(small):
    body = b'{"prompt": "Hi"}'
    assert small.http.post(PATH, content=body.ljust(4096), headers=JSON).status_code == 200
    assert small.http.post(PATH, content=iter([body, b" " * 100]), headers=JSON).status_code == 200
    for content in (body.ljust(4097), iter([body, *[b" " * 1000] * 5])):
        reply = small.http.post(PATH, content=content, headers=JSON)
        assert reply.status_code == 413 and "--max-body-size" in reply.json()["error"]["message"]


def test_the_depth_limit(api):
    def post(depth):
        nested = "[" * (depth - 1) + "]" * (depth - 1)
        return api.http.post(PATH, content=f'{{"prompt": "[[[", "metadata": {nested}}}', headers=JSON)

    assert post(64).status_code == 200
    for depth in (65, 100_000):
        assert post(depth).status_code == 400 and "--max-json-depth" in post(depth).text


def test_a_prompt_larger_than_the_pool_is_refused_and_the_next_served(small):
    assert "256" in small.refusal(PATH, prompt=[300] * 300)["message"]
    assert small.complete([300] * 10)["usage"]["completion_tokens"] == 16


def test_eight_requests_with_room_for_two_get_their_solo_tokens(small):
    def ask(seed):
        body = {"seed": seed, "max_tokens": 60, "frequency_penalty": 1, "repetition_penalty": 1.3}
        return small.complete([300 + seed] * 60, **body)["choices"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [ask(seed) for seed in range(8)]


def test_too_many_calls_are_told_to_retry(tiny_model):
    with serving(tiny_model, limits=Limits(max_waiting_calls=1)) as api:
        with api.http.stream("POST", PATH, json=ENDLESS | {"stream": True}):
            reply = api.http.post(PATH, json={"prompt": "Hi"})
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
            assert "--max-waiting-calls" in reply.text
        eventually(lambda: api.http.post(PATH, json={"prompt": "Hi"}).status_code == 200)


def test_a_drain_that_runs_out_ends_streams_with_an_error(tiny_model):
    with (
        serving(tiny_model, drain_seconds=0.1) as api,
        api.http.stream("POST", PATH, json=ENDLESS | {"stream": True}) as reply,
    ):
        api.server.stop()
        *_, error, done = filter(None, reply.iter_lines())
    assert json.loads(error.removeprefix("data: "))["error"]["code"] == "engine_stopped"
    assert done == "data: [DONE]"
