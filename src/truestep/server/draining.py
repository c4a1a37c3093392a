"""Running an application under uvicorn, and draining it."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from truestep.net.addresses import URL_PIPE_VARIABLE
from truestep.server.connections import GuardedProtocol, IdleConnections
from truestep.server.listener import listen, url_of
from truestep.server.settings import HttpSettings

log = logging.getLogger(__name__)

# After the drain, how long the last error replies may take to reach their clients.
_FAREWELL_SECONDS = 5
# Longer than clients keep an idle connection, so that we never close one as they reuse it.
_KEEP_ALIVE_SECONDS = 75


class DrainingServer(uvicorn.Server):
    """Serves until SIGTERM, SIGINT or `stop()`, then lets running requests finish."""

    def __init__(
        self, app: ASGIApp, close: Callable[[], None], settings: HttpSettings, listener: socket.socket
    ) -> None:
        self._idle = IdleConnections(settings.read_timeout)
        protocol: Any = partial(GuardedProtocol, self._idle)
        config = uvicorn.Config(
            app,
            http=protocol,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=round(settings.drain_seconds) + _FAREWELL_SECONDS,
            **settings.tls_options,
        )
        super().__init__(config)
        self._close = close
        self.settings = settings
        self.listener = listener
        self.url = url_of(listener, settings.scheme)
        self.ready = threading.Event()
        # Runs from when requests are accepted until the drain begins, and is then cancelled.
        self.alongside: Callable[[], Coroutine[Any, Any, None]] | None = None
        self._companion: asyncio.Task[None] | None = None
        self._stopping = asyncio.Event()

    def serve_until_stopped(self) -> None:
        listen(self.listener)
        self.run([self.listener])

    def stop(self) -> None:
        """Start draining, from any thread, once `ready` is set. A second call ends the drain."""
        with contextlib.suppress(RuntimeError):  # the loop has closed: we have stopped already
            self._loop.call_soon_threadsafe(self._on_stop)

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        self._loop = asyncio.get_running_loop()
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._loop.add_signal_handler(number, self._on_stop)
        yield

    async def main_loop(self) -> None:
        # uvicorn's own loop wakes ten times a second to look for a signal; this one sleeps.
        log.info("Serving on %s", self.url)
        if descriptor := os.environ.pop(URL_PIPE_VARIABLE, None):
            with os.fdopen(int(descriptor), "w") as pipe:
                print(self.url, file=pipe)
        self.ready.set()
        if self.alongside:
            self._companion = asyncio.create_task(self.alongside())
        await self._stopping.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._companion:
            self._companion.cancel()
        await super().shutdown(sockets)
        if self._companion:
            with contextlib.suppress(asyncio.CancelledError):
                await self._companion

    def _on_stop(self) -> None:
        if self._stopping.is_set():
            self._end_calls()
            return
        log.info("Stopping: running requests have %g s to finish", self.settings.drain_seconds)
        self._stopping.set()
        self._loop.call_later(self.settings.drain_seconds, self._end_calls)

    def _end_calls(self) -> None:
        self._idle.close_all()  # an upload that has stalled would hold up the exit
        # Closing the engine fails each call with an error that its client can read.
        self._loop.run_in_executor(None, self._close)
