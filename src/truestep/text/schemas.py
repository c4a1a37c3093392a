"""Checks the JSON schemas that callers send."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from truestep.errors import InvalidRequestError

Schema = Mapping[str, Any]

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
# The keywords that hold schemas: by name, and alone or in a list.
_NAMED = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_LISTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not", "contains")


def check_schema(schema: object, max_depth: int, param: str) -> Schema:
    """Refuse what no reader could follow. What a grammar can enforce is for its compiler to say."""
    if not isinstance(schema, Mapping):
        raise InvalidRequestError(f"{param} must be a JSON schema, as an object", param)
    if _is_deeper(schema, max_depth):
        raise InvalidRequestError(f"{param} is nested more than {max_depth} deep (--max-schema-depth)", param)
    parts = list(_subschemas(schema))
    # An inner `$id` changes what the references below it mean.
    one_root = not any("$id" in part for part in parts[1:])
    for part in parts:
        kinds = part.get("type", [])
        for kind in kinds if isinstance(kinds, list | tuple) else [kinds]:
            if kind not in _TYPES:
                message = f"{param} has the type {kind!r:.50}, which is not one of {', '.join(_TYPES)}"
                raise InvalidRequestError(message, param)
        if one_root and _dangles(reference := part.get("$ref"), schema):
            raise InvalidRequestError(f"{param} has the $ref {reference!r:.100}, which leads nowhere", param)
    return schema


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, Mapping | list | tuple):
        return False
    children = value.values() if isinstance(value, Mapping) else value
    return not levels or any(_is_deeper(child, levels - 1) for child in children)


def _subschemas(schema: object) -> Iterator[Schema]:
    if isinstance(schema, list | tuple):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, Mapping):
        yield schema
        for keyword, value in schema.items():
            if keyword in _NAMED and isinstance(value, Mapping):
                yield from _subschemas(list(value.values()))
            elif keyword in _LISTED:
                yield from _subschemas(value)


def _dangles(reference: object, root: Schema) -> bool:
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return False
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[name if isinstance(target, Mapping) else int(name)]
    except (LookupError, TypeError, ValueError):
        return True
    return False
