"""What happens to every request, as plain ASGI: Starlette's `BaseHTTPMiddleware` hides disconnects."""

import asyncio
import hashlib
import hmac
import logging
import re
import time
import uuid
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from truestep.declarations import parse_size
from truestep.server.errors import error_reply
from truestep.server.page import PAGE_PATHS
from truestep.server.settings import HttpSettings

log = logging.getLogger(__name__)

REFERENCE_PATH = "/openapi.json"
OPEN_PATHS = PAGE_PATHS | {"/health", REFERENCE_PATH}
# Machines ask for these every few seconds, so only their failures are logged.
POLLED_PATHS = frozenset({"/health", "/metrics", "/v1/models", "/identity"})
# nginx's status for a client that left before its reply began.
CLIENT_LEFT = 499


def standard_middleware(settings: HttpSettings, polled: frozenset[str] = POLLED_PATHS) -> list[Middleware]:
    """The layers around the routes of a server or a gateway, outermost first."""
    return [
        *([Middleware(AccessLog, polled)] if settings.access_log else []),
        Middleware(Envelope),
        *([] if settings.api_key is None else [Middleware(RequireKey, settings.api_key)]),
        Middleware(FollowClient, parse_size(settings.max_body_size)),
    ]


class AccessLog:
    """Logs one line as each request ends. Its body, query and key stay out of it."""

    def __init__(self, app: ASGIApp, polled: frozenset[str] = POLLED_PATHS) -> None:
        self.app = app
        self.polled = polled

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        head: Message = {"status": CLIENT_LEFT, "headers": []}
        size, whole = 0, False

        async def send_and_note(message: Message) -> None:
            nonlocal head, size, whole
            if message["type"] == "http.response.start":
                head = message
            else:
                size += len(message.get("body", b""))
                whole = not message.get("more_body", False)
            await send(message)

        try:
            await self.app(scope, receive, send_and_note)
        finally:
            if head["status"] >= 400 or scope["path"] not in self.polled:
                log.info(
                    "%s %s %s %d %.3fs %dB id=%s%s",
                    (scope.get("client") or "-")[0],
                    scope["method"],
                    quote(scope["path"][:200], errors="replace"),  # so that it cannot forge a line
                    head["status"],
                    time.perf_counter() - started,
                    size,
                    Headers(raw=head["headers"]).get("x-request-id", "-"),
                    "" if whole else " unfinished",
                )


class Envelope:
    """Gives each reply an `x-request-id`, and turns whatever was raised into an error reply."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if re.fullmatch(r"[!-~]{1,128}", given) else uuid.uuid4().hex
        scope["request_id"] = request_id
        started = False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        except Exception as error:
            if started:
                raise  # breaks the connection, so that half a reply cannot pass for a whole one
            await error_reply(error, scope["path"])(scope, receive, send_with_id)


class RequireKey:
    """Refuses a request without the key, before its body is read."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self.app = app
        self.key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in OPEN_PATHS and not has_key(scope, self.key):
            message = "send the server's API key as `Authorization: Bearer KEY`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        await self.app(scope, receive, send)


def has_key(scope: Scope, key: str) -> bool:
    scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
    # Digests have one length, so the comparison's time does not give away the key's.
    theirs, ours = (hashlib.sha256(x).digest() for x in (given.strip().encode("latin-1"), key.encode()))
    return hmac.compare_digest(theirs, ours) and scheme.lower() == "bearer"


class FollowClient:
    """Reads the body, up to a limit, then runs the route for as long as the client stays."""

    def __init__(self, app: ASGIApp, max_bytes: int, flag: str = "--max-body-size") -> None:
        self.app = app
        self.max_bytes = max_bytes
        self.flag = flag

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._check_size(int(Headers(scope=scope).get("content-length", 0)))
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        size, more = 0, True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            size += len(message.get("body", b""))
            self._check_size(size)
            inbox.put_nowait(message)
            more = message.get("more_body", False)

        route = asyncio.ensure_future(self.app(scope, inbox.get, send))
        # After the body, the only message left is the disconnect.
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((route, hang_up), return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            route.cancel()
        await asyncio.wait((route,))
        if not route.cancelled():
            route.result()

    def _check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise HTTPException(413, f"the body is over the limit of {self.max_bytes} bytes ({self.flag})")
