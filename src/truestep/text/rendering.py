"""Renders a chat template as transformers does, without the seconds that importing it takes."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from truestep.text.chat import Message

# transformers takes these as its own arguments, so no template expects them from a caller.
RESERVED_VARIABLES = frozenset(
    {
        *("self", "messages", "conversation", "conversations", "chat_template", "kwargs"),
        *("add_generation_prompt", "continue_final_message", "sanitize_control_tokens"),
        *("tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"),
        *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
    }
)
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
_CUT = "CONTINUE_FINAL_MESSAGE_TAG "  # transformers' own, since a template may measure the text


def render_chat(
    template: str,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    add_generation_prompt: bool,
    continue_final_message: bool = False,
) -> str:
    """`messages` come from `normalize_messages`. It raises whatever the template does."""
    compiled = compile_template(template)
    context: dict[str, Any] = {"tools": None, "documents": None, **variables}
    if any(callable(tool) for tool in context["tools"] or ()):
        from transformers.utils import get_json_schema

        context["tools"] = [get_json_schema(tool) if callable(tool) else tool for tool in context["tools"]]
    for name in ("tools", "documents"):
        if context[name] is not None and not all(isinstance(item, dict) for item in context[name]):
            raise TypeError(f"{name} must be a list of objects")
    if context["tools"] is not None:
        context["tools"] = list(context["tools"])
    chat = [_with_thought_aliases(_plain(message)) for message in messages]
    if continue_final_message and "content" not in template:
        raise ValueError("continue_final_message is set, but the template does not show a message's content")
    final_text = _mark_end(chat[-1]) if continue_final_message else None
    text = compiled.render(_plain(context), messages=chat, add_generation_prompt=add_generation_prompt)
    return text if final_text is None else _cut_at_mark(text, final_text)


@lru_cache
def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda format: datetime.now().strftime(format),
        "dict": _DictMaker(),
        "namespace": _PublicNamespace,
    }
    return environment.from_string(source)


def _plain(value: Any) -> Any:
    """A copy of JSON's types alone, so that a template cannot call into a Python caller's objects."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str | int | float):  # a subclass, such as an enum
        return json.loads(json.dumps(value))
    if isinstance(value, np.generic):
        return _plain(value.item())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    dump = getattr(value, "model_dump", None)
    return _plain(dump()) if callable(dump) else f"<{type(value).__name__}>"


def _with_thought_aliases(message: dict[str, Any]) -> dict[str, Any]:
    thoughts = [message[name] for name in _THOUGHT_FIELDS if message.get(name) is not None]
    return {"thinking": thoughts[0], **message, "reasoning_content": thoughts[0]} if thoughts else message


def _mark_end(message: dict[str, Any]) -> str:
    """Put a mark after the message's last text, and return that text."""
    holder, field = message, "content"
    if not isinstance(message["content"], str):
        texts = [part for part in message["content"] if "text" in part]
        if not texts:
            raise ValueError("continue_final_message is set, but the final message has no text")
        holder, field = texts[-1], "text"
    text: str = holder[field]
    holder[field] = text + _CUT
    return text


def _cut_at_mark(text: str, final_text: str) -> str:
    before, mark, after = text.rpartition(_CUT.rstrip())
    if not mark or final_text.strip() not in text:
        raise ValueError("continue_final_message is set, but the final message does not appear in the chat")
    # A template that trims the mark's space would have trimmed the text's too.
    return before if after.startswith(" ") else before.rstrip()


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys, and escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_render_body"), [], [], body, lineno=line)

    def _render_body(self, caller: Any) -> Any:
        return caller()


class _DictMaker:
    """`dict` without its unbound methods, which would let a template change what it is given."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **items: Any) -> dict[Any, Any]:
        return dict(*args, **items)


class _PublicNamespace(Namespace):
    """Jinja trusts names such as `__html__`, so a template may not define them."""

    def __init__(self, /, *args: Any, **items: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **items).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace's attribute may not start with an underscore: {name!r}")
        super().__setitem__(name, value)
