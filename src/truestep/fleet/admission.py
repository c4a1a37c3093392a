"""The gateway's side of joining."""

import time

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from truestep.addresses import base_url, host_of, is_local, is_wildcard
from truestep.errors import ConfigError, InvalidRequestError
from truestep.fleet.bodies import json_body
from truestep.fleet.joining import LONGEST_INTERVAL, Heartbeat, Welcome
from truestep.fleet.registry import Member, Registry
from truestep.fleet.settings import GatewaySettings

# A member is dropped once it has missed about this many.
HEARTBEATS_PER_TIMEOUT = 5
# Within this many, every member has found a gateway that has restarted.
HEARTBEATS_TO_GATHER = 1.25


class Admission:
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
        self._registry.join(url, member, self._settings.key_for_backends)
        backend = self._registry.backends.get(url)
        welcome = Welcome(
            interval=self._interval,
            encoders=[x for x in self._registry.encoders if not (remote and is_local(host_of(x)))],
            complete=now - self._opened > timeout,
            problem=backend.problem if backend and backend.state == "down" else None,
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
            heartbeat = Heartbeat.model_validate(await json_body(request))
            return heartbeat, base_url(heartbeat.url, "url")
        except ValidationError as error:
            problem = error.errors()[0]
            raise InvalidRequestError(
                f"{problem['loc'][0]}: {problem['msg']}", str(problem["loc"][0])
            ) from None
        except ConfigError as error:
            raise InvalidRequestError(str(error), "url") from None
