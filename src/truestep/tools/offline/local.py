"""An engine in this process, reached through the server's own routes but no socket."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Scope

from truestep.tools.offline.endpoint import Reply, UnavailableError


class LocalEndpoint:
    name = "the engine"

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    @asynccontextmanager
    async def request(self, path: str, body: bytes | None = None) -> AsyncIterator[Reply]:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body or b""})
        route = asyncio.ensure_future(self._app(_scope(path, body), inbox.get, outbox.put))
        route.add_done_callback(lambda _: outbox.put_nowait(None))

        async def next_message() -> Message:
            if (message := await outbox.get()) is None:
                raise UnavailableError(f"the reply broke off: {route.exception()!r}")
            return message

        async def chunks() -> AsyncIterator[bytes]:
            more = True
            while more:
                message = await next_message()
                more = message.get("more_body", False)
                yield message.get("body", b"")

        try:
            head = await next_message()
            yield Reply(head["status"], Headers(raw=head["headers"]), chunks())
        finally:
            inbox.put_nowait({"type": "http.disconnect"})
            await asyncio.wait((route,))

    async def disconnect(self) -> None:
        pass


def _scope(path: str, body: bytes | None) -> Scope:
    return {
        "type": "http",
        "method": "GET" if body is None else "POST",
        "path": path,
        "query_string": b"",
        "headers": [(b"content-type", b"application/json")],
    }
