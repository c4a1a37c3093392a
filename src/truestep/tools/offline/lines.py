"""A batch's input: lines of `{custom_id, method, url, body}`, which of them are open, and in what order."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from truestep.errors import ConfigError
from truestep.textfiles import NOT_UNICODE, is_damaged, read_lines

ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/logprobs",
    "/v1/responses",
    "/v1/rerank",
)
ID_PREFIX = "batch_req_"

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE names (custom_id TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID;
    CREATE TABLE lines (
        number INTEGER PRIMARY KEY,
        id TEXT,
        first_id TEXT,
        duplicate_of INTEGER,
        default_model TEXT,  -- what answers it, if it names no model itself
        row INTEGER  -- where the output holds its result
    );
"""

# How far ahead lines are read, whichever comes first.
WINDOW_LINES = 4096
WINDOW_CHARACTERS = 32 << 20

# What picks a tree of the prefix cache, then what a prompt is made of, in order.
_PREFIX_FIELDS = ("model", "cache_salt", "tools", "instructions", "messages", "prompt", "input", "query")


class Problem(NamedTuple):
    code: str
    message: str


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    # The id of its row: a hash of what it asks, so that a row finds its line however the file is saved.
    id: str
    custom_id: str | int | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    size: int = 0
    problem: Problem | None = None
    first_id: str | None = None  # as the first release made it, from the keys and numbers as they were spelt

    def as_duplicate_of(self, first: int) -> "Line":
        # Its row gets no custom_id, so that looking one up never finds this error in place of the answer.
        message = f"custom_id {self.custom_id!r:.100} is already used by line {first}"
        id, first_id = (_id(f"{own} {first}".encode()) for own in (self.id, self.first_id or self.id))
        return Line(self.number, id, problem=Problem("duplicate_custom_id", message), first_id=first_id)


def is_blank(text: str) -> bool:
    return not text.strip().removesuffix("\x1a")  # DOS's end-of-file mark


def parse_line(number: int, text: str) -> Line:
    def refused(code: str, message: str, custom_id: str | int | None = None) -> Line:
        return Line(number, _id(text.encode(errors="replace")), custom_id, problem=Problem(code, message))

    text = text.strip()
    if is_damaged(text):
        return refused("invalid_encoding", f"this line {NOT_UNICODE}")
    if text.startswith("["):
        return refused(
            "invalid_json", "a batch has one object a line, not an array: `jq -c '.[]'` converts it"
        )
    try:
        request = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        return refused("invalid_json", f"not valid JSON: {error}".replace("at line 1 column", "at column"))
    if not isinstance(request, dict):
        return refused("invalid_json", "each line must be one JSON object, with custom_id, url and body")
    custom_id, url, body = request.get("custom_id"), request.get("url"), request.get("body")
    if type(custom_id) not in (str, int) or custom_id == "":
        return refused("invalid_custom_id", "custom_id must be a string that names this line")
    if str(request.get("method") or "POST").upper() != "POST":
        return refused("invalid_method", "method must be POST", custom_id)
    if url not in ROUTES:
        return refused("invalid_url", f"url must be one of {', '.join(ROUTES)}", custom_id)
    if not isinstance(body, dict):
        return refused("invalid_body", "body must be a JSON object", custom_id)
    if body.get("stream"):
        return refused("invalid_body", "a batch cannot stream: remove `stream`", custom_id)
    asked = to_json([custom_id, url, body])
    return Line(number, _id(_canonical(asked)), custom_id, url, body, len(text), first_id=_id(asked))


def _canonical(content: bytes) -> bytes:
    """The same JSON, whatever the order of its keys and whether it spells 0 as 0.0."""

    def number(text: str) -> float:
        value = float(text)
        return int(value) if value.is_integer() else value

    return json.dumps(json.loads(content, parse_float=number), sort_keys=True).encode()


def _id(content: bytes) -> str:
    return ID_PREFIX + hashlib.blake2b(content, digest_size=12).hexdigest()


class Ledger:
    """Which lines have their rows. It lives on disk, so that memory does not grow with the batch.

    Each run builds it anew: the input and the output are the only state that a kill can leave.
    """

    def __init__(self, source: Path, default_model: str | None) -> None:
        if source.exists() and not source.is_file():
            raise ConfigError(f"{source} must be a plain file, since it is read twice")
        self.source = source
        self.total = 0
        self._db = sqlite3.connect("")  # a temporary file that has no name, and so cannot be left behind
        self._db.executescript(_TABLES)
        for number, text in enumerate(read_lines(source), 1):
            if not is_blank(text):
                self._add(parse_line(number, text), default_model)

    def claim_answer(self, row: int, id: str, custom_id: object, model: str | None) -> bool:
        """Give an answer in the output to its line, if it has one here."""
        return self._claim(
            row,
            id,
            "number = (SELECT number FROM names WHERE custom_id = ?) AND coalesce(default_model = ?, TRUE)",
            repr(custom_id),
            model,
        )

    def claim_error(self, row: int | None, id: str, number: int) -> bool:
        """The same for an error, which also states its line's number. With no `row`, the line stays open."""
        return self._claim(row, id, "number = ?", number)

    def claimed_rows(self) -> Iterator[int]:
        return (row for (row,) in self._db.execute("SELECT row FROM lines WHERE row NOT NULL ORDER BY row"))

    def open_lines(self) -> Iterator[Line]:
        """The lines that have no row yet, in order."""
        texts = enumerate(read_lines(self.source), 1)
        query = "SELECT number, id, duplicate_of FROM lines WHERE row IS NULL ORDER BY number"
        for number, id, duplicate_of in self._db.execute(query):
            line = parse_line(number, next((text for at, text in texts if at == number), ""))
            if duplicate_of:
                line = line.as_duplicate_of(duplicate_of)
            if line.id != id:
                raise ConfigError(f"line {number} of {self.source} changed while it ran: run again to go on")
            yield line

    def close(self) -> None:
        self._db.close()

    def _add(self, line: Line, default_model: str | None) -> None:
        first, name = None, repr(line.custom_id)
        if line.custom_id is not None:
            added = self._db.execute("INSERT OR IGNORE INTO names VALUES (?, ?)", (name, line.number))
            if not added.rowcount:
                (first,) = self._db.execute(
                    "SELECT number FROM names WHERE custom_id = ?", (name,)
                ).fetchone()
                line = line.as_duplicate_of(first)
        model = default_model if line.body.get("model") is None else None
        values = (line.number, line.id, line.first_id, first, model)
        self._db.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, NULL)", values)
        self.total += 1

    def _claim(self, row: int | None, id: str, condition: str, *values: object) -> bool:
        update = f"UPDATE lines SET row = ? WHERE ? IN (id, first_id) AND row IS NULL AND {condition}"
        return self._db.execute(update, (row, id, *values)).rowcount == 1


def grouped(lines: Iterable[Line]) -> Iterator[Line]:
    """Puts lines that start alike together, so that the prefix cache computes their start once."""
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
