"""Responses, Messages and Ollama through the gateway, from a real server whose streams are made to break."""

import json
import re
from itertools import groupby

import aiohttp
import anthropic
import ollama
import pytest
from aiohttp import web

from tests.fleet.stand_ins import StandIn
from tests.support.scripted import (
    ANSWER,
    FUNCTION,
    PARAMETERS,
    QUESTION,
    THOUGHT,
    save_with_template,
    scripted,
)
from tests.support.server import NAME, serving
from truestep import Client
from truestep.fleet.replica import ModelInfo

ASK = [{"role": "user", "content": QUESTION}]
TOOLS = [{"type": "function", "function": FUNCTION}]
BODIES = {
    "/v1/responses": {"input": QUESTION, "tools": [{"type": "function", **FUNCTION}], "seed": 1},
    "/v1/messages": {"messages": ASK, "tools": [{"name": "weather", "input_schema": PARAMETERS}], "seed": 1},
    "/api/chat": {"messages": ASK, "tools": TOOLS, "options": {"seed": 1}},
    "/api/generate": {"prompt": QUESTION, "options": {"seed": 1}},
}
PIECES = ("delta", "text", "thinking", "partial_json", "content", "response")


class Breaking(StandIn):
    """A replica that passes requests on to a real server, and dies after `lasts` events of each stream."""

    def __init__(self, server, lasts=None):
        self.server, self.lasts = server, lasts
        super().__init__()

    async def _handle(self, request):
        body, headers = await request.read(), {"Content-Type": "application/json"}
        if body:
            self.requests.append(json.loads(body))
        url = self.server.url + request.path
        async with aiohttp.request(request.method, url, data=body, headers=headers) as real:
            kept = {
                k: v for k, v in real.headers.items() if k.lower().startswith(("content-type", "truestep"))
            }
            reply = web.StreamResponse(status=real.status, headers=kept)
            data = await real.read()
        await reply.prepare(request)
        events = data.split(b"\n\n")
        if (
            self.lasts is not None
            and real.content_type == "text/event-stream"
            and len(events) > self.lasts + 1
        ):
            data = b"\n\n".join([*events[: self.lasts], events[self.lasts][:20]])
        await reply.write(data)
        return reply


@pytest.fixture(scope="module")
def real(tiny_model, tmp_path_factory):
    with serving(save_with_template(tiny_model, tmp_path_factory.mktemp("chat"))) as served:
        yield served


@pytest.fixture
def breaking(real, stack, hurried):
    stack.enter_context(scripted(real.engine))

    def make(lasts=None):
        stack.callback((made := Breaking(real, lasts)).stop)
        return made

    return make


def events_of(reply):
    assert reply.status_code == 200, reply.text
    lines = [line.removeprefix("data: ") for line in reply.text.splitlines()]
    return [json.loads(line) for line in lines if line.startswith("{")]


def content_of(reply):
    """A stream's events without their ids and times, and with each run of pieces joined."""

    def split(value, pieces):
        if isinstance(value, list):
            return [split(item, pieces) for item in value]
        if not isinstance(value, dict):
            return re.sub("[0-9a-f]{32}", "", value) if isinstance(value, str) else value
        pieces += [value[name] for name in PIECES if isinstance(value.get(name), str)]
        return {
            name: bool(item) if name in PIECES and isinstance(item, str) else split(item, pieces)
            for name, item in value.items()
            if not re.search("created|duration|sequence_number|cache|^input_tokens$", name)
        }

    shapes = [(split(event, pieces := []), "".join(pieces)) for event in events_of(reply)]
    return [(shape, "".join(text for _, text in run)) for shape, run in groupby(shapes, lambda x: x[0])]


def stream(api, path, **fields):
    return api.http.post(path, json={"model": NAME, **BODIES[path], "stream": True, **fields})


