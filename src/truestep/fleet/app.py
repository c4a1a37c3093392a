"""The gateway's ASGI application."""

from collections.abc import Sequence
from contextlib import aclosing

from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import Receive, Scope, Send

from truestep.errors import UnknownModelError
from truestep.fleet import reports
from truestep.fleet.admission import Admission
from truestep.fleet.attempt import Reply
from truestep.fleet.bodies import json_body
from truestep.fleet.cards import Json
from truestep.fleet.failover import SENDER_HEADER, Answer, Fleet
from truestep.fleet.job import MODEL_PATHS, TOKENIZER_PATHS, Job
from truestep.fleet.joining import JOIN_PATH, LEAVE_PATH
from truestep.fleet.settings import GatewaySettings
from truestep.fleet.updates import UPDATE_PATHS, Updates
from truestep.server.errors import error_reply, explain
from truestep.server.middleware import POLLED_PATHS, has_key, standard_middleware
from truestep.server.page import page_routes

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-store")]


def create_gateway_app(
    fleet: Fleet, settings: GatewaySettings, more_routes: Sequence[BaseRoute] = ()
) -> Starlette:
    admission, updates = Admission(fleet.registry, settings), Updates(fleet)

    async def health(request: Request) -> Response:
        if request.headers.get(SENDER_HEADER) == fleet.http.headers[SENDER_HEADER]:
            raise HTTPException(508, "it is this gateway itself")
        trusted = settings.api_key is None or has_key(request.scope, settings.api_key)
        report = reports.health(fleet.registry, detailed=trusted)
        return JSONResponse(report, 200 if report["ok"] else 503)

    async def metrics(request: Request) -> Response:
        return Response(
            await reports.metrics(fleet, settings.key_for_backends), media_type=CONTENT_TYPE_LATEST
        )

    async def list_models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": reports.model_cards(fleet.registry.catalog)})

    async def get_model(request: Request) -> Response:
        name = request.path_params["model"]
        for card in reports.model_cards(fleet.registry.catalog):
            if card["id"] == name:
                return JSONResponse(card)
        raise UnknownModelError(f"the model {name[:200]!r} is not served here: see /v1/models", "model")

    async def update(request: Request) -> Response:
        model = request.query_params.get("model")
        return _response(await updates.apply(request.scope["path"], await json_body(request), model))

    relay = Relay(fleet)
    return Starlette(
        routes=[
            *(
                Route(path, relay, methods=["GET" if path == "/tokenizer_info" else "POST"])
                for path in (*MODEL_PATHS, *TOKENIZER_PATHS)
            ),
            *(Route(path, update, methods=["POST"]) for path in UPDATE_PATHS),
            Route("/health", health),
            Route("/metrics", metrics),
            Route("/v1/models", list_models),
            Route("/v1/models/{model:path}", get_model),
            Route(JOIN_PATH, admission.join, methods=["POST"]),
            Route(LEAVE_PATH, admission.leave, methods=["POST"]),
            *page_routes(),
            *more_routes,
        ],
        middleware=standard_middleware(settings, POLLED_PATHS | {JOIN_PATH}),
        exception_handlers={HTTPException: _refuse},
    )


class Relay:
    """Passes a request on. Nothing is sent before a backend has answered, so a failure has its own status."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        headers = {"x-request-id": scope["request_id"]}
        job = Job(scope["path"], await json_body(request), request.query_params.get("model"), headers)
        async with aclosing(self._fleet.answer(job)) as answer:
            first = await anext(answer)
            if isinstance(first, Reply):
                await anext(answer, None)
                await _response(first)(scope, receive, send)
                return
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await send({"type": "http.response.body", "body": _events(first), "more_body": True})
            ending = await _send_rest(answer, send)
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})


async def _send_rest(answer: Answer, send: Send) -> bytes:
    """Returns an error event if the stream fails: clients take one that just ends for a finished one."""
    try:
        async for chunks in answer:
            assert isinstance(chunks, list)
            await send({"type": "http.response.body", "body": _events(chunks), "more_body": True})
    except Exception as error:
        return _events([dict(explain(error).body())])
    return b""


def _events(chunks: list[Json]) -> bytes:
    return b"".join([b"data: %s\n\n" % to_json(chunk) for chunk in chunks])


def _response(reply: Reply) -> Response:
    # A backend's page must not run as one of ours.
    kind = "application/json" if reply.content_type == "application/json" else "text/plain"
    return Response(reply.body, reply.status, {"Cache-Control": "no-store"}, kind)


async def _refuse(request: Request, error: Exception) -> Response:
    return error_reply(error, request.scope["path"])
