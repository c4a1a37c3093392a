"""Splits a chat reply into thinking text, content and tool calls, as it arrives."""

import json
import re
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TypeVar

from pydantic_core import from_json

from truestep.text.events import Arguments, CallStart, Event, Text, Thinking
from truestep.text.reply_shape import END_THINK, THINK, ReplyShape

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields when it needs more text

_PYTHON_TAG = "<|python_tag|>"  # Llama may put it before a call
_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"]{1,128})"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_NOT_SPACE = re.compile(r"\S")


@dataclass
class CallPiece:
    index: int
    name: str | None  # in a call's first piece only
    arguments: str


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class _Brackets:
    """Follows how deep a JSON text is nested."""

    def __init__(self) -> None:
        self.depth = 0
        self._quoted = self._escaped = False

    def advance(self, text: str, start: int) -> int:
        """Read past the next bracket, or to the end. A tag ends a value whose brackets were left open."""
        for at in range(start, len(text)):
            character = text[at]
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._quoted = not self._quoted
            elif self._quoted:
                self._escaped = character == "\\"
            elif character in "{[]}":
                self.depth += 1 if character in "{[" else -1
                return at + 1
            elif character == "<":
                self.depth = 0
                return at
        return len(text)


class ReplyParser:
    """The result does not depend on where the text is cut. What is no call of a known function is content."""

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._names = [function.name for function in shape.functions]
        self._calls = 0
        self._within_call = self._ended = False
        self._rest = ""
        self._new = Parsed()
        self._reading = self._reply()

    @property
    def made_calls(self) -> bool:
        """Whether there are calls, and the last has all its arguments."""
        return self._calls > 0 and not self._within_call

    def push(self, text: str, last: bool = False) -> Parsed:
        self._rest += text
        self._ended = last
        next(self._reading, None)
        new, self._new = self._new, Parsed()
        if self._shape.must_call:  # the grammar allows no content: this is the start of a call that was cut
            new.content = ""
        return new

    def _reply(self) -> Reading[None]:
        thinking, opener = self._shape.thinking, self._shape.format.opener
        if thinking == "begun" or (thinking == "optional" and (yield from self._skip(THINK))):
            yield from self._thought()
        if self._names and opener:
            while (yield from self._copy_until(opener)):
                if not (yield from self._call()):
                    self._new.content += self._take(self._rest.index(opener) + len(opener))
        elif self._names:
            while (yield from self._call()):
                yield from self._skip(";")
        if self._calls and (yield from self._past_space(0)) == len(self._rest):
            return  # space after the last call is no content
        while True:
            self._new.content += self._take(len(self._rest))
            yield

    def _thought(self) -> Reading[None]:
        yield from self._line_break()
        yield from self._copy_until(END_THINK, thinking=True)
        if not (yield from self._skip(END_THINK)):
            self._rest = ""
        for _ in range(2):  # the blank line after a thought
            yield from self._line_break()

    def _line_break(self) -> Reading[None]:
        while not (self._rest or self._ended):
            yield
        self._rest = self._rest.removeprefix("\n")

    def _copy_until(self, tag: str, thinking: bool = False) -> Reading[bool]:
        """Copy the text before `tag`, but for the space at its end. Returns whether the tag came."""
        spaces: list[str] = []  # kept apart, so that a long run of them is not searched again and again
        while True:
            end = found = self._rest.find(tag)
            if found < 0:
                begun = max(size for size in range(len(tag)) if self._rest.endswith(tag[:size]))
                end = len(self._rest) - (0 if self._ended else begun)
            taken = self._take(end)
            text = taken.rstrip()
            space = taken[len(text) :]
            if text:
                text, spaces = "".join([*spaces, text]), []
            spaces.append(space)
            if thinking:
                self._new.reasoning += text
            else:
                self._new.content += text
            if found >= 0 or self._ended:
                self._rest = "".join([*spaces, self._rest])
                return found >= 0
            yield

    def _call(self) -> Reading[bool]:
        """Read a call, or else nothing."""
        format = self._shape.format
        after_tag = yield from self._find(format.opener or _PYTHON_TAG)
        if not (at := (yield from self._find("{", after_tag))):
            return False
        start, brackets = at - 1, _Brackets()
        at = brackets.advance(self._rest, start)
        while brackets.depth:
            if at == len(self._rest):
                if self._ended:
                    return False
                yield
            at = brackets.advance(self._rest, at)
            head = _HEAD.fullmatch(self._rest, start, at) if self._rest[at - 1] == "{" else None
            if head and head[1] in self._names:
                self._take(at)
                yield from self._streamed_call(head[1], brackets)
                break
        else:
            if not self._whole_call(self._rest[start:at]):
                return False
            self._take(at)
        if format.closer:
            closed = yield from self._skip(format.closer)
            if not closed and format.closer.startswith(self._rest.lstrip()):  # it was cut short
                self._rest = ""
        return True

    def _streamed_call(self, name: str, brackets: _Brackets) -> Reading[None]:
        self._open(name, "{")
        self._within_call = True
        while brackets.depth and (self._rest or not self._ended):
            if not self._rest:
                yield
                continue
            at, outside = 0, 1 if self._within_call else 0
            while at < len(self._rest) and brackets.depth > outside:
                at = brackets.advance(self._rest, at)
            text = self._take(at)
            if self._within_call:  # else it is what follows the arguments
                if not self._new.calls:
                    self._new.calls.append(CallPiece(self._calls - 1, None, ""))
                self._new.calls[-1].arguments += text
                self._within_call = brackets.depth > 1

    def _whole_call(self, text: str) -> bool:
        """For a call whose name does not come first, or that has no object of arguments."""
        try:
            call = from_json(text, allow_inf_nan=False)
        except ValueError:
            return False
        keys = {"name", "arguments", "parameters", "type", "id"}
        if call.get("name") not in self._names or not call.keys() <= keys:
            return False
        given = call.get("arguments") or call.get("parameters") or {}
        self._open(call["name"], given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))
        return True

    def _open(self, name: str, arguments: str) -> None:
        self._new.calls.append(CallPiece(self._calls, name, arguments))
        self._calls += 1

    def _find(self, text: str, start: int = 0) -> Reading[int]:
        """Where `text` ends if only space lies between `start` and it, or else 0."""
        at = yield from self._past_space(start)
        while not self._rest.startswith(text, at):
            if self._ended or not text.startswith(self._rest[at : at + len(text)]):
                return 0
            yield
        return at + len(text)

    def _past_space(self, at: int) -> Reading[int]:
        while not (found := _NOT_SPACE.search(self._rest, at)):
            at = len(self._rest)
            if self._ended:
                return at
            yield
        return found.start()

    def _skip(self, text: str) -> Reading[bool]:
        return bool(self._take((yield from self._find(text))))

    def _take(self, count: int) -> str:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken


class EventParser:
    """Turns a reply's text into events."""

    def __init__(self, shape: ReplyShape) -> None:
        self._parser = ReplyParser(shape)

    @property
    def made_calls(self) -> bool:
        return self._parser.made_calls

    def push(self, text: str, last: bool = False) -> list[Event]:
        parsed = self._parser.push(text, last)
        events: list[Event] = []
        if parsed.reasoning:
            events.append(Thinking(parsed.reasoning))
        if parsed.content:
            events.append(Text(parsed.content))
        for piece in parsed.calls:
            if piece.name is not None:
                events.append(CallStart(piece.index, piece.name))
            if piece.arguments:
                events.append(Arguments(piece.index, piece.arguments))
        return events
