"""Closing connections that never finish a request. uvicorn would wait for them for ever."""

import asyncio
import logging
import resource
import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

log = logging.getLogger(__name__)

# A request's line and headers.
MAX_HEAD_BYTES = 64 * 1024
_HEAD_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
)
# A flood of connections must not become a flood of lines.
_SECONDS_BETWEEN_WARNINGS = 10


class IdleConnections:
    """Those of one server that it is waiting on: for a request, or for the rest of one. Oldest first."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._waiting: dict[GuardedProtocol, None] = {}
        self._warned_at: dict[str, float] = {}

    def add(self, connection: "GuardedProtocol") -> None:
        self._waiting[connection] = None

    def renew(self, connection: "GuardedProtocol") -> None:
        """A body that is still arriving goes to the back of the line."""
        if connection in self._waiting:
            self._waiting[connection] = self._waiting.pop(connection)

    def discard(self, connection: "GuardedProtocol") -> None:
        self._waiting.pop(connection, None)

    def make_room(self, connections: int) -> None:
        """Keep descriptors for clients that do send a request, and for a gateway's calls to its replicas."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if limit > 0 and connections > limit // 2 and len(self._waiting) > limit // 4:
            self.close(next(iter(self._waiting)), "to keep descriptors free (ulimit -n)")

    def close(self, connection: "GuardedProtocol", reason: str | None = None) -> None:
        self.discard(connection)
        connection.transport.close()  # not `abort`: a slow reader may not yet have the end of its last reply
        now = time.monotonic()
        if reason and now >= self._warned_at.get(reason, 0):
            self._warned_at[reason] = now + _SECONDS_BETWEEN_WARNINGS
            log.warning("Closed a connection from %s, %s", (connection.client or "-")[0], reason)

    def close_all(self) -> None:
        for connection in list(self._waiting):
            self.close(connection)


class GuardedProtocol(HttpToolsProtocol):
    """Limits the time and size of a request's head. `FollowClient` does the same for its body."""

    def __init__(self, idle: IdleConnections, **options: Any) -> None:
        super().__init__(**options)
        self._idle = idle
        self._alarm: asyncio.TimerHandle | None = None
        self._head_bytes: int | None = 0  # None within a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle.make_room(len(self.connections))
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.discard(self)
        self._cancel_alarm()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        else:
            self._idle.renew(self)
        super().data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.transport.write(_HEAD_TOO_LARGE)
            self._idle.close(self, f"whose headers are over {MAX_HEAD_BYTES} bytes")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._await_head()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._cancel_alarm()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.cycle.response_complete:
            self._idle.discard(self)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        # uvicorn's own timer is cancelled by any byte, such as the rest of a body that was refused.
        if self.cycle.response_complete and not self.transport.is_closing():
            self._wait(self.timeout_keep_alive, None)

    def _await_head(self) -> None:
        seconds = self._idle.timeout
        self._wait(seconds, f"which sent no whole request in {seconds:g} s (--read-timeout)")

    def _wait(self, seconds: float, reason: str | None) -> None:
        self._cancel_alarm()
        self._idle.add(self)
        self._alarm = self.loop.call_later(seconds, self._idle.close, self, reason)

    def _cancel_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
