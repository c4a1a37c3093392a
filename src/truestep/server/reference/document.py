"""Writing the OpenAPI document. FastAPI's own would promise 422s that we never send, and no reply at all."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from truestep.server.errors import PLAIN_ERROR_PATHS
from truestep.server.middleware import OPEN_PATHS, REFERENCE_PATH
from truestep.server.reference.notes import ERRORS, RULES, note_on
from truestep.server.settings import HttpSettings
from truestep.version import version

Json = dict[str, Any]


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class Failure(BaseModel):
    error: Error


class PlainFailure(BaseModel):
    error: str


@dataclass(frozen=True, kw_only=True)
class Operation:
    method: str = "POST"
    path: str
    description: str
    body: type[BaseModel] | None = None
    reply: Any  # a type; `str` is plain text
    event: Any = None  # the type of each event, if it can stream
    errors: Collection[int] = ()


def reference_route(list_operations: Callable[[], Sequence[Operation]], settings: HttpSettings) -> Route:
    """The document is written when it is first asked for: most servers never are."""
    write = cache(lambda: to_json(document(list_operations(), secured=settings.api_key is not None)))

    async def reference(request: Request) -> Response:
        return Response(await asyncio.to_thread(write), media_type="application/json")

    return Route(REFERENCE_PATH, reference)


def document(operations: Sequence[Operation], secured: bool) -> Json:
    kinds = [Failure, PlainFailure, *(x for op in operations for x in (op.body, op.reply, op.event) if x)]
    found, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in dict.fromkeys(kinds)],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Schemas,
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    paths: Json = {}
    for operation in operations:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _describe(
            operation, schemas, secured
        )
    return {
        "openapi": "3.1.0",
        "info": {"title": "truestep", "version": version(), "description": RULES},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(operation: Operation, schemas: dict[Any, Json], secured: bool) -> Json:
    def content(kind: Any) -> Json:
        return {"text/plain" if kind is str else "application/json": {"schema": schemas[kind]}}

    guarded = secured and operation.path not in OPEN_PATHS
    responses: Json = {"200": {"description": "The reply.", "content": content(operation.reply)}}
    if operation.event:
        responses["200"]["content"]["text/event-stream"] = {"schema": schemas[operation.event]}
    failure = PlainFailure if operation.path in PLAIN_ERROR_PATHS else Failure
    for status in sorted({*operation.errors, *[401] * guarded}):
        kind = operation.reply if operation.path == "/health" else failure
        responses[str(status)] = {"description": ERRORS[status], "content": content(kind)}
    described: Json = {"description": operation.description, "responses": responses}
    if operation.body:
        described["requestBody"] = {"required": True, "content": content(operation.body)}
    if operation.path.endswith("}"):
        name = operation.path.rpartition("{")[2].removesuffix("}")
        described["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        ]
    return described | {"security": [{"key": []}] * guarded}


class _Schemas(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        """Add what a `Body` accepts before pydantic sees it: nulls, and fields that ask for nothing."""
        described, kind = super().model_schema(schema), schema["cls"]
        fields = described["properties"]
        if not hasattr(kind, "harmless"):
            for field in fields.values():
                field.pop("default", None)  # in a reply it only says that the field may be absent
            return described
        for name, field in fields.items():
            shared: Json = {"description": note_on(kind.__name__, name)}
            if isinstance(default := field.pop("default", None), str | int | float):
                shared["default"] = default
            if name not in described.get("required", ()):
                field = self.get_union_of_schemas([field, {"type": "null"}])
            fields[name] = field | {key: value for key, value in shared.items() if value is not None}
        for name in sorted(kind.harmless):
            fields[name] = {"description": "Accepted, and without effect", "x-idle": True}
        for name, values in kind.unsupported.items():
            if name not in fields:
                description = "Not supported: refused unless they ask for nothing"
                fields[name] = {"description": description, "enum": [*values, None], "x-idle": True}
        return described | {"additionalProperties": {"type": "null"}}
