"""A batch's output file, which is also its only record of what has been done."""

import fcntl
import os
import re
import shutil
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from truestep.errors import ConfigError
from truestep.tools.offline.lines import ID_PREFIX, Ledger, Line, Problem

_ROW_START = b'{"id":"' + ID_PREFIX.encode()
_OUR_ID = re.compile(ID_PREFIX.encode() + rb"[0-9a-f]{24}")


class Results:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise ConfigError(f"the output {path} must be a plain file, since a second run reads it")
        self.path = path
        self.rows = 0
        self.errors = 0
        self.first_error: str | None = None
        with self._explained():
            self._file = self._open_locked(path)

    def resume(self, ledger: Ledger, retry_errors: bool) -> None:
        """Tell the ledger of an earlier run's rows. A file that is not ours is refused, and left as it is."""
        recognised = dropped = end = 0
        saved_again = False
        with self._explained(), self.path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if _is_torn(text):
                    break
                end += len(text)
                saved_again |= text != _as_written(text)
                if (text := _as_written(text)).isspace():
                    continue
                claimed, error = self._claim(ledger, number, text, retry_errors)
                recognised += claimed or bool(error and _OUR_ID.search(text))  # its line may have been mended
                if claimed and not (error and retry_errors):
                    self._count(error)
                else:
                    dropped += 1
            if dropped and not recognised:
                raise self._foreign(ledger, 1)
            self._file.truncate(end)
            if dropped or saved_again:
                self._keep_only(ledger.claimed_rows())

    def write(self, line: Line, response: dict[str, Any] | None, problem: Problem | None) -> None:
        error = problem and {
            "code": problem.code,
            "message": f"line {line.number}: {problem.message}",
            "line": line.number,
        }
        row = to_json({"id": line.id, "custom_id": line.custom_id, "response": response, "error": error})
        with self._explained():
            _write_all(self._file, row + b"\n")
        self._count(error["message"] if error else None)

    def sync(self) -> None:
        """Rows outlive this process as soon as they are written, and a power cut after this."""
        with self._explained():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _count(self, error: object) -> None:
        self.rows += 1
        if error:
            self.errors += 1
            self.first_error = self.first_error or str(error)

    def _claim(self, ledger: Ledger, number: int, text: bytes, retry_errors: bool) -> tuple[bool, str | None]:
        """Whether a row has a line in the input, and its error. Only a row of no value may have no line."""
        if b"\0" in text:  # a power cut's hole
            return False, None
        try:
            row = from_json(text)
            id, error = str(row["id"]), row["error"]
            if error:
                claimed = ledger.claim_error(None if retry_errors else number, id, int(error["line"]))
                return claimed, str(error["message"])
            model = row["response"]["body"].get("model")
            names = {model, row["response"].get("alias", model)}
            if any(ledger.claim_answer(number, id, row["custom_id"], name and str(name)) for name in names):
                return True, None
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            pass
        raise self._foreign(ledger, number)

    def _foreign(self, ledger: Ledger, number: int) -> ConfigError:
        return ConfigError(
            f"{self.path} belongs to another input or model: its line {number} answers no line of "
            f"{ledger.source}. Write to another file, or remove this one"
        )

    def _keep_only(self, numbers: Iterator[int]) -> None:
        """Replace the file in one step, so that a kill leaves either the old one or the new."""
        target = self.path.resolve()
        draft = target.with_name(f".{target.name}.rewriting")
        replacement = self._open_locked(draft)
        replacement.truncate(0)
        shutil.copymode(target, draft)
        with target.open("rb") as file:
            rows = enumerate(file, 1)
            for number in numbers:
                _write_all(replacement, _as_written(next(text for at, text in rows if at == number)))
        os.fsync(replacement.fileno())
        draft.replace(target)
        self._file.close()
        self._file = replacement

    def _open_locked(self, path: Path) -> FileIO:
        file = FileIO(path, "a")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # its holder has replaced it
                raise BlockingIOError
        except BlockingIOError:
            file.close()
            raise ConfigError(f"another batch is writing to {self.path}") from None
        except OSError:
            pass  # some network file systems have no locks
        return file

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"cannot write {self.path}: {error.strerror}") from None


def _is_torn(text: bytes) -> bool:
    """Whether this is the start of a row whose writer was killed."""
    start = text.rstrip(b"\0")[: len(_ROW_START)]
    if text.endswith(b"\n") or not _ROW_START.startswith(start):
        return False
    try:
        from_json(text)
    except ValueError:
        return True
    return False


def _as_written(text: bytes) -> bytes:
    """A row, without what an editor does to it: a BOM, CRLF, or no newline after the last."""
    return text.removeprefix(BOM_UTF8).rstrip(b"\r\n") + b"\n"


def _write_all(file: FileIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]
