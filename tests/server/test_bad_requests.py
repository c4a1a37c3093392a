import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.server import parse_strictly
from truestep.server.bodies import json_shape
from truestep.server.dialects.anthropic import MessagesBody
from truestep.server.dialects.completions import CompletionBody
from truestep.server.dialects.ollama import OllamaGenerateBody
from truestep.server.dialects.openai import ChatBody
from truestep.server.dialects.responses import ResponsesBody
from truestep.server.dialects.scoring import ScoringBody
from truestep.server.dialects.trainers import SglangBody, SglangSampling, TokenGenerateBody, VllmSampling
from truestep.server.management import DetokenizeBody, TokenizeBody

PATH = "/v1/completions"
JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    "prompt", ["", [], [[]], [""], [49152], [-1], [2**64], [1.5], [True], ["a", 1], [[1], "a"], {}, None]
)
def test_a_bad_prompt(api, prompt):
    assert "prompt" in api.refusal(PATH, prompt=prompt)["param"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("top_k", 0.5), ("top_k", -7), ("top_p", 2), ("temperature", -1), ("temperature", "1")),
        *(("n", 0), ("n", True), ("max_tokens", -2), ("logprobs", -1), ("prompt_logprobs", -2)),
        *(("stop", [1]), ("stop_token_ids", [10**6]), ("seed", 2**70), ("stream", "yes")),
        *(("logit_bias", {"a": 1}), ("logit_bias", {"99999": 1}), ("truncate_prompt_tokens", 0)),
        *(("suffix", "end"), ("best_of", 3), ("use_beam_search", True)),
    ],
)
def test_a_bad_field_is_named(api, name, value):
    error = api.refusal(PATH, prompt="Hi", **{name: value})
    assert error["param"] == name and error["type"] == "invalid_request_error"


