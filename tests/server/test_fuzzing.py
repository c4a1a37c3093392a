"""Requests that schemathesis makes from our OpenAPI document, valid or not, never get a 5xx.

A made-up value must never become an address, so what would connect to one stays off: image URLs, joining a
trainer's group, and joining a gateway.

For a longer search, from new seeds: FUZZ_EXAMPLES=300 pytest -m "" tests/server/test_fuzzing.py
"""

import json
import os
import re
import shutil
from functools import partial

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.core import NOT_SET

from tests.fleet.stand_ins import gateway_for
from tests.server.pictures import asking, data_url
from tests.support.embedders import save_cross_encoder, save_tiny_model
from tests.support.server import NAME, parse_strictly, serving
from tests.support.vision import random_image, save_vlm_lora
from truestep.fleet.joining import JOIN_PATH, LEAVE_PATH
from truestep.server.app import server_operations
from truestep.server.reference import reference_route
from truestep.server.settings import HttpSettings
from truestep.tools.cli.gateway_reference import gateway_operations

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
FAULT = re.compile('"server_error"|the server failed')  # a stream's status is 200 even so
IMAGE = data_url(random_image(32, 32))
LOOK = asking(IMAGE)
# Few made-up bodies get past the first check, so each of their fields is also tried in a body that works.
HELLO = [{"role": "user", "content": "Hi"}]
RANKING = {"query": "Hi", "documents": ["Ho"]}
GENERATING = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/chat/completions": {"messages": LOOK, "max_tokens": 2},
    "/v1/logprobs": {"messages": LOOK, "responses": ["Hi"]},
    "/inference/v1/generate": {"token_ids": [5], "sampling_params": {"max_tokens": 2}},
    "/generate": {"text": "<image>", "image_data": IMAGE, "sampling_params": {"max_new_tokens": 2}},
    "/tokenize": {"messages": LOOK},
    "/detokenize": {"tokens": [5]},
}
OTHER_DIALECTS = {
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/api/chat": {"messages": HELLO, "options": {"num_predict": 2}},
    "/api/generate": {"prompt": "Hi", "options": {"num_predict": 2}},
    "/api/show": {"model": NAME},
}
EMBEDDING = {
    "/v1/embeddings": {"input": "Hi"},
    "/api/embed": {"input": "Hi"},
    "/api/embeddings": {"prompt": "Hi"},
}
RERANKING = dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RANKING)
# These name files below the folder of the `trained` fixture.
WITH_FILES = {
    "/score": {"question": "?", "image_paths": {"front": "front.png"}, "response_ids": [5]},
    "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "adapter", "load_inplace": True},
    "/v1/unload_lora_adapter": {"lora_name": "a"},
    "/update_weights_from_disk": {"model_path": "weights"},
}
WORKING = GENERATING | OTHER_DIALECTS | EMBEDDING | RERANKING | WITH_FILES
# Their bodies hold addresses, so they must be switched off.
CONNECTING = {"/init_weight_transfer_engine", JOIN_PATH, LEAVE_PATH}
# With no group joined, they have nobody to hear from.
BROADCASTS = {"/start_weight_update", "/update_weights", "/finish_weight_update"}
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
        for name, value in body.items():
            if isinstance(value, dict) and name in ("sampling_params", "options") and name in working:
                yield from (working | {name: working[name] | {key: value[key]}} for key in value)
            elif value is not None:
                yield working | {name: value}


def encoded(body):
    if body is NOT_SET:
        return b""
    return body if isinstance(body, bytes) else json.dumps(body, default=lambda _: None)


def fuzz(api, wanted=lambda path: True):
    """Returns the routes that answered 200 at some point."""
    schema, served = schemathesis.openapi.from_dict(api.http.get("/openapi.json").json()), set()

    def check(case):
        send = partial(api.http.request, case.method, case.formatted_path, params=case.query, headers=JSON)
        for body in variants(case.path, case.body):
            reply = send(content=encoded(body))
            assert reply.status_code < 500, (case.path, case.query, body, reply.text)
            assert not FAULT.search(reply.text), (case.path, body, reply.text)
            assert reply.status_code in (400, 403) or case.path not in CONNECTING
            if reply.headers["content-type"] == "application/json":
                parse_strictly(reply.content)
            if reply.status_code == 200:
                served.add(case.path)
                if undo := {"/pause": "/resume", "/sleep": "/wake_up"}.get(case.path):
                    api.http.post(undo).raise_for_status()

    for operation in (result.ok() for result in schema.get_all_operations()):
        if not wanted(operation.path):
            continue
        if operation.path in CONNECTING:  # make sure of it, before any address is made up
            assert api.http.post(operation.path, json={}).status_code == 403
        modes = GenerationMode if operation.body or operation.query else [GenerationMode.POSITIVE]
        cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes])
        SEARCH(given(cases)(check))()
    return served


def test_every_route_with_a_body_has_one_that_works():
    with_bodies = {x.path for x in (*server_operations(), *gateway_operations()) if x.body}
    assert with_bodies - CONNECTING - BROADCASTS == WORKING.keys()


def test_a_vision_server(seeing):
    assert GENERATING.keys() <= fuzz(seeing, lambda path: path not in OTHER_DIALECTS)


@pytest.mark.slow
def test_the_other_dialects(seeing):
    assert OTHER_DIALECTS.keys() <= fuzz(seeing, OTHER_DIALECTS.__contains__)


@pytest.fixture
def trained(vlm, tmp_path):
    """A server that takes updates and image files, and can be paused."""
    save_vlm_lora(shutil.copytree(vlm, tmp_path / "weights"), tmp_path / "adapter")
    random_image(32, 32).save(tmp_path / "front.png")
    folders = {"update_root": str(tmp_path), "media_root": str(tmp_path)}
    with serving(vlm, **folders, weight_transfer="stream", max_model_len=512) as api:
        yield api


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_trainers_server(trained):
    served = fuzz(trained, lambda path: path not in GENERATING | OTHER_DIALECTS)
    assert {*WITH_FILES, "/pause", "/resume", "/sleep", "/wake_up"} <= served


@pytest.mark.slow
def test_broadcasts_without_a_group(vlm):
    with serving(vlm, weight_transfer="gloo") as api:
        fuzz(api, BROADCASTS.__contains__)
        assert api.complete("Hi")["choices"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_gateway(trained):
    """Told that it is beyond loopback, and with no key, it lets nobody join."""
    routes = [reference_route(gateway_operations, HttpSettings())]
    with gateway_for(trained, more_routes=routes, host="0.0.0.0", probe_timeout=60) as gateway:
        assert {*GENERATING, *OTHER_DIALECTS, *WITH_FILES, "/pause", "/sleep"} <= fuzz(gateway)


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
        assert reply.status_code < 500 and not FAULT.search(reply.text), body


def test_an_embedding_server(tmp_path):
    model = save_tiny_model(tmp_path / "bert", "bert")
    with serving(model, kv_cache_tokens=None, update_root=str(tmp_path)) as api:
        assert EMBEDDING.keys() <= fuzz(api, lambda path: path not in OTHER_DIALECTS)


@pytest.mark.slow
def test_a_reranking_server(tmp_path):
    with serving(save_cross_encoder(tmp_path, "bert"), kv_cache_tokens=None) as api:
        assert RERANKING.keys() <= fuzz(api)
