"""Turns a chat reply's text into events, as it arrives: thinking, the answer, calls and their arguments."""

import ast
import json
import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any, TypeAlias, TypeVar

import regex

from truestep.text.detokenizer import StopMatcher
from truestep.text.events import Arguments, CallStart, Event, Text, Thinking
from truestep.text.markers import MAX_SPACE, initials, reader
from truestep.text.reply_formats import Literals, Tags
from truestep.text.reply_shape import ReplyShape
from truestep.text.schemas import argument_types, type_of
from truestep.text.tools import FREEFORM_ARGUMENT, Function

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields when it needs more text
Pattern: TypeAlias = "regex.Pattern[str]"
Match: TypeAlias = "regex.Match[str]"

_SPACE = regex.compile(rf"[\s\x1c-\x1f]{{0,{MAX_SPACE}}}")  # all that `str.rstrip` takes for space
_ENVELOPE_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"]{1,128})"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_MAX_REREAD = 512  # a longer text that proves to be no call is not searched for one again
_ENVELOPE_KEYS = {"name", "arguments", "parameters", "type", "id"}
_WORD = regex.compile(r"[^\s,:=(){}\[\]<][^,:=(){}\[\]<]{0,255}")
_ESCAPE = regex.compile(r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[^ux])")
_AFTER_STRING = regex.compile(r"[,:=)}\]]")
_CLOSING = {"{": "}", "[": "]", "(": "]"}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class ReplyParser:
    """The events do not depend on where the text is cut. What is no call of a known tool is text.

    The private methods are generators that read on from `_at`. They count places from there.
    """

    def __init__(self, shape: ReplyShape, on_read: Callable[[str, bool], None] | None = None) -> None:
        """`on_read` gets all the text, in order, and whether each piece is part of the answer."""
        self._shape, self._format, self._markup = shape, shape.format.calls, shape.format.markup
        self._functions = {function.name: function for function in shape.functions}
        self._on_read = on_read
        self._text, self._at = "", 0
        self._calls = 0
        self._within_call = self._ended = False
        self._freeform: _FreeformInput | None = None
        self._events: list[Event] = []
        self._reading = self._reply()

    @property
    def made_calls(self) -> bool:
        """Whether there are calls, and the last has all its arguments."""
        return self._calls > 0 and not self._within_call

    def push(self, text: str, last: bool = False) -> list[Event]:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last
        next(self._reading, None)
        events, self._events = self._events, []
        return _joined(events) if len(events) > 1 else events

    # The reply

    def _reply(self) -> Reading[None]:
        format, markup, thinking = self._format, self._markup, self._shape.thinking
        if thinking == "begun" or (thinking == "optional" and (yield from self._skip(markup.thought_opener))):
            yield from self._thought()
        thoughts = [markup.thought_opener] if markup.others else []  # a series of messages may think again
        calls = [format.opener] if self._functions and format.opener else []
        markers = (*calls, *thoughts, *markup.hidden)
        after_calls = False
        while True:
            if self._functions and (yield from self._group_of_calls()):
                after_calls = True
                continue
            if thoughts and (yield from self._skip(markup.thought_opener)):
                yield from self._thought()
                continue
            if (yield from self._skip(*markup.hidden)):
                continue
            if markers or after_calls:
                space = yield from self._past_space()
                if space == self._left:
                    self._say(0 if after_calls else space)  # space after the last call is no answer
                    self._take(self._left)
                    return
                self._say(space + 1)
            after_calls = False
            if not (yield from self._read_until(tuple(map(reader, markers)), _initials(markers), self._say)):
                self._say(self._left)
                return

    def _thought(self) -> Reading[None]:
        def think(count: int) -> None:
            if count:
                self._events.append(Thinking(self._take(count)))

        closer = self._markup.thought_closer
        yield from self._skip_text("\n")
        yield from self._read_until((reader(closer),), _initials((closer,)), think)
        if not (yield from self._skip(closer)):
            self._take(self._left)
        for _ in range(2):  # the blank line after a thought
            yield from self._skip_text("\n")

    def _say(self, count: int) -> None:
        # Where the grammar allows only calls, this is the start of one that was cut short.
        if (text := self._take(count, answer=not self._shape.must_call)) and not self._shape.must_call:
            self._events.append(Text(text))

    # Calls

    def _group_of_calls(self) -> Reading[bool]:
        """Read one call or more, or else nothing."""
        format = self._format
        if not (yield from self._call(format.opener)):
            return False
        while not self._within_call and (yield from self._call(format.separator)):
            pass
        yield from self._skip_ending(format.closer)
        return True

    def _call(self, before: str) -> Reading[bool]:
        format = self._format
        head = before + format.head + ("\n{" if format.envelope else "")
        start = yield from self._past_space()
        match = yield from self._match(reader(head), start, greedy=head.endswith("{name}"))
        if match is None:
            return False
        length = start + len(match[0])
        if format.envelope:
            if not (yield from self._envelope(length - 1)):
                return False
        elif function := self._functions.get(match["name"]):
            self._take(length)
            self._open(function)
            if isinstance(format.arguments, Tags):
                yield from self._tagged_arguments(function, format.arguments)
            elif format.arguments:
                yield from self._literal_arguments(format.arguments)
            else:
                yield from self._json_arguments()
        else:
            return False
        yield from self._skip_ending(format.tail)
        return True

    def _open(self, function: Function) -> None:
        self._events.append(CallStart(self._calls, function.name, function.freeform))
        self._calls += 1
        self._within_call = True
        self._freeform = _FreeformInput() if function.freeform else None

    def _argue(self, text: str) -> None:
        if text := self._freeform.push(text) if self._freeform else text:
            self._events.append(Arguments(self._calls - 1, text))

    def _envelope(self, start: int) -> Reading[bool]:
        """Read a JSON object that holds a name and arguments. They are streamed if the name comes first."""
        brackets, length = _Brackets(), start
        while length == start or brackets.depth:
            if not (yield from self._wait(length + 1)):
                break
            length = brackets.advance(self._text, self._at + length) - self._at
            if brackets.depth == 2 and self._text[self._at + length - 1] == "{":
                head = _ENVELOPE_HEAD.fullmatch(self._text, self._at + start, self._at + length)
                if head and head[1] in self._functions:
                    self._take(length)
                    self._open(self._functions[head[1]])
                    self._argue("{")
                    self._within_call = not (yield from self._read_json(brackets, 1, self._argue))
                    yield from self._read_json(brackets, 0, lambda text: None)
                    return True
        call = _load(self._text[self._at + start : self._at + length])
        is_call = isinstance(call, dict) and call.keys() <= _ENVELOPE_KEYS
        function = self._functions.get(str(call.get("name"))) if is_call else None
        if function is None:
            if length > _MAX_REREAD:
                self._say(length)
            return False
        self._take(length)
        self._open(function)
        given = call.get("arguments") or call.get("parameters") or {}
        self._argue(_whole_characters(given) if isinstance(given, str) else _dump(given))
        self._within_call = False
        return True

    def _json_arguments(self) -> Reading[None]:
        if (yield from self._skip("{")):
            self._argue("{")
            self._within_call = not (yield from self._read_json(_Brackets(depth=1), 0, self._argue))
        elif (yield from self._past_space()) < self._left:
            self._argue("{}")
            self._within_call = False

    def _read_json(self, brackets: "_Brackets", depth: int, emit: Callable[[str], None]) -> Reading[bool]:
        """Read until only `depth` brackets are open. Returns whether that came."""
        while brackets.depth > depth:
            if not (yield from self._wait(1)):
                return False
            emit(self._take(brackets.advance(self._text, self._at) - self._at))
        return True

    def _tagged_arguments(self, function: Function, tags: Tags) -> Reading[None]:
        before, after = tags.padding
        ends = (after + tags.end, tags.end)
        self._argue("{")
        comma = ""
        while start := (yield from self._skip(tags.start)):
            self._argue(f"{comma}{_dump(start['key'].strip())}: ")
            comma = ", "
            types = argument_types(function.parameters, start["key"].strip())
            if start.groupdict().get("string") == "true" and (not types or "string" in types):
                types = {"string"}
            yield from self._skip_text(before)
            if types == {"string"}:
                self._argue('"')
                if not (yield from self._read_plain(ends, lambda text: self._argue(_dump(text)[1:-1]))):
                    return
                self._argue('"')
            else:
                pieces: list[str] = []
                if not (yield from self._read_plain(ends, pieces.append)):
                    return
                self._argue(_dump(_typed("".join(pieces), types)))
        self._argue("}")
        self._within_call = False

    def _literal_arguments(self, literals: Literals) -> Reading[None]:
        """Translate to JSON, a word or a mark at a time."""
        closing: list[str] = []  # for each open bracket
        comma, at_key = "", False
        while self._within_call:
            self._take((yield from self._past_space()))
            if not (yield from self._wait(1)):
                return
            mark = self._text[self._at]
            if not closing and mark != literals.brackets[0]:
                self._argue("{}")
                self._within_call = False
            elif mark in ")]}":
                self._take(1)
                self._argue(closing.pop())
                comma, self._within_call = "", bool(closing)
            elif mark in ",:=":
                self._take(1)
                comma = ", " if mark == "," else ": "
                at_key = mark == "," and closing[-1] == "}"
            elif mark in _CLOSING:
                self._take(1)
                closing.append(_CLOSING[mark] if closing else "}")
                at_key = closing[-1] == "}"
                self._argue(comma + ("{" if at_key else "["))
                comma = ""
            elif (yield from self._literal_word(literals, comma, at_key)):
                comma = ""
            elif self._left:  # a tag ends arguments whose brackets were left open
                self._argue("".join(reversed(closing)))
                self._within_call = False

    def _literal_word(self, literals: Literals, comma: str, at_key: bool) -> Reading[bool]:
        for quote in literals.quotes:
            if (yield from self._skip_text(quote)):
                self._argue(f'{comma}"')
                if closed := (yield from self._string(quote, literals.escapes)):
                    self._argue('"')
                return closed
        if not (match := (yield from self._match(_WORD, 0, greedy=True))):
            return False
        word = self._take(len(match[0])).strip()
        value = _CONSTANTS.get(word, word)
        self._argue(comma + (value if _JSON_WORD.fullmatch(value) and not at_key else _dump(word)))
        return True

    def _string(self, quote: str, escapes: bool) -> Reading[bool]:
        def copy(text: str) -> None:
            self._argue(_dump(text)[1:-1])

        if not escapes:
            return (yield from self._read_plain((quote,), copy))
        marks = _plain((quote, "\\"))
        while (yield from self._read_until(*marks, lambda count: copy(self._take(count)), trim=False)):
            if escape := (yield from self._match(_ESCAPE, 0)):
                self._argue(_json_escape(self._take(len(escape[0]))))
                continue
            mark = self._take(1)
            # Some templates do not escape a quote within a string, and their models have learnt that.
            if mark == quote and (yield from self._match(_AFTER_STRING, (yield from self._past_space()))):
                return True
            copy(mark)
        return False

    # Reading

    @property
    def _left(self) -> int:
        return len(self._text) - self._at

    def _take(self, count: int, answer: bool = False) -> str:
        taken = self._text[self._at : self._at + count]
        self._at += count
        if self._on_read and taken:
            self._on_read(taken, answer)
        return taken

    def _wait(self, count: int) -> Reading[bool]:
        """Whether `count` more characters come."""
        while self._left < count and not self._ended:
            yield
        return self._left >= count

    def _match(self, pattern: Pattern, start: int, greedy: bool = False) -> Reading["Match | None"]:
        """A `greedy` pattern's match could grow with more text."""
        while True:
            match = pattern.match(self._text, self._at + start, partial=not self._ended)
            if self._ended or match is None:
                return match
            if not (match.partial or (greedy and match.end() == len(self._text))):
                return match
            yield

    def _past_space(self) -> Reading[int]:
        match = yield from self._match(_SPACE, 0, greedy=True)
        return len(match[0]) if match else 0

    def _skip(self, *markers: str) -> Reading["Match | None"]:
        """Read one of the markers and the space before it, or else nothing."""
        for marker in markers:
            start = yield from self._past_space()
            if match := (yield from self._match(reader(marker), start)):
                self._take(start + len(match[0]))
                return match
        return None

    def _skip_ending(self, marker: str) -> Reading[None]:
        """As `_skip`, but the reply may end within the marker."""
        if marker and not (yield from self._skip(marker)) and self._ended:
            start = yield from self._past_space()
            if reader(marker).match(self._text, self._at + start, partial=True):
                self._take(self._left)

    def _skip_text(self, text: str) -> Reading[bool]:
        [pattern], _ = _plain((text,))
        return bool(text and (yield from self._match(pattern, 0)) and self._take(len(text)))

    def _read_plain(self, ends: tuple[str, ...], emit: Callable[[str], None]) -> Reading[bool]:
        """Pass on the text before the first of `ends`, and read that too. Returns whether one came."""
        yield from self._read_until(*_plain(ends), lambda count: emit(self._take(count)), trim=False)
        for end in ends:
            if (yield from self._skip_text(end)):
                return True
        return False

    def _read_until(
        self, patterns: Sequence[Pattern], starts: Pattern, read: Callable[[int], None], trim: bool = True
    ) -> Reading[bool]:
        """Have `read` take the text before the first match, but for the space at its end if `trim`."""
        length = 0
        while True:
            found = starts.search(self._text, self._at + length)
            count = length = (found.start() if found else len(self._text)) - self._at
            if trim and patterns:
                count = max(len(self._text[self._at : self._at + length].rstrip()), length - MAX_SPACE)
            read(count)
            length -= count
            if found:
                for pattern in patterns:
                    if (yield from self._match(pattern, length)):
                        return True
                length += 1
            elif self._ended:
                return False
            else:
                yield


