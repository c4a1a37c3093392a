import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import ENDLESS, eventually, serving
from truestep.config import Limits

PATH = "/v1/completions"
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def small(tiny_model):
    limits = Limits(max_score_entries=1000)
    with serving(tiny_model, kv_cache_tokens=256, max_body_size=4096, limits=limits) as served:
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


def test_a_limit_can_be_changed(small):
    error = small.refusal("/v1/logprobs", prompt=[300], responses=[[301] * 101], top_logprobs=10)
    assert "--max-score-entries" in error["message"]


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
