"""The chat layer that the server and `Engine.chat` share.

`Prompter.prepare` turns a `ChatRequest` into a prompt, a grammar and a parser. The parser's events are text,
thinking, calls and their arguments; a `Finish` and the `Usage` follow them.
"""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from truestep.engine.prompting import PreparedChat
from truestep.errors import InvalidRequestError
from truestep.request import Completion, Delta, Request
from truestep.text.chat import ChatRequest
from truestep.text.events import Arguments, CallStart, Event, Reply

# The options of `Engine.chat` that shape the conversation, and not the sampling.
CHAT_OPTIONS = [each.name for each in fields(ChatRequest) if each.name not in ("messages", "allowed_tools")]


def read_tool_choice(choice: object, parallel_tool_calls: bool | None) -> dict[str, Any]:
    """OpenAI's `tool_choice`, as fields of a `ChatRequest`."""
    match choice:
        case "auto" | "none" | "required":
            return {"tool_choice": choice, "parallel_tool_calls": parallel_tool_calls}
        case "any":  # Mistral's and Anthropic's word
            return read_tool_choice("required", parallel_tool_calls)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]},
        }:
            names = [_tool_name(tool) for tool in tools if not _is_hosted(tool)]
            return {"tool_choice": mode, "allowed_tools": names, "parallel_tool_calls": parallel_tool_calls}
    return {"tool_choice": "required", "allowed_tools": [_tool_name(choice)], "parallel_tool_calls": False}


def _is_hosted(tool: object) -> bool:
    """Whether it is one that another provider runs, which the model is never shown."""
    return isinstance(tool, Mapping) and tool.get("type", "function") not in ("function", "custom")


def _tool_name(tool: object) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}} | {"name": str(name)}:
            return name
    wanted = 'auto, none, required, {"type": "function", "function": {"name": ...}} or allowed_tools'
    raise InvalidRequestError(f"tool_choice must be {wanted}", "tool_choice")


class Finish(NamedTuple):
    reason: Literal["stop", "length", "tool_calls"]
    stop: str | int | None  # the stop string or token id that matched


class Usage(NamedTuple):
    prompt_tokens: int  # cached ones included
    output_tokens: int
    cached_tokens: int

    @classmethod
    def of(cls, completions: Sequence[Completion]) -> Self:
        return cls(
            sum(len(completion.prompt_token_ids) for completion in completions),
            sum(len(choice.token_ids) for completion in completions for choice in completion.choices),
            sum(completion.cached_tokens for completion in completions),
        )


class CallIds:
    """Names a reply's tool calls. With a seed, names are the same on every replica, and differ by turn."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def of(self, choice: int, call: int) -> str:
        return f"call_{_digest((self._origin, choice, call))[:24]}"

    @cached_property
    def _origin(self) -> str:
        seed = self._request.sampling.seed
        return uuid.uuid4().hex if seed is None else _digest((seed, self._request.prompt_ids))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


class MessageReader:
    """Adds the `message` to the completion of one chat, or to each of its deltas."""

    def __init__(self, chat: PreparedChat, request: Request) -> None:
        self._ids = CallIds(request)
        self._parsers = [chat.parser() for _ in range(request.sampling.n)]
        self._call_events: list[list[Event]] = [[] for _ in self._parsers]

    def completion(self, completion: Completion) -> Completion:
        choices = []
        for index, choice in enumerate(completion.choices):
            added = self._push(index, choice.text, last=True)
            message = {"role": "assistant", "content": None if added else "", **added}
            choices.append(replace(choice, message=message))
        return replace(completion, choices=choices)

    def delta(self, delta: Delta) -> Delta:
        return replace(delta, message=self._push(delta.index, delta.text, delta.finish_reason is not None))

    def _push(self, choice: int, text: str, last: bool) -> dict[str, Any]:
        said: list[Event] = []
        for event in self._parsers[choice].push(text, last=last):
            (self._call_events[choice] if isinstance(event, CallStart | Arguments) else said).append(event)
        reply = Reply.of(said + self._call_events[choice] if last else said)
        calls = []
        for index, call in enumerate(reply.calls):
            kind, given = ("custom", "input") if call.freeform else ("function", "arguments")
            called = {"name": call.name, given: call.arguments}
            calls.append({"id": self._ids.of(choice, index), "type": kind, kind: called})
        parts = {"content": reply.text, "reasoning_content": reply.thinking, "tool_calls": calls}
        return {name: part for name, part in parts.items() if part}