@pytest.mark.parametrize("path", BODIES)
def test_a_stream_survives_its_replicas_with_the_same_content(real, breaking, gateway, path):
    api = gateway(breaking(lasts=1), breaking(lasts=6))
    unbroken, broken = stream(real, path), stream(api, path)
    assert api.metric("truestep:gateway_resumed_streams_total") > 0
    assert content_of(broken) == content_of(unbroken)
    assert any(THOUGHT in text for _, text in content_of(broken))
    assert broken.headers["content-type"] == unbroken.headers["content-type"]
    assert len(set(re.findall("[0-9a-f]{32}", broken.text))) <= 1  # one id throughout
    numbers = [event["sequence_number"] for event in events_of(broken) if "sequence_number" in event]
    assert numbers == list(range(len(numbers)))


def test_the_real_clients_read_a_stream_that_has_moved(breaking, gateway):
    api = gateway(breaking(lasts=9), api_key="k")
    tools = BODIES["/v1/messages"]["tools"]
    with (
        anthropic.Anthropic(base_url=api.url, api_key="k", max_retries=0) as claude,
        claude.messages.stream(model=NAME, max_tokens=999, messages=ASK, tools=tools) as events,
    ):
        thought, use = events.get_final_message().content
    assert (thought.thinking, use.input) == (THOUGHT, {"city": "Zürich"})

    llama = ollama.Client(api.url, headers={"Authorization": "Bearer k"}, trust_env=False)
    said = [chunk.message for chunk in llama.chat(NAME, ASK, tools=TOOLS, stream=True)]
    assert "".join(each.thinking or "" for each in said) == THOUGHT
    assert [made.function.arguments for each in said for made in each.tool_calls or ()] == [use.input]
    assert api.metric("truestep:gateway_resumed_streams_total") >= 2


def test_a_stream_survives_behind_two_gateways(real, breaking, gateway):
    outer = gateway(gateway(breaking(lasts=12)))
    assert content_of(stream(outer, "/v1/messages")) == content_of(stream(real, "/v1/messages"))


def test_a_stream_with_no_fingerprint_passes_but_cannot_move(real, breaking, gateway, monkeypatch):
    replica, read = breaking(), ModelInfo.read
    monkeypatch.setattr(ModelInfo, "read", lambda entry: read(entry | {"system_fingerprint": None}))
    api = gateway(replica)
    assert content_of(stream(api, "/api/chat")) == content_of(stream(real, "/api/chat"))
    replica.lasts = 1
    first, last = events_of(stream(api, "/v1/messages"))
    assert (first["type"], last["type"]) == ("message_start", "error")


def test_a_conversation_outlives_its_replica_and_its_gateway(real, breaking, gateway):
    def second_turn(api, first):
        result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "dry"}
        last = events_of(stream(api, "/v1/responses", input=[result], previous_response_id=first["id"]))[-1]
        assert last["response"]["previous_response_id"] == first["id"]
        assert last["response"]["output"][-1]["content"][0]["text"] == ANSWER
        return last["response"]["usage"]["input_tokens"]

    api = gateway(breaking(lasts=8))
    whole, streamed = (
        stream(api, "/v1/responses", stream=False).json(),
        events_of(stream(api, "/v1/responses")),
    )
    expected = second_turn(real, whole)
    # Another gateway has stored nothing, so it finds the response in the replica.
    other = gateway(breaking())
    assert second_turn(other, whole) == expected
    assert other.http.get(f"/v1/responses/{whole['id']}").json() == whole
    for first in (whole, streamed[-1]["response"]):
        real.http.delete(f"/v1/responses/{first['id']}").raise_for_status()
        assert second_turn(api, first) == expected
        assert api.http.get(f"/v1/responses/{first['id']}").json() == first


def test_a_response_is_looked_for_in_every_replica_and_deleted_from_all(real, breaking, stand_in, gateway):
    empty = [stand_in(NAME, task="generate") for _ in range(4)]
    api, storing = gateway(*empty, retries=0), gateway(breaking())
    for replica in empty:
        missing = {"error": {"message": "not stored", "code": "previous_response_not_found"}}
        replica.faults.append(web.json_response(missing, status=404))
    error = api.refusal("/v1/responses", 404, input="Hi", previous_response_id="resp_1")
    assert error["code"] == "previous_response_not_found"
    assert [len(replica.requests) for replica in empty] == [1] * 4
    assert {api.state(replica) for replica in empty} == {"live"}

    made = storing.openai.responses.create(model=NAME, input=QUESTION)
    storing.openai.responses.delete(made.id)
    for each in (storing, real):
        assert each.http.get(f"/v1/responses/{made.id}").status_code == 404


