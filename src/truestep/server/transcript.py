"""A chat's messages, from dialects that send a turn's thinking, text and calls as separate items."""

from typing import Any

from truestep.errors import InvalidRequestError

Content = str | list[dict[str, Any]]
_EMPTY_TURN = {"role": "assistant", "content": None, "reasoning_content": None, "tool_calls": None}


class Transcript:
    """Builds a `ChatRequest`'s messages. A turn's thinking, text and calls come apart, and are joined."""

    def __init__(self) -> None:
        self.ignored: list[str] = []  # the kinds of thing that the dialect left out
        self._messages: list[dict[str, Any]] = []

    @property
    def messages(self) -> list[dict[str, Any]]:
        messages = [_joined(each) if each["role"] == "assistant" else each for each in self._messages]
        # Some clients end with an empty message for the reply to go in.
        if len(messages) > 1 and messages[-1] == _EMPTY_TURN:
            messages.pop()
        return messages

    @property
    def ends_within_answer(self) -> bool:
        last = self._messages[-1] if self._messages else {}
        return last.get("role") == "assistant" and any(last["content"]) and not last["tool_calls"]

    def say(self, role: str, content: Content) -> None:
        if role == "assistant":
            self.answer(content)
        else:
            self._messages.append({"role": role, "content": content})

    def think(self, content: Content) -> None:
        self._turn()["reasoning_content"].append(_text(content))

    def answer(self, content: Content) -> None:
        self._turn()["content"].append(_text(content))

    def call(self, call_id: str, name: str, given: object, freeform: bool = False) -> None:
        kind, field = ("custom", "input") if freeform else ("function", "arguments")
        self._turn()["tool_calls"].append({"id": call_id, "type": kind, kind: {"name": name, field: given}})

    def result(self, call_id: str, content: Content, name: str | None = None) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "name": name, "content": content})

    def _turn(self) -> dict[str, Any]:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append(
                {"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []}
            )
        return self._messages[-1]


def _text(content: Content) -> str:
    if isinstance(content, str):
        return content
    if not all("text" in part for part in content):
        raise InvalidRequestError("the assistant's messages may hold no images", "messages")
    return "\n".join(part["text"] for part in content)


def _joined(turn: dict[str, Any]) -> dict[str, Any]:
    texts = {name: "\n".join(filter(None, turn[name])) or None for name in ("content", "reasoning_content")}
    return {**turn, **texts, "tool_calls": turn["tool_calls"] or None}
