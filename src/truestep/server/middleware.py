"""What happens to every request, as plain ASGI: Starlette's `BaseHTTPMiddleware` hides disconnects."""

import hashlib
import hmac
import logging
import re
import time
import uuid
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from truestep.declarations import parse_size
from truestep.server.errors import CODE_HEADER, dialect_of, explain
from truestep.server.page import PAGE_PATHS
from truestep.server.settings import HttpSettings
from truestep.server.uploads import FollowClient

log = logging.getLogger(__name__)

REFERENCE_PATH = "/openapi.json"
OPEN_PATHS = PAGE_PATHS | {"/health", REFERENCE_PATH}
# Machines ask for these every few seconds, so only their failures are logged.
POLLED_PATHS = frozenset({"/health", "/metrics", "/v1/models", "/identity"})
# Names the fields and tools of a request that had no effect, because we do not know them.
IGNORED_HEADER = "truestep-ignored-fields"
WARNING_HEADER = "truestep-warning"
# nginx's status for a client that left before its reply began.
CLIENT_LEFT = 499


def standard_middleware(settings: HttpSettings, polled: frozenset[str] = POLLED_PATHS) -> list[Middleware]:
    """The layers around the routes of a server or a gateway, outermost first."""
    reading = Middleware(FollowClient, parse_size(settings.max_body_size), settings.read_timeout)
    return [*outer_middleware(settings, polled), reading]


def outer_middleware(settings: HttpSettings, polled: frozenset[str] = POLLED_PATHS) -> list[Middleware]:
    """Those that come before the body is read."""
    layers = [Middleware(Envelope, settings.access_log, polled)]
    if origins := [origin.removesuffix("/") for origin in settings.allowed_origins]:
        ours = ["x-request-id", "retry-after", CODE_HEADER, IGNORED_HEADER, WARNING_HEADER]
        layers.append(Middleware(CORSMiddleware, origins, ["*"], ["*"], expose_headers=ours))
    layers.append(Middleware(ErrorReplies))
    if settings.api_key is not None:
        layers.append(Middleware(RequireKey, settings.api_key))
    return layers


@dataclass
class Visit:
    """One request, as the log sees it. It is in `scope["visit"]`."""

    # The web server's own. A stream writes its pieces here, so that no layer runs for each token.
    send: Send
    status: int | None = None  # once the reply has begun
    bytes_sent: int = 0
    finished: bool = False
    headers: dict[str, str] = field(default_factory=dict)  # for the reply, whatever it turns out to be
    notes: dict[str, object] = field(default_factory=dict)  # for the log: never what a user wrote


class Envelope:
    """Gives each reply an `x-request-id`, and logs one line as it ends: no body, query or key."""

    def __init__(self, app: ASGIApp, logs: bool, polled: frozenset[str]) -> None:
        self.app = app
        self.logs = logs
        self.polled = polled

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given, started = Headers(scope=scope).get("x-request-id", ""), time.perf_counter()
        scope["request_id"] = given if re.fullmatch(r"[!-~]{1,128}", given) else uuid.uuid4().hex
        scope["visit"] = visit = Visit(send, headers={"x-request-id": scope["request_id"]})

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
                message["headers"] = [*message["headers"], *Headers(visit.headers).raw]
                if code := Headers(raw=message["headers"]).get(CODE_HEADER):
                    visit.notes["error"] = code
            else:
                visit.bytes_sent += len(message.get("body", b""))
                visit.finished = not message.get("more_body", False)
            await send(message)

        try:
            await self.app(scope, receive, send_and_note)
        finally:
            status = visit.status or CLIENT_LEFT
            if self.logs and (status >= 400 or scope["path"] not in self.polled):
                log.info(
                    "%s %s %s %d %.3fs %dB id=%s%s%s",
                    (scope.get("client") or "-")[0],
                    scope["method"],
                    harmless_text(scope["path"], safe="/"),
                    status,
                    time.perf_counter() - started,
                    visit.bytes_sent,
                    scope["request_id"],
                    "".join(f" {name}={harmless_text(value)}" for name, value in visit.notes.items()),
                    "" if visit.finished else " unfinished",
                )


def harmless_text(value: object, safe: str = "/:[]") -> str:
    """For a log line or a header, which it can then neither forge nor flood."""
    return quote(str(value)[:200], safe, errors="replace")


class ErrorReplies:
    """Turns whatever was raised into an error reply."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.app(scope, receive, send)
        except ClientDisconnect:
            return
        except Exception as error:
            if scope["visit"].status is not None:
                raise  # breaks the connection, so that half a reply cannot pass for a whole one
            failure = explain(error)
            if failure.param:  # its message may quote the request
                scope["visit"].notes["field"] = failure.param
            await failure.response(scope["path"])(scope, receive, send)


class RequireKey:
    """Refuses a request without the key, before its body is read."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self.app = app
        self.key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in OPEN_PATHS and not has_key(scope, self.key):
            message = f"send the server's API key as `{dialect_of(scope['path']).key_header}`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        await self.app(scope, receive, send)


def has_key(scope: Scope, key: str) -> bool:
    headers = Headers(scope=scope)
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    # Digests have one length, so the comparison's time does not give away the key's.
    ours = hashlib.sha256(key.encode()).digest()
    return any(hmac.compare_digest(hashlib.sha256(x.strip().encode("latin-1")).digest(), ours) for x in given)


def refuse_other_pages(scope: Scope, settings: HttpSettings) -> None:
    """For routes that need no JSON, which any web page could call without its browser asking first."""
    origin = Headers(scope=scope).get("origin")
    allowed = {each.removesuffix("/") for each in settings.allowed_origins}
    if origin is not None and allowed.isdisjoint((origin, "*")):
        raise HTTPException(403, "web pages may not call this route (--allowed-origins)")
