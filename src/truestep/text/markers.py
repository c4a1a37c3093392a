"""The notation in which reply formats are written. A marker can be read, written and put in a grammar.

{name} {key} {id}   a tool's name, an argument's name, any word
{string}            true or false: whether the argument is a string
(text)?             optional, and not at a marker's end
a space             written as it stands; any space or none is read
a line break        a grammar too allows a little space here, or none
"""

import json
import re
from functools import cache

import regex

# Space is read up to this length, so that no marker makes the parser look far ahead.
MAX_SPACE = 64

_SYNTAX = re.compile(r"(\{(?:name|key|id|string)\}|\s+|\(|\)\?)")
_OPTIONAL = re.compile(r"\(([^()]*)\)\?")
_READ = {
    "{name}": r"(?P<name>[A-Za-z0-9_.:/-]{1,128})",
    "{key}": r'(?P<key>[^<>"\n]{1,256})',
    "{id}": r"[A-Za-z0-9_.:/-]{1,128}",
    "{string}": "(?P<string>true|false)",
    "(": "(?:",
    ")?": ")?",
}
_LARK = {"{id}": r"/[A-Za-z0-9_.:\/-]{1,64}/", "(": "(", ")?": ")?"}
_LARK_SPACE = r"/[ \n]{0,5}/"


def literal(text: str) -> str:
    """`text` in Lark's syntax."""
    return json.dumps(text, ensure_ascii=False)


@cache
def reader(marker: str) -> "regex.Pattern[str]":
    """Matches the marker, without the space at its ends."""
    space = rf"\s{{0,{MAX_SPACE}}}"
    pieces = _pieces(marker.strip())
    return regex.compile("".join(space if p.isspace() else _READ.get(p) or regex.escape(p) for p in pieces))


def initials(marker: str) -> set[str]:
    """The characters that the marker can start with, leaving out any that a placeholder gives."""
    marker = marker.lstrip()
    if optional := _OPTIONAL.match(marker):
        return initials(optional[1]) | initials(marker[optional.end() :])
    return {marker[0]} if marker and not _SYNTAX.match(marker) else set()


def write(marker: str, **fields: str) -> str:
    """The marker's usual spelling."""
    pieces = _pieces(_OPTIONAL.sub("", marker))
    return "".join(fields[piece[1:-1]] if piece in _READ else piece for piece in pieces)


def lark(marker: str, **fields: str) -> str:
    """The body of a Lark terminal. `fields` are in Lark's syntax too."""
    known = _LARK | {f"{{{name}}}": value for name, value in fields.items()}
    pieces = [
        _LARK_SPACE if "\n" in piece else known.get(piece) or literal(piece) for piece in _pieces(marker)
    ]
    return " ".join(pieces) or '""'


def _pieces(marker: str) -> list[str]:
    return [piece for piece in _SYNTAX.split(marker) if piece]
