"""Serving a request from whichever backends it takes. The gateway and the client both sit on this."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import aiohttp

from truestep.errors import EngineStoppedError, FleetUnavailableError
from truestep.fleet.attempt import (
    Attempt,
    BackendError,
    BusyError,
    DeclinedError,
    Reply,
    UnreachableError,
    error_in,
    excerpt,
)
from truestep.fleet.cards import Json
from truestep.fleet.catalog import Offer
from truestep.fleet.events import EventReader
from truestep.fleet.job import Job
from truestep.fleet.pace import PROMPT_TOKENS_PER_STEP, steps_in
from truestep.fleet.plan import Plan
from truestep.fleet.registry import Registry
from truestep.fleet.routing import Router
from truestep.fleet.search import Search
from truestep.fleet.transcript import Transcript

# Names the fleet that sent a request, so that a gateway can tell when it is its own backend.
SENDER_HEADER = "truestep-sender"
# Shorter than other servers keep an idle connection, which is 5 s for many.
KEEP_ALIVE_SECONDS = 4.0
# Errors of a backend that is fit for other requests.
_NOT_ITS_FAULT = ("model_not_found", "encoder_unavailable", "fleet_unavailable")

# One whole reply, or a stream's chunks as they come.
Answer = AsyncGenerator[Reply | list[Json], None]


class BrokenStreamError(FleetUnavailableError):
    """A stream's backend has failed, and its kind cannot be resumed. Other backends may be fine."""


@asynccontextmanager
async def open_fleet(plan: Plan) -> AsyncIterator["Fleet"]:
    """A fleet whose listed backends have each been probed once."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),  # or one caller's cookies would go out with another's request
        headers={SENDER_HEADER: uuid.uuid4().hex, "Accept-Encoding": "identity"},
    ) as http:
        fleet = Fleet(http, plan)
        await fleet.registry.probe(fleet.registry.backends.values())
        watching = asyncio.create_task(fleet.registry.watch())
        try:
            yield fleet
        finally:
            watching.cancel()
            await asyncio.wait([watching])


class Fleet:
    def __init__(self, http: aiohttp.ClientSession, plan: Plan) -> None:
        self.http = http
        self.plan = plan
        self.registry = Registry(http, plan)
        self.router = Router()
        self.resumed_streams = 0
        self._stopped: str | None = None

    def stop(self, reason: str) -> None:
        """Fail every request that is running."""
        self._stopped = reason
        self.registry.interrupt(reason)

    async def answer(self, job: Job) -> Answer:
        """A backend's refusal of a bad request is an answer too. It raises when no backend gives one."""
        search, transcript = Search(self.registry, self.plan, job), Transcript(job)
        while not self._stopped:
            options = await search.options(transcript.fingerprint)
            offer = self.router.choose(job, options)
            backend, delivered = offer.backend, transcript.tokens
            try:
                async with aclosing(self._attempt(job, offer, transcript)) as parts:
                    async for part in parts:
                        yield part
            except BackendError as error:
                backend.outcomes["declined" if isinstance(error, DeclinedError) else "failed"] += 1
                if self._stopped:
                    break
                if not isinstance(error, DeclinedError):
                    backend.set_aside(
                        "down" if isinstance(error, UnreachableError) else "failing", str(error)
                    )
                if transcript.complete:
                    return
                if transcript.chunks and not transcript.resumable:
                    raise BrokenStreamError("the stream broke off", {backend.url: str(error)}) from None
                if transcript.tokens > delivered:
                    search.advanced()
                search.failed(backend, error)
            else:
                backend.outcomes["answered"] += 1
                return
        raise EngineStoppedError(self._stopped)

    async def _attempt(self, job: Job, offer: Offer, transcript: Transcript) -> Answer:
        payload = job.payload(offer.card, transcript.resume(offer.card))
        with Attempt(self.http, offer.backend, job.load, self.plan.reply_timeout) as attempt:
            if await attempt.send(job.path, payload, job.headers):
                self.resumed_streams += transcript.chunks > 0
                async with aclosing(self._relay(job, offer, attempt, transcript)) as batches:
                    async for batch in batches:
                        yield batch
                return
            reply = await attempt.whole()
            _require_final(reply, resuming=transcript.fingerprint is not None)
            if reply.status == 200 and job.runs_model:
                steps = steps_in(reply.body, job.choices, job.prompt_tokens)
                self._measure(offer, time.monotonic() - attempt.started, steps, attempt.mean_load)
        yield reply

    async def _relay(self, job: Job, offer: Offer, attempt: Attempt, transcript: Transcript) -> Answer:
        reader = EventReader()
        first: tuple[float, int] | None = None  # when tokens first came, and how many there were then
        held_up = 0.0
        while not reader.done:
            piece = await attempt.piece()
            batch: list[Json] = []
            try:
                for chunk in reader.chunks(piece):
                    if chunk.get("error"):
                        _require_final_event(error_in(chunk))
                        yield [*batch, {"error": error_in(chunk)}]
                        return
                    transcript.record(chunk)
                    batch.append(chunk)
            except BackendError:
                if batch:
                    yield batch  # the transcript counts them as delivered
                raise
            if batch:
                now = time.monotonic()
                first = first or (now, transcript.tokens)
                yield batch
                held_up += time.monotonic() - now
            if not piece and not reader.done:
                if not transcript.complete:
                    raise BackendError("its stream ended early")
                break
        if first is None:
            raise BackendError("its stream was empty")
        # The time between tokens says most, since neither the queue nor the prompt is in it.
        since, steps = first[0], (transcript.tokens - first[1]) / job.choices
        if steps < 2:
            since, steps = attempt.started, 1 + job.prompt_tokens / PROMPT_TOKENS_PER_STEP
        if held_up < (seconds := time.monotonic() - since) / 2:  # else it was the reader that we timed
            self._measure(offer, seconds, steps, attempt.mean_load)

    def _measure(self, offer: Offer, seconds: float, steps: float, load: float) -> None:
        backend = offer.backend
        if slowdown := backend.pace.measure(seconds, steps, load):
            # If all its peers have slowed too, it is the requests that have changed.
            half = (backend.pace.recent or 0) / 2
            peers = (peer for peer, _ in self.registry.catalog.current([offer.card.name]))
            if any(peer.state == "live" and (peer.pace.recent or 0) < half for peer in peers):
                backend.set_aside("slow", f"it takes {slowdown:.0f} times its usual time for a token")
                return
        backend.pace.accept()


def _require_final(reply: Reply, resuming: bool) -> None:
    """Raise, if another backend might answer otherwise."""
    if reply.status == 200 and not resuming:
        return
    code = reply.error.get("code")
    if reply.status == 429:
        raise BusyError(str(reply))
    if (resuming and reply.status < 500) or reply.status == 408 or code in _NOT_ITS_FAULT:
        raise DeclinedError(str(reply))
    is_refusal = 400 <= reply.status < 500 and reply.status != 401  # the key is ours, not the caller's
    if not (is_refusal or reply.status == 501 or code == "numerical_error"):
        raise BackendError(str(reply))


def _require_final_event(error: dict[str, Any]) -> None:
    code, problem = error.get("code"), f"it sent an error: {excerpt(error['message'])}"
    if code in (*_NOT_ITS_FAULT, "conflict"):
        raise DeclinedError(problem)
    if code not in ("numerical_error", 400) and error.get("type") != "invalid_request_error":
        raise BackendError(problem)
