"""Command-line flags made from settings dataclasses, so that a new field is a new flag."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, fields
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer

from truestep.config import flag
from truestep.errors import ConfigError


def _flag_fields(settings: type) -> Iterator[Field[Any]]:
    return (entry for entry in fields(settings) if "help" in entry.metadata)


def _is_mapping(entry: Field[Any]) -> bool:
    return get_origin(entry.type) is Mapping


def _flag_type(annotation: Any) -> Any:
    if get_origin(annotation) in (Mapping, Sequence, tuple, list):
        return list[str] | None
    if get_origin(annotation) in (UnionType, Union):
        kinds = [kind for kind in get_args(annotation) if kind is not NoneType]
        # A field of several types, such as a size, parses its own text.
        return (kinds[0] if len(kinds) == 1 else str) | None
    return annotation


def parameters(settings: type, *, without: Sequence[str] = ()) -> Iterator[Parameter]:
    """A typer option for each field that has help."""
    for entry in _flag_fields(settings):
        if entry.name in without:
            continue
        name = flag(entry.name)
        option = typer.Option(
            f"{name}/--no-{name[2:]}" if entry.type is bool else name,
            help=entry.metadata["help"],
            metavar="NAME=PATH..." if _is_mapping(entry) else None,
        )
        yield Parameter(
            entry.name,
            Parameter.KEYWORD_ONLY,
            default=None if entry.default in (MISSING, ()) else entry.default,
            annotation=Annotated[_flag_type(entry.type), option],
        )


def values_for(settings: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of a settings class, from the parsed flags."""
    return {
        entry.name: _pairs(entry.name, given[entry.name]) if _is_mapping(entry) else given[entry.name]
        for entry in _flag_fields(settings)
        if given.get(entry.name) is not None
    }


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


def repeat_mapping_flags(settings: type, arguments: Sequence[str]) -> list[str]:
    """Turn `--flag a=1 b=2`, as vLLM takes it, into `--flag a=1 --flag b=2`, as typer does."""
    mappings = {flag(entry.name) for entry in _flag_fields(settings) if _is_mapping(entry)}
    repeated: list[str] = []
    current = None
    for argument in arguments:
        if argument.startswith("-"):
            current = argument.partition("=")[0]
        elif "=" not in argument:
            current = None
        elif current in mappings and repeated[-1] != current:
            repeated.append(current)
        repeated.append(argument)
    return repeated
