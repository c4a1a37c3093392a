"""A chat request in no API's terms, and its messages as chat templates expect them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from truestep.errors import InvalidRequestError

Message = Mapping[str, Any]
Part = Mapping[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_IMAGE_TYPES = ("image_url", "image")


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """A conversation, and what its reply may hold. Messages and tools have the shapes that templates take."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None  # the names that may be called; all tools are still shown
    parallel_tool_calls: bool | None = None
    response_format: Mapping[str, Any] | None = None
    structured_outputs: Mapping[str, Any] | None = None
    thinking: bool | None = None  # None leaves it to the template
    reasoning_effort: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool | None = None  # on, unless the last message is to be continued
    continue_final_message: bool = False


def normalize_messages(
    messages: Sequence[Message], template: str, as_parts: bool = False
) -> list[dict[str, Any]]:
    """Copies of `messages`, each with a role that `template` can render and a string for its content.

    `as_parts` makes each content a list of text and image parts instead, as vision models' templates want.
    """
    normalized = []
    for message, where in _messages(messages):
        # Templates ask `'tool_calls' in message`, which an explicit null would answer wrongly.
        fields = {name: value for name, value in message.items() if value is not None}
        fields["role"] = _role(message.get("role"), template, f"{where}.role")
        parts = _parts(message, where)
        if as_parts:
            fields["content"] = [_template_part(*entry) for entry in parts] or [{"type": "text", "text": ""}]
        else:
            fields["content"] = "\n".join(_text(*entry) for entry in parts)
        normalized.append(fields)
    return normalized


def image_references(messages: Sequence[Message]) -> list[object]:
    """What each image part holds, in order: a URL or path, or from Python also an image itself."""
    return [
        _reference(part, where)
        for entry in _messages(messages)
        for part, where in _parts(*entry)
        if part["type"] in _IMAGE_TYPES
    ]


def _messages(messages: Sequence[Message]) -> Iterator[tuple[Message, str]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError("messages must be a list of at least one message", "messages")
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        if not isinstance(message, Mapping):
            raise InvalidRequestError(f"{where} must be an object with a role and content", where)
        yield message, where


def _parts(message: Message, where: str) -> Iterator[tuple[Part, str]]:
    content, where = message.get("content"), f"{where}.content"
    if content is None or isinstance(content, str):
        content = [{"type": "text", "text": content or ""}]
    if not isinstance(content, list | tuple):
        raise InvalidRequestError(f"{where} must be a string, null or a list of parts", where)
    for index, part in enumerate(content):
        at = f"{where}[{index}]"
        if not isinstance(part, Mapping) or "type" not in part:
            raise InvalidRequestError(f"{at} must be an object with a type", at)
        if part["type"] not in ("text", *_IMAGE_TYPES):
            raise InvalidRequestError(f"{at} has the type {part['type']!r:.50}, which is not supported", at)
        yield part, at


def _role(role: object, template: str, where: str) -> str:
    if isinstance(role, str) and role and (f"'{role}'" in template or f'"{role}"' in template):
        return role
    # Many templates leave out a message whose role they do not know, and say nothing.
    if role not in _ROLES:
        raise InvalidRequestError(f"{where} must be one of {', '.join(_ROLES)}, not {role!r:.50}", where)
    return "system" if role == "developer" else str(role)


def _template_part(part: Part, where: str) -> Part:
    return {"type": "image"} if part["type"] in _IMAGE_TYPES else {"type": "text", "text": _text(part, where)}


def _text(part: Part, where: str) -> str:
    if part["type"] in _IMAGE_TYPES:
        raise InvalidRequestError(f"{where} is an image, but this model takes no images", where)
    if not isinstance(text := part.get("text"), str):
        raise InvalidRequestError(f"{where}.text must be a string", f"{where}.text")
    return text


def _reference(part: Part, where: str) -> object:
    if part["type"] == "image":
        given = [part[name] for name in ("image", "url", "path") if part.get(name) is not None]
        if len(given) != 1:
            raise InvalidRequestError(f"{where} must have exactly one of image, url and path", where)
        return given[0]
    # `detail` is a hint, and these models size images by mm_processor_kwargs alone.
    url, where = part.get("image_url"), f"{where}.image_url"
    if isinstance(url, Mapping):
        url = url.get("url")
    if not isinstance(url, str) or not url:
        raise InvalidRequestError(f"{where} must be a URL, or an object with one as its url", where)
    return url
