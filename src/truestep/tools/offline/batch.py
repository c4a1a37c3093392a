"""Keeping an endpoint full of a batch's lines, through overload and outages."""

import asyncio
import math
import os
import random
import shutil
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TextIO, TypeVar

from pydantic_core import to_json

from truestep.errors import ConfigError, excerpt
from truestep.net.replies import HttpReply, Json, PeerError
from truestep.tools.offline.endpoint import ApiEndpoint
from truestep.tools.offline.lines import Line, Problem
from truestep.tools.offline.results import Results

_LOG_SECONDS = 10
_ERASE_LINE = "\r\x1b[K"

T = TypeVar("T")

FIRST_PAUSE = 0.1
LONGEST_PAUSE = 5.0
# A server that cannot even list its models in this time has hung, or its host is gone.
SILENT_SECONDS = 120.0


class LossyStream:
    """A standard error that goes nowhere once it cannot be written: a full disk must not end the work."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            # What is left in its buffer would fail again at exit, and change the exit status.
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class ProgressLine:
    """One line that changes on a terminal, or a line now and then in a log."""

    def __init__(self, results: Results, total: int) -> None:
        self.tokens = 0
        self._results = results
        self._total = total
        self._rows_before = results.rows
        self._started = self._logged = time.monotonic()
        self._live = sys.stderr.isatty()

    def tick(self) -> None:
        if self._live:
            width = shutil.get_terminal_size().columns - 1  # a line that wraps cannot be erased
            print(_ERASE_LINE + self._status()[:width], end="", file=sys.stderr, flush=True)
        elif time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            self.say(self._status())

    def say(self, message: str) -> None:
        print(_ERASE_LINE + message if self._live else message, file=sys.stderr, flush=True)

    def finish(self) -> None:
        self.say(self._status(finished=True))

    def _status(self, finished: bool = False) -> str:
        rows, seconds = self._results.rows, max(time.monotonic() - self._started, 1e-6)
        rate = (rows - self._rows_before) / seconds
        parts = [
            f"{rows:,}/{self._total:,} lines ({100 * rows // self._total}%)",
            f"{self._results.errors:,} failed",
            f"{rate:,.{1 if rate >= 1 else 3}f} lines/s",
            f"{self.tokens / seconds:,.0f} tokens/s",
        ]
        if finished:
            parts.append(f"took {_duration(seconds)}")
        elif rate:
            parts.append(f"{_duration((self._total - rows) / rate)} left")
        return ", ".join(parts)


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


class BatchRun:
    """A line gets a row only from an answer. One that got none stays open, for the next run."""

    def __init__(
        self,
        endpoint: ApiEndpoint,
        results: Results,
        progress: ProgressLine,
        model: str | None,
        patience: float,
    ) -> None:
        self._endpoint = endpoint
        self._results = results
        self._progress = progress
        self._default_model = model
        self._patience = patience
        self._models: dict[str, Json] = {}
        self._answers = 0
        self._last_notice = -math.inf
        self._gone = False
        self._left_open: PeerError | None = None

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
        self._models = await self._keep_trying(partial(self._endpoint.models, self._default_model))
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
                await self._keep_trying(partial(self._send, line))
            except PeerError as error:
                self._left_open = error
                # If others were answered meanwhile, only this kind of line cannot be served now.
                self._gone |= self._answers == answers

    async def _keep_trying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        pause, deadline = FIRST_PAUSE, math.inf
        while True:
            try:
                return await attempt()
            except PeerError as error:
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
        while (reply := await self._endpoint.fetch(line.url, request)).status == 429:
            await asyncio.sleep(_jittered(_retry_after(reply)))  # busy is not gone: wait without end
        body, problem = reply.json(), None
        if reply.status != 200:
            code, message = reply.error.get("code"), reply.error["message"]
            problem = Problem(str(code or f"http_{reply.status}"), message or f"HTTP {reply.status}")
        # A gateway forgets a model when its last replica leaves.
        vanished = problem and problem.code == "model_not_found" and (model is None or model in self._models)
        if vanished or not _is_about_the_line(reply.status, body):
            raise PeerError(f"HTTP {reply.status}: {excerpt(reply.error['message'])}")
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
                with suppress(PeerError, ConfigError):  # the senders see these themselves
                    async with asyncio.timeout(limit):
                        await self._endpoint.fetch("/v1/models")
            except TimeoutError:
                raise PeerError(f"it said nothing for {limit:g} s") from None


def _is_about_the_line(status: int, body: Any) -> bool:
    """Whether a reply is about the request, and not about the state of the server or of a proxy before it."""
    if isinstance(body, dict):
        return status == 200 or (400 <= status <= 500 and status not in (403, 408, 409))
    return status in (400, 413)


def _retry_after(reply: HttpReply) -> float:
    seconds = reply.headers.get("retry-after", "")
    return min(max(float(seconds), FIRST_PAUSE), 60) if seconds.isdecimal() else 1


def _jittered(seconds: float) -> float:
    """So that the lines that failed together do not return together."""
    return seconds * random.uniform(1, 1.5)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
