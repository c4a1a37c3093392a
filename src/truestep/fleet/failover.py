"""Serving a request from whichever replicas it takes. The gateway and the client both sit on this."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Self

from aiohttp import ClientSession

from truestep.errors import (
    EngineStoppedError,
    FleetUnavailableError,
    OverloadedError,
    TruestepError,
    UnknownModelError,
    UnknownResponseError,
)
from truestep.fleet.journal import Journal
from truestep.fleet.registry import Candidate, ModelCatalog, Registry
from truestep.fleet.replica import LoadSnapshot, Replica, steps_in
from truestep.fleet.requests import RoutedRequest
from truestep.fleet.routing import Router
from truestep.fleet.settings import FleetConfig
from truestep.fleet.streams import (
    BusyError,
    DeclinedError,
    MissingModelError,
    NotStoredError,
    Transcript,
    check_reply,
)
from truestep.net.http import open_session
from truestep.net.ledger import NEEDS_HEADER, as_header
from truestep.net.peers import Attempt
from truestep.net.replies import (
    DiedError,
    HttpReply,
    Json,
    OutOfDescriptorsError,
    PeerError,
    UnreachableError,
)

# Names the fleet that sent a request, so that a gateway can tell when it is its own replica.
SENDER_HEADER = "truestep-sender"
# A stream is measured this often, so that one that crawls need not end before it is noticed.
LAP_SECONDS = 2.0

# One whole reply, or a stream's events as they come.
Answer = AsyncGenerator[HttpReply | list[Json], None]

# Between the rounds of a search. The first three outlast a heartbeat, so a restarted gateway refuses nobody.
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 8.0


@asynccontextmanager
async def open_fleet(config: FleetConfig, journal: Journal | None = None) -> AsyncIterator["Fleet"]:
    """A fleet whose listed replicas have each been probed once. A gateway gives its `journal`."""
    async with open_session({SENDER_HEADER: uuid.uuid4().hex}) as http:
        fleet = Fleet(http, config)
        if journal:
            fleet.registry.keep_order(journal.order, journal.restored)
        await fleet.registry.probe(fleet.registry.peers.values())
        async with fleet.registry.watching():
            yield fleet


class Fleet:
    def __init__(self, http: ClientSession, config: FleetConfig) -> None:
        self.http = http
        self.config = config
        self.registry = Registry(http, config)
        self.router = Router()
        self.resumed_streams = 0
        self._stopped: str | None = None

    def stop(self, reason: str) -> None:
        """Fail every request that is running."""
        self._stopped = reason
        for replica in self.registry.watched:
            replica.interrupt(reason)

    async def answer(self, request: RoutedRequest) -> Answer:
        """A replica's refusal of a bad request is an answer too. It raises when no replica gives one."""
        search, transcript = ReplicaSearch(self.registry, self.config, request), Transcript.of(request)
        await self.registry.wake()
        while not self._stopped:
            candidate, uncached = self.router.choose(request, await search.options(transcript.fingerprint))
            replica, delivered = candidate.replica, transcript.tokens
            try:
                async with aclosing(self._attempt(request, candidate, uncached, transcript)) as parts:
                    async for part in parts:
                        yield part
            except OutOfDescriptorsError as error:
                raise OverloadedError(str(error)) from None
            except PeerError as error:
                if self._stopped:
                    break
                _blame(replica, error)
                if transcript.complete:
                    return
                if transcript.events and not transcript.resumable:
                    raise BrokenStreamError("the stream broke off", {replica.url: str(error)}) from None
                if transcript.tokens > delivered:
                    search.advanced()
                search.failed(replica, error)
            else:
                replica.outcomes["answered"] += 1
                return
        raise EngineStoppedError(self._stopped)

    async def _attempt(
        self, request: RoutedRequest, candidate: Candidate, uncached: int, transcript: Transcript
    ) -> Answer:
        payload = request.payload(candidate.info, transcript.resume(candidate.info))
        headers = dict(request.headers)
        # It may have restarted since our last probe, so it checks too. A stream keeps its weights.
        if not transcript.fingerprint and (needs := self.registry.catalog.needs(candidate.info)):
            headers[NEEDS_HEADER] = as_header({candidate.info.model: needs})
        with (
            Attempt(candidate.replica, self.config.reply_timeout) as attempt,
            LoadMeter(self.registry.catalog, candidate, request, uncached) as meter,
        ):
            streams = await attempt.send(request.path_for(candidate.info), payload, headers)
            request.reply_headers, request.served_name = attempt.reply_headers, candidate.info.name
            if streams:
                self.resumed_streams += transcript.events > 0
                async with aclosing(transcript.relay(attempt)) as batches:
                    async for batch in batches:
                        arrived = meter.tokens_came(transcript.tokens)
                        yield batch
                        meter.reader_seconds += time.monotonic() - arrived
                meter.stream_ended(transcript.tokens, transcript.complete)
                return
            reply = await attempt.whole_reply()
            check_reply(reply, resuming=transcript.fingerprint is not None)
            if reply.status == 200 and request.route.task:
                meter.reply_came(reply.body)
        yield reply


