"""The official client's helpers, against a real model."""

from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support.models import SMOL
from tests.support.server import NAME, serving

GREEDY = {"model": NAME, "temperature": 0, "max_completion_tokens": 60}


class Person(BaseModel):
    name: str
    age: int


class Weather(BaseModel):
    """Get the weather in a city."""

    city: Literal["London", "Paris", "Rome"]


@pytest.fixture(scope="module")
def chat():
    with serving(SMOL, kv_cache_tokens=2048) as served:
        yield served.openai.chat.completions


def test_parse_and_stream(chat):
    messages = [{"role": "user", "content": "Alice is 31 years old. Give her name and age as JSON."}]
    body = {"messages": messages, "response_format": Person, **GREEDY}
    assert chat.parse(**body).choices[0].message.parsed == Person(name="Alice", age=31)
    with chat.stream(**body) as stream:
        events = [event for event in stream if event.type.startswith("content.")]
    assert len(events) > 5 and events[-1].parsed == Person(name="Alice", age=31)


def test_a_two_turn_tool_loop(chat):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    body = {"tools": [openai.pydantic_function_tool(Weather, name="get_weather")], **GREEDY}
    with chat.stream(messages=messages, tool_choice="required", **body) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", Weather(city="Paris"))
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees and sunny in Paris."}
    answer = chat.create(messages=[*messages, choice.message, result], **body).choices[0].message
    assert "23" in answer.content and not answer.tool_calls
