"""Fits a conversation to what its chat template can show: system messages, tools, calls and results."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from truestep.errors import InvalidRequestError
from truestep.text.chat import Message, Part
from truestep.text.control_tokens import MARK, Protector
from truestep.text.markers import write
from truestep.text.reply_formats import BUILT_IN, CallFormat
from truestep.text.template import CallStyle, ChatTemplate
from truestep.text.tools import FREEFORM_ARGUMENT, Tool

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write its name and arguments as JSON:
{call}
{result}If no function helps, answer in plain words."""
_BUILT_IN_CALL = '<tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>'
_BUILT_IN_RESULT = "Its result comes back between <tool_response> tags. "
_SYSTEM_ROLES = ("system", "developer")


def plain_messages(messages: Sequence[Message]) -> list[Message]:
    """One spelling of what clients spell in several ways. A call's arguments become an object."""
    plain: list[Message] = []
    names: dict[str, str] = {}  # of the calls so far, by id
    for index, given in enumerate(messages):
        message = {key: value for key, value in given.items() if value is not None}
        if "reasoning" in message:
            message.setdefault("reasoning_content", message.pop("reasoning"))
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _plain_calls(calls, f"messages[{index}].tool_calls")
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        if message.get("role") == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
        plain.append(message)
    return plain


def _plain_calls(calls: Any, where: str) -> list[Mapping[str, Any]]:
    plain: list[Mapping[str, Any]] = []
    try:
        for call in calls:
            if custom := call.get("custom"):
                function = {"name": custom["name"], "arguments": {FREEFORM_ARGUMENT: custom["input"]}}
            else:
                given = call.get("function", call)
                function = {"name": given["name"], "arguments": _decoded(given["arguments"])}
            plain.append({"id": str(call.get("id") or ""), "type": "function", "function": function})
    except (AttributeError, KeyError, TypeError):
        raise InvalidRequestError(f"{where} must list functions, with names and arguments", where) from None
    return plain


def _decoded(arguments: object) -> object:
    from pydantic_core import from_json  # it bounds the depth, and refuses lone surrogates

    try:
        return from_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments  # the model itself may have written them so


def protected(message: Message, everything: Protector, but_markers: Protector) -> Message:
    """Only a system message may hold control tokens, and an assistant's text those of its reply format."""
    if message.get("role") in _SYSTEM_ROLES:
        return message
    protect = but_markers if message.get("role") == "assistant" else everything
    content = message.get("content")
    if isinstance(content, list | tuple):
        texts = [part["text"] for part in content if isinstance(part.get("text"), str)]
        # A template may join the parts, and so the halves of a token.
        end = MARK if len(texts) > 1 and protect.finds("".join(text.strip() for text in texts)) else ""
        content = [
            {**part, "text": protect(part["text"]) + end} if isinstance(part.get("text"), str) else part
            for part in content
        ]
    else:
        content = protect(content)
    rest = {key: value for key, value in message.items() if key not in ("role", "content")}
    return {**message, **everything(rest), "content": content}


def fit_conversation(
    messages: Sequence[Message], tools: Sequence[Tool], template: ChatTemplate
) -> tuple[Sequence[Message], Sequence[Tool]]:
    """The messages for the template, and the tools that are left for it to show."""
    if any("tool_calls" in message or message.get("role") == "tool" for message in messages):
        messages = _with_fitted_calls(messages, template)
    if tools and not template.shows_tools:
        messages, tools = _with_instructions(messages, tools, template), ()
    elif tools and not template.takes_bare_tools:
        tools = [_completed(tool) for tool in tools]
    return template.with_thoughts(_with_fitted_systems(messages, template)), tools


# System messages


def _with_fitted_systems(messages: Sequence[Message], template: ChatTemplate) -> Sequence[Message]:
    """Where the template would refuse or drop one, it joins the first system message or a user's."""
    places = [index for index, message in enumerate(messages) if message.get("role") in _SYSTEM_ROLES]
    leading = sum(index == place for index, place in enumerate(places))
    if not places:
        return messages
    if not template.takes_system:
        return _systems_as_users(messages)
    first, rest = list(messages[:leading]), messages[leading:]
    if leading > 1 and not template.takes_two_systems:
        first = [_merged(first)]
    # It stays in its place, so that the earlier turns stay in the prefix cache.
    if len(places) > leading and not template.takes_later_system:
        rest = _systems_as_users(rest)
    return [*first, *rest]


def _systems_as_users(messages: Sequence[Message]) -> list[Message]:
    fitted: list[Message] = []
    for _, group in groupby(messages, lambda message: message.get("role") in (*_SYSTEM_ROLES, "user")):
        run = list(group)
        has_system = any(message.get("role") in _SYSTEM_ROLES for message in run)
        fitted += [{**_merged(run), "role": "user"}] if has_system else run
    return fitted


def _merged(messages: Sequence[Message]) -> Message:
    return {**messages[0], "content": _joined(*(each.get("content") for each in messages), between="\n\n")}


# Tools


def _completed(tool: Tool) -> Tool:
    """With the fields that are optional in the API, but that some templates read without asking."""
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, **function.get("parameters", {})}
    if isinstance(parameters["properties"], Mapping):
        parameters["properties"] = {
            name: {**schema, "description": schema.get("description", "")}
            if isinstance(schema, Mapping)
            else {}
            for name, schema in parameters["properties"].items()
        }
    described = {"name": function["name"], "description": "", **function, "parameters": parameters}
    return {**tool, "function": described}


