"""An event loop on a thread of its own, which serves any thread and any other loop."""

import asyncio
import os
import selectors
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from typing import Generic, TypeVar

from truestep.errors import EngineStoppedError

Shared = TypeVar("Shared")
T = TypeVar("T")


class Background(Generic[Shared]):
    """`shared` is entered on the loop, given to each piece of work, and left once they have all ended."""

    def __init__(self, name: str, shared: AbstractAsyncContextManager[Shared]) -> None:
        self.pid = os.getpid()
        self._name = name
        # Unlike epoll, poll keeps no state in the kernel, which a forked child would share and could spoil.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._shared: asyncio.Future[Shared] = self._loop.create_future()
        self._closing = asyncio.Event()
        self._closed = False
        self._submitting = threading.RLock()  # the collector may close a stream while a thread holds it
        self._calls: set[asyncio.Task[object]] = set()
        self._thread = threading.Thread(target=self._run, args=[shared], name=f"truestep-{name}", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[Shared], Awaitable[T]]) -> Future[T]:
        """Cancelling the future cancels the work."""

        async def until_closed() -> T:
            task = asyncio.current_task()
            assert task
            self._calls.add(task)
            try:
                return await work(await asyncio.shield(self._shared))
            except asyncio.CancelledError:
                if self._closed:
                    raise EngineStoppedError(f"the {self._name} is closed") from None
                raise
            finally:
                self._calls.discard(task)

        with self._submitting:
            if self._closed or self.pid != os.getpid():
                state = "is closed" if self._closed else "began this before a fork"
                raise EngineStoppedError(f"the {self._name} {state}")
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

    def _run(self, shared: AbstractAsyncContextManager[Shared]) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(shared))

    async def _serve(self, shared: AbstractAsyncContextManager[Shared]) -> None:
        async with shared as entered:
            self._shared.set_result(entered)
            await self._closing.wait()
            await asyncio.sleep(0)  # the last call that was submitted starts
            for call in self._calls:
                call.cancel()
            await asyncio.gather(*self._calls, return_exceptions=True)
