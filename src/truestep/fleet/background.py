"""A fleet on an event loop of its own, which serves any thread and any other loop."""

import asyncio
import os
import selectors
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from truestep.errors import EngineStoppedError
from truestep.fleet.failover import Fleet, open_fleet
from truestep.fleet.plan import Plan

T = TypeVar("T")

CLOSED = "the client is closed"


class Background:
    def __init__(self, plan: Plan) -> None:
        self.pid = os.getpid()
        # Unlike epoll, poll keeps no state in the kernel, which a forked child would share and could spoil.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._fleet: asyncio.Future[Fleet] = self._loop.create_future()
        self._closing = asyncio.Event()
        self._closed = False
        self._submitting = threading.RLock()  # the collector may close a stream while a thread holds it
        self._calls: set[asyncio.Task[object]] = set()
        self._thread = threading.Thread(target=self._run, args=[plan], name="truestep-client", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[Fleet], Awaitable[T]]) -> Future[T]:
        """Cancelling the future cancels the work."""

        async def until_closed() -> T:
            task = asyncio.current_task()
            assert task
            self._calls.add(task)
            try:
                return await work(await asyncio.shield(self._fleet))
            except asyncio.CancelledError:
                if self._closed:
                    raise EngineStoppedError(CLOSED) from None
                raise
            finally:
                self._calls.discard(task)

        with self._submitting:
            if self._closed or self.pid != os.getpid():
                raise EngineStoppedError(CLOSED if self._closed else "a stream does not survive a fork")
            return asyncio.run_coroutine_threadsafe(until_closed(), self._loop)

    def close(self, wait: bool = True) -> None:
        """Unfinished calls fail."""
        if self.pid != os.getpid():  # a forked copy has no thread, and shares its parent's sockets
            return
        with self._submitting:
            self._closed = True
        with suppress(RuntimeError):  # it has ended already
            self._loop.call_soon_threadsafe(self._closing.set)
        if wait:
            self._thread.join()

    def _run(self, plan: Plan) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(plan))

    async def _serve(self, plan: Plan) -> None:
        async with open_fleet(plan) as fleet:
            self._fleet.set_result(fleet)
            await self._closing.wait()
            await asyncio.sleep(0)  # the last call that was submitted starts
            for call in self._calls:
                call.cancel()
            await asyncio.gather(*self._calls, return_exceptions=True)
