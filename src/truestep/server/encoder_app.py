"""The ASGI application of an encoder worker."""

from dataclasses import asdict

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from truestep.declarations import parse_size
from truestep.server.errors import Failure, explain
from truestep.server.middleware import outer_middleware
from truestep.server.settings import EncoderSettings
from truestep.server.uploads import FollowClient
from truestep.vision import wire
from truestep.vision.worker import EncoderWorker, OtherIdentityError, UnknownAdapterError


def create_encoder_app(worker: EncoderWorker, settings: EncoderSettings) -> Starlette:
    async def health(request: Request) -> Response:
        alive = worker.alive
        report = {"ok": alive, "model": worker.config.model, **asdict(worker.identity)}
        return JSONResponse(report, 200 if alive else 503)

    async def identity(request: Request) -> Response:
        """What servers probe: unlike /health, it also tells them whether their key is right."""
        worker.require_alive()
        return JSONResponse(asdict(wire.Greeting(worker.identity, worker.config.max_encoder_batch)))

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(worker.registry), media_type=CONTENT_TYPE_LATEST)

    async def encode(request: Request) -> Response:
        job = wire.from_json(wire.ImageJob, request.headers.get(wire.JOB_HEADER, ""))
        return Response(await worker.encode(await request.body(), job), media_type="application/octet-stream")

    async def add_adapter(request: Request) -> Response:
        await worker.add_adapter(request.path_params["digest"], await request.body())
        return Response(status_code=204)

    def limited(max_bytes: int, flag: str) -> list[Middleware]:
        return [Middleware(Admit, worker), Middleware(FollowClient, max_bytes, settings.read_timeout, flag)]

    image = limited(worker.config.limits.max_image_bytes, "--max-image-bytes")
    adapter = limited(parse_size(settings.max_adapter_size), "--max-adapter-size")
    return Starlette(
        routes=[
            Route("/health", health),
            Route("/identity", identity),
            Route("/metrics", metrics),
            Route("/encode", encode, methods=["POST"], middleware=image),
            Route("/adapters/{digest}", add_adapter, methods=["PUT"], middleware=adapter),
        ],
        middleware=outer_middleware(settings),
        exception_handlers=dict.fromkeys((HTTPException, OtherIdentityError, UnknownAdapterError), _refuse),
    )


class Admit:
    """Refuses a request for other weights, or one too many, before its body is read."""

    def __init__(self, app: ASGIApp, worker: EncoderWorker) -> None:
        self.app = app
        self.worker = worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        wanted = wire.from_json(wire.Identity, Headers(scope=scope).get(wire.IDENTITY_HEADER, ""))
        with self.worker.admit(wanted):
            await self.app(scope, receive, send)


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case OtherIdentityError():
            return Failure(wire.OTHER_IDENTITY, str(error), "other_identity").response()
        case UnknownAdapterError():
            return Failure(wire.UNKNOWN_ADAPTER, str(error), "unknown_adapter").response()
    return explain(error).response()
