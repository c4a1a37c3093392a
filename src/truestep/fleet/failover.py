"""Serving a request from whichever backends it takes. The gateway and the client both sit on this."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

import aiohttp

from truestep.errors import EngineStoppedError
from truestep.fleet.attempt import (
    Attempt,
    BackendError,
    DeclinedError,
    Reply,
    UnreachableError,
)
from truestep.fleet.backend import Backend
from truestep.fleet.cards import Json
from truestep.fleet.catalog import Offer
from truestep.fleet.job import Job
from truestep.fleet.load import Reading, steps_in
from truestep.fleet.plan import Plan
from truestep.fleet.registry import Registry
from truestep.fleet.routing import Router
from truestep.fleet.search import BrokenStreamError, Search
from truestep.fleet.transcript import Transcript
from truestep.fleet.verdicts import judge_reply

# Names the fleet that sent a request, so that a gateway can tell when it is its own backend.
SENDER_HEADER = "truestep-sender"
# Shorter than other servers keep an idle connection, which is 5 s for many.
KEEP_ALIVE_SECONDS = 4.0
# A stream is measured this often, so that one that crawls need not end before it is noticed.
LAP_SECONDS = 2.0

# One whole reply, or a stream's chunks as they come.
Answer = AsyncGenerator[Reply | list[Json], None]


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
        await self.registry.wake()
        while not self._stopped:
            offer, uncached = self.router.choose(job, await search.options(transcript.fingerprint))
            backend, delivered = offer.backend, transcript.tokens
            try:
                async with aclosing(self._attempt(job, offer, uncached, transcript)) as parts:
                    async for part in parts:
                        yield part
            except BackendError as error:
                if self._stopped:
                    break
                _blame(backend, error)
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

    async def _attempt(self, job: Job, offer: Offer, uncached: int, transcript: Transcript) -> Answer:
        payload = job.payload(offer.card, transcript.resume(offer.card))
        with Attempt(self.http, offer.backend, self.plan.reply_timeout, job.load, uncached) as attempt:
            if await attempt.send(job.path, payload, job.headers):
                self.resumed_streams += transcript.chunks > 0
                async with aclosing(self._timed(job, offer, attempt, transcript)) as batches:
                    async for batch in batches:
                        yield batch
                return
            reply = await attempt.whole()
            judge_reply(reply, resuming=transcript.fingerprint is not None)
            if reply.status == 200 and job.runs_model:
                self._measure(offer, attempt.started, steps_in(reply.body, job.choices, uncached))
        yield reply

    async def _timed(self, job: Job, offer: Offer, attempt: Attempt, transcript: Transcript) -> Answer:
        """Measures from the first token on, so that the queue is left out, and as the stream goes."""
        load, lap, tokens, held_up = offer.backend.load, attempt.started, 0, 0.0

        def end_lap(start: Reading) -> None:
            if held_up < (time.monotonic() - start.time) / 2:  # else it was the reader that we timed
                self._measure(offer, start, (transcript.tokens - tokens) / job.choices)

        laps = 0
        async with aclosing(transcript.relay(attempt)) as batches:
            async for batch in batches:
                now = time.monotonic()
                if not laps or now - lap.time > LAP_SECONDS:
                    if laps:
                        end_lap(lap)
                    attempt.prompt_is_done()
                    lap, tokens, held_up, laps = load.read(), transcript.tokens, 0.0, laps + 1
                yield batch
                held_up += time.monotonic() - now
        if transcript.tokens - tokens > job.choices:
            end_lap(lap)
        elif laps == 1 and transcript.complete:  # it came all at once
            end_lap(attempt.started)

    def _measure(self, offer: Offer, start: Reading, steps: float) -> None:
        backend = offer.backend
        if slowdown := backend.pace.measure(*backend.load.since(start, steps)):
            # If all its peers have slowed too, it is the requests that have changed.
            half = (backend.pace.recent or 0) / 2
            peers = (peer for peer, _ in self.registry.catalog.current([offer.card.name]))
            if any(peer.state == "live" and (peer.pace.recent or 0) < half for peer in peers):
                backend.set_aside("slow", f"it takes {slowdown:.0f} times its usual time for a token")
                return
        backend.pace.accept()


def _blame(backend: Backend, error: BackendError) -> None:
    backend.outcomes["declined" if isinstance(error, DeclinedError) else "failed"] += 1
    if isinstance(error, UnreachableError):
        backend.set_aside("down", str(error))
    elif not isinstance(error, DeclinedError):
        # Its own words may quote the prompt, so they go to the caller only, not to the log.
        backend.set_aside("failing", str(error).partition(": ")[0])