def _with_instructions(
    messages: Sequence[Message], tools: Sequence[Tool], template: ChatTemplate
) -> list[Message]:
    format = template.reply_format.calls
    instructions = _INSTRUCTIONS.format(
        tools="\n".join(_dump(tool["function"]) for tool in tools),
        call=_BUILT_IN_CALL if format is BUILT_IN else _write_calls(format, [("NAME", "{...}")]),
        result="" if template.shows_results else _BUILT_IN_RESULT,
    )
    first, *rest = messages
    if first.get("role") in _SYSTEM_ROLES:
        return [{**first, "content": _joined(first.get("content"), instructions)}, *rest]
    if template.takes_system:
        return [{"role": "system", "content": instructions}, *messages]
    return [{**first, "content": _joined(instructions, first.get("content"))}, *rest]


# Calls and results


def _with_fitted_calls(messages: Sequence[Message], template: ChatTemplate) -> Sequence[Message]:
    format, style = template.reply_format.calls, template.call_style
    if style is None:
        messages = [_with_calls_as_text(message, format) for message in messages]
        return messages if template.shows_results else list(_with_results_as_text(messages))
    if not template.takes_thought_and_text_with_calls:
        messages = [_with_text_as_thought(message) for message in messages]
    if not template.shows_parallel_calls:
        messages = list(_one_call_a_turn(messages))
    return list(_in_style(messages, style, format))


def _in_style(messages: Sequence[Message], style: CallStyle, format: CallFormat) -> Iterator[Message]:
    ids: dict[str, str] = {}
    count = 0
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if style.arguments_as_text and not isinstance(arguments, str):
                arguments = _dump(arguments)
            elif format.arguments and not style.arguments_as_text:
                arguments = _as_object(arguments)
            if style.ids != "any":
                ids[call["id"]] = f"functions.{name}:{count}" if style.ids == "kimi" else _nine(call["id"])
            function = {"name": name, "arguments": arguments}
            calls.append({**call, "id": ids.get(call["id"], call["id"]), "function": function})
            count += 1
        if calls:
            yield {**message, "tool_calls": calls}
        elif message.get("role") == "tool" and style.ids != "any":
            given = str(message.get("tool_call_id", ""))
            yield {**message, "tool_call_id": ids.get(given) or _nine(given)}
        else:
            yield message


def _as_object(arguments: object) -> Mapping[str, Any]:
    """For a format that lists arguments by name, which those of a call that was cut short are not."""
    return arguments if isinstance(arguments, Mapping) else {"unreadable_arguments": arguments}


def _nine(call_id: str) -> str:
    if len(call_id) == 9 and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.replace(MARK, "").encode(errors="replace")).hexdigest()[:9]


def _with_text_as_thought(message: Message) -> Message:
    if not (message.get("tool_calls") and message.get("content") and message.get("reasoning_content")):
        return message
    content = message["content"]
    texts = [content] if isinstance(content, str) else [part.get("text") for part in content]
    return {**message, "content": None, "reasoning_content": _joined(message["reasoning_content"], *texts)}


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Where a template refuses or drops parallel calls, each gets a turn just before its result."""
    waiting: OrderedDict[int, Mapping[str, Any]] = OrderedDict()
    places: dict[str, int] = {}  # of the waiting calls, by id
    said: dict[str, Any] = {}  # the text and thought that came with them, for the first of these turns

    def turn(call: Mapping[str, Any]) -> Message:
        message = {**said, "role": "assistant", "tool_calls": [call]}
        said.clear()
        return message

    for message in messages:
        if message.get("role") != "tool":
            yield from map(turn, waiting.values())
            waiting.clear()
        elif waiting:
            answered = waiting.pop(places.get(str(message.get("tool_call_id")), -1), None)
            yield turn(answered or waiting.popitem(last=False)[1])
        if len(calls := message.get("tool_calls", ())) > 1:
            said.update(message)
            waiting = OrderedDict(enumerate([*waiting.values(), *calls]))
            places = {call["id"]: place for place, call in reversed(waiting.items())}
        else:
            yield message
    yield from map(turn, waiting.values())


def _with_calls_as_text(message: Message, format: CallFormat) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if format.arguments is None:
            calls.append((name, _dump(arguments)))
        else:  # Python's, the only other syntax of a format with a `sign`
            given = _as_object(arguments).items()
            calls.append((name, f"({', '.join(f'{key}={_dump(value)}' for key, value in given)})"))
    content = _joined(message.get("content"), _write_calls(format, calls))
    return {**message, "content": content, "tool_calls": None}


def _write_calls(format: CallFormat, calls: Sequence[tuple[str, str]]) -> str:
    written = [
        write(format.whole_head, name=str(name), id=str(index)) + arguments + write(format.whole_tail)
        for index, (name, arguments) in enumerate(calls)
    ]
    return write(format.opener) + write(format.separator).join(written) + write(format.closer)


def _with_results_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    for are_results, run in groupby(messages, lambda message: message.get("role") == "tool"):
        if are_results:  # in one turn, since some templates insist that roles alternate
            pieces = [("<tool_response>", result.get("content"), "</tool_response>") for result in run]
            yield {"role": "user", "content": _joined(*(piece for result in pieces for piece in result))}
        else:
            yield from run


def _joined(*contents: str | Sequence[Part] | None, between: str = "\n") -> str | list[Part]:
    """One content, with a line for each."""
    if len(texts := [text for text in contents if isinstance(text, str | None)]) == len(contents):
        return between.join(filter(None, texts))
    return [
        part
        for content in filter(None, contents)
        for part in ([{"type": "text", "text": content}] if isinstance(content, str) else content)
    ]


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