class AnswerStops(StopMatcher):
    """Looks for stop strings in a reply's answer, and lets its thinking and calls pass."""

    def __init__(self, shape: ReplyShape, stops: Sequence[str], keeps_match: bool = False) -> None:
        super().__init__(stops, keeps_match)
        self._parser = ReplyParser(shape, self._on_read)
        self._passed: list[str] = []
        self._armed = True

    def push(self, text: str, armed: bool = True) -> str:
        self._armed = armed
        return self._parse(text, last=False)

    def flush(self) -> str:
        return self._parse("", last=True) + super().flush()

    def _parse(self, text: str, last: bool) -> str:
        self._parser.push(text, last)
        passed, self._passed = self._passed, []
        return "".join(passed)

    def _on_read(self, text: str, answer: bool) -> None:
        if self.matched is None:
            self._passed.append(super().push(text, self._armed) if answer else super().flush() + text)


class _Brackets:
    """Follows how deep a JSON text is nested."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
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


class _FreeformInput:
    """Takes the string out of `{"input": "..."}`, as that arrives."""

    _START = regex.compile(rf'\{{\s*"{FREEFORM_ARGUMENT}"\s*:\s*"')
    # A high surrogate waits for what follows, which may be its other half.
    _WHOLE = re.compile(
        r'(?:[^"\\]|\\[^u]|\\u[dD][89abAB]..(?:\\u....|(?=[^\\]|\\[^u]))|\\u(?![dD][89abAB])....)*', re.DOTALL
    )

    def __init__(self) -> None:
        self._rest = ""
        self._state = "before"

    def push(self, text: str) -> str:
        if self._state in ("after", "other"):
            return text if self._state == "other" else ""
        self._rest += text
        if self._state == "before":
            start = self._START.match(self._rest, partial=True)
            if start is None:  # other arguments, which the tool gets as they were written
                self._state = "other"
                return self._rest
            if start.partial:
                return ""
            self._state, self._rest = "within", self._rest[start.end() :]
        whole = self._WHOLE.match(self._rest)
        assert whole
        self._rest = self._rest[whole.end() :]
        if self._rest.startswith('"'):
            self._state = "after"
        return _whole_characters(_ESCAPE.sub(_unescape, whole[0]))


def _unescape(escape: Match) -> str:
    value = _load(f'"{escape[0]}"')
    return value if isinstance(value, str) else escape[0]


def _json_escape(escape: str) -> str:
    """From Python's."""
    if escape[1] == "x":
        return f"\\u00{escape[2:]}"
    return escape if escape[1] in '"\\bfnrtu' else _dump(escape.replace("\\'", "'"))[1:-1]


