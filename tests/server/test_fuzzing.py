"""Requests that schemathesis makes from our OpenAPI document, valid or not, never get a 5xx.

For a longer search, from new seeds: FUZZ_EXAMPLES=300 pytest tests/server/test_fuzzing.py
"""

import json
import os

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


def variants(path, body):
    yield body
    if isinstance(body, dict) and (working := WORKING.get(path)):
        yield working
        yield from (working | {name: value} for name, value in body.items() if value is not None)
        if isinstance(inner := body.get("sampling_params"), dict) and "sampling_params" in working:
            for name, value in inner.items():
                yield working | {"sampling_params": working["sampling_params"] | {name: value}}


def fuzz(api):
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
        modes = GenerationMode if operation.body else [GenerationMode.POSITIVE]
        cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes])
        SEARCH(given(cases)(check))()
    return served


def test_a_vision_server(seeing):
    assert WORKING.keys() - fuzz(seeing) == {"/v1/embeddings"}


def test_an_embedding_server(tmp_path):
    model = save_tiny_model(tmp_path / "bert", "bert")
    with serving(model, kv_cache_tokens=None, update_root=str(tmp_path)) as api:
        assert "/v1/embeddings" in fuzz(api)
