"""A setting's type, range and help are declared once. Checks, flags and the API's schema derive from that.

    max_num_seqs: Count = setting(64, "Sequences that run together.", topic="Compute")
    top_p: Annotated[float, Interval(gt=0, le=1)] = setting(1.0, "...")

The ranges are those of annotated-types, which pydantic reads too.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cache, reduce
from numbers import Integral, Real
from operator import or_
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from annotated_types import Interval

from truestep.errors import CheckpointError, ConfigError, InvalidRequestError

LARGEST_INT = 2**63 - 1
_ANY_NUMBER = Interval()
_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}


@dataclass(frozen=True)
class Bytes:
    """Marks a size, which is a count of bytes or text such as `512MiB`."""

    least: int = 0


Count = Annotated[int, Interval(ge=1)]
NonNegative = Annotated[int, Interval(ge=0)]
Seconds = Annotated[float, Interval(gt=0)]
Port = Annotated[int, Interval(ge=0, le=65535)]
Size = Annotated[int | str, Bytes()]
PositiveSize = Annotated[int | str, Bytes(least=1)]


def setting(default: Any, help: str, topic: str | None = None) -> Any:
    """A dataclass field that users may set. `topic` is its section of `--help`."""
    metadata = {"help": help, "topic": topic}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def flag(name: str) -> str:
    """The command-line spelling of a field."""
    return "--" + name.replace("_", "-")


def parse_size(size: object, name: str = "a size") -> int:
    """Bytes, from a count or from text such as `512MiB` or `1.5GB`."""
    match = re.fullmatch(r"(\d{1,30}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match:
        raise ConfigError(f"{name} must be written like 512MiB or 4GB, not {size!r:.40}")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def parse_duration(duration: object, name: str = "a duration") -> float:
    """Seconds, from a number or from text such as `1h30m`. As in Ollama, a negative one is for ever."""
    text, number = str(duration).strip(), r"(\d{1,20}(?:\.\d+)?)"
    part = rf"{number}({'|'.join(_SECONDS_IN)})"
    if re.fullmatch(rf"-?{number}", text):
        text += "s"
    if len(text) > 100 or not re.fullmatch(rf"-?({part})+", text):
        raise ConfigError(f"{name} must be seconds, or written like 5m or 1h30m, not {duration!r:.40}")
    seconds = sum(float(count) * _SECONDS_IN[unit] for count, unit in re.findall(part, text))
    return math.inf if text.startswith("-") and seconds else seconds


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """What a field that was made by `setting` says of itself."""

    name: str
    annotation: Any  # as written, with its range
    kind: Any  # the same, without the range and None
    bounds: Interval | Bytes | None
    optional: bool
    default: Any
    help: str
    topic: str | None


@cache
def declarations(settings: Any) -> Mapping[str, Declaration]:
    """Those of a dataclass, by name. Fields without help are not for users to set, and are left out."""
    return {entry.name: _declaration(entry) for entry in fields(settings) if "help" in entry.metadata}


def _declaration(entry: Field[Any]) -> Declaration:
    members = get_args(entry.type) if get_origin(entry.type) in (Union, UnionType) else (entry.type,)
    kind, bounds = reduce(or_, (member for member in members if member is not NoneType)), None
    if get_origin(kind) is Annotated:
        kind, bounds = get_args(kind)
    default = entry.default if entry.default_factory is MISSING else entry.default_factory()
    return Declaration(
        name=entry.name,
        annotation=entry.type,
        kind=kind,
        bounds=bounds,
        optional=NoneType in members or default is None,
        default=default,
        help=entry.metadata["help"],
        topic=entry.metadata.get("topic"),
    )


class Checker:
    """Each method returns the value as a plain Python one, or raises an error with its name and bounds."""

    def __init__(self, make_error: Callable[[str, str], Exception]) -> None:
        self._make_error = make_error  # from the message and the name

    def error(self, name: str, wanted: str, value: object) -> Exception:
        return self._make_error(f"{name} must be {wanted}, not {value!r:.40}", name)

    def integer(self, name: str, value: object, least: int, most: int = LARGEST_INT, limit: str = "") -> int:
        """`limit` names the setting that `most` comes from."""
        whole = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None
        if whole is not None and least <= whole <= most:
            return whole
        if most == LARGEST_INT and (whole is None or whole < least):
            raise self.error(name, f"a whole number of at least {least}", value)
        source = f" ({flag(limit)})" if limit else ""
        raise self.error(name, f"a whole number from {least} to {most}{source}", value)

    def number(self, name: str, value: object, *, ge: Any = None, gt: Any = None, le: Any = None) -> float:
        """NaN and infinities are in no range."""
        try:
            number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
        except OverflowError:
            number = math.inf
        too_small = (ge is not None and number < ge) or (gt is not None and number <= gt)
        too_large = le is not None and number > le
        if too_small or too_large or not math.isfinite(number):
            bounds = {"of at least": ge, "above": gt, "at most": le}
            wanted = " and ".join(f"{words} {end:g}" for words, end in bounds.items() if end is not None)
            raise self.error(name, f"a number {wanted}".strip(), value)
        return number

    def boolean(self, name: str, value: object) -> bool:
        is_numpy_bool = getattr(value, "shape", None) == () and getattr(value, "dtype", None) == "bool"
        if not (isinstance(value, bool) or is_numpy_bool):
            raise self.error(name, "true or false", value)
        return bool(value)

    def declared(self, declaration: Declaration, value: Any, name: str | None = None) -> Any:
        """Check a value against its declaration. Text, and what a list or a mapping holds, pass as given."""
        name, kind, bounds = name or declaration.name, declaration.kind, declaration.bounds or _ANY_NUMBER
        if value is None and declaration.optional:
            return None
        if isinstance(bounds, Bytes):
            if parse_size(value, name) < bounds.least:
                raise self.error(name, f"at least {bounds.least} byte", value)
        elif kind is int:
            least: Any = -LARGEST_INT if bounds.ge is None else bounds.ge
            most: Any = LARGEST_INT if bounds.le is None else bounds.le
            return self.integer(name, value, least, most)
        elif kind is float:
            return self.number(name, value, ge=bounds.ge, gt=bounds.gt, le=bounds.le)
        elif kind is bool:
            return self.boolean(name, value)
        elif get_origin(kind) is Literal and value not in get_args(kind):
            raise self.error(name, f"one of {', '.join(get_args(kind))}", value)
        elif get_origin(kind) is Sequence and isinstance(value, str):
            raise self.error(name, "a list", value)
        return value


check_setting = Checker(lambda message, _: ConfigError(message))
check_request = Checker(InvalidRequestError)
check_checkpoint = Checker(lambda message, _: CheckpointError(message))


class Settings:
    """The base of a frozen dataclass that checks its declarations as it is made. Errors name the flags."""

    def __post_init__(self) -> None:
        settings: type = type(self)
        for name, declaration in declarations(settings).items():
            value = check_setting.declared(declaration, getattr(self, name), flag(name))
            is_given = value is not None or not declaration.optional
            takes_mapping = get_origin(declaration.kind) in (dict, Mapping)
            if is_given and takes_mapping and not isinstance(value, Mapping):
                raise check_setting.error(flag(name), "a mapping", value)
            self._set(name, value)

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
