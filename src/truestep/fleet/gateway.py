"""The gateway: its server, its routes, and its side of joining."""

import socket
import time
from collections.abc import Sequence

from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import Receive, Scope, Send

from truestep.declarations import parse_size
from truestep.errors import ConfigError, InvalidRequestError, UnknownModelError
from truestep.fleet import reports
from truestep.fleet.failover import SENDER_HEADER, Fleet, open_fleet
from truestep.fleet.joining import JOIN_PATH, LEAVE_PATH, LONGEST_INTERVAL, Heartbeat, Welcome
from truestep.fleet.journal import Journal
from truestep.fleet.registry import Member, Registry
from truestep.fleet.relay import Relay, json_body, whole_response
from truestep.fleet.requests import ROUTES
from truestep.fleet.settings import FleetConfig, GatewaySettings
from truestep.fleet.updates import UPDATE_PATHS, Updates, sending_updates
from truestep.net.addresses import base_url, host_of, is_local, is_wildcard
from truestep.net.ledger import FROM_STREAM, SWITCHES
from truestep.net.replies import Json
from truestep.server.catalog import ollama_tags, ollama_version
from truestep.server.draining import DrainingServer
from truestep.server.errors import error_reply, wrong_path
from truestep.server.middleware import POLLED_PATHS, has_key, refuse_other_pages, standard_middleware
from truestep.server.page import page_routes
from truestep.server.uploads import body_pieces

# A member is dropped once it has missed about this many heartbeats.
HEARTBEATS_PER_TIMEOUT = 5
# Within this many heartbeats, every member has found a gateway that has restarted.
HEARTBEATS_TO_GATHER = 1.25


