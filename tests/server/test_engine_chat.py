"""`Engine.chat` has the server's chat layer."""

import asyncio
import json

import pytest

from tests.support.scripted import ANSWER, FUNCTION, QUESTION, THOUGHT, save_with_template, scripted
from truestep import Engine, InvalidRequestError, SamplingParams

ASKED = [{"role": "user", "content": QUESTION}]
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module")
def engine(tiny_model, tmp_path_factory):
    folder = save_with_template(tiny_model, tmp_path_factory.mktemp("chat"))
    with Engine(folder, threads=1, kv_cache_tokens=4096) as engine:
        yield engine


def test_a_tool_loop_whole_and_streamed(engine):
    with scripted(engine._served) as prompts:
        first = engine.chat(ASKED, tools=TOOLS, seed=1)
        pieces = [delta.message for delta in engine.stream_chat(ASKED, tools=TOOLS, seed=1)]
        [made] = first.message["tool_calls"]
        result = {"role": "tool", "tool_call_id": made["id"], "content": "Dry"}
        second = asyncio.run(engine.achat([*ASKED, first.message, result], tools=TOOLS))
    assert made["function"] == {"name": "weather", "arguments": '{"city": "Zürich"}'}
    assert first.text.startswith("<think>") and first.message["content"] is None
    assert "".join(piece.get("reasoning_content", "") for piece in pieces) == THOUGHT
    assert pieces[-1]["tool_calls"] == [made] and THOUGHT in prompts[-1]
    assert second.message == {"role": "assistant", "content": ANSWER}


def test_formats_and_named_tools_are_enforced(engine):
    format = {"type": "json_schema", "json_schema": {"schema": {"const": {"a": 1}}}}
    reply = engine.chat(ASKED, response_format=format, thinking=False, seed=0)
    assert json.loads(reply.message["content"]) == {"a": 1}
    params = SamplingParams(structured_outputs={"choice": ["yes"]})
    assert [each.text for each in engine.chat([ASKED] * 2, params, thinking=False)] == ["yes"] * 2
    clock = {"type": "function", "function": {"name": "clock"}}
    reply = engine.chat(ASKED, tools=[*TOOLS, clock], tool_choice=clock, thinking=False, seed=0)
    assert reply.message["tool_calls"][0]["function"]["name"] == "clock"
    with pytest.raises(InvalidRequestError, match="tool_choice"):
        engine.chat(ASKED, tools=TOOLS, tool_choice="some")


def test_any_means_required_and_a_hosted_tool_is_never_among_those_allowed(engine):
    clock = {"type": "function", "function": {"name": "clock"}}
    allowed = {"mode": "required", "tools": [{"type": "web_search"}, clock]}
    options = {"parallel_tool_calls": False, "thinking": False, "seed": 0}
    for tools, choice in (
        ([clock], "any"),
        ([*TOOLS, clock], {"type": "allowed_tools", "allowed_tools": allowed}),
    ):
        [made] = engine.chat(ASKED, tools=tools, tool_choice=choice, **options).message["tool_calls"]
        assert made["function"]["name"] == "clock"
