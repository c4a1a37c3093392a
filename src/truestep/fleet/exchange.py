"""One call of a `Client`, as its caller's thread or event loop sees it."""

import asyncio
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic_core import from_json

from truestep.background import Background
from truestep.errors import (
    EngineStoppedError,
    FleetUnavailableError,
    InvalidRequestError,
    NumericalError,
    TruestepError,
)
from truestep.fleet.attempt import Reply
from truestep.fleet.cards import Json
from truestep.fleet.failover import Answer, Fleet
from truestep.fleet.job import Job
from truestep.fleet.search import BrokenStreamError
from truestep.fleet.status_file import mark_stopped

Part = Reply | list[Json] | None


class Exchange:
    """Reads an answer part by part, on demand, so that a slow reader holds nothing in memory."""

    def __init__(
        self, background: Background[Fleet], job: Job, status_file: Path | None, owner: object
    ) -> None:
        self._background = background
        self._job = job
        self._status_file = status_file
        self._owner = owner  # a dropped client is closed
        self._answer: Answer | None = None
        self._reading: Future[Part] | None = None
        self._turn = asyncio.Lock()

    def result(self) -> "Json | Chunks":
        return self._opened(self.read())

    async def aresult(self) -> "Json | Chunks":
        return self._opened(await self.aread())

    def read(self) -> Part:
        self._reading = self._background.submit(self._next)
        try:
            return self._reading.result()
        except BaseException:  # KeyboardInterrupt too
            self.close()
            raise

    async def aread(self) -> Part:
        self._reading = self._background.submit(self._next)
        try:
            return await asyncio.wrap_future(self._reading)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop the server's work."""
        if self._reading:
            self._reading.cancel()
        with suppress(EngineStoppedError):
            self._background.submit(self._end)

    async def _next(self, fleet: Fleet) -> Part:
        async with self._turn:
            self._answer = self._answer or fleet.answer(self._job)
            try:
                part = await anext(self._answer, None)
                if isinstance(part, Reply):
                    await anext(self._answer, None)
                return part
            except FleetUnavailableError as error:
                if self._status_file and not isinstance(error, BrokenStreamError):
                    try:
                        mark_stopped(self._status_file)
                    except (OSError, ValueError) as problem:
                        error.add_note(f"{self._status_file} could not be updated: {problem}")
                raise

    async def _end(self, _: Fleet) -> None:
        async with self._turn:
            if self._answer:
                await self._answer.aclose()

    def _opened(self, first: Part) -> "Json | Chunks":
        if not isinstance(first, Reply):
            return Chunks(self, first or [])
        if first.status != 200:
            raise _refusal(first.error)
        with suppress(ValueError):
            if isinstance(reply := from_json(first.body), dict):
                return reply
        raise TruestepError("the server's reply is not a JSON object")


class Chunks:
    """A stream's chunks, for `for` or `async for`. Closing or dropping it stops the server's work."""

    def __init__(self, exchange: Exchange, first: list[Json]) -> None:
        self._exchange = exchange
        self._ready = deque(first)
        self._ended = False

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Json:
        if not self._ready and not self._ended:
            self._take(self._exchange.read())
        return self._pop(StopIteration)

    async def __anext__(self) -> Json:
        if not self._ready and not self._ended:
            self._take(await self._exchange.aread())
        return self._pop(StopAsyncIteration)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        self._ready.clear()
        if not self._ended:
            self._ended = True
            self._exchange.close()

    def _take(self, part: Part) -> None:
        assert not isinstance(part, Reply)
        self._ready += part or ()
        self._ended = part is None

    def _pop(self, end: type[Exception]) -> Json:
        if not self._ready:
            raise end
        if error := (chunk := self._ready.popleft()).get("error"):
            self.close()
            raise _refusal(error)
        return chunk


def _refusal(error: dict[str, Any]) -> TruestepError:
    if error.get("code") == "numerical_error":
        return NumericalError(error["message"])
    return InvalidRequestError(error["message"], error.get("param"))