class GatewayServer(DrainingServer):
    fleet: Fleet

    def __init__(
        self,
        config: FleetConfig,
        settings: GatewaySettings,
        listener: socket.socket,
        more_routes: Sequence[BaseRoute] = (),
    ) -> None:
        super().__init__(Starlette(), self._end_requests, settings, listener)
        self._fleet_config = config
        self._gateway_settings = settings
        self._more_routes = more_routes

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        # The fleet belongs to the event loop, so the real application can be made only once that runs.
        with Journal(self._gateway_settings.state_dir) as journal:
            async with (
                open_fleet(self._fleet_config, journal) as self.fleet,
                sending_updates(self.fleet, journal) as updates,
            ):
                self.config.app = create_gateway_app(
                    self.fleet, updates, self._gateway_settings, self._more_routes
                )
                await super().serve(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.fleet.registry.keep_members()
        await super().shutdown(sockets)

    def _end_requests(self) -> None:
        self._loop.call_soon_threadsafe(self.fleet.stop, "the gateway has stopped")


def create_gateway_app(
    fleet: Fleet, updates: Updates, settings: GatewaySettings, more_routes: Sequence[BaseRoute] = ()
) -> Starlette:
    joining = JoinRoutes(fleet.registry, settings)

    async def health(request: Request) -> Response:
        if request.headers.get(SENDER_HEADER) == fleet.http.headers[SENDER_HEADER]:
            raise HTTPException(508, "it is this gateway itself")
        trusted = settings.api_key is None or has_key(request.scope, settings.api_key)
        report = reports.health(fleet.registry, detailed=trusted)
        return JSONResponse(report, 200 if report["ok"] else 503)

    async def metrics(request: Request) -> Response:
        return Response(
            await reports.metrics(fleet, settings.key_for_replicas), media_type=CONTENT_TYPE_LATEST
        )

    def models() -> list[Json]:
        return reports.listed_models(fleet.registry.catalog)

    async def list_models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": models()})

    async def get_model(request: Request) -> Response:
        name = request.path_params["model"]
        for entry in models():
            if entry["id"] == name:
                return JSONResponse(entry)
        raise UnknownModelError(f"the model {name[:200]!r} is not served here: see /v1/models", "model")

    async def list_for_ollama(request: Request) -> Response:
        return JSONResponse(ollama_tags(models()))

    async def list_loaded(request: Request) -> Response:
        return JSONResponse(ollama_tags(entry for entry in models() if entry["loaded"]))

    async def version_for_ollama(request: Request) -> Response:
        return JSONResponse(ollama_version())

    async def update(request: Request) -> Response:
        path, query = request.scope["path"], request.query_params
        if path == FROM_STREAM or path in SWITCHES:
            refuse_other_pages(request.scope, settings)
        if path == FROM_STREAM:
            weights = body_pieces(
                request, parse_size(settings.max_stream_size), settings.read_timeout, "--max-stream-size"
            )
            return whole_response(
                await updates.apply_stream(weights, query.get("model"), query.multi_items())
            )
        body = await json_body(request, settings)
        return whole_response(await updates.apply(path, body, query.get("model"), query.multi_items()))

    async def not_found(scope: Scope, receive: Receive, send: Send) -> None:
        raise wrong_path(scope["path"], [route.path for route in routes])

    relay = Relay(fleet, settings)
    routes = [
        *(Route(path, relay, methods=[route.method]) for path, route in ROUTES.items()),
        *(Route(path, update, methods=["POST"]) for path in UPDATE_PATHS),
        Route("/health", health),
        Route("/metrics", metrics),
        Route("/v1/models", list_models),
        Route("/v1/models/{model:path}", get_model),
        Route("/v1/responses/{response_id}", relay.stored_response, methods=["GET", "DELETE"]),
        Route("/api/tags", list_for_ollama),
        Route("/api/ps", list_loaded),
        Route("/api/version", version_for_ollama),
        Route(JOIN_PATH, joining.join, methods=["POST"]),
        Route(LEAVE_PATH, joining.leave, methods=["POST"]),
    ]
    app = Starlette(
        routes=[*routes, *page_routes(), *more_routes],
        middleware=standard_middleware(settings, POLLED_PATHS | {JOIN_PATH}),
        exception_handlers={HTTPException: _refuse},
    )
    app.router.default = not_found
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    return error_reply(error, request.scope["path"])


class JoinRoutes:
    def __init__(self, registry: Registry, settings: GatewaySettings) -> None:
        self._registry = registry
        self._settings = settings
        self._opened = time.monotonic()
        self._interval = min(settings.member_timeout / HEARTBEATS_PER_TIMEOUT, LONGEST_INTERVAL)
        if settings.accepts_joins:
            registry.expect_members(HEARTBEATS_TO_GATHER * self._interval)

    async def join(self, request: Request) -> Response:
        heartbeat, url = await self._read(request)
        remote = not is_local(request.client.host) if request.client else True
        if is_wildcard(host_of(url)) or (remote and is_local(host_of(url))):
            raise InvalidRequestError(f"the gateway cannot reach you at {url}: set --advertise-url", "url")
        now, timeout = time.monotonic(), self._settings.member_timeout
        member = Member(heartbeat.role, heartbeat.instance, heartbeat.model, now + timeout)
        self._registry.join(url, member, self._settings.key_for_replicas)
        replica = self._registry.peers.get(url)
        welcome = Welcome(
            interval=self._interval,
            encoders=[x for x in self._registry.encoders if not (remote and is_local(host_of(x)))],
            complete=now - self._opened > timeout,
            problem=replica.problem if replica and replica.state == "down" else None,
        )
        return JSONResponse(welcome.model_dump())

    async def leave(self, request: Request) -> Response:
        heartbeat, url = await self._read(request)
        member = self._registry.members.get(url)
        if member and member.instance == heartbeat.instance:  # not its successor's
            self._registry.leave(url, "it is stopping")
        return JSONResponse({})

    async def _read(self, request: Request) -> tuple[Heartbeat, str]:
        if not self._settings.accepts_joins:
            raise HTTPException(403, "a gateway beyond loopback accepts joins only if it has an --api-key")
        try:
            heartbeat = Heartbeat.model_validate(await json_body(request, self._settings))
            return heartbeat, base_url(heartbeat.url, "url")
        except ValidationError as error:
            problem = error.errors()[0]
            raise InvalidRequestError(
                f"{problem['loc'][0]}: {problem['msg']}", str(problem["loc"][0])
            ) from None
        except ConfigError as error:
            raise InvalidRequestError(str(error), "url") from None
