"""Reading bodies within limits of size, time and memory, and stopping a route when its client leaves."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from truestep.errors import OverloadedError
from truestep.net.ledger import FROM_STREAM

# Only so many bodies are read past this size at once, which bounds the memory that stalled ones hold.
_LARGE_UPLOADS, _LARGE_UPLOAD_BYTES = 4, 1 << 20
# While others wait for such a turn, one that stalls for this long loses its own.
_TURN_STALL_SECONDS = 5.0
# What the other unfinished bodies may hold together. Past it, only small ones are read.
_OTHER_UPLOADS_BYTES, _SMALL_BODY_BYTES = 128 << 20, 64 << 10
_SLOWEST_BYTES_A_SECOND = 4096
# Their bodies are too large to hold, so the route reads them itself, with `body_pieces`.
STREAMED_PATHS = frozenset({FROM_STREAM})


class _BodyReader:
    """A client's bytes buy it time, so a trickle counts as a stall."""

    def __init__(self, scope: Scope, receive: Receive, max_bytes: int, timeout: float, flag: str) -> None:
        self.size = 0
        self.done = False
        self._receive, self._max_bytes, self._timeout, self._flag = receive, max_bytes, timeout, flag
        self._seconds_left = timeout
        self._check_size(int(Headers(scope=scope).get("content-length", 0)))

    async def read(self, patience: float = math.inf) -> Message | None:
        """The next piece, or None if it has not come within `patience`."""
        started = time.monotonic()
        try:
            async with asyncio.timeout(min(self._seconds_left, patience)):
                message = await self._receive()
        except TimeoutError:
            if patience >= self._seconds_left:
                raise _stalled(f"for {self._timeout:g} s (--read-timeout)") from None
            self._seconds_left -= patience
            return None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        added = len(message.get("body", b""))
        self.size, self.done = self.size + added, not message.get("more_body", False)
        self._check_size(self.size)
        bought = added / _SLOWEST_BYTES_A_SECOND - (time.monotonic() - started)
        self._seconds_left = min(self._seconds_left + bought, self._timeout)
        return message

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise HTTPException(413, f"the body is over the limit of {self._max_bytes} bytes ({self._flag})")


def _stalled(how: str) -> HTTPException:
    return HTTPException(408, f"the body stalled {how}", {"Connection": "close"})


async def body_pieces(request: Request, max_bytes: int, timeout: float, flag: str) -> AsyncIterator[bytes]:
    """The body of one of `STREAMED_PATHS`. It raises `ClientDisconnect` if the client leaves."""
    reader = _BodyReader(request.scope, request.receive, max_bytes, timeout, flag)
    while not reader.done:
        if message := await reader.read():
            yield message.get("body", b"")


async def _run_until(work: Awaitable[None], disconnect: Awaitable[object]) -> None:
    route, hang_up = asyncio.ensure_future(work), asyncio.ensure_future(disconnect)
    try:
        await asyncio.wait((route, hang_up), return_when=asyncio.FIRST_COMPLETED)
    finally:
        hang_up.cancel()
        route.cancel()
    await asyncio.wait((route,))
    if not route.cancelled():
        route.result()


class FollowClient:
    """Reads the body, up to a limit, then runs the route for as long as the client stays."""

    def __init__(self, app: ASGIApp, max_bytes: int, timeout: float, flag: str = "--max-body-size") -> None:
        self.app = app
        self.max_bytes = max_bytes
        self.timeout = timeout
        self.flag = flag
        self._turns = asyncio.Semaphore(_LARGE_UPLOADS)
        self._waiting = 0  # for a turn
        self._held = 0  # bytes of unfinished bodies that have no turn

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") in STREAMED_PATHS:
            await self._follow_stream(scope, receive, send)
            return
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        try:
            await self._read(_BodyReader(scope, receive, self.max_bytes, self.timeout, self.flag), inbox)
        except ClientDisconnect:
            return

        # After the body, the only message left is the disconnect.
        await _run_until(self.app(scope, inbox.get, send), receive())

    async def _follow_stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The route reads the body, and so sees a disconnect itself until that has ended."""
        ended = asyncio.Event()

        async def receive_and_note() -> Message:
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body", False):
                ended.set()
            return message

        async def hang_up() -> None:
            await ended.wait()
            await receive()

        await _run_until(self.app(scope, receive_and_note, send), hang_up())

    async def _read(self, reader: _BodyReader, inbox: asyncio.Queue[Message]) -> None:
        held = 0
        try:
            while reader.size <= _LARGE_UPLOAD_BYTES:
                if message := await reader.read():
                    inbox.put_nowait(message)
                if reader.done:
                    return
                self._held, held = self._held + reader.size - held, reader.size
                if held > _SMALL_BODY_BYTES and self._held > _OTHER_UPLOADS_BYTES:
                    raise OverloadedError("too many uploads are unfinished")
            await self._wait_for_turn()
        finally:
            self._held -= held
        try:
            while not reader.done:
                if message := await reader.read(_TURN_STALL_SECONDS):
                    inbox.put_nowait(message)
                elif self._waiting:
                    raise _stalled(f"for {_TURN_STALL_SECONDS:g} s, while other uploads waited")
        finally:
            self._turns.release()

    async def _wait_for_turn(self) -> None:
        self._waiting += 1
        try:
            async with asyncio.timeout(self.timeout):
                await self._turns.acquire()
        except TimeoutError:
            raise OverloadedError(
                f"other large uploads kept this one waiting for {self.timeout:g} s"
            ) from None
        finally:
            self._waiting -= 1
