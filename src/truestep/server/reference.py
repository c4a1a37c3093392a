"""Declaring routes, and writing their OpenAPI document.

A route is an async function. Its docstring, the type of its `body` and its return type are all that the
document knows of it, so the two cannot drift apart. Its job and a request to copy come from `examples.py`.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from functools import cache, reduce
from inspect import getdoc
from operator import or_
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from truestep.config import Task
from truestep.server.errors import STATUSES, dialect_of
from truestep.server.examples import JOBS
from truestep.server.middleware import OPEN_PATHS, REFERENCE_PATH
from truestep.server.settings import HttpSettings
from truestep.server.uploads import STREAMED_PATHS
from truestep.version import version

Json = dict[str, Any]
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

# The error statuses of a route that reads a body, and of one that also runs the model.
READS = (400, 404, 413)
COMPUTES = (*READS, 429, 500, 503)

_RULES = """\
A body is JSON, sent with `Content-Type: application/json`. Types are not coerced, and a `null` field means \
its default. A field that cannot be honoured is a 400 that names it. One that is unknown is ignored, and \
named in the header `truestep-ignored-fields`.

If the server has a key, send it as `Authorization: Bearer KEY` or `x-api-key: KEY`. Every reply has an \
`x-request-id` header: the request's own, if it sent one. When a client disconnects, its work stops.

A stream is server-sent events, or on Ollama's routes lines of JSON. A failure after its start is an event \
with `error`.

Log-probabilities are the model's own, before penalties, bias and filters, with a floor of -9999."""


@dataclass(frozen=True, kw_only=True)
class Operation:
    method: str = "POST"
    path: str
    description: str
    body: type[BaseModel] | None = None
    query: type[BaseModel] | None = None
    reply: Any  # a type; `str` is plain text
    event: Any = None  # the type of each event, if it can stream
    errors: Collection[int] = ()
    handle: Any = None  # takes `context`, `body`, `query` and the path's parameters, by name
    guard: Any = None  # takes the context, and may refuse before the body is parsed
    borrows: bool = True  # whether a model is loaded for it, and is `context.engine` until the reply ends
    task: Task | None = None  # what that model must do; None takes any, and by default the one that generates
    named_by: Sequence[str] = ("model",)  # the fields that may name it, in order; else the query's `model`


class Routes(list[Operation]):
    """A module's routes. The options of its decorators are fields of `Operation`."""

    def post(self, path: str, **options: Any) -> Callable[[Handler], Handler]:
        return self.route("POST", path, **options)

    def get(self, path: str, **options: Any) -> Callable[[Handler], Handler]:
        return self.route("GET", path, **options)

    def route(self, method: str, path: str, **options: Any) -> Callable[[Handler], Handler]:
        def add(handle: Handler) -> Handler:
            types = handle.__annotations__
            found = {
                "body": types.get("body"),
                "query": types.get("query"),
                **_reply_and_event(types["return"]),
            }
            description = getdoc(handle) or ""
            self.append(
                Operation(method=method, path=path, description=description, handle=handle, **found | options)
            )
            return handle

        return add


def _reply_and_event(returned: Any) -> Json:
    """Split a return type such as `Reply | Stream[Event]`."""
    members = get_args(returned) if get_origin(returned) in (Union, UnionType) else (returned,)
    if issubclass(get_origin(members[-1]) or object, Response):
        return {"reply": reduce(or_, members[:-1]), "event": get_args(members[-1])[0]}
    return {"reply": returned}


def reference_route(list_operations: Callable[[], Sequence[Operation]], settings: HttpSettings) -> Route:
    """The document is written when it is first asked for: most servers never are."""
    write = cache(lambda: to_json(_document(list_operations(), secured=settings.api_key is not None)))

    async def reference(request: Request) -> Response:
        return Response(await asyncio.to_thread(write), media_type="application/json")

    return Route(REFERENCE_PATH, reference)


def _document(operations: Sequence[Operation], secured: bool) -> Json:
    kinds = [x for op in operations for x in (op.body, op.reply, op.event, dialect_of(op.path).error) if x]
    found, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in dict.fromkeys(kinds)],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Schemas,
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    by_route = {f"{op.method} {op.path.replace(':path}', '}')}": op for op in operations}
    paths: Json = {}
    for job, examples in JOBS.items():
        for route, example in examples.items():
            if route in by_route:
                method, path = route.split()
                described = _describe(by_route.pop(route), schemas, secured)
                paths.setdefault(path, {})[method.lower()] = described | {
                    "tags": [job],
                    "x-example": asdict(example),
                }
    if by_route:
        raise LookupError(f"these routes have no example in examples.py: {', '.join(by_route)}")
    return {
        "openapi": "3.1.0",
        "info": {"title": "truestep", "version": version(), "description": _RULES},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(operation: Operation, schemas: dict[Any, Json], secured: bool) -> Json:
    def content(kind: Any) -> Json:
        return {"text/plain" if kind is str else "application/json": {"schema": schemas[kind]}}

    dialect, guarded = dialect_of(operation.path), secured and operation.path not in OPEN_PATHS
    responses: Json = {"200": {"description": "The reply.", "content": content(operation.reply)}}
    if operation.event:
        events = {"anyOf": [schemas[operation.event], schemas[dialect.error]]}
        responses["200"]["content"][dialect.stream_type] = {"schema": events}
    for status in sorted({*operation.errors, 401} if guarded else operation.errors):
        kind = operation.reply if operation.path == "/health" else dialect.error
        responses[str(status)] = {"description": STATUSES[status], "content": content(kind)}
    described: Json = {"description": operation.description, "responses": responses}
    if operation.body:
        described["requestBody"] = {"required": True, "content": content(operation.body)}
    elif operation.path in STREAMED_PATHS:
        binary = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
        described["requestBody"] = {"required": True, "content": binary}
    described["parameters"] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)", operation.path)
    ]
    if operation.query:
        fields = operation.query.model_json_schema(schema_generator=_Schemas)["properties"]
        described["parameters"] += [
            {"name": name, "in": "query", "description": field.pop("description"), "schema": field}
            for name, field in fields.items()
        ]
    return described | {"security": [{"key": []}] if guarded else []}


class _Schemas(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        """Add what a `Body` accepts before pydantic sees it: nulls, and fields that ask for nothing."""
        described, kind = super().model_schema(schema), schema["cls"]
        if not hasattr(kind, "harmless"):
            return described
        fields = described["properties"]
        for name, field in fields.items():
            shared = {key: field.pop(key, None) for key in ("description", "default")}
            if name not in described.get("required", ()):
                field = self.get_union_of_schemas([field, {"type": "null"}])
            fields[name] = field | {key: x for key, x in shared.items() if isinstance(x, str | int | float)}
        for name in sorted(kind.harmless):
            fields[name] = {"description": "Accepted, and without effect", "x-idle": True}
        for name in kind.synonyms:
            fields.setdefault(name, {"description": "Other names for the fields above", "x-idle": True})
        for name, values in kind.unsupported.items():
            description = "Not supported: refused unless they ask for nothing"
            fields.setdefault(name, {"description": description, "enum": [*values, None], "x-idle": True})
        return described | {"additionalProperties": True}
