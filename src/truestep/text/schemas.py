"""The JSON schemas that callers send: checking them, and fitting them to what a grammar can enforce."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from truestep.errors import InvalidRequestError
from truestep.text.constraints import check_size, grammar_error

Schema = Mapping[str, Any]

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
# The keywords that hold schemas: by name, and alone or in a list.
_NAMED = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_LISTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not", "contains")
# Whether a grammar can enforce one of these depends on its value, so the compiler is asked.
_TRIED = (
    *("type", "const", "enum", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "patternProperties"),
)
# A grammar can enforce none of these. Any keyword that no list here has says nothing of what is valid.
_BEYOND_GRAMMARS = (
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
)
_MISSING = object()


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
        reference = part.get("$ref")
        if one_root and _is_pointer(reference) and _target(reference, schema) is _MISSING:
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


def _is_pointer(reference: object) -> bool:
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def _target(pointer: Any, root: Schema) -> Any:
    target: Any = root
    try:
        for step in unquote(pointer).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[name if isinstance(target, Mapping) else int(name)]
    except (LookupError, TypeError, ValueError):
        return _MISSING
    return target


def type_of(value: object) -> str:
    kinds = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def argument_types(parameters: Schema, name: str) -> set[str]:
    """The types that a function's schema names for an argument. It is empty if any will do."""
    declared = [
        each["properties"][name]
        for each in _alternatives([parameters], parameters)
        if isinstance(each.get("properties"), Mapping) and name in each["properties"]
    ]
    types: set[str] = set()
    for each in _alternatives(declared or [parameters.get("additionalProperties")], parameters):
        named, listed = each.get("type", []), [each["const"]] if "const" in each else each.get("enum")
        types.update(map(str, named) if isinstance(named, list | tuple) else [str(named)])
        types.update(map(type_of, listed) if isinstance(listed, list | tuple) else ())
        types.update(["null"] if each.get("nullable") is True else ())
    return types


