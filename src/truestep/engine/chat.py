"""The end of a chat reply, and its parts as a message. The server and `Engine.chat` share these.

`Prompter.prepare` turns a `ChatRequest` into a prompt, a grammar and a parser. The parser's events are text,
thinking, calls and their arguments; a `Finish` and the `Usage` follow them.
"""

import hashlib
import uuid
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from truestep.errors import InvalidRequestError
from truestep.request import Completion, Request


def read_tool_choice(choice: object, parallel_tool_calls: bool | None) -> dict[str, Any]:
    """OpenAI's `tool_choice`, as fields of a `ChatRequest`."""
    match choice:
        case "auto" | "none" | "required":
            return {"tool_choice": choice, "parallel_tool_calls": parallel_tool_calls}
        case {"type": "function", "function": {"name": str(name)}}:
            return {"tool_choice": "required", "allowed_tools": [name], "parallel_tool_calls": False}
    wanted = 'auto, none, required or {"type": "function", "function": {"name": ...}}'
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
