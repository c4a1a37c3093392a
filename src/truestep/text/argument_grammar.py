"""Grammars for a call's arguments, in each syntax that models write them in.

llguidance's own JSON grammars fix the order of an object's keys, so that a model which writes a later key
first loses the earlier optional ones. These rules allow any order, and leave only the values to llguidance.
"""

import json
from collections.abc import Callable, Iterator

from truestep.errors import InvalidRequestError
from truestep.text.constraints import MAX_CHARACTERS, grammar_error
from truestep.text.grammar import Source, Subgrammar, json_subgrammar
from truestep.text.markers import lark, literal
from truestep.text.reply_formats import CallFormat, Literals, Tags
from truestep.text.schemas import Schema, enforceable, type_of, with_definitions
from truestep.text.tools import Function

_TRACKED_KEYS = 64  # a rule's parameter has this many bits
_MAX_BRANCHES = 1000  # unions within unions multiply
_JSON_SPACE = r"/( |\n[ \t]{0,20})?/"
_JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"type", "items", "prefixItems", "minItems", "maxItems"}
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}
# With these, a schema may declare properties outside its own `properties`.
_OPENING = {*_COMBINING, "minProperties"}
_PYTHON_STRING = r"""/'([^'\\]|\\.)*'|"([^"\\]|\\.)*"/"""
_OTHER_KEY = r"/[A-Za-z0-9_.$-]{1,64}/"

# For strings that are not written as JSON. Each allows the usual spellings, and none that is invalid.
_DATE = (
    r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29"
)
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)*"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_CLOCK = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_CLOCK})?|{_CLOCK}|[0-9]+W)",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:\/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class Rules:
    """Collects a Lark grammar. Each method gives the name of what it has defined, and defines it once."""

    def __init__(self) -> None:
        self._lines = ["TEXT: /(?s:.*)/"]
        self._names: dict[tuple[str, str], str] = {}
        self._subgrammars: dict[str, Subgrammar] = {}
        self._count = self._size = 0

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._grow(body)
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def lazy(self, body: str) -> str:
        """A terminal that ends at its first match."""
        return self._named("l", self.terminal(body), "[lazy]")

    def marker(self, marker: str, **fields: str) -> str:
        quoted = {name: literal(value) for name, value in fields.items()}
        return self.terminal(lark(marker, **quoted)) if marker else ""

    def subgrammar(self, grammar: Subgrammar) -> str:
        key = json.dumps(grammar, default=repr)
        if key not in self._subgrammars:
            self._grow(key)
            self._subgrammars[key] = {"name": self.new_name("g"), **grammar}
        return f"@{self._subgrammars[key]['name']}"

    def source(self, start: str) -> Source:
        return [{"lark_grammar": "\n".join([f"start: {start}", *self._lines])}, *self._subgrammars.values()]

    def _grow(self, text: str) -> None:
        """Definitions are copied into each subgrammar that needs them, so rules can far outgrow a schema."""
        self._size += len(text)
        if self._size > MAX_CHARACTERS:
            raise InvalidRequestError(f"tools need a grammar of over {MAX_CHARACTERS} characters", "tools")

    def _named(self, prefix: str, body: str, options: str = "") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.new_name(prefix)
            self.define(self._names[prefix, body] + options, body)
        return self._names[prefix, body]


def enforces_lark(format: CallFormat) -> bool:
    """Whether a free-form tool's grammar can be enforced: its input must be unescaped, and end its line."""
    return isinstance(format.arguments, Tags) and format.arguments.padding[1] == "\n"


def arguments_rule(rules: Rules, function: Function, format: CallFormat, any_arguments: bool) -> str:
    schema = {"type": "object", **function.parameters}
    declared, required = schema.get("properties", {}), schema.get("required", [])
    # JSON Schema allows other properties, but a function would choke on them.
    if _OPENING.isdisjoint(schema) and isinstance(declared, dict) and isinstance(required, list):
        schema.setdefault("additionalProperties", any(str(name) not in declared for name in required))
    if any_arguments and not function.strict:
        schema = {"type": "object"}
    fitted = enforceable(schema, function.strict, function.where, "tools")
    if function.strict and format.arguments is None:
        return rules.subgrammar(json_subgrammar(fitted))
    return _Arguments(rules, function, format, fitted).rule()


