"""Command-line flags made from settings dataclasses, so that a new field is a new flag."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, fields
from fnmatch import fnmatchcase
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer

from truestep.config import flag
from truestep.errors import ConfigError

PAIRS = "NAME=PATH..."

# The sections of `--help`, in order, each with patterns of the fields in it. The first match counts.
TOPICS = {
    "Server": "host port served_model_name api_key update_root update_timeout drain_seconds access_log",
    "TLS": "ssl_*",
    "Fleet": "register* advertise_url discover_encoders",
    "Model": "revision task adapter_path lora_modules quantization* max_model_len",
    "Compute": "backend device isa threads tensor_parallel_size max_num_* *specula* debug_anomalies",
    "GPU": "dtype attention_backend enforce_eager cudagraph_* batch_invariant",
    "Cache": "max_memory_utilization max_cache_size kv_cache_* block_size enable_prefix_caching",
    "Images": "mm_* *media_* encoder_* max_encoder_batch view_order num_views",
    "Limits": "max_* spare_adapters",
}


def _topic(name: str) -> str | None:
    matches = (topic for topic, patterns in TOPICS.items() for x in patterns.split() if fnmatchcase(name, x))
    return next(matches, None)


def _flag_fields(settings: type) -> Iterator[Field[Any]]:
    return (entry for entry in fields(settings) if "help" in entry.metadata)


def _is_mapping(entry: Field[Any]) -> bool:
    return get_origin(entry.type) is Mapping


def _is_list(entry: Field[Any]) -> bool:
    return get_origin(entry.type) is Sequence


def _is_json(entry: Field[Any]) -> bool:
    return any(get_origin(kind) is dict for kind in get_args(entry.type))


def _metavar(entry: Field[Any]) -> str | None:
    if _is_json(entry):
        return "JSON"
    return PAIRS if _is_mapping(entry) else "TEXT..." if _is_list(entry) else None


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
            metavar=_metavar(entry),
            rich_help_panel=entry.metadata.get("topic") or _topic(entry.name),
        )
        yield Parameter(
            entry.name,
            Parameter.KEYWORD_ONLY,
            default=None if entry.default in (MISSING, ()) else entry.default,
            annotation=Annotated[str | None if _is_json(entry) else _flag_type(entry.type), option],
        )


def values_for(settings: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of a settings class, from the parsed flags."""
    return {
        entry.name: _value(entry, given[entry.name])
        for entry in _flag_fields(settings)
        if given.get(entry.name) is not None
    }


def _value(entry: Field[Any], given: Any) -> Any:
    if _is_json(entry):
        return _json_object(entry.name, given)
    if _is_mapping(entry):
        return _pairs(entry.name, given)
    return tuple(given) if _is_list(entry) else given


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