def test_bad_requests_leave_a_live_stream_alone(api):
    body = {"prompt": "Hi", "max_tokens": 100, "seed": 1, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(api.events, PATH, **body)
        statuses = [
            api.http.post(PATH, json={"prompt": "Hi", "top_k": k}).status_code for k in (0.5, -7, 10**9)
        ]
    assert statuses == [400, 400, 200]
    streamed = "".join(event["choices"][0]["text"] for event in stream.result())
    assert streamed == api.complete(**body)["choices"][0]["text"]


def test_the_context_limit(api):
    assert api.complete([300] * 511, max_tokens=1)["usage"]["total_tokens"] == 512
    assert api.complete([300] * 512, max_tokens=0)["usage"]["total_tokens"] == 512
    for length, max_tokens in ((512, 1), (513, 0)):
        message = api.refusal(PATH, prompt=[300] * length, max_tokens=max_tokens)["message"]
        assert {str(length), "512"} <= set(re.findall(r"\d+", message))
    error = api.refusal(PATH, prompt="word " * 1_000_000)
    assert "512" in error["message"] and error["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "body",
    [
        *({"temperature": value} for value in (1e-300, 1e-30, 2)),
        *({"repetition_penalty": value} for value in (1e-30, 1e30)),
        {"top_p": 1e-300, "min_p": 1, "top_k": 10**9},
        {"presence_penalty": -2, "frequency_penalty": 2, "seed": 2**63 - 1},
        {"logit_bias": {"300": 100, "301": -100}, "min_tokens": 4, "priority": -(2**31)},
    ],
)
def test_extreme_values_give_finite_scores(api, body):
    scores = api.complete("Hi", max_tokens=4, logprobs=5, **body)["choices"][0]["logprobs"]
    assert [-9999 <= value <= 0 for value in scores["token_logprobs"]] == [True] * 4


@pytest.mark.parametrize(
    "content",
    [
        *(b"", b"{", b"[]", b"null", b'"Hi"', b"\xff\xfe", b'{"prompt": "\xff"}'),
        *(b'{"prompt": "Hi", "top_p": %s}' % value for value in (b"NaN", b"Infinity", b"1e999", b"9" * 5000)),
    ],
    ids=lambda content: repr(content[:36]),
)
def test_a_malformed_body(api, content):
    reply = api.http.post(PATH, content=content, headers=JSON)
    assert reply.status_code == 400 and reply.json()["error"]["message"]


def test_a_body_that_is_not_sent_as_json(api):
    # A web page may send these types to any address, loopback included, without asking first.
    for headers in ({}, {"Content-Type": "text/plain"}):
        reply = api.http.post(PATH, content=b'{"prompt": "Hi"}', headers=headers)
        assert reply.status_code == 400 and "application/json" in reply.text


def test_unknown_routes_and_methods_answer_in_the_same_form(api):
    assert api.refusal("/v1/nothing", 404)["code"] == "not_found"
    assert api.refusal("/v1/models", 405)["code"] == "method_not_allowed"


def test_an_unexpected_error_tells_the_log_and_not_the_client(api, monkeypatch, caplog):
    monkeypatch.setattr(api.engine, "submit", lambda requests: {}["secret"])
    assert "secret" not in api.refusal(PATH, 500, prompt="Hi")["message"]
    assert "secret" in caplog.text


ODD_VALUES = [-1, 0, 10**30, -(10**30), 1e308, -1e308, 0.5, True, "", "\0", [], {}, [[]], [""], [10**30]]
ODD_VALUES += [[[10**30]], [[[-1]]], {"1": 1e308}, {str(10**30): 1}, [{}]]


@pytest.mark.parametrize(
    ("path", "kind", "valid", "within"),
    [
        (PATH, CompletionBody, {"prompt": [300], "max_tokens": 1}, None),
        (
            "/v1/chat/completions",
            ChatBody,
            {"messages": [{"role": "user", "content": ""}], "max_tokens": 1},
            None,
        ),
        ("/v1/logprobs", ScoringBody, {"prompt": [300], "responses": [[301]]}, None),
        ("/generate", SglangBody, {"input_ids": [300, 301], "return_logprob": True}, None),
        ("/generate", SglangSampling, {"input_ids": [300]}, {"max_new_tokens": 1}),
        ("/inference/v1/generate", TokenGenerateBody, {"token_ids": [300] * 511}, None),
        ("/inference/v1/generate", VllmSampling, {"token_ids": [300]}, {"max_tokens": 1}),
        ("/v1/responses", ResponsesBody, {"input": "Hi", "max_output_tokens": 1}, None),
        (
            "/v1/messages",
            MessagesBody,
            {"messages": [{"role": "user", "content": ""}], "max_tokens": 1},
            None,
        ),
        ("/api/generate", OllamaGenerateBody, {"prompt": " a" * 511, "raw": True, "stream": False}, None),
        ("/tokenize", TokenizeBody, {"prompt": "Hi"}, None),
        ("/detokenize", DetokenizeBody, {"tokens": [300]}, None),
    ],
)
def test_no_value_of_any_field_is_a_server_error(api, path, kind, valid, within):
    for name in kind.model_fields:
        for value in ODD_VALUES:
            change = {name: value} if within is None else {"sampling_params": within | {name: value}}
            reply = api.http.post(path, json=valid | change)
            assert reply.status_code in (200, 400, 404), (change, reply.text)
            if name != "stream":
                parse_strictly(reply.content)


_TEXT = st.text('[]{}:"\\a', max_size=6)


@settings(derandomize=True, database=None, deadline=None)
@given(st.recursive(_TEXT, lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner), max_leaves=12))
def test_the_shape_ignores_marks_in_strings(value):
    def depth(item):
        if isinstance(item, str):
            return 0
        return 1 + max(map(depth, item.values() if isinstance(item, dict) else item), default=0)

    def parts(item):
        if isinstance(item, dict):
            return 1 + len(item) + sum(map(parts, item.values()))
        return 0 if isinstance(item, str) else 1 + sum(map(parts, item))

    assert json_shape(json.dumps(value).encode()) == (depth(value), parts(value))