class _Arguments:
    """The rules for one function. A schema here has come from `enforceable`."""

    def __init__(self, rules: Rules, function: Function, format: CallFormat, schema: Schema) -> None:
        self._rules, self._function, self._format, self._schema = rules, function, format, schema
        self._definitions: dict[str, Schema] = schema.get("$defs", {})
        self._references: dict[str, str] = {}  # each definition's rule
        self._values: dict[str, str] = {}  # each schema's rule
        self._json_values: dict[str, str] = {}  # each schema's subgrammar
        self._unwritten: list[str] = []
        syntax = format.arguments
        # Values are JSON, except where strings are quoted in another way.
        self._quote = syntax.quotes[0] if isinstance(syntax, Literals) and not syntax.escapes else None

    def rule(self) -> str:
        root = {keyword: value for keyword, value in self._schema.items() if keyword != "$defs"}
        syntax, where = self._format.arguments, self._function.where
        if syntax is None:
            rule = self._value(root, where)
        else:
            objects = [each for each in self._branches(root, where) if each["type"] == "object"]
            options = [self._outer(each, syntax, where) for each in objects or [{"type": "object"}]]
            rule = self._rules.rule(" | ".join(options))
        while self._unwritten:  # not by recursion, since a chain of references may be long
            name = self._unwritten.pop()
            body = self._value(self._definitions[name], f"{where}, in a definition")
            self._rules.define(self._references[name], body)
        return rule

    def _outer(self, schema: Schema, syntax: Tags | Literals, where: str) -> str:
        self._give_up(schema.keys() - _OBJECT_KEYWORDS, where)
        if isinstance(syntax, Tags):
            return self._members(schema, lambda *member: self._tagged(syntax, *member), where)
        opening, closing = map(literal, syntax.brackets)

        def member(first: bool, key: str, value: Schema, place: str) -> str:
            comma = "" if first else '"," " "?'
            head = self._rules.terminal(f"{comma} {key} {literal(syntax.assignment)}")
            return f"{head} {self._value(value, place) if self._quote else self._python(value, place)}"

        return f"{opening} {self._members(schema, member, where)} {closing}"

    def _members(self, schema: Schema, member: Callable[[bool, str, Schema, str], str], where: str) -> str:
        """An object's members in any order: each at most once, and all that are required."""
        rules, required = self._rules, dict.fromkeys(map(str, schema.get("required", [])))
        declared = schema.get("properties", {})
        others = schema.get("additionalProperties", not declared)
        # Required keys take the lowest bits of the parameter, which records the keys written so far.
        keys = [key for key in required | declared if declared.get(key) is not False]
        if len(required) > _TRACKED_KEYS:
            self._give_up({"required"}, where)
        options = [(self._key(key), declared.get(key, others), f"{where}.properties.{key}") for key in keys]
        if others is not False:
            unlike = "".join(f" & ~{self._key(key)}" for key in required | declared)
            options.append((f"({_OTHER_KEY}{unlike})", others, f"{where}.additionalProperties"))
        if not options:
            return '""'
        rest, first, later = rules.new_name(), [], []
        for bit, (key, value, place) in enumerate(options):
            value = value if isinstance(value, dict) else {}
            start, further = (rules.rule(member(is_first, key, value, place)) for is_first in (True, False))
            if bit < min(len(keys), _TRACKED_KEYS):
                first.append(f"{start} {rest}::{1 << bit:#x}")
                later.append(f"{further} {rest}::set_bit({bit}) %if bit_clear({bit})")
            else:
                first.append(f"{start} {rest}::0x0")
                later.append(f"{further} {rest}::_")
        needed = min(len([key for key in keys if key in required]), _TRACKED_KEYS)
        later.append(f'"" %if is_ones([0:{needed}])' if needed else '""')
        rules.define(f"{rest}::_ ", " | ".join(later))
        return rules.rule(" | ".join(first if needed else [*first, '""']))

    def _key(self, key: str) -> str:
        is_json = self._format.arguments is None
        return literal(json.dumps(key, ensure_ascii=False)[1:-1] if is_json else key)

    def _value(self, schema: Schema, where: str) -> str:
        """A value within brackets."""
        if (key := json.dumps(schema)) not in self._values:
            self._values[key] = self._new_value(schema, where)
        return self._values[key]

    def _new_value(self, schema: Schema, where: str) -> str:
        if self._quote is None and not self._has_choice_of_order(schema):
            return self._json(schema)
        if schema.keys() == {"$ref"}:
            name = schema["$ref"].rpartition("/")[2]
            if name not in self._references:
                self._references[name] = self._rules.new_name()
                self._unwritten.append(name)
            return self._references[name]
        if not schema:  # any value, which is also what its arrays and objects hold
            self._definitions.setdefault("any", {"type": list(_JSON_TYPES)})
            return self._value({"$ref": "#/$defs/any"}, where)
        if schema.keys() == {"anyOf"}:
            options = [self._value(option, where) for option in schema["anyOf"]]
        else:
            options = [self._typed_value(branch, where) for branch in self._branches(schema, where)]
        return self._rules.rule(" | ".join(options)) if options else self._json(schema)

    def _has_choice_of_order(self, schema: Schema) -> bool:
        """Whether the schema is a plain object, or leads to one, perhaps as the alternative to null."""
        for _ in range(32):  # a definition may lead back to itself
            options = [option for option in schema.get("anyOf", ()) if option != {"type": "null"}]
            if schema.keys() == {"$ref"}:
                schema = self._definitions[schema["$ref"].rpartition("/")[2]]
            elif schema.keys() == {"anyOf"} and len(options) == 1:
                schema = options[0]
            elif schema.get("type") == "array" and schema.keys() <= _ARRAY_KEYWORDS - {"prefixItems"}:
                schema = schema.get("items") or {}
            else:
                is_object = schema.get("type") in ("object", ["object", "null"])
                return is_object and schema.keys() <= _OBJECT_KEYWORDS and bool(schema.get("properties"))
        return False

    def _typed_value(self, schema: Schema, where: str) -> str:
        rules, quote = self._rules, self._quote
        space = "" if quote else _JSON_SPACE
        if schema["type"] == "string" and quote:
            return f"{literal(quote)} {self._raw_string(schema, quote, quote, where)}"
        if schema["type"] == "object":
            self._give_up(schema.keys() - _OBJECT_KEYWORDS, where)

            def member(first: bool, key: str, value: Schema, place: str) -> str:
                comma = "" if first else '","'
                name = f'{key} ":"' if quote else rf'"\"" {key} "\":" " "?'
                return f"{rules.terminal(f'{comma} {space} {name}')} {self._value(value, place)}"

            return f'"{{" {self._members(schema, member, where)} ' + rules.terminal(f'{space} "}}"')
        if schema["type"] == "array":
            self._give_up(schema.keys() - _ARRAY_KEYWORDS, where)
            opening, comma = rules.terminal(f'"[" {space}'), rules.terminal(f'"," {space}')
            return f"{opening} {self._items(schema, comma, where)} " + rules.terminal(f'{space} "]"')
        if schema["type"] == "null" and quote:
            return '"null" | "None"'
        return self._json(schema)

    def _items(self, schema: Schema, comma: str, where: str) -> str:
        listed = [self._value(item or {}, f"{where}.prefixItems") for item in schema.get("prefixItems", ())]
        fewest, most, rest = int(schema.get("minItems", 0)), schema.get("maxItems"), schema.get("items", {})
        if rest is False:
            most = len(listed) if most is None else min(most, len(listed))
        item = self._value(rest or {}, f"{where}.items")
        listed = (listed or [item])[: None if most is None else int(most)]
        items = ""
        if most is None or most > len(listed):
            upper = "" if most is None else int(most) - len(listed)
            items = f"({comma} {item}){{{max(fewest - len(listed), 0)},{upper}}}"
        for index in reversed(range(len(listed))):
            items = self._rules.rule(f"{comma if index else ''} {listed[index]} {items}")
            items += "?" if index >= fewest else ""
        return items

    def _python(self, schema: Schema, where: str) -> str:
        """A keyword argument: JSON, or Python's spelling of a plain value."""
        options = [self._json(schema)]
        for branch in self._branches(schema, None):
            if branch.keys() == {"type"}:
                spellings = {"string": [_PYTHON_STRING], "boolean": ['"True"', '"False"'], "null": ['"None"']}
                options += spellings.get(branch["type"], [])
            elif branch.keys() == {"type", "const"} and branch["type"] in ("string", "boolean", "null"):
                options.append(literal(repr(branch["const"])))
        return self._rules.rule(" | ".join(options))

    def _tagged(self, tags: Tags, first: bool, key: str, schema: Schema, where: str) -> str:
        rules, line = self._rules, "\n" if tags.padding[0] == "\n" else ""

        def start(is_string: str) -> str:
            return rules.terminal(f"{lark(tags.start, key=key, string=is_string)} {literal(line)}")

        if self._function.lark and enforces_lark(self._format):
            text = rules.subgrammar({"lark_grammar": self._function.lark})
            end = rules.terminal(rf'"\n"? {literal(tags.end)}')
            return f"{start(literal('true'))} {text} {end}"
        branches = list(self._branches(schema, where))
        strings = [branch for branch in branches if branch["type"] == "string"]
        others = [branch for branch in branches if branch["type"] != "string"]
        if {"type": "string"} in strings and (line or "{string}" not in tags.start):
            strings, others = [{"type": "string"}], []  # any text, which the parser gives a type
        options = [
            f"{start(literal('true'))} {self._raw_string(branch, line + tags.end, tags.end, where)}"
            for branch in strings
        ]
        if others or not options:
            value = others[0] if len(others) == 1 else {"anyOf": others} if others else schema
            rule = self._json(value) if self._function.strict else self._value(value, where)
            python = "".join(' | "True" | "False"' for other in others if other == {"type": "boolean"})
            python += "".join(' | "None"' for other in others if other["type"] == "null")
            options.append(f"{start(literal('false'))} ({rule}{python}) {literal(line + tags.end)}")
        return " | ".join(options)

    def _raw_string(self, schema: Schema, ending: str, forbidden: str, where: str) -> str:
        """A string without escapes, and the text that ends it. It cannot hold `forbidden`."""
        if "const" in schema:
            return literal(schema["const"] + ending)
        demands = []
        if schema.keys() & {"minLength", "maxLength"}:
            demands.append(f"/(?s:.){{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}/")
        if schema.get("format") in _FORMATS:
            demands.append(f"/{_FORMATS[schema['format']]}/")
        elif "format" in schema:
            self._give_up({"format"}, where)
        if "pattern" in schema:
            if pattern := _whole_match(schema["pattern"]):
                demands.append(pattern)
            else:
                self._give_up({"pattern"}, where)
        if not demands:
            return self._rules.lazy(f"TEXT {literal(forbidden)}")
        demands.append(f"~(TEXT {literal(forbidden)} TEXT)")
        return self._rules.terminal(f"({' & '.join(demands)}) {literal(ending)}")

    def _branches(self, schema: Schema, where: str | None) -> Iterator[Schema]:
        """Alternatives of one type each, with no combining keyword. Without `where`, some may be missing."""
        waiting, seen = [schema], set()
        while waiting:
            schema = waiting.pop()
            if (text := json.dumps(schema)) in seen:
                continue
            seen.add(text)
            combining = sorted(_COMBINING & schema.keys())
            plain = {keyword: value for keyword, value in schema.items() if keyword not in _COMBINING}
            if not combining:
                yield from _by_type(schema)
                continue
            if combining == ["$ref"]:
                options = [self._definitions[schema["$ref"].rpartition("/")[2]]]
            else:
                options = schema.get(combining[0], []) if len(combining) == 1 else []
            # An option can take the other keywords along, unless it has other values for them.
            clash = any(plain.get(key, value) != value for option in options for key, value in option.items())
            if (
                options
                and not clash
                and len(seen) < _MAX_BRANCHES
                and (combining != ["allOf"] or len(options) == 1)
            ):
                waiting += [{**plain, **option} for option in reversed(options)]
            elif where is not None:
                self._give_up(set(combining), where)
                waiting.append(_roughly_all([plain, *options]) if combining == ["allOf"] else plain)

    def _json(self, schema: Schema) -> str:
        if (key := json.dumps(schema)) not in self._json_values:
            whole = with_definitions(schema, self._definitions)
            self._json_values[key] = self._rules.subgrammar(json_subgrammar(whole))
        return self._json_values[key]

    def _give_up(self, keywords: set[str], where: str) -> None:
        if keywords and self._function.strict:
            cause = f"{min(keywords)} at {where} cannot be enforced in this model's format"
            raise InvalidRequestError(f"{cause} ({self._format.name}): remove it, or `strict`", "tools")