def test_the_other_routes_answer_as_the_replica_does(real, gateway):
    api = gateway(real, api_key="k", allowed_origins=["http://page.test"])
    for path in ("/api/tags", "/api/ps", "/api/version"):
        assert api.http.get(path).json() == real.http.get(path).json()
    calls = [
        ("/api/show", {"name": f"{NAME}:latest"}),
        ("/v1/messages/count_tokens", {"model": NAME, "messages": ASK, "invented": 1}),
        ("/v1/messages", {"model": NAME, "messages": 7, "stream": True}),
        ("/api/chat", {"model": NAME, "messages": 7}),
        ("/api/embed", {"model": NAME, "input": "Hi"}),
        ("/v1/message", {}),
    ]
    for path, body in calls:
        ours, theirs = (each.http.post(path, json=body) for each in (api, real))
        assert (ours.status_code, ours.json()) == (theirs.status_code, theirs.json())
        for header in ("truestep-ignored-fields", "truestep-error-code"):
            assert ours.headers.get(header) == theirs.headers.get(header)

    del api.http.headers["Authorization"]
    count = {"url": "/v1/messages/count_tokens", "json": {"messages": ASK}}
    assert api.http.post(**count).json()["error"]["type"] == "authentication_error"
    reply = api.http.post(**count, headers={"x-api-key": "k", "Origin": "http://page.test"})
    assert reply.status_code == 200 and reply.headers["access-control-allow-origin"] == "http://page.test"


def test_the_gateway_s_own_errors_are_in_each_dialect_s_shape(breaking, gateway):
    replica = breaking(lasts=0)
    api = gateway(replica, retries=0)
    message, line = (stream(api, path) for path in ("/v1/messages", "/api/chat"))
    assert message.status_code == line.status_code == 503
    assert message.json()["type"] == "error" and line.json()["error"].startswith("no server")


def test_another_server_s_stream_passes_as_it_is_and_fails_loudly(stand_in, gateway):
    other = stand_in(native=False)
    api = gateway(other)
    sse, lines = 'event: ping\ndata: {"type": "ping"}\n\n' * 2, '{"done": false}\n' * 2
    for path, kind, text in (
        ("/v1/messages", "text/event-stream", sse),
        ("/api/chat", "application/x-ndjson", lines),
    ):
        other.faults += [web.Response(text=each, content_type=kind) for each in (text, text[:-5])]
        assert stream(api, path, model="m").text == text
        first, error = events_of(stream(api, path, model="m"))
        assert json.dumps(first) in text and "broke off" in str(error["error"])
    assert not any("resume" in body for body in other.requests)


def test_new_routes_avoid_replicas_of_the_first_release(stand_in, gateway):
    old, new = stand_in(), stand_in(task="generate")
    api = gateway(old, new)
    assert {api.post("/v1/messages", messages=ASK)["by"] for _ in range(4)} == {new.url}
    with Client(old.url) as client:
        client.chat(ASK, thinking=False)
    assert old.requests == [
        {"messages": ASK, "model": "m", "chat_template_kwargs": {"enable_thinking": False}}
    ]


def test_a_client_takes_tools_thinking_and_a_format(real, breaking):
    replica, as_json = breaking(), {"type": "json_object"}
    with Client(replica.url) as client:
        message = client.chat(ASK, tools=TOOLS, thinking=True)["choices"][0]["message"]
        assert message["reasoning_content"] == THOUGHT
        assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "Zürich"}
        sizes = [
            client.chat(ASK, thinking=thinking, response_format=as_json, max_tokens=1)["usage"][
                "prompt_tokens"
            ]
            for thinking in (True, False)
        ]
    assert sizes[0] < sizes[1]  # the template closes the thinking for the model
    assert replica.requests[-1]["response_format"] == as_json
