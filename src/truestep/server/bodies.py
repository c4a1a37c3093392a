"""Reading JSON bodies strictly: a field is honoured, known to be harmless, or refused by name."""

from collections.abc import Callable, Coroutine, Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from fastapi import Request, Response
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

from truestep.errors import InvalidRequestError

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def json_depth(body: bytes) -> int:
    """How deep the brackets outside strings go, found without building any object."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00"), _NOT_STRUCTURE)
    steps = np.frombuffer(marks, np.int8)
    in_string = np.logical_xor.accumulate(steps == 0)
    # A sum that overflows has passed through the largest int16, which is over any limit.
    return int(steps[~in_string].cumsum(dtype=np.int16).max(initial=0))


class _JsonRequest(Request):
    async def json(self) -> Any:
        body = await self.body()
        limit = self.app.state.settings.max_json_depth
        if body.count(b"[") + body.count(b"{") > limit and json_depth(body) > limit:
            raise HTTPException(400, f"the body is nested more than {limit} deep (--max-json-depth)")
        try:
            # Unlike the standard parser, this one refuses NaN and lone surrogates.
            return from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise HTTPException(400, f"the body is not valid JSON: {error}") from None


class JsonRoute(APIRoute):
    """A route whose body goes through the depth limit and the strict parser."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_strictly(request: Request) -> Response:
            return await handle(_JsonRequest(request.scope, request.receive))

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
