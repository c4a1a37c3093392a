"""The ASGI application: the routes, inside the middleware."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from truestep.engine.served import ServedModel
from truestep.server.errors import error_reply
from truestep.server.middleware import standard_middleware
from truestep.server.page import page_routes
from truestep.server.reference.document import Operation, reference_route
from truestep.server.routes import (
    chat,
    completions,
    embeddings,
    scoring,
    sglang,
    status,
    token_generate,
    tokens,
    updates,
    views,
)
from truestep.server.settings import ServerSettings
from truestep.server.threads import PromptThreads

FAMILIES = (completions, chat, embeddings, scoring, views, token_generate, sglang, tokens, status, updates)


def create_app(engine: ServedModel, settings: ServerSettings) -> FastAPI:
    app = FastAPI(
        title="truestep",
        openapi_url=None,  # its own /docs page loads scripts from other hosts
        middleware=standard_middleware(settings),
        # FastAPI answers these two itself, in its own format, unless told otherwise.
        exception_handlers={HTTPException: _refuse, RequestValidationError: _refuse},
    )
    _ = engine.tokenizer.fingerprint  # hashed now, not on the event loop
    app.state.engine = engine
    app.state.settings = settings
    app.state.threads = PromptThreads(engine.config.limits.max_waiting_calls)
    for family in FAMILIES:
        app.include_router(family.router)
    app.router.routes += [*page_routes(), reference_route(server_operations, settings)]
    return app


def server_operations() -> list[Operation]:
    from truestep.server.reference.operations import operations_of  # its many classes would slow start-up

    return operations_of(family.router for family in FAMILIES)


async def _refuse(request: Request, error: Exception) -> Response:
    return error_reply(error, request.scope["path"])
