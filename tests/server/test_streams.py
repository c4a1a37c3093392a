import asyncio
import itertools
import json
import socket
import threading
from types import SimpleNamespace

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.support.models import save_tiny_llama
from tests.support.server import ENDLESS, NAME, eventually, serving
from truestep.errors import EngineStoppedError
from truestep.server.bodies import LARGE_BODY
from truestep.server.context import RequestContext
from truestep.server.generation import in_opening_order

PATH = "/v1/completions"


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """A model whose next token depends on the last alone, and follows these scripts. ` bad` is NaN."""
    folder = save_tiny_llama(tmp_path_factory.mktemp("scripted"), num_hidden_layers=1)
    encode = AutoTokenizer.from_pretrained(folder).encode
    weights = load_file(folder / "model.safetensors")
    for name in ("layers.0.self_attn.o_proj", "layers.0.mlp.down_proj"):
        weights[f"model.{name}.weight"].zero_()
    weights["model.norm.weight"].fill_(1)
    embeddings = weights["model.embed_tokens.weight"]
    for script in ("Say🦩龘.", "Count one two three four five", "Go well then bad"):
        for token, following in itertools.pairwise(encode(script)):
            weights["lm_head.weight"][following] = 20 * embeddings[token]
    embeddings[encode(" bad")] = torch.nan
    save_file(weights, folder / "model.safetensors")
    with serving(folder) as served:
        yield served


def texts(events):
    return [event["choices"][0]["text"] for event in events]


def test_a_character_is_never_split(scripted):
    for length in range(1, len(scripted.tokenize("🦩龘.")) + 1):
        body = {"prompt": "Say", "max_tokens": length, "temperature": 0}
        chunks = texts(scripted.events(PATH, **body))
        assert "".join(chunks) == scripted.complete(**body)["choices"][0]["text"]
        assert "\ufffd" not in "".join(chunks[:-1])
    assert "".join(chunks) == "🦩龘."


def test_a_stop_string_is_held_back_and_a_near_miss_flushed(scripted):
    body = {"prompt": "Count", "max_tokens": 5, "temperature": 0}
    events = scripted.events(PATH, stop="o three f", **body)
    assert "".join(texts(events)) == " one tw"
    last = events[-1]["choices"][0]
    assert (last["finish_reason"], last["stop_reason"]) == ("stop", "o three f")
    assert "".join(texts(scripted.events(PATH, stop="o three x", **body))) == " one two three four five"


@pytest.mark.filterwarnings("ignore:deprecated")  # the client frowns on this route
def test_a_failure_inside_a_stream_is_an_error_event(scripted):
    body = {"model": NAME, "prompt": "Go", "max_tokens": 8, "temperature": 0}
    assert scripted.events(PATH, **body)[-1]["error"]["code"] == "numerical_error"
    with pytest.raises(openai.APIError, match="NaN"):
        list(scripted.openai.completions.create(stream=True, **body))
    assert scripted.refusal(PATH, 500, **body)["type"] == "server_error"
    assert scripted.complete("Count", max_tokens=1, temperature=0)["choices"][0]["text"] == " one"


def test_four_seeded_choices_with_usage(api):
    def run():
        body = {"n": 4, "seed": 11, "max_tokens": 8, "stream_options": {"include_usage": True}}
        *events, last = api.events(PATH, prompt="Once upon a time", **body)
        assert len({(event["id"], event["created"]) for event in [*events, last]}) == 1
        assert last["choices"] == [] and last["usage"]["completion_tokens"] == 32
        assert all(event["usage"] is None for event in events)
        choices = [event["choices"][0] for event in events]
        assert list(dict.fromkeys(choice["index"] for choice in choices)) == [0, 1, 2, 3]
        assert sorted(choice["index"] for choice in choices if choice["finish_reason"]) == [0, 1, 2, 3]
        return ["".join(choice["text"] for choice in choices if choice["index"] == i) for i in range(4)]

    first = run()
    assert len(set(first)) == 4 and run() == first


