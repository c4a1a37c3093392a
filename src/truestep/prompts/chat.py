"""Turns the messages that clients send into the ones that chat templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any

from truestep.errors import InvalidRequestError

Message = Mapping[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


def normalize_messages(messages: Sequence[Message], template: str) -> list[dict[str, Any]]:
    """Copies of `messages`, each with a role that `template` can render and a string for its content."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError("messages must be a list of at least one message", "messages")
    normalized = []
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        if not isinstance(message, Mapping):
            raise InvalidRequestError(f"{where} must be an object with a role and content", where)
        # Templates ask `'tool_calls' in message`, which an explicit null would answer wrongly.
        fields = {name: value for name, value in message.items() if value is not None}
        fields["role"] = _role(message.get("role"), template, f"{where}.role")
        fields["content"] = _text(message.get("content"), f"{where}.content")
        normalized.append(fields)
    return normalized


def _role(role: object, template: str, where: str) -> str:
    if isinstance(role, str) and role and (f"'{role}'" in template or f'"{role}"' in template):
        return role
    # Many templates leave out a message whose role they do not know, and say nothing.
    if role not in _ROLES:
        raise InvalidRequestError(f"{where} must be one of {', '.join(_ROLES)}, not {role!r:.50}", where)
    return "system" if role == "developer" else str(role)


def _text(content: object, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise InvalidRequestError(f"{where} must be a string, null or a list of text parts", where)
    return "\n".join(_part_text(part, f"{where}[{index}]") for index, part in enumerate(content))


def _part_text(part: object, where: str) -> str:
    if not isinstance(part, Mapping) or "type" not in part:
        raise InvalidRequestError(f"{where} must be an object with a type", where)
    if part["type"] != "text":
        raise InvalidRequestError(f"{where} has the type {part['type']!r:.50}: only text is supported", where)
    if not isinstance(text := part.get("text"), str):
        raise InvalidRequestError(f"{where}.text must be a string", f"{where}.text")
    return text