def _roughly_all(schemas: list[Schema]) -> Schema:
    """One schema with the properties of all. Of any other keyword, the first value counts."""
    merged = {keyword: value for schema in reversed(schemas) for keyword, value in schema.items()}
    if "properties" in merged:
        merged["properties"] = {key: each for s in schemas for key, each in s.get("properties", {}).items()}
        merged["required"] = [key for schema in schemas for key in schema.get("required", ())]
    return merged


def _by_type(schema: Schema) -> Iterator[Schema]:
    """One schema for each type or listed value, with only the keywords that apply to it."""
    types = schema.get("type", _JSON_TYPES)
    types = [types] if isinstance(types, str) else types
    if "const" in schema or "enum" in schema:
        for value in [schema["const"]] if "const" in schema else schema["enum"]:
            kind = type_of(value)
            if kind in types or (kind == "integer" and "number" in types):
                yield {"type": kind, "const": value}
        return
    numeric = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
    applying = {
        "string": ("minLength", "maxLength", "pattern", "format"),
        "number": numeric,
        "integer": numeric,
        "array": _ARRAY_KEYWORDS,
        "object": (*_OBJECT_KEYWORDS, "patternProperties", "minProperties", "maxProperties"),
    }
    for kind in types:
        yield {key: value for key, value in schema.items() if key in applying.get(kind, ())} | {"type": kind}


def _whole_match(pattern: str) -> str | None:
    """A schema's pattern may match any part of a string, but a terminal must match all of it."""
    from llguidance import regex_to_lark

    before = "" if pattern.startswith("^") else "TEXT"
    after = "" if pattern.endswith("$") else "TEXT"
    terminal = f"({before} /{regex_to_lark(pattern, use_ascii='dw')}/ {after})"
    return (
        None if grammar_error([{"lark_grammar": f"start: A\nA: {terminal}\nTEXT: /(?s:.*)/"}]) else terminal
    )
