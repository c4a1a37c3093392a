"""Which lines of a batch have their rows. It lives on disk, so that memory does not grow with the batch."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path

from truestep.errors import ConfigError
from truestep.textfiles import read_lines
from truestep.tools.offline.lines import Line, is_blank, parse_line

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE names (custom_id TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID;
    CREATE TABLE lines (
        number INTEGER PRIMARY KEY,
        id TEXT,
        duplicate_of INTEGER,
        default_model TEXT,  -- what answers it, if it names no model itself
        row INTEGER  -- where the output holds its result
    );
"""


class Ledger:
    """Built anew by each run: the input and the output are the only state that a kill can leave."""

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
        self._db.execute("INSERT INTO lines VALUES (?, ?, ?, ?, NULL)", (line.number, line.id, first, model))
        self.total += 1

    def _claim(self, row: int | None, id: str, condition: str, *values: object) -> bool:
        update = f"UPDATE lines SET row = ? WHERE id = ? AND row IS NULL AND {condition}"
        return self._db.execute(update, (row, id, *values)).rowcount == 1
