"""Reading JSON bodies strictly: a field is honoured, known to be harmless, or refused by name."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from inspect import signature
from typing import Annotated, Any, ClassVar

import numpy as np
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import from_json
from starlette.exceptions import HTTPException

from truestep.declarations import parse_size
from truestep.errors import InvalidRequestError
from truestep.server.settings import HttpSettings

# Work that grows with a body of more bytes than this is kept off the event loop.
LARGE_BODY = 128 << 10
# An array, object or field may take two bytes to send, and a hundred to hold.
_BODY_BYTES_A_PART, _LEAST_PARTS = 32, 1 << 20

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}:"'))


def json_shape(body: bytes) -> tuple[int, int]:
    """How deep it goes, and how many arrays, objects and fields it has, without building any of them."""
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
        # Unlike the standard parser, this one refuses NaN and lone surrogates.
        return from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise HTTPException(400, f"the body is not valid JSON: {error}") from None


def _validate(kind: type[BaseModel], body: bytes, settings: HttpSettings) -> BaseModel:
    try:
        return kind.model_validate(_parse(body, settings))
    except ValidationError as error:
        problem = error.errors()[0]
        raise RequestValidationError([{**problem, "loc": ("body", *problem["loc"])}]) from None


class _JsonRequest(Request):
    validated: BaseModel | None = None  # FastAPI passes it on as it is

    async def json(self) -> Any:
        return self.validated or _parse(await self.body(), self.app.state.settings)


class JsonRoute(APIRoute):
    """A route whose body goes through the limits and the strict parser."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, takes = super().get_route_handler(), signature(self.endpoint).parameters.get("body")

        async def handle_strictly(request: Request) -> Response:
            request = _JsonRequest(request.scope, request.receive)
            if takes and len(body := await request.body()) > LARGE_BODY:
                settings = request.app.state.settings
                request.validated = await asyncio.to_thread(_validate, takes.annotation, body, settings)
            return await handle(request)

        return handle_strictly


class Body(BaseModel):
    """A JSON object with no coerced types and no unknown fields. A null means the default."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    # Fields that cannot change the result, whatever they hold.
    harmless: ClassVar[frozenset[str]] = frozenset()
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kept = {}
        for name, value in data.items():
            if value is None or name in cls.harmless or value in cls.unsupported.get(name, ()):
                continue
            if name not in cls.model_fields:
                reason = "not supported" if name in cls.unsupported else "unknown, or not supported"
                raise InvalidRequestError(f"this field is {reason}", name)
            kept[name] = value
        return kept


def idle_values(**features: tuple[object, ...]) -> Mapping[str, tuple[object, ...]]:
    """For `Body.unsupported`: features that we lack, each with the values that ask for nothing."""
    return features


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