def test_chunks_join_to_the_plain_reply(api):
    body = {"prompt": ["A long " * 30, "Short"], "n": 2, "seed": 1, "echo": True, "logprobs": 2}
    api.complete(**body)  # so that both of the next see the same cache
    plain = api.complete(**body)
    *events, last = api.events(PATH, stream_options={"include_usage": True}, **body)
    assert last["usage"] == plain["usage"]
    for whole in plain["choices"]:
        parts = [event["choices"][0] for event in events if event["choices"][0]["index"] == whole["index"]]
        assert "".join(part["text"] for part in parts) == whole["text"]
        for name, column in whole["logprobs"].items():
            assert [value for part in parts for value in part["logprobs"][name]] == column


def test_no_chunk_comes_before_the_first_token(api):
    events = api.events(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": "Hi"}],
        max_completion_tokens=3,
        stream_options={"continuous_usage_stats": True},
    )
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 3]
    assert [event["choices"][0]["delta"].get("role") for event in events] == ["assistant", None, None]


def test_choices_open_in_index_order():
    async def deltas():
        for step, (prompt_index, index) in enumerate([(1, 0), (0, 1), (1, 0), (0, 0), (1, 1), (0, 1)]):
            yield SimpleNamespace(prompt_index=prompt_index, index=index, step=step)

    async def steps():
        return [delta.step async for delta in in_opening_order(deltas(), 2)]

    assert asyncio.run(steps()) == [3, 1, 0, 2, 4, 5]


def send_and_hold(api, body):
    payload = json.dumps(body).encode()
    head = (
        f"POST {PATH} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(payload)}"
    )
    connection = socket.create_connection(api.server.listener.getsockname())
    connection.sendall(head.encode() + b"\r\n\r\n" + payload)
    return connection


def is_idle(api):
    return not (
        api.metric("truestep:num_requests_running")
        or api.metric("truestep:num_requests_waiting")
        or api.metric("truestep:kv_cache_blocks", state="used")
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_client_stops_its_work_within_a_step(api, stream, monkeypatch):
    loop, steps, aborted = api.engine.core, [], threading.Event()
    step, abort = loop.step, loop.abort
    monkeypatch.setattr(loop, "abort", lambda call: (abort(call), aborted.set()))
    monkeypatch.setattr(loop, "step", lambda: (steps.append(aborted.wait(60)), step())[1])
    with send_and_hold(api, ENDLESS | {"stream": stream}):
        eventually(lambda: loop.scheduler.waiting)
    eventually(lambda: is_idle(api))
    assert steps in ([], [True])


def test_a_client_that_leaves_while_its_call_is_checked_starts_no_work(api, monkeypatch):
    calls, checking, left, submit = [], threading.Event(), threading.Event(), api.engine.submit
    close = RequestContext.close

    def submit_late(requests):
        checking.set()
        left.wait(60)
        calls.append(submit(requests))
        return calls[0]

    monkeypatch.setattr(api.engine, "submit", submit_late)
    monkeypatch.setattr(RequestContext, "close", lambda context: (close(context), left.set()))
    with send_and_hold(api, ENDLESS | {"user": "x" * LARGE_BODY}):
        assert checking.wait(60)
    eventually(lambda: calls and calls[0].done)
    with pytest.raises(EngineStoppedError, match="aborted"):
        calls[0].result()


def test_five_hundred_dropped_clients_leave_nothing_behind(api, caplog):
    for batch in range(25):
        bodies = [
            {"prompt": f"{batch} {i}" + " word" * 20 * i, "n": 4, "max_tokens": 100, "stream": i % 2 == 0}
            for i in range(20)
        ]
        connections = [send_and_hold(api, body) for body in bodies]
        if batch % 3 == 1:
            connections[-2].recv(1)  # its headers: it is queued
        elif batch % 3 == 2:
            received = b""
            while b"data:" not in received:
                received += connections[0].recv(4096)
        for connection in connections:
            connection.close()
    eventually(lambda: is_idle(api))
    assert api.complete("Still here")["usage"]["completion_tokens"] == 16
    assert not caplog.records