def _alternatives(schemas: list[Any], root: Schema) -> Iterator[Schema]:
    """The schemas, and all that they combine or refer to."""
    seen = set()
    while schemas:
        schema = schemas.pop()
        if isinstance(schema, Mapping) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            if _is_pointer(schema.get("$ref")):
                schemas.append(_target(schema["$ref"], root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                schemas += schema[keyword] if isinstance(schema.get(keyword), list | tuple) else []


def enforceable(schema: Schema, strict: bool, where: str, param: str) -> Schema:
    """As much of a schema as a grammar can enforce. If `strict`, that must be all of it.

    The result has no annotations, and each reference leads to an entry of its own `$defs`.
    """
    try:
        check_size(json.dumps(schema, allow_nan=not strict))
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{where} cannot be enforced: {error!s:.500}", param) from None
    fitter = _Fitter(schema, strict, where)
    fitted = fitter.fit()
    if strict and fitter.one_ofs and "oneOf" in (grammar_error([{"json_schema": fitted}]) or ""):
        fitter.lost.append(("oneOf", " or ".join(fitter.one_ofs[:3])))
    if strict and fitter.lost:
        keyword, place = fitter.lost[0]
        raise InvalidRequestError(f"{keyword} at {place:.500} cannot be enforced", param)
    return fitted


def with_definitions(schema: Schema, definitions: Mapping[str, Schema]) -> Schema:
    """A part of an enforceable schema, with the definitions that it needs."""
    needed, waiting = {}, [schema]
    while waiting:
        for part in _subschemas(waiting.pop()):
            if "$ref" in part and (name := part["$ref"].rpartition("/")[2]) not in needed:
                needed[name] = definitions[name]
                waiting.append(definitions[name])
    return {**schema, "$defs": needed} if needed else schema


class _Fitter:
    """Rewrites one schema, and notes each keyword that it has to leave out."""

    def __init__(self, root: Schema, strict: bool, where: str) -> None:
        self.lost: list[tuple[str, str]] = []  # keywords, and their places
        self.one_ofs: list[str] = []
        self._root, self._strict, self._where = root, strict, where
        self._names: dict[str, str] = {}  # of the definition for each pointer
        self._waiting: list[str] = []
        parts = list(_subschemas(root))
        # References by name are rare, and as pointers they can be followed like the rest.
        self._anchors = {f"#{part['$anchor']}": part for part in parts if "$anchor" in part}
        self._anchors |= {str(part["$id"]): part for part in parts if "$id" in part}

    def fit(self) -> Schema:
        fitted, definitions = self._object(self._root, self._where), {}
        while self._waiting:  # not by recursion, since a chain of references may be long
            reference = self._waiting.pop()
            place = self._where + reference.removeprefix("#").replace("/", ".")
            definitions[self._names[reference]] = self._object(self._resolve(reference), place)
        if "x-guidance" in self._root:  # llguidance's own options
            fitted["x-guidance"] = self._root["x-guidance"]
        return {**fitted, "$defs": definitions} if definitions else fitted

    def _resolve(self, reference: Any) -> Any:
        if _is_pointer(reference):
            return _target(reference, self._root)
        return self._anchors.get(str(reference), _MISSING)

    def _object(self, schema: object, where: str) -> dict[str, Any]:
        """Where `false` cannot stand, an empty `enum` says the same."""
        fitted = self._schema(schema, where)
        return fitted if isinstance(fitted, dict) else {"enum": []}

    def _schema(self, given: object, where: str) -> dict[str, Any] | bool:
        """`false` if nothing fits, and otherwise an object."""
        if not isinstance(given, Mapping):
            if not isinstance(given, bool):
                self.lost.append(("the schema", where))
            return False if given is False else {}
        if given.get("not") in ({}, True):
            return False
        schema = _modern(given)
        self.lost += [(key, where) for key in _BEYOND_GRAMMARS if schema.get(key, False) is not False]
        fitted = self._simple_keywords(schema, where)
        for keyword in ("properties", "patternProperties"):
            if isinstance(schema.get(keyword), Mapping) and (keyword == "properties" or keyword in fitted):
                members = schema[keyword].items()
                fitted[keyword] = {
                    key: self._schema(each, f"{where}.{keyword}.{key}") for key, each in members
                }
        for keyword in ("items", "additionalProperties"):
            if keyword in schema:
                fitted[keyword] = self._schema(schema[keyword], f"{where}.{keyword}")
        if "patternProperties" in schema and "patternProperties" not in fitted:
            fitted.pop("additionalProperties", None)  # it would forbid the keys that the patterns allow
        for keyword in ("prefixItems", "allOf", "anyOf", "oneOf"):
            if isinstance(schema.get(keyword), list | tuple):
                listed = enumerate(schema[keyword])
                options = [self._object(each, f"{where}.{keyword}[{index}]") for index, each in listed]
                if keyword in ("anyOf", "oneOf"):
                    options = [option for option in options if option != {"enum": []}] or options
                fitted[keyword] = options
        if "oneOf" in fitted and self._strict and ("anyOf" in fitted or not self._is_tagged(schema["oneOf"])):
            self.one_ofs.append(where)
        elif "oneOf" in fitted:  # the same, unless the options overlap
            fitted.setdefault("anyOf", fitted.pop("oneOf"))
        if "allOf" in fitted and not self._strict and _cannot_all_hold(fitted["allOf"]):
            fitted.setdefault("anyOf", fitted.pop("allOf"))
        if "$ref" in schema:
            fitted |= self._reference(schema["$ref"], where)
        return fitted

    def _is_tagged(self, options: Sequence[Any]) -> bool:
        """Whether the options are objects that differ in a required constant, and so cannot overlap."""
        tags: Counter[str] = Counter()
        values = set()
        for given in options:
            option = self._resolve(given["$ref"]) if isinstance(given, Mapping) and "$ref" in given else given
            match option:
                case {"type": "object", "properties": {**properties}, "required": [*required]}:
                    for key in properties.keys() & map(str, required):
                        match properties[key]:
                            case {"const": str(value)} | {"enum": [str(value)]} if (key, value) not in values:
                                values.add((key, value))
                                tags[str(key)] += 1
        return len(options) in tags.values()

    def _simple_keywords(self, schema: Schema, where: str) -> dict[str, Any]:
        """Those that hold no schema, and the keys of `patternProperties`."""
        wanted = {keyword: schema[keyword] for keyword in _TRIED if keyword in schema}
        if isinstance(wanted.get("patternProperties"), Mapping):
            wanted["patternProperties"] = dict.fromkeys(wanted["patternProperties"], True)
        # The count of properties can be enforced only for some sets of them.
        counted = schema.keys() & {"minProperties", "maxProperties"} and schema.get("properties")
        context = {"properties": dict.fromkeys(counted, True)} if isinstance(counted, Mapping) else {}
        if _compiles(json.dumps(context | wanted)):
            return wanted
        kept: dict[str, Any] = {}
        for keyword, value in wanted.items():
            if _compiles(json.dumps(context | kept | {keyword: value})):
                kept[keyword] = value
            else:
                self.lost.append((keyword, where))
        return kept

    def _reference(self, reference: Any, where: str) -> dict[str, str]:
        if self._resolve(reference) is _MISSING:
            self.lost.append(("$ref", where))
            return {}
        if reference not in self._names:
            self._names[reference] = f"d{len(self._names)}"
            self._waiting.append(reference)
        return {"$ref": f"#/$defs/{self._names[reference]}"}


def _modern(given: Schema) -> Schema:
    """Says the same in the keywords that llguidance knows: for older drafts, OpenAPI, and records."""
    schema = dict(given)
    if isinstance(schema.get("items"), list | tuple):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if schema.get("nullable") is True and isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"], "null"]
    names = schema.get("propertyNames")
    if isinstance(names, Mapping) and names.get("type", "string") == "string":
        demands = {keyword: value for keyword, value in names.items() if keyword != "type"}
        is_record = not (schema.get("properties") or schema.get("patternProperties"))
        values, closed = schema.get("additionalProperties", True), {"additionalProperties": False}
        match demands:
            case {"enum": [*keys], **rest} if is_record and not rest:
                schema |= {"properties": dict.fromkeys(map(str, keys), values), **closed}
            case {"pattern": str(pattern), **rest} if is_record and not rest:
                schema |= {"patternProperties": {pattern: values}, **closed}
            case _ if demands:
                return schema
        del schema["propertyNames"]
    return schema


def _cannot_all_hold(options: list[Schema]) -> bool:
    """zod 3 writes some choices of pattern as `allOf`."""
    if not all(option.keys() == {"pattern"} for option in options):
        return False
    return grammar_error([{"json_schema": {"type": "string", "allOf": options}}]) is not None


def _compiles(schema: str) -> bool:
    return (_compiles_cached if len(schema) < 1000 else _compiles_cached.__wrapped__)(schema)


@lru_cache(4096)
def _compiles_cached(schema: str) -> bool:
    """A schema that nothing fits passes: it may be one option of many."""
    error = grammar_error([{"json_schema": json.loads(schema)}])
    return error is None or "Unsatisfiable" in error
