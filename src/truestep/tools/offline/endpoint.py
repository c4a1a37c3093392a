"""What answers requests: a server across a network, or an engine in this process."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from truestep.errors import ConfigError, excerpt
from truestep.net.addresses import authorization, base_url, check_key
from truestep.net.replies import HttpReply, Json, PeerError, UntrustedError

if TYPE_CHECKING:
    from aiohttp import ClientSession

# A reply may take hours to compute, so only connecting has a limit.
CONNECT_SECONDS = 30


class OpenReply(NamedTuple):
    """A reply whose body is still to be read."""

    status: int
    headers: Mapping[str, str]
    pieces: AsyncIterator[bytes]


class ApiEndpoint(ABC):
    name: str

    @abstractmethod
    def request(self, path: str, body: bytes | None = None) -> AbstractAsyncContextManager[OpenReply]:
        """POST the body, or GET without one. Leaving the context early stops the work."""

    @abstractmethod
    async def disconnect(self) -> None:
        """Let go of what belongs to this event loop. The next request connects again."""

    async def fetch(self, path: str, body: bytes | None = None) -> HttpReply:
        async with self.request(path, body) as reply:
            return await self.read_whole(reply)

    async def read_whole(self, reply: OpenReply) -> HttpReply:
        if reply.status == 401:
            raise ConfigError(f"{self.name} wants its key: give it in TRUESTEP_API_KEY or --api-key")
        body = b"".join([piece async for piece in reply.pieces])
        return HttpReply(reply.status, reply.headers.get("content-type", ""), body, reply.headers)

    async def models(self, wanted: str | None) -> dict[str, Json]:
        """What `/v1/models` lists, by name. Asking first finds a wrong URL, key or name at once."""
        reply = await self.fetch("/v1/models")
        if reply.status == 429 or reply.status >= 500:
            raise PeerError(reply.error["message"])
        try:
            models = {str(entry["id"]): entry for entry in reply.json()["data"]}
        except (LookupError, TypeError):
            raise ConfigError(f"{self.name} lists no models at /v1/models (HTTP {reply.status})") from None
        if not models:
            raise PeerError("it serves no model yet")
        if wanted is not None and wanted not in models:
            raise ConfigError(f"{self.name} serves {excerpt(', '.join(models))}, not {wanted}")
        return models

    async def chat_model(self, wanted: str | None) -> str:
        """Without a name, the first that generates. Other servers do not say, so any of theirs will do."""
        models = await self.models(wanted)
        able = chat_models(models)
        if wanted is None and not able:
            served = ", ".join(f"{name} ({entry['task']})" for name, entry in models.items())
            raise ConfigError(f"{self.name} has no chat model up; it serves {excerpt(served)}")
        if wanted is not None and wanted not in able:
            raise ConfigError(f"{wanted} cannot chat: its task is {excerpt(str(models[wanted]['task']))}")
        return wanted or able[0]


def chat_models(models: Mapping[str, Json]) -> list[str]:
    return [name for name, entry in models.items() if entry.get("task") in ("generate", None)]


class RemoteEndpoint(ApiEndpoint):
    """A server or a gateway, over HTTP."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.name = base_url(url, "--url")
        check_key("--api-key", api_key or None)
        self._headers = authorization(api_key)
        self._http: ClientSession | None = None

    @asynccontextmanager
    async def request(self, path: str, body: bytes | None = None) -> AsyncIterator[OpenReply]:
        from truestep.net.http import open_session, request  # too slow to import for every command

        if self._http is None:
            self._http = open_session(self._headers, sock_connect=CONNECT_SECONDS)
        try:
            async with request(self._http, self.name + path, body) as reply:
                yield OpenReply(reply.status, reply.headers, reply.content.iter_any())
        except UntrustedError as error:  # waiting would not help
            raise ConfigError(f"{self.name}: {error}") from None

    async def disconnect(self) -> None:
        if self._http is not None:
            http, self._http = self._http, None
            await http.close()


class LocalEndpoint(ApiEndpoint):
    """An engine in this process, reached through the server's own routes but no socket."""

    name = "the engine"

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    @asynccontextmanager
    async def request(self, path: str, body: bytes | None = None) -> AsyncIterator[OpenReply]:
        scope = {
            "type": "http",
            "method": "GET" if body is None else "POST",
            "path": path,
            "query_string": b"",
            "headers": [(b"content-type", b"application/json")],
        }
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body or b""})
        route = asyncio.ensure_future(self._app(scope, inbox.get, outbox.put))
        route.add_done_callback(lambda _: outbox.put_nowait(None))

        async def next_message() -> Message:
            if (message := await outbox.get()) is None:
                raise PeerError(f"the reply broke off: {route.exception()!r}")
            return message

        async def pieces() -> AsyncIterator[bytes]:
            more = True
            while more:
                message = await next_message()
                more = message.get("more_body", False)
                yield message.get("body", b"")

        try:
            head = await next_message()
            yield OpenReply(head["status"], Headers(raw=head["headers"]), pieces())
        finally:
            inbox.put_nowait({"type": "http.disconnect"})
            await asyncio.wait((route,))

    async def disconnect(self) -> None:
        """It holds nothing."""
