"""Schemas as real libraries write them, in answers and in each syntax of arguments."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import re
import uuid
from dataclasses import replace
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.support.templates import EOS, QUESTION, accepts, byte_tokenizer, make_prompter, parse
from tests.support.tools import tool
from truestep.errors import InvalidRequestError
from truestep.text.chat import ChatRequest
from truestep.text.reply_formats import CALL_FORMATS, Markup, ReplyFormat

FORMATS = {format.name: ReplyFormat(format, Markup()) for format in CALL_FORMATS}
SYNTAXES = ["hermes", "qwen-xml", "deepseek-v4", "gemma4", "lfm2"]


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer("{{ messages[-1].content }}")


@pytest.fixture(scope="module")
def prepare(tokenizer):
    prompter = make_prompter(tokenizer)

    def make(syntax, *tools, **fields):
        chat = ChatRequest(
            messages=[QUESTION], tools=tools, tool_choice="required" if tools else "auto", **fields
        )
        prepared = prompter.prepare(chat)
        return replace(prepared, shape=replace(prepared.shape, format=FORMATS[syntax]))

    return make


def sample(tokenizer, grammar, seed):
    """A random reply, which favours closing what is open. None if it does not end."""
    draw, constraint, ids = random.Random(seed), grammar(), []
    weights = np.array([30 if tokenizer.token_text(i) in "\"'}]),<" else 1 for i in range(tokenizer.size)])
    weights = weights * [20 if tokenizer.token_text(i).isascii() else 1 for i in range(tokenizer.size)]
    endings = [tokenizer.encode(text, False) for text in ("\n</parameter>", "</｜DSML｜parameter>", '<|"|>')]
    while len(ids) < 500:
        bits = np.unpackbits(constraint.mask(ids).view(np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits).tolist()
        if EOS in allowed:
            return tokenizer.decode(ids)
        # Chance alone would never end a text that is between tags.
        closing = (
            [end for end in endings if is_narrow(constraint.mask(ids + end))] if len(allowed) > 9 else []
        )
        ids += closing[0] if closing and draw.random() < 0.3 else draw.choices(allowed, weights[allowed])
    return None


def is_narrow(mask):
    return mask is not None and np.unpackbits(mask.view(np.uint8)).sum() < 9


class Colour(enum.Enum):
    RED = "red"
    ONE = 1


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


# A grammar can enforce all of these.
EXACT = [
    *(str, int, float, bool, None, Any, Colour, Cat, Dog, list[Cat], Cat | Dog, int | None, str | None),
    *(datetime.date, datetime.datetime, datetime.timedelta, uuid.UUID, ipaddress.IPv4Address),
    *(tuple[int, str], tuple[int, ...], dict[str, int], dict[str, Any], Literal["a", "b"] | None),
    Annotated[Cat | Dog, Field(discriminator="kind")],
    Annotated[str, Field(min_length=2, max_length=4)],
    Annotated[str, Field(pattern=r"^[a-c]{2}\d$")],
    Annotated[int, Field(gt=0, lt=50, multiple_of=7)],
    Annotated[list[bool], Field(min_length=2, max_length=3)],
]
OTHERS = [
    *(set[str], frozenset[int], pathlib.Path, bytes, decimal.Decimal, re.Pattern, complex, datetime.time),
    *(ipaddress.IPv6Address, ipaddress.IPv4Network, dict[Colour, int], dict[int, str], dict[uuid.UUID, int]),
    *(pydantic.AnyUrl, pydantic.HttpUrl, pydantic.SecretStr, pydantic.UUID4, pydantic.Base64Str),
    *(
        pydantic.Json[list[int]],
        pydantic.JsonValue,
        pydantic.IPvAnyAddress,
        pydantic.ByteSize,
        pydantic.FilePath,
    ),
    dict[Annotated[str, Field(pattern="^x")], int],
    Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)],
]
# In the styles of zod 3, zod 4 and MCP servers.
WRITTEN = [
    {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.org$"},
    {"type": "string", "format": "cuid", "pattern": r"^[cC][^\s-]{8,}$"},
    {"type": "integer", "format": "int64", "minimum": -(2**53 - 1), "maximum": 2**53 - 1},
    {"type": "array", "items": [{"type": "string"}, {"type": "number"}], "minItems": 2, "maxItems": 2},
    {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}},
    {"anyOf": [{"not": {}}, {"type": "string"}]},
    {"oneOf": [{"type": "string", "maxLength": 3}, {"type": "string", "minLength": 2}]},
    {"type": "number", "minimum": 0, "exclusiveMinimum": True, "nullable": True},
    {
        "type": "object",
        "properties": {"a": {"type": "null"}, "b": {"$ref": "#/properties/value/properties/a"}},
    },
    {"type": "object", "if": {"required": ["a"]}, "then": {"required": ["b"]}, "x-order": 1},
    {"type": "string", "allOf": [{"pattern": "^[0-9.]+$"}, {"pattern": "^[a-f:]+$"}]},
    {"allOf": [{"type": "object", "properties": {key: {"type": "null"}}, "required": [key]} for key in "ab"]},
]


def of_type(annotation):
    return pydantic.create_model("Arguments", value=(annotation, ...)).model_json_schema()


def holding(schema):
    return {"type": "object", "properties": {"value": schema}, "required": ["value"]}


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_sampled_calls_fit_their_schemas(prepare, tokenizer, syntax):
    ended = 0
    for seed, schema in enumerate(map(of_type, EXACT), 2):
        prepared = prepare(
            syntax, tool("f", parameters=schema, strict=bool(seed % 2)), parallel_tool_calls=False
        )
        if (text := sample(tokenizer, prepared.grammar(), seed)) is not None:
            [call] = parse(prepared, [text]).calls
            jsonschema.validate(json.loads(call.arguments), schema, format_checker=jsonschema.FormatChecker())
            ended += 1
    assert ended >= len(EXACT) - 4


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_without_strict_every_schema_is_accepted(prepare, syntax):
    schemas = [*map(of_type, EXACT + OTHERS), *map(holding, WRITTEN)]
    prepared = prepare(syntax, *(tool(f"f{i}", parameters=schema) for i, schema in enumerate(schemas)))
    # Not through `grammar`, which would give up on the schemas rather than fail.
    assert prepared.grammars.compile_source(prepared.shape.calls_source(or_text=True), "tools")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (of_type(set[int]), [1, 1], ["a"]),
        (of_type(pathlib.Path), "a/b", 7),
        (holding(WRITTEN[0]), "A@b.com", "no address"),
        (holding(WRITTEN[1]), "c12345678", "d12345678"),
        (holding(WRITTEN[3]), ["a", 1], [1, "a"]),
        (holding(WRITTEN[4]), {"a": 1}, {"a": "b"}),
        (holding(WRITTEN[6]), "ab", 7),
        (holding(WRITTEN[7]), None, 0),
        (holding(WRITTEN[8]), {"b": None}, {"b": 1}),
        (holding(WRITTEN[10]), "1.2", "xyz"),
        (holding(WRITTEN[11]), {"a": None, "b": None}, {"a": None}),
    ],
)
def test_all_that_can_be_enforced_is(prepare, tokenizer, schema, good, bad):
    answer = prepare("hermes", response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    call = prepare("gigachat", tool("f", parameters=schema))
    for prepared, frame in [(answer, "%s"), (call, '<|function_call|>{"name": "f", "arguments": %s}')]:
        texts = [frame % json.dumps({"value": value}) for value in (good, bad)]
        assert [accepts(prepared.grammar(), tokenizer.encode(text)) for text in texts] == [True, False]


@pytest.mark.parametrize(
    ("syntax", "schema", "cause"),
    [
        ("hermes", of_type(set[str]), "uniqueItems at {}.properties.value "),
        ("hermes", of_type(list[pathlib.Path]), "format at {}.properties.value.items "),
        ("hermes", holding(WRITTEN[0]), "pattern at {}.properties.value "),
        ("hermes", holding(WRITTEN[6]), "oneOf at {}.properties.value "),
        ("hermes", {**holding({"$ref": "#/$defs/A"}), "$defs": {"A": WRITTEN[9]}}, "if at {}.$defs.A "),
        (
            "qwen-xml",
            of_type(ipaddress.IPv6Address),
            "format at {}.properties.value cannot be enforced in this",
        ),
    ],
)
def test_with_strict_a_refusal_names_the_keyword_and_its_place(prepare, syntax, schema, cause):
    with pytest.raises(InvalidRequestError, match=re.escape(cause.format("tools[1].function.parameters"))):
        prepare(syntax, tool("a"), tool("f", parameters=schema, strict=True)).grammar()


def test_only_strict_json_arguments_must_come_in_order(prepare, tokenizer):
    numbers = {name: {"type": "integer"} for name in ("path", "offset", "limit")}
    inner = {"type": "object", "properties": numbers, "required": ["path"]}
    schema = {**inner, "properties": {**numbers, "more": {"type": "array", "items": inner}}}
    texts = [
        '{"path": 1, "offset": 2, "limit": 3}',
        '{"limit": 3, "offset": 2, "path": 1}',
        '{"path": 1, "more": [{"path": 1, "limit": 3, "offset": 2}]}',
        '{"path": 1, "path": 1}',
        '{"limit": 3}',
        '{"path": 1, "other": 1}',
    ]
    for strict, good in [(False, texts[:3]), (True, texts[:1])]:
        grammar = prepare("mistral", tool("f", parameters=schema, strict=strict)).grammar()
        assert [
            text for text in texts if accepts(grammar, tokenizer.encode(f"[TOOL_CALLS]f[ARGS]{text}"))
        ] == good


def test_a_schema_that_nothing_fits_fails_only_a_strict_tool(prepare, tokenizer):
    schema = holding({"type": "integer", "minimum": 2, "maximum": 1})
    assert accepts(
        prepare("mistral", tool("f", parameters=schema)).grammar(), tokenizer.encode("[TOOL_CALLS]f[ARGS]{}")
    )
    with pytest.raises(InvalidRequestError, match="Unsatisfiable"):
        prepare("mistral", tool("f", parameters=schema, strict=True)).grammar()


def test_many_tools_and_many_arguments(prepare, tokenizer):
    def wide(count, prefix):
        return {"properties": {f"{prefix}{i}": {"type": "integer", "maximum": i} for i in range(count)}}

    tools = [tool(f"f{i}", parameters=wide(10, f"k{i}_")) for i in range(128)]
    grammar = prepare("mistral", *tools, tool("g", parameters=wide(70, "k"))).grammar()
    texts = [
        'f127[ARGS]{"k127_9": 9, "k127_1": 1}',
        'g[ARGS]{"k69": 69, "k63": 1, "k0": 0}',
        'g[ARGS]{"k0": 1}',
    ]
    assert [accepts(grammar, tokenizer.encode(f"[TOOL_CALLS]{text}")) for text in texts] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("syntax", ["hermes", "gemma4"])
def test_deep_schemas_and_long_chains_cost_little(prepare, syntax):
    deep = {"type": "null"}
    for _ in range(15):
        deep = holding(deep)
    chain = {f"{i}": {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(400)}
    wide = {"properties": {name: {"$ref": f"#/$defs/{name}"} for name in chain}, "$defs": chain | {"400": {}}}
    assert prepare(syntax, tool("deep", parameters=deep), tool("wide", parameters=wide)).grammar()


def freeform(**format):
    return {"type": "custom", "custom": {"name": "f", "format": {"type": "grammar", "grammar": format}}}


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_free_form_tool_follows_its_regex(prepare, tokenizer, syntax):
    pattern = r'say "[ab]{2}"\n\\é'
    prepared = prepare(syntax, freeform(syntax="regex", definition=pattern), parallel_tool_calls=False)
    [call] = parse(prepared, [*sample(tokenizer, prepared.grammar(), 0), ""]).calls
    assert call.freeform and re.fullmatch(pattern, call.arguments)


def test_a_free_form_tool_follows_its_lark_grammar_where_it_is_not_escaped(prepare, tokenizer):
    definition = 'start: "*** Begin" LF line+ "*** End" LF?\nline: "+" /(.*)/ LF\n%import common.LF'
    grammar = prepare("qwen-xml", freeform(syntax="lark", definition=definition)).grammar()
    frame = "<tool_call>\n<function=f>\n<parameter=input>\n%s\n</parameter>\n</function>\n</tool_call>"
    texts = ["*** Begin\n+a\n+b\n*** End", "*** Begin\n+a\n*** End\n", "*** Begin\na\n*** End"]
    assert [accepts(grammar, tokenizer.encode(frame % text)) for text in texts] == [True, True, False]
