"""Fits a conversation with tools, calls and results to what the chat template can show."""

import json
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from truestep.errors import InvalidRequestError
from truestep.text.chat import Message, Part
from truestep.text.tools import Tool, ToolFormat

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write its name and arguments as JSON:
<tool_call>
{{"name": ..., "arguments": {{...}}}}
</tool_call>
Its result comes back between <tool_response> tags. If no function helps, answer in plain words."""


def uses_tools(messages: Sequence[Message]) -> bool:
    return any(message.get("role") == "tool" or message.get("tool_calls") for message in messages)


def with_tools(messages: Sequence[Message], tools: Sequence[Tool], format: ToolFormat) -> list[Message]:
    """For a format that is `in_template`, the tools are left for the template to show."""
    decoded = _with_decoded_calls(messages)
    if format.in_template:
        return decoded if format.opener else list(_one_call_a_turn(decoded))
    written = list(_as_text(decoded))
    if not tools:
        return written
    instructions = _INSTRUCTIONS.format(tools="\n".join(_dump(tool["function"]) for tool in tools))
    first, *rest = written
    if first.get("role") in ("system", "developer"):
        return [{**first, "content": _joined(first.get("content"), instructions)}, *rest]
    if format.takes_system:
        return [{"role": "system", "content": instructions}, *written]
    return [{**first, "content": _joined(instructions, first.get("content"))}, *rest]


def _with_decoded_calls(messages: Sequence[Message]) -> list[Message]:
    """Clients send a call's arguments as JSON text, but templates encode them themselves."""
    return [
        {**message, "tool_calls": _decoded(message["tool_calls"], f"messages[{index}].tool_calls")}
        if message.get("tool_calls")
        else message
        for index, message in enumerate(messages)
    ]


def _decoded(calls: Any, where: str) -> list[Mapping[str, Any]]:
    try:
        functions = [call.get("function", call) for call in calls]
        return [
            {**call, "function": {"name": function["name"], "arguments": _arguments(function["arguments"])}}
            for call, function in zip(calls, functions, strict=True)
        ]
    except (AttributeError, KeyError, TypeError):
        raise InvalidRequestError(f"{where} must list functions, with names and arguments", where) from None


def _arguments(given: object) -> object:
    from pydantic_core import from_json  # the engine runs without the server's libraries

    try:
        return from_json(given or "{}") if isinstance(given, str) else given
    except ValueError:
        return given  # the model itself may have written them so


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Llama's templates refuse parallel calls, so each gets a turn of its own, just before its result."""
    waiting: OrderedDict[int, Mapping[str, Any]] = OrderedDict()
    places: dict[str, int] = {}  # of the waiting calls, by id

    def turn(call: Mapping[str, Any]) -> Message:
        return {"role": "assistant", "tool_calls": [call]}

    for message in messages:
        if message.get("role") != "tool":
            yield from map(turn, waiting.values())
            waiting.clear()
        elif waiting:
            answered = waiting.pop(places.get(str(message.get("tool_call_id")), -1), None)
            yield turn(answered or waiting.popitem(last=False)[1])
        if len(calls := message.get("tool_calls") or ()) > 1:
            waiting = OrderedDict(enumerate([*waiting.values(), *calls]))
            places = {str(call.get("id")): place for place, call in reversed(waiting.items())}
        else:
            yield message
    yield from map(turn, waiting.values())


def _as_text(messages: Sequence[Message]) -> Iterator[Message]:
    for are_results, run in groupby(messages, lambda message: message.get("role") == "tool"):
        if are_results:  # in one turn, since some templates insist that roles alternate
            pieces = [("<tool_response>", result.get("content"), "</tool_response>") for result in run]
            yield {"role": "user", "content": _joined(*(piece for result in pieces for piece in result))}
            continue
        for message in run:
            calls = [_dump(call["function"]) for call in message.get("tool_calls") or ()]
            tagged = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
            content = _joined(message.get("content"), *tagged) if calls else message.get("content")
            yield {**message, "content": content, "tool_calls": None}


def _joined(*contents: str | Sequence[Part] | None) -> str | list[Part]:
    """One content, with a line for each."""
    if len(texts := [text for text in contents if isinstance(text, str | None)]) == len(contents):
        return "\n".join(filter(None, texts))
    return [
        part
        for content in filter(None, contents)
        for part in ([{"type": "text", "text": content}] if isinstance(content, str) else content)
    ]


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
