"""What a fleet starts from, for the gateway and the client alike."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from truestep.errors import ConfigError

Aliases = Mapping[str, str | Sequence[str]]


@dataclass(frozen=True, kw_only=True)
class Plan:
    keys: Mapping[str, str | None] = field(repr=False)  # each listed backend's URL, and its API key
    aliases: Mapping[str, Sequence[str]]
    retries: int
    probe_timeout: float
    reply_timeout: float
    sleep_after: float = math.inf  # seconds without a request, after which nothing is probed until the next
    try_every_backend: bool = False  # even if that takes more than `retries`


def checked_aliases(aliases: Aliases) -> dict[str, list[str]]:
    """Each alias with the names that it stands for."""
    if not isinstance(aliases, Mapping):
        raise ConfigError("aliases must map each alias to a model's name, or to a list of names")
    lists = {}
    for alias, given in aliases.items():
        names = list(given) if isinstance(given, list | tuple) else [given]
        if not names or not all(isinstance(name, str) and name for name in (alias, *names)):
            raise ConfigError(f"the alias {alias!r} must stand for a model's name, or for a list of names")
        lists[alias] = list(dict.fromkeys(map(str, names)))
    return lists


def check_key(name: str, key: object) -> None:
    if key is not None and not (isinstance(key, str) and re.fullmatch(r"[^\x00-\x1f\x7f]+", key)):
        raise ConfigError(f"{name} must be one line of text, and not empty")


def check_seconds(name: str, seconds: object) -> None:
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise ConfigError(f"{name} must be a number of seconds above 0, not {seconds!r}")


def check_retries(name: str, retries: object) -> None:
    if type(retries) is not int or retries < 0:
        raise ConfigError(f"{name} must be a whole number, 0 or more, not {retries!r}")


def authorization(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}
