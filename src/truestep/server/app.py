"""The ASGI application, which is the routes inside the middleware, and the server that runs it."""

import socket
from contextlib import closing

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, Router
from starlette.types import Receive, Scope, Send

from truestep.declarations import parse_size
from truestep.engine.served import ServedModel
from truestep.server import management
from truestep.server.bodies import read_body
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
from truestep.server.page import page_routes
from truestep.server.reference import Operation, reference_route
from truestep.server.replies import JsonReply
from truestep.server.settings import ServerSettings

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
    management,
)


def server_operations() -> list[Operation]:
    return [operation for module in MODULES for operation in module.routes]


class Application(Router):
    def __init__(self, engine: ServedModel, settings: ServerSettings) -> None:
        routes: list[BaseRoute] = [
            Route(operation.path, Endpoint(operation), methods=[operation.method])
            for operation in server_operations()
        ]
        routes += [*page_routes(), reference_route(server_operations, settings)]
        super().__init__(routes, middleware=standard_middleware(settings))
        _ = engine.tokenizer.fingerprint  # hashed now, not on the event loop
        self.engine = engine
        self.settings = settings
        self.threads = PromptThreads(engine.config.limits.max_waiting_calls)
        self.conversations = Conversations(parse_size(settings.response_store_size))
        self.warned: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self
        await super().__call__(scope, receive, send)

    async def not_found(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise wrong_path(scope["path"], [operation.path for operation in server_operations()])


class Endpoint:
    """Runs one route. The engine calls that it starts end with it, however it ends."""

    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, operation = Request(scope, receive), self._operation
        with closing(RequestContext(scope, len(await request.body()))) as context:
            if operation.guard:
                operation.guard(context)
            arguments = {"context": context, **request.path_params}
            if operation.body:
                arguments["body"], unknown = await read_body(request, operation.body, context.settings)
                context.ignore(unknown)
            reply = await operation.handle(**arguments)
            await (reply if isinstance(reply, Response) else JsonReply(reply))(scope, receive, send)


class Server(DrainingServer):
    def __init__(self, engine: ServedModel, settings: ServerSettings, listener: socket.socket) -> None:
        super().__init__(Application(engine, settings), engine.close, settings, listener)
        self.engine = engine
