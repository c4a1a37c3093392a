"""Writing JSON and server-sent events piece by piece, so that a huge reply holds up nothing else."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from truestep.server.errors import explain

Json = dict[str, Any]

# Other tasks get a turn after this many bytes: a few milliseconds of rendering.
_PIECE_BYTES = 64 * 1024
# Stands for a lazy array while its parent is encoded. No client can know it, so no text contains it.
_HOLE = uuid.uuid4().hex
_HOLE_JSON = to_json(_HOLE)


class Lazy:
    """A JSON array whose items are made as they are written, and never all held at once."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = items


def encode(value: Any) -> Iterator[bytes]:
    arrays: list[Lazy] = []

    def leave_hole(array: Lazy) -> str:
        arrays.append(array)
        return _HOLE

    head, *tails = to_json(value, fallback=leave_hole, inf_nan_mode="null").split(_HOLE_JSON)
    yield head
    for array, tail in zip(arrays, tails, strict=True):
        yield b"["
        for index, item in enumerate(array.items):
            if index:
                yield b","
            yield from encode(item)
        yield b"]" + tail


class _Reply(Response):
    def __init__(self) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-store"})
        self._started = False
        self._unbroken_bytes = 0

    async def _send(self, send: Send, data: bytes, *, more: bool) -> None:
        if not self._started:
            self._started = True
            if not more:
                self.headers["Content-Length"] = str(len(data))
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": data, "more_body": more})
        # `send` suspends only for a client that reads slowly.
        self._unbroken_bytes += len(data)
        if more and self._unbroken_bytes >= _PIECE_BYTES:
            self._unbroken_bytes = 0
            await asyncio.sleep(0)

    async def _send_most(self, send: Send, value: Json | Lazy, prefix: bytes = b"") -> bytes:
        """Send the value's full pieces, and return the rest: all of it, for a small value."""
        pending = bytearray(prefix)
        for piece in encode(value):
            pending += piece
            if len(pending) >= _PIECE_BYTES:
                await self._send(send, bytes(pending), more=True)
                pending.clear()
        return bytes(pending)


class JsonReply(_Reply):
    """One JSON value, which may hold `Lazy` arrays."""

    media_type = "application/json"

    def __init__(self, value: Json | Lazy) -> None:
        super().__init__()
        self.value = value

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._send(send, await self._send_most(send, self.value), more=False)


class EventStream(_Reply):
    """An event for each chunk, then `[DONE]`."""

    media_type = "text/event-stream"

    def __init__(self, chunks: AsyncIterator[Json]) -> None:
        super().__init__()
        self.chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._send(send, b"", more=True)
        async for chunk in self._chunks_or_error():
            await self._send(send, await self._send_most(send, chunk, b"data: ") + b"\n\n", more=True)
        await self._send(send, b"data: [DONE]\n\n", more=False)

    async def _chunks_or_error(self) -> AsyncIterator[Json]:
        # Clients take a stream that just ends for a finished one.
        try:
            async for chunk in self.chunks:
                yield chunk
        except Exception as error:
            yield explain(error).body()