@cache
def _initials(markers: tuple[str, ...]) -> Pattern:
    characters = sorted(set().union(*map(initials, markers)))
    return regex.compile("|".join(map(regex.escape, characters)) or "(?!)")


@cache
def _plain(texts: tuple[str, ...]) -> tuple[list[Pattern], Pattern]:
    """Patterns for plain texts, and for the characters that they start with."""
    patterns = [regex.compile(regex.escape(text)) for text in texts]
    return patterns, regex.compile("|".join(regex.escape(text[:1]) for text in texts))


def _joined(events: list[Event]) -> list[Event]:
    joined: list[Event] = []
    for _, group in groupby(events, type):
        run = list(group)
        pieces = [event for event in run if not isinstance(event, CallStart)]
        joined += [replace(pieces[0], text="".join(piece.text for piece in pieces))] if pieces else run
    return joined


def _typed(text: str, types: set[str]) -> object:
    """The value of an argument that was written without quotes, given the types that its schema allows."""
    word = text.strip()
    value = _load(_CONSTANTS.get(word, word))
    if value is _NOT_JSON and word.startswith(("{", "[")):  # some templates print values as Python does
        try:
            value = json.loads(json.dumps(ast.literal_eval(word), allow_nan=False))
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return text
    if value is _NOT_JSON:
        return text
    kind = type_of(value)
    fits = kind in types or (kind == "integer" and "number" in types)
    return text if "string" in types and (kind == "string" or not fits) else value


_NOT_JSON = object()


def _load(text: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return _NOT_JSON
    return value


def _dump(value: object) -> str:
    return _whole_characters(json.dumps(value, ensure_ascii=False))


def _whole_characters(text: str) -> str:
    """Escapes can spell surrogates. Pairs are joined, and a lone one, which UTF-8 lacks, is replaced."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
