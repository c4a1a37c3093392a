"""Reading TOML strictly: a misspelt key is refused, not ignored."""

import tomllib
from pathlib import Path
from types import UnionType
from typing import Any, get_args

from truestep.errors import ConfigError
from truestep.textfiles import read_text

_NAMES = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "an array",
    dict: "a table",
}


def read_toml(path: str | Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None


def checked(table: object, where: str, /, **kinds: type | UnionType) -> dict[str, Any]:
    """The table, if it has only these keys, each of its type. Any may be missing."""
    if not isinstance(table, dict):
        raise ConfigError(f"{where} must be a table")
    for key, value in table.items():
        if key not in kinds:
            raise ConfigError(f"{where} has the unknown key {key!r}; it takes {', '.join(kinds)}")
        allowed = get_args(kinds[key]) or (kinds[key],)
        if type(value) not in allowed and not (type(value) is int and float in allowed):
            raise ConfigError(f"{key} in {where} must be {' or '.join(_NAMES[kind] for kind in allowed)}")
    return table
