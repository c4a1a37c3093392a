"""Putting lines that start alike next to each other, so that the prefix cache computes their start once."""

from collections.abc import Iterable, Iterator

from pydantic_core import to_json

from truestep.tools.offline.lines import Line

# How far ahead lines are read, whichever comes first.
WINDOW_LINES = 4096
WINDOW_CHARACTERS = 32 << 20

# What picks a tree of the prefix cache, then what a prompt is made of, in order.
_PREFIX_FIELDS = ("model", "cache_salt", "tools", "messages", "prompt", "input")


def grouped(lines: Iterable[Line]) -> Iterator[Line]:
    window: list[Line] = []
    characters = 0
    for line in lines:
        window.append(line)
        characters += line.size
        if len(window) >= WINDOW_LINES or characters >= WINDOW_CHARACTERS:
            yield from _drain(window)
            characters = 0
    yield from _drain(window)


def _drain(window: list[Line]) -> Iterator[Line]:
    window.sort(key=_prefix)
    window.reverse()
    while window:
        yield window.pop()


def _prefix(line: Line) -> bytes:
    return to_json([line.body.get(name) for name in _PREFIX_FIELDS]) if line.body else b""
