"""Command-line flags made from settings dataclasses, so that a new field is a new flag."""

import json
from collections.abc import Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Annotated, Any, get_origin

import typer

from truestep.declarations import Bytes, Declaration, declarations, flag
from truestep.errors import ConfigError

PAIRS = "NAME=PATH..."
TOPICS = ("Server", "TLS", "Fleet", "Model", "Compute", "GPU", "Cache", "Images", "Limits")

# For each kind of container: the type that typer parses, and what the help shows.
_CONTAINERS: dict[Any, tuple[Any, str]] = {
    Sequence: (list[str], "TEXT..."),
    Mapping: (list[str], PAIRS),
    dict: (str, "JSON"),
}


def parameters(settings: type, *, without: Sequence[str] = ()) -> Iterator[Parameter]:
    return (_option(each) for name, each in declarations(settings).items() if name not in without)


def _option(declared: Declaration) -> Parameter:
    kind = str if isinstance(declared.bounds, Bytes) else declared.kind
    kind, metavar = _CONTAINERS.get(get_origin(kind), (kind, None))
    name = flag(declared.name)
    if kind is bool:
        name += f"/--no-{name[2:]}"
    option = typer.Option(name, help=declared.help, metavar=metavar, rich_help_panel=declared.topic)
    default = None if metavar else declared.default
    return Parameter(
        declared.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def values_for(settings: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of a settings class, from the parsed flags."""
    declared = declarations(settings).items()
    return {name: _value(each, given[name]) for name, each in declared if given.get(name) is not None}


def _value(declared: Declaration, given: Any) -> Any:
    container = get_origin(declared.kind)
    if container is dict:
        return _json_object(declared.name, given)
    if container is Mapping:
        return _pairs(declared.name, given)
    return tuple(given) if container is Sequence else given


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ConfigError(f"{flag(name)} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{flag(name)} takes a JSON object, not {text}")
    return value


def _pairs(name: str, items: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items:
        key, _, value = item.partition("=")
        if not key or not value:
            raise ConfigError(f"{flag(name)} takes NAME=PATH, not {item!r}")
        if key in pairs:
            raise ConfigError(f"{flag(name)} names {key!r} twice")
        pairs[key] = value
    return pairs
