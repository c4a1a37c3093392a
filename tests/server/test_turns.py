"""What Responses, Messages and Ollama's routes share: resuming, failures, images, and the store."""

import json
import re
import sys
import threading

import pytest

from tests.server.pictures import data_url
from tests.support.scripted import FUNCTION, PARAMETERS, QUESTION, call, save_with_template, scripted
from tests.support.server import serving
from tests.support.vision import random_image
from truestep.errors import NumericalError, UnknownResponseError
from truestep.server.conversations import Conversations
from truestep.server.generation import TurnGeneration

ASKED = [{"role": "user", "content": QUESTION}]
TOOLS = [{"type": "function", "function": FUNCTION}]
BODIES = {
    "/v1/responses": {"input": QUESTION, "tools": [{"type": "function", **FUNCTION}]},
    "/v1/messages": {"messages": ASKED, "tools": [{"name": "weather", "input_schema": PARAMETERS}]},
    "/api/chat": {"messages": ASKED, "tools": TOOLS},
    "/api/generate": {"prompt": QUESTION},
}
REPLY = f"<think>\nHm 🦩\n</think>\n\nWait.\n{call('weather', city='Zürich')}\n{call('weather', city='X')}"


@pytest.fixture(scope="module")
def qwen(tiny_model, tmp_path_factory):
    with serving(save_with_template(tiny_model, tmp_path_factory.mktemp("turns"))) as served:
        yield served


def envelopes(api, path, **resume):
    reply = api.http.post(path, json=BODIES[path] | {"stream": True, "resume": {"seed": 4, **resume}})
    assert reply.headers["content-type"].startswith("text/event-stream"), reply.text
    return [json.loads(event.removeprefix("data: ")) for event in reply.text.split("\n\n")[:-1]]


def sent(stream):
    return re.sub(r'duration":\d+', "", "".join(envelope["send"] for envelope in stream))


@pytest.mark.parametrize("path", BODIES)
def test_a_stream_resumes_anywhere_with_the_same_bytes(qwen, path):
    with scripted(qwen.engine, lambda _: REPLY):
        whole = envelopes(qwen, path)
        assert [envelope["end"] for envelope in whole] == [False] * (len(whole) - 1) + [True]
        for cut in {*range(1, len(whole), 9), len(whole) - 1}:
            last, ids = whole[cut - 1], [x for each in whole[:cut] for x in each["choices"][0]["token_ids"]]
            choice = {**last["choices"][0], "token_ids": None, "output_ids": ids}
            rest = envelopes(
                qwen, path, fingerprint=last["fingerprint"], choices=[choice], state=last["state"]
            )
            assert sent(whole[:cut] + rest) == sent(whole), f"cut after {cut} tokens"


@pytest.mark.parametrize(
    ("path", "ending"),
    [
        ("/v1/responses", r'event: error\ndata: \{"message":"NaN","type":"error".*"error":\{.*\}\n\n'),
        ("/v1/messages", r'event: error\ndata: \{"type":"error","error":\{"type":"api_error".*\}\n\n'),
        ("/api/chat", r'\{"error":"NaN"\}\n'),
    ],
)
def test_a_failure_within_a_stream_is_the_dialects_own_event(qwen, monkeypatch, path, ending):
    def fail(*_):
        raise NumericalError("NaN")

    monkeypatch.setattr(TurnGeneration, "write", fail)
    text = qwen.http.post(path, json=BODIES[path] | {"stream": True}).text
    [envelope] = envelopes(qwen, path)
    assert re.fullmatch(ending, text) and (envelope["send"], envelope["error"]["code"]) == (
        text,
        "numerical_error",
    )


def test_a_call_that_is_cut_short_says_so(qwen):
    with scripted(qwen.engine, lambda _: call("weather", city="Llanfairpwllgwyngyll " * 20)):
        response = qwen.post("/v1/responses", **BODIES["/v1/responses"], max_output_tokens=60)
        message = qwen.post("/v1/messages", **BODIES["/v1/messages"], max_tokens=60)
        line = qwen.post("/api/chat", **BODIES["/api/chat"], stream=False, options={"num_predict": 60})
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert message["stop_reason"] == "max_tokens" and message["content"][0]["type"] == "tool_use"
    assert line["done_reason"] == "length" and "tool_calls" not in line["message"]


