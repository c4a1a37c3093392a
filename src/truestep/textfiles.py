"""Text files as people save them: UTF-8, -16 or -32, with or without a BOM, and any line endings."""

import codecs
import io
import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from truestep.errors import ConfigError

NOT_UNICODE = "is not UTF-8 or UTF-16 text: save the file as UTF-8"

# Bytes that cannot be decoded become a lone surrogate, which no valid file decodes to.
_DAMAGE = "\udcff"
_MARK_DAMAGE = "truestep-mark-damage"
codecs.register_error(_MARK_DAMAGE, lambda error: (_DAMAGE, error.end))


def read_lines(path: Path) -> Iterator[str]:
    """Each line without its ending, one at a time. Bad bytes spoil only their line: see `is_damaged`."""
    try:
        with path.open("rb") as raw:
            # Without a BOM, the zero bytes of a first character in ASCII give the encoding away.
            encoding = json.detect_encoding(raw.peek(4)[:4])
            for line in io.TextIOWrapper(raw, encoding, _MARK_DAMAGE):
                # Files that were joined end to end have a BOM at each seam.
                yield line.removesuffix("\n").lstrip("\ufeff")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def is_damaged(line: str) -> bool:
    return _DAMAGE in line


def read_text(path: Path | str) -> str:
    """A whole file, with `\\n` after every line."""
    lines = list(read_lines(Path(path)))
    for number, line in enumerate(lines, 1):
        if is_damaged(line):
            raise ConfigError(f"line {number} of {path} {NOT_UNICODE}")
    return "".join(f"{line}\n" for line in lines)


def read_toml(path: Path | str) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:  # an integer too long for Python is a plain ValueError
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
