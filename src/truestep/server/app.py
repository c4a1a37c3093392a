"""The ASGI application, which is the routes inside the middleware, and the server that runs it."""

import socket
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, Router
from starlette.types import Receive, Scope, Send

from truestep.declarations import parse_size
from truestep.engine.lending import Lender
from truestep.server import management, status, training
from truestep.server.bodies import check_body, read_object, read_query
from truestep.server.context import PromptThreads, RequestContext
from truestep.server.conversations import Conversations
from truestep.server.dialects import (
    anthropic,
    completions,
    embeddings,
    ollama,
    openai,
    rerank,
    responses,
    scoring,
    trainers,
)
from truestep.server.draining import DrainingServer
from truestep.server.errors import wrong_path
from truestep.server.middleware import standard_middleware
from truestep.server.ordering import Ordering
from truestep.server.page import page_routes
from truestep.server.reference import Operation, reference_route
from truestep.server.replies import JsonReply
from truestep.server.settings import ServerSettings
from truestep.server.stalls import send_unless_stalled
from truestep.server.uploads import STREAMED_PATHS

MODULES = (
    completions,
    openai,
    responses,
    anthropic,
    ollama,
    embeddings,
    rerank,
    scoring,
    trainers,
    status,
    management,
    training,
)


def server_operations() -> list[Operation]:
    return [operation for module in MODULES for operation in module.routes]


class Application(Router):
    def __init__(self, lender: Lender, settings: ServerSettings) -> None:
        routes: list[BaseRoute] = [
            Route(operation.path, Endpoint(operation), methods=[operation.method])
            for operation in server_operations()
        ]
        routes += [*page_routes(), reference_route(server_operations, settings)]
        super().__init__(routes, middleware=standard_middleware(settings))
        self.lender = lender
        self.settings = settings
        self.threads = PromptThreads(lender.max_waiting)
        self.conversations = Conversations(parse_size(settings.response_store_size))
        self.ordering = Ordering(lender, settings)
        self.warned: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self
        await super().__call__(scope, receive, send)

    async def not_found(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise wrong_path(scope["path"], [operation.path for operation in server_operations()])


class Endpoint:
    """Runs one route. Its loan of a model, and the calls that it starts, end with it however it ends."""

    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, operation = Request(scope, receive), self._operation
        size = 0 if operation.path in STREAMED_PATHS else len(await request.body())
        with closing(RequestContext(scope, size)) as context:
            if operation.guard:
                operation.guard(context)
            context.ordering.read(request.headers)
            arguments = {"context": context, **request.path_params}
            if operation.path in STREAMED_PATHS:
                arguments["request"] = request
            if operation.query:
                arguments["query"] = read_query(request, operation.query)
            fields: dict[str, Any] = {}
            if operation.body:
                fields = await read_object(request, context.settings)
                arguments["body"], unknown = await check_body(request, operation.body, fields)
                context.ignore([name for name in unknown if context.lender.alone or name != "model"])
            handle = partial(operation.handle, **arguments)
            if operation.borrows:
                await context.borrow(context.choose(self._model_named(request, fields), operation.task))
                body = arguments.get("body")
                reply = await context.ordering.in_order(
                    request.headers, context.path, context.model, body, handle
                )
            else:
                reply = await handle()
            response = reply if isinstance(reply, Response) else JsonReply(reply)
            if context.loan and not context.model.kept:
                patience = context.settings.read_timeout
                await send_unless_stalled(response, context.model, patience, scope, receive, send)
            else:
                await response(scope, receive, send)

    def _model_named(self, request: Request, fields: Mapping[str, Any]) -> str | None:
        names = [*map(fields.get, self._operation.named_by), request.query_params.get("model")]
        return next((str(name) for name in names if name), None)


class Server(DrainingServer):
    def __init__(self, lender: Lender, settings: ServerSettings, listener: socket.socket) -> None:
        super().__init__(Application(lender, settings), lender.close, settings, listener)