def test_an_image_gives_the_same_reply_in_every_dialect(seeing):
    url, same = data_url(random_image(32, 32)), {"seed": 1, "max_tokens": 4}
    data, text = url.partition(",")[2], {"type": "text", "text": "What?"}

    def user(*parts):
        return [{"role": "user", "content": list(parts)}]

    chat = seeing.post(
        "/v1/chat/completions", messages=user({"type": "image_url", "image_url": url}, text), **same
    )
    given = user({"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"})
    response = seeing.post("/v1/responses", input=given, seed=1, max_output_tokens=4)
    source = {"type": "base64", "media_type": "image/png", "data": data}
    message = seeing.post("/v1/messages", messages=user({"type": "image", "source": source}, text), **same)
    line = seeing.post(
        "/api/generate", prompt="What?", images=[data], stream=False, options={"seed": 1, "num_predict": 4}
    )
    texts = [response["output"][0]["content"][0]["text"], message["content"][0]["text"], line["response"]]
    assert texts == [chat["choices"][0]["message"]["content"]] * 3


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/v1/responses", {"input": [{"type": "function_call", "name": "f"}]}, "input[0] needs call_id"),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0]",
        ),
        ("/v1/responses", {"input": "Hi", "background": True, "conversation": "c"}, "nor conversation"),
        ("/v1/responses", {"input": "Hi", "include": ["message.output_text.logprobs"]}, "include"),
        ("/v1/responses", {"input": "Hi", "n": 2}, "n must be 1"),
        ("/v1/responses", {}, "input must be"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "content[0]"),
        ("/v1/messages", {"messages": ASKED, "tool_choice": {"type": "any"}}, "tool_choice"),
        ("/api/chat", {"messages": ASKED, "options": {"mirostat": 2}}, "options.mirostat"),
        ("/api/generate", {"prompt": "a", "suffix": "b"}, "fill-in"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(qwen, path, body, named):
    reply = qwen.http.post(path, json=body)
    assert reply.status_code == 400 and named in reply.text
    assert reply.headers["truestep-error-code"] == "invalid_request"


EMPTY_TURN = {"messages": [*ASKED, {"role": "assistant", "content": ""}]}
FOUND = {"type": "search_result", "title": "T", "source": "S", "content": [{"type": "text", "text": "Dry"}]}


@pytest.mark.parametrize(
    ("path", "odd", "usual"),
    [
        ("/v1/messages", {"system": "x-anthropic-billing-header: a\n\nBe brief"}, {"system": "Be brief"}),
        ("/v1/messages", EMPTY_TURN, {}),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": [FOUND]}]},
            {"messages": [{"role": "user", "content": "T\nS\nDry"}]},
        ),
        ("/api/chat", EMPTY_TURN | {"model": ""}, {}),
        ("/v1/responses", {"previous_response_id": ""}, {}),
    ],
)
def test_odd_spellings_give_the_usual_prompt(qwen, path, odd, usual):
    with scripted(qwen.engine, lambda _: "Dry") as prompts:
        for fields in (odd, usual):
            qwen.post(path, **BODIES[path] | fields, stream=False)
    assert prompts[0] == prompts[1]


def test_ollama_takes_a_limit_of_zero_for_none(qwen):
    with scripted(qwen.engine, lambda _: "It is dry"):
        line = qwen.post("/api/generate", prompt=QUESTION, stream=False, options={"num_predict": 0})
    assert (line["response"], line["done_reason"]) == ("It is dry", "stop")


def test_ollama_needs_no_content_type_except_from_a_web_page(qwen):
    assert qwen.http.post("/api/show", content=b"{}").status_code == 200
    assert (
        qwen.http.post("/api/show", content=b"{}", headers={"Origin": "http://localhost"}).status_code == 400
    )


def test_the_store_forgets_what_was_used_longest_ago():
    store = Conversations(2500)
    for name in "abc":
        store.put([name * 1000], {"id": name, "output": []})
        store.get("a")
    store.put(["d" * 3000], {"id": "d", "output": []})
    assert store.expand("Hi", "a") == ["a" * 1000, {"role": "user", "content": "Hi"}] and store.get("c")
    for name in "bd":
        with pytest.raises(UnknownResponseError):
            store.get(name)


@pytest.mark.parametrize(
    ("path", "dialect"),
    [
        ("/v1/chat/completions", "openai"),
        ("/v1/responses", "responses"),
        ("/v1/messages", "anthropic"),
        ("/api/chat", "ollama"),
    ],
)
def test_a_streamed_token_runs_through_two_of_the_servers_files(qwen, path, dialect):
    """The files whose frames are entered or woken more often for a longer reply."""

    def calls_by_file(tokens):
        counts = {}

        def count(frame, event, _):
            found = re.search(r"truestep/server/(.*)", frame.f_code.co_filename)
            if event == "call" and found:
                counts[found[1]] = counts.get(found[1], 0) + 1

        def profile_with(function):
            done = threading.Event()
            qwen.server._loop.call_soon_threadsafe(lambda: (sys.setprofile(function), done.set()))
            assert done.wait(60)

        body = BODIES.get(path, {"messages": ASKED, "tools": TOOLS}) | {"stream": True}
        with scripted(qwen.engine, lambda _: "So" + " 7" * tokens):
            profile_with(count)
            qwen.http.post(path, json=body)
            profile_with(None)
        return counts

    short, long = calls_by_file(1), calls_by_file(41)
    busy = {name for name, count in long.items() if count - short.get(name, 0) >= 40}
    assert busy == {"generation.py", f"dialects/{dialect}.py"}
