"""Reading JSON bodies. A field is honoured, harmless, refused by name, or unknown and so reported."""

import asyncio
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails, from_json
from starlette.exceptions import HTTPException
from starlette.requests import Request

from truestep.declarations import parse_size
from truestep.errors import InvalidRequestError
from truestep.server.errors import dialect_of
from truestep.server.settings import HttpSettings

# Work that grows with a body of more bytes than this is kept off the event loop.
LARGE_BODY = 128 << 10
# An array, object or field may take two bytes to send, and a hundred to hold.
_BODY_BYTES_A_PART, _LEAST_PARTS = 32, 1 << 20

_JSON_TYPE = re.compile(r"application/([\w.-]+\+)?json\s*(;|$)", re.IGNORECASE)
# A backslash or a surrogate pair is matched first, and stays. A client makes a lone one by cutting a string.
_SURROGATE = re.compile(rb"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}:"'))


def json_shape(body: bytes) -> tuple[int, int]:
    """How deep it goes, and how many arrays, objects and fields it has, without building any of them."""
    import numpy as np  # a gateway needs it for nothing else, and seldom comes here

    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(bytes.maketrans(b"[{]}:", b"\x01\x01\xff\xff\x00"), _NOT_STRUCTURE)
    steps = np.frombuffer(marks, np.int8)
    quotes = steps == ord('"')
    steps = steps[~(np.logical_xor.accumulate(quotes) | quotes)]
    # A sum that overflows has passed through the largest int16, which is over any limit.
    return int(steps.cumsum(dtype=np.int16).max(initial=0)), int(np.count_nonzero(steps >= 0))


def _parse(body: bytes, settings: HttpSettings) -> Any:
    deepest = settings.max_json_depth
    if len(body) > LARGE_BODY or body.count(b"[") + body.count(b"{") > deepest:
        depth, parts = json_shape(body)
        if depth > deepest:
            raise HTTPException(400, f"the body is nested more than {deepest} deep (--max-json-depth)")
        if parts > (most := max(parse_size(settings.max_body_size) // _BODY_BYTES_A_PART, _LEAST_PARTS)):
            found = f"the body has {parts} arrays, objects and fields"
            raise HTTPException(413, f"{found}, but --max-body-size allows {most}")
    try:
        return from_json(_SURROGATE.sub(lambda found: found[1] or rb"\ufffd", body), allow_inf_nan=False)
    except ValueError as error:
        raise HTTPException(400, f"the body is not valid JSON: {error}") from None


async def read_json(request: Request, settings: HttpSettings) -> Any:
    """The body, within the limits."""
    if len(body := await request.body()) > LARGE_BODY:
        return await asyncio.to_thread(_parse, body, settings)
    return _parse(body, settings)


async def read_object(request: Request, settings: HttpSettings) -> dict[str, Any]:
    is_json = bool(_JSON_TYPE.match(request.headers.get("content-type", "")))
    # A web page may send other types to any address, loopback included, without asking first.
    if not dialect_of(request.scope["path"]).labels_json and "origin" not in request.headers:
        is_json = True
    value = await read_json(request, settings) if is_json else None
    if not isinstance(value, dict):
        raise InvalidRequestError("the body must be a JSON object, sent with Content-Type: application/json")
    return value


async def check_body(request: Request, kind: type[BaseModel], value: dict[str, Any]) -> tuple[Any, list[str]]:
    """The body, and the names of the fields in it that we do not know."""
    unknown: list[str] = []
    try:
        if len(await request.body()) > LARGE_BODY:
            return await asyncio.to_thread(kind.model_validate, value, context=unknown), unknown
        return kind.model_validate(value, context=unknown), unknown
    except ValidationError as error:
        raise _named(error.errors()[0]) from None


def read_query(request: Request, kind: type[BaseModel]) -> BaseModel:
    """A parameter that is declared as a list may be repeated. Unknown ones are ignored."""
    query = request.query_params
    given = {
        name: query.getlist(name) if get_origin(field.annotation) is list else query[name]
        for name, field in kind.model_fields.items()
        if name in query
    }
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise _named(error.errors()[0]) from None


def _named(problem: ErrorDetails) -> InvalidRequestError:
    path, message = list(problem["loc"]), problem["msg"]
    if isinstance(cause := problem.get("ctx", {}).get("error"), InvalidRequestError):
        message = str(cause)
        path += [cause.param] if cause.param else []
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    return InvalidRequestError(f"{param}: {message}" if param else message, param or None)


class Body(BaseModel):
    """A JSON object with no coerced types. A null means the default. The tables below are inherited."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=())

    # Fields that cannot change the result, whatever they hold.
    harmless: ClassVar[frozenset[str]] = frozenset()
    # Features that we lack, each with the values that ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # Other servers' names for our fields, or for a key of one: `field.key`.
    synonyms: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        for base in cls.__bases__:
            if issubclass(base, Body):
                cls.harmless |= base.harmless
                cls.unsupported = {**base.unsupported, **cls.unsupported}
                cls.synonyms = {**base.synonyms, **cls.synonyms}

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        kept: dict[str, Any] = {}
        fields, renamed, refused = cls.model_fields, [], []
        for name, value in data.items():
            if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
                value = int(value)  # many languages cannot tell 40.0 from 40
            if value is None or name in cls.harmless:
                continue
            if name in fields:
                kept[name] = value
            elif name in cls.synonyms:
                renamed.append((cls.synonyms[name], value))
            elif name not in cls.unsupported:
                if info.context is not None:
                    info.context.append(name)
            elif value not in cls.unsupported[name]:
                refused.append(name)
        if refused:
            others = f", nor {', '.join(refused[1:])}" if refused[1:] else ""
            raise InvalidRequestError(f"this field is not supported{others}", refused[0])
        for place, value in renamed:
            _put_unless_given(kept, place, value)
        return kept


def _put_unless_given(fields: dict[str, Any], place: str, value: Any) -> None:
    """Put a synonym's value at `field` or `field.key`, beside that field's other keys."""
    name, _, key = place.partition(".")
    if not key:
        fields.setdefault(name, value)
    elif value != "":  # llama.cpp's clients send an empty grammar for none
        given = fields.get(name, {})
        if isinstance(given, dict) and given.get(key) is None:
            fields[name] = {**given, key: value}


def option(default: Any, help: str) -> Any:
    """A body's field, and what the OpenAPI document says of it. A default of `...` makes it required."""
    return Field(list(default) if isinstance(default, tuple) else default, description=help)


def idle_values(**features: tuple[object, ...]) -> Mapping[str, tuple[object, ...]]:
    """For `Body.unsupported`."""
    return features


def other_names(**synonyms: str) -> Mapping[str, str]:
    """For `Body.synonyms`."""
    return synonyms


def must_be(description: str) -> WrapValidator:
    """One plain error for a union, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise InvalidRequestError(f"must be {description}") from None

    return WrapValidator(validate)


# Or a list of a million wrong items would make a million errors.
FAIL_FAST = Field(fail_fast=True)
Ids = Annotated[list[int], FAIL_FAST]
IdLists = Annotated[list[Ids], FAIL_FAST]
Texts = Annotated[list[str], FAIL_FAST]
TextOrIds = Annotated[str | Ids, must_be("a string or a list of token ids")]
Objects = Annotated[list[dict[str, Any]], FAIL_FAST]
Prompts = Annotated[str | Ids | Texts | IdLists, must_be("a string, token ids, or a list of either")]