class LoadMeter:
    """Counts a request as a replica's load while it is open, and measures the replica's latency by it.

    A stream is measured in laps, from its first token on, so that the queue is left out.
    """

    def __init__(
        self, catalog: ModelCatalog, candidate: Candidate, request: RoutedRequest, uncached: int
    ) -> None:
        self.reader_seconds = 0.0  # of this lap, spent waiting for the caller to read
        self._catalog = catalog
        self._candidate = candidate
        self._load = candidate.replica.load
        self._request = request
        self._prompt = uncached  # tokens that the replica has still to compute
        self._started = self._lap = self._load.snapshot()
        self._laps = self._tokens_before_lap = 0

    def __enter__(self) -> Self:
        self._load.add(self._request.load)
        self._load.prompt_tokens_sent += self._prompt
        return self

    def __exit__(self, *_: object) -> None:
        self._load.prompt_tokens_done += self._prompt
        self._load.add(-self._request.load)

    def reply_came(self, body: bytes) -> None:
        self._measure(self._started, steps_in(body, self._request.choices, self._prompt))

    def tokens_came(self, total: int) -> float:
        """Returns the time."""
        now = time.monotonic()
        if not self._laps or now - self._lap.time > LAP_SECONDS:
            if self._laps:
                self._end_lap(self._lap, total)
            self._load.prompt_tokens_done += self._prompt
            self._prompt, self._tokens_before_lap, self.reader_seconds = 0, total, 0.0
            self._lap = self._load.snapshot()
            self._laps += 1
        return now

    def stream_ended(self, total: int, complete: bool) -> None:
        if total - self._tokens_before_lap > self._request.choices:
            self._end_lap(self._lap, total)
        elif self._laps == 1 and complete:  # it came all at once
            self._end_lap(self._started, total)

    def _end_lap(self, start: LoadSnapshot, total: int) -> None:
        if self.reader_seconds < (time.monotonic() - start.time) / 2:  # else it was the reader that we timed
            self._measure(start, (total - self._tokens_before_lap) / self._request.choices)

    def _measure(self, start: LoadSnapshot, steps: float) -> None:
        replica, info = self._candidate
        if not replica.is_timed_by(info):
            return
        seconds, work = self._load.since(start, steps)
        if slowdown := replica.latency.measure(seconds, work, self._load.prompt_tokens_since(start)):
            # If all its peers have slowed too, it is the requests that have changed.
            half = (replica.latency.recent or 0) / 2
            peers = (peer for peer, _ in self._catalog.current([info.name]))
            if any(peer.state == "live" and (peer.latency.recent or 0) < half for peer in peers):
                replica.set_aside("slow", f"it takes {slowdown:.0f} times its usual time for a token")
                return
        replica.latency.accept()


def _blame(replica: Replica, error: PeerError) -> None:
    replica.outcomes["declined" if isinstance(error, DeclinedError) else "failed"] += 1
    if isinstance(error, UnreachableError):
        replica.set_aside("down", str(error))
    elif not isinstance(error, DeclinedError):
        # Its own words may quote the prompt, so they go to the caller only, not to the log.
        replica.set_aside("failing", str(error).partition(": ")[0])


class BrokenStreamError(FleetUnavailableError):
    """A stream's replica has failed, and no other can finish it. They may be fine for new requests."""


