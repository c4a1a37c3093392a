"""Keeping an endpoint full of a batch's lines, through overload and outages."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from pydantic_core import to_json

from truestep.terminal import excerpt
from truestep.tools.offline.endpoint import (
    Endpoint,
    Reply,
    UnavailableError,
    check_key,
    error_of,
    served_models,
)
from truestep.tools.offline.lines import Line, Problem
from truestep.tools.offline.progress import Progress
from truestep.tools.offline.results import Results

T = TypeVar("T")

FIRST_PAUSE = 0.1
LONGEST_PAUSE = 5.0
# A server that cannot even list its models in this time has hung, or its host is gone.
SILENT_SECONDS = 120.0


class BatchRun:
    """A line gets a row only from an answer. One that got none stays open, for the next run."""

    def __init__(
        self, endpoint: Endpoint, results: Results, progress: Progress, model: str | None, patience: float
    ) -> None:
        self._endpoint = endpoint
        self._results = results
        self._progress = progress
        self._default_model = model
        self._patience = patience
        self._models: list[str] = []
        self._answers = 0
        self._last_notice = -math.inf
        self._gone = False
        self._left_open: UnavailableError | None = None

    async def run(self, lines: Iterator[Line], concurrency: int) -> None:
        tasks = [
            asyncio.create_task(job)
            for job in (self._send_all(lines, concurrency), self._report(), self._watch_for_silence())
        ]
        try:
            await next(iter(asyncio.as_completed(tasks)))
        finally:
            await _cancel(tasks)
            await self._endpoint.disconnect()

    async def _send_all(self, lines: Iterator[Line], concurrency: int) -> None:
        self._models = await self._persist(partial(served_models, self._endpoint, self._default_model))
        senders = [asyncio.create_task(self._send_each(lines)) for _ in range(concurrency)]
        try:
            await asyncio.gather(*senders)
        finally:
            await _cancel(senders)
        if self._left_open:
            raise self._left_open

    async def _send_each(self, lines: Iterator[Line]) -> None:
        while not self._gone and (line := next(lines, None)):
            if line.problem:
                self._results.write(line, None, line.problem)
                await asyncio.sleep(0)
                continue
            answers = self._answers
            try:
                await self._persist(partial(self._send, line))
            except UnavailableError as error:
                self._left_open = error
                # If others were answered meanwhile, only this kind of line cannot be served now.
                self._gone |= self._answers == answers

    async def _persist(self, attempt: Callable[[], Awaitable[T]]) -> T:
        pause, deadline = FIRST_PAUSE, math.inf
        while True:
            try:
                return await attempt()
            except UnavailableError as error:
                now = time.monotonic()
                deadline = min(deadline, now + self._patience)
                if self._gone or now >= deadline:
                    raise
                if now - self._last_notice > 30:
                    self._last_notice = now
                    self._progress.say(
                        f"Trying {self._endpoint.name} for up to {self._patience:g} s: {error}"
                    )
                await asyncio.sleep(min(_jittered(pause), deadline - now))
                pause = min(2 * pause, LONGEST_PAUSE)

    async def _send(self, line: Line) -> None:
        model = self._default_model if line.body.get("model") is None else line.body["model"]
        request = to_json(line.body if model is None else line.body | {"model": model})
        while True:
            async with self._endpoint.request(line.url, request) as reply:
                body = await reply.json()
            if reply.status != 429:
                break
            await asyncio.sleep(_jittered(_retry_after(reply)))  # busy is not gone: wait without end
        check_key(self._endpoint, reply.status)
        problem = None if reply.status == 200 else Problem(*error_of(reply.status, body))
        # A gateway forgets a model when its last replica leaves.
        vanished = problem and problem.code == "model_not_found" and (model is None or model in self._models)
        if vanished or not _judges_the_line(reply.status, body):
            raise UnavailableError(f"HTTP {reply.status}: {excerpt(error_of(reply.status, body)[1])}")
        response = {
            "status_code": reply.status,
            "request_id": reply.headers.get("x-request-id"),
            "body": body,
        }
        if not problem and model not in (None, body.get("model")):
            response["alias"] = model  # the reply has another name for it, and the next run must know both
        self._results.write(line, response, problem)
        self._answers += 1
        with suppress(LookupError, TypeError):
            self._progress.tokens += body["usage"]["total_tokens"]

    async def _report(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._progress.tick()
            await asyncio.to_thread(self._results.sync)

    async def _watch_for_silence(self) -> None:
        limit = max(SILENT_SECONDS, self._patience)
        while True:
            await asyncio.sleep(SILENT_SECONDS)
            try:
                with suppress(UnavailableError):  # the senders see that themselves
                    async with asyncio.timeout(limit), self._endpoint.request("/v1/models") as reply:
                        await reply.json()
            except TimeoutError:
                raise UnavailableError(f"it said nothing for {limit:g} s") from None


def _judges_the_line(status: int, body: Any) -> bool:
    """Whether a reply is about the request, and not about the state of the server or of a proxy before it."""
    if isinstance(body, dict):
        return status == 200 or (400 <= status <= 500 and status not in (403, 408, 409))
    return status in (400, 413)


def _retry_after(reply: Reply) -> float:
    seconds = reply.headers.get("retry-after", "")
    return min(max(float(seconds), FIRST_PAUSE), 60) if seconds.isdecimal() else 1


def _jittered(seconds: float) -> float:
    """So that the lines that failed together do not return together."""
    return seconds * random.uniform(1, 1.5)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
