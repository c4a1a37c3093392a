"""Requests that schemathesis makes from our OpenAPI document, valid or not, never get a 5xx.

For a longer search, from new seeds: FUZZ_EXAMPLES=300 pytest tests/server/test_fuzzing.py
"""

import json
import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.server.pictures import asking, data_url
from tests.support.embedders import save_tiny_model
from tests.support.server import parse_strictly, serving
from tests.support.vision import random_image

EXAMPLES = os.environ.get("FUZZ_EXAMPLES")
SEARCH = settings(
    max_examples=int(EXAMPLES or 6),
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
JSON = {"Content-Type": "application/json"}
IMAGE = data_url(random_image(32, 32))
LOOK = asking(IMAGE)
# Few made-up bodies get past the first check, so each of their fields is also tried in a body that works.
WORKING = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/chat/completions": {"messages": LOOK, "max_tokens": 2},
    "/v1/logprobs": {"messages": LOOK, "responses": ["Hi"]},
    "/inference/v1/generate": {"token_ids": [5], "sampling_params": {"max_tokens": 2}},
    "/generate": {"text": "<image>", "image_data": IMAGE, "sampling_params": {"max_new_tokens": 2}},
    "/tokenize": {"messages": LOOK},
    "/v1/embeddings": {"input": "Hi"},
}
OTHER_DIALECTS = ("/v1/responses", "/v1/messages", "/api/")
CALL = {"name": "f", "arguments": "{}"}
SCHEMA = {"type": "object", "properties": {}}
# Each has every kind of block, since schemathesis cannot guess what a list of plain objects should hold.
CONVERSATIONS = {
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": IMAGE}, {"text": "?"}]},
            {"type": "reasoning", "summary": [{"text": "Hm"}]},
            {"type": "message", "role": "assistant", "content": "So"},
            {"type": "function_call", "call_id": "c", "namespace": "n", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "strict": True}]},
            {
                "type": "custom",
                "name": "g",
                "format": {"type": "grammar", "syntax": "regex", "definition": "a"},
            },
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "g"}]},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "max_output_tokens": 1,
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Be"}],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "?"}}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "1"}]},
        ],
        "tools": [{"type": "custom", "name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "max_tokens": 1,
    },
    "/api/chat": {
        "messages": [
            {"role": "user", "content": "?", "images": [IMAGE.partition(",")[2]]},
            {"role": "assistant", "thinking": "Hm", "tool_calls": [{"function": CALL}]},
            {"role": "tool", "tool_name": "f", "content": "1"},
        ],
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "format": SCHEMA,
        "think": "low",
        "options": {"num_predict": 1},
    },
}


def variants(path, body):
    yield body
    if isinstance(body, dict) and (working := WORKING.get(path)):
        yield working
        yield from (working | {name: value} for name, value in body.items() if value is not None)
        if isinstance(inner := body.get("sampling_params"), dict) and "sampling_params" in working:
            for name, value in inner.items():
                yield working | {"sampling_params": working["sampling_params"] | {name: value}}


def fuzz(api, other_dialects=False):
    """Returns the routes that answered 200 at some point."""
    schema, served = schemathesis.openapi.from_dict(api.http.get("/openapi.json").json()), set()

    def check(case):
        for body in variants(case.path, case.body):
            content = body if isinstance(body, bytes) else json.dumps(body, default=lambda _: None)
            reply = api.http.request(case.method, case.formatted_path, content=content, headers=JSON)
            assert reply.status_code < 500 and '"server_error"' not in reply.text, (body, reply.text)
            if reply.headers["content-type"] == "application/json":
                parse_strictly(reply.content)
            if reply.status_code == 200:
                served.add(case.path)

    for operation in (result.ok() for result in schema.get_all_operations()):
        if operation.path.startswith(OTHER_DIALECTS) != other_dialects:
            continue
        modes = GenerationMode if operation.body else [GenerationMode.POSITIVE]
        cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes])
        SEARCH(given(cases)(check))()
    return served


def test_a_vision_server(seeing):
    assert WORKING.keys() - fuzz(seeing) == {"/v1/embeddings"}


@pytest.mark.slow
def test_the_other_dialects(seeing):
    assert "/api/tags" in fuzz(seeing, other_dialects=True)


def with_one_part_changed(value):
    yield from (None, 7, "", "x", [], [[]], {}, [{}])
    if isinstance(value, dict):
        for name, inner in value.items():
            yield {other: kept for other, kept in value.items() if other != name}
            yield from (value | {name: changed} for changed in with_one_part_changed(inner))
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            yield from ([*value[:at], changed, *value[at + 1 :]] for changed in with_one_part_changed(inner))


@pytest.mark.slow
@pytest.mark.parametrize("path", CONVERSATIONS)
def test_no_part_of_a_conversation_can_cause_a_server_error(seeing, path):
    reply = seeing.http.post(path, json=CONVERSATIONS[path])
    assert reply.status_code == 200, reply.text
    for body in with_one_part_changed(CONVERSATIONS[path]):
        reply = seeing.http.post(path, json=body)
        assert reply.status_code < 500 and "the server failed" not in reply.text, body


def test_an_embedding_server(tmp_path):
    model = save_tiny_model(tmp_path / "bert", "bert")
    with serving(model, kv_cache_tokens=None, update_root=str(tmp_path)) as api:
        assert "/v1/embeddings" in fuzz(api)