class ReplicaSearch:
    """One request's search for a replica. It goes in rounds, each of which tries a replica at most once."""

    def __init__(self, registry: Registry, config: FleetConfig, request: RoutedRequest) -> None:
        self._registry = registry
        self._catalog = registry.catalog
        self._config = config
        self._request = request
        self._names: Sequence[str] = ()
        self._errors: dict[Replica, PeerError] = {}
        self._tried: set[Replica] = set()
        self._failures = self._rounds = 0
        self._outdated = False  # what the replicas serve has changed since they were probed

    async def options(self, fingerprint: str | None) -> list[Candidate]:
        """The replicas that may be tried next: for a stream that has begun, those with its fingerprint."""
        refreshed = self._outdated
        if refreshed:
            await self._refresh()
        while True:
            if self._registry.members:  # the first to rejoin may be one that has missed an update
                await self._registry.gathered()
            self._names = self._names or self._catalog.resolve(self._request.model, self._request.route.task)
            able = self._able(fingerprint)
            untried = [c for c in able if c.replica.usable and c.replica not in self._tried]
            spent = self._failures > self._config.retries
            if untried and (not spent or self._config.try_every_replica):
                return untried
            self._check_stored(able)
            if not able and not fingerprint and not self._catalog.expects(self._names):
                if refreshed:
                    raise self._unknown_model()
                refreshed = True  # an adapter may have been loaded since the last probe
                await self._refresh()
            elif spent or self._rounds >= self._config.retries:
                raise self._all_failed(fingerprint)
            else:
                await self._next_round()

    def failed(self, replica: Replica, error: PeerError) -> None:
        self._errors[replica] = error
        self._tried.add(replica)
        self._outdated = isinstance(error, MissingModelError)
        # The count limits the harm of a request that brings servers down, so only those that saw it count.
        if isinstance(error, DiedError) or not isinstance(error, UnreachableError | NotStoredError):
            self._failures += 1

    def advanced(self) -> None:
        """A stream has delivered tokens, so it may outlive any number of replicas."""
        self._failures = self._rounds = 0
        self._tried.clear()

    def _check_stored(self, able: Sequence[Candidate]) -> None:
        """If no replica that answers has the response that the request continues, waiting will not help."""
        errors = [self._errors.get(replica) for replica, _ in able if replica.usable]
        if errors and all(isinstance(error, NotStoredError) for error in errors):
            raise UnknownResponseError(str(errors[0]), "previous_response_id")

    def _able(self, fingerprint: str | None) -> list[Candidate]:
        if fingerprint:
            return [c for c in self._catalog.candidates(self._names) if c.info.fingerprint == fingerprint]
        candidates = self._catalog.current(self._names)
        return [candidate for candidate in candidates if self._request.suits(candidate.info)] or candidates

    async def _refresh(self) -> None:
        await self._registry.gathered()
        await self._registry.probe(self._registry.usable)

    async def _next_round(self) -> None:
        await asyncio.sleep(min(FIRST_PAUSE * 2 ** min(self._rounds, 8), LONGEST_PAUSE))
        self._rounds += 1
        self._tried.clear()
        await self._registry.probe(self._concerned() or self._registry.peers.values())

    def _concerned(self) -> list[Replica]:
        """The replicas that serve the model, or have not yet said what they serve."""
        return [r for r in self._registry.peers.values() if not r.models or r.models.keys() & self._names]

    def _unknown_model(self) -> UnknownModelError:
        served = [name for name in self._catalog.names() if self._catalog.current([name])]
        message = f"the model {self._request.model!r:.200} is not served here; these are: {served!r:.500}"
        return UnknownModelError(message, "model")

    def _all_failed(self, fingerprint: str | None) -> TruestepError:
        able = {candidate.replica for candidate in self._able(fingerprint)}
        current = {candidate.replica for candidate in self._catalog.current(self._names)}

        def cause(replica: Replica) -> str:
            if not replica.usable:
                return str(replica.problem)
            if replica in self._errors:
                return str(self._errors[replica])
            if not replica.models.keys() & self._names:
                return "it does not serve this model"
            if replica in able:
                return "it was not tried, since the retries had run out"
            if fingerprint:
                return "it would not give the same bits, so it cannot finish the stream"
            if replica in current:
                return "it has no such route"
            if any(self._catalog.is_in_doubt(Candidate(replica, info)) for info in replica.models.values()):
                frozen = min(each.url for each in self._catalog.frozen)
                return f"{frozen} is frozen, and may have a newer update: end it, or send an update"
            if replica.update_problem:
                return f"it has missed an update, and has not taken it since: {replica.update_problem}"
            return "it has missed an update"

        causes = {replica.url: cause(replica) for replica in (*self._errors, *self._concerned())}
        if not causes:
            last_seen = (
                self._catalog.seen[name].replica for name in self._names if name in self._catalog.seen
            )
            causes = {replica.url: "it served this model, but no longer does" for replica in last_seen}
        name = self._request.model or next(iter(self._names), None)
        wanted = "this request" if name is None else f"{name!r:.200}"
        others_serve = fingerprint and any(replica.usable for replica in current - able)
        kind = BrokenStreamError if others_serve else FleetUnavailableError
        error = kind(f"no server could serve {wanted}", causes)
        if any(isinstance(self._errors.get(replica), BusyError) for replica in able if replica.usable):
            return OverloadedError(str(error))
        return error
