"""A pool of servers that are probed, set aside when they fail, and taken back after a growing pause.

A server that computes a long prompt and one that has frozen are both silent, but only the first answers
probes. So a request has no short timeout: it is interrupted when its server's probes fail, and its owner
then takes it to another peer. The fleet's replicas and a server's encoder workers are both such pools.
"""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from itertools import count
from typing import Generic, Literal, Self, TypeVar

from aiohttp import ClientConnectionError, ClientConnectorError, ClientResponse, ClientSession

from truestep.net.addresses import authorization
from truestep.net.http import NETWORK_ERRORS, Payload, explain, fetch, send
from truestep.net.replies import (
    DiedError,
    HttpReply,
    OutOfDescriptorsError,
    PeerError,
    RefusedError,
    UnreachableError,
)

log = logging.getLogger(__name__)

# A slow or failing peer answers its probes, so it is still better than none.
State = Literal["starting", "live", "slow", "failing", "down"]

TICK_SECONDS = 0.2
# Shorter than a server takes to restart, so that one is never back unnoticed, without its updates.
PROBE_INTERVAL = 2.0
# How long a peer that holds requests may be silent before it is probed.
SILENCE_SECONDS = 1.0
# One missed probe may be a stall of our own process, so it takes two.
MISSES = 2

FIRST_PAUSE = 0.5
# A probe costs nothing, but trying a slow or failing peer again costs somebody's request.
LONGEST_PAUSE = {"down": 4.0, "slow": 30.0, "failing": 30.0}
# After this long without trouble, the pauses start from the shortest again.
FORGIVEN_SECONDS = 60.0

_STREAM_TYPES = ("text/event-stream", "application/x-ndjson")
_INCARNATIONS = count()


class Peer(ABC):
    """One server, as its callers see it. Changed only on the event loop's thread."""

    def __init__(self, http: ClientSession, url: str, key: str | None, probe_timeout: float) -> None:
        self.http = http
        self.url = url
        self.headers = authorization(key)
        self.state: State = "starting"
        self.problem: str | None = "it has not answered yet"
        self.incarnation = next(_INCARNATIONS)  # changes with a restart, which loses caches and updates
        self.silent = False  # its last probe timed out
        self.attempts: set[Attempt] = set()  # in flight
        self.heard_at = self.retry_at = self._probed_at = -math.inf
        self._probe_timeout = probe_timeout
        self._probing = asyncio.Lock()  # so that an older answer never replaces a newer one
        self._misses = 0
        self._pause = 0.0

    @abstractmethod
    async def check(self) -> None:
        """Ask the server who it is, with `get`. Raises PeerError if it cannot be used."""

    @property
    def usable(self) -> bool:
        return self.state not in ("starting", "down")

    @property
    def probed_when_idle(self) -> bool:
        return True

    @property
    def probe_is_due(self) -> bool:
        now = time.monotonic()
        if self.attempts and (self._misses or now - max(self.heard_at, self._probed_at) > SILENCE_SECONDS):
            return True
        if self.state != "live" and now >= self.retry_at:
            return True
        return self.usable and self.probed_when_idle and now - self._probed_at > PROBE_INTERVAL

    async def probe(self) -> None:
        """Bring what we know of the peer up to date. Callers that wait together share one probe."""
        called = time.monotonic()
        async with self._probing:
            if self._probed_at > called:
                return
            self._probed_at, silent = time.monotonic(), False
            try:
                async with asyncio.timeout(self._probe_timeout):
                    await self.check()
            except OutOfDescriptorsError:
                return
            except TimeoutError:
                silent = True
                self._missed(f"it answers no probe within {self._probe_timeout:g} s")
            except RefusedError as error:
                self._refused(str(error))
            except _UnansweredError as error:
                self._missed(str(error))
            except PeerError as error:
                self.set_aside("down", str(error))
            else:
                self.passed_probe()
            self.silent = silent

    async def get(self, path: str, headers: Mapping[str, str] | None = None) -> HttpReply:
        try:
            reply = await fetch(self.http, self.url + path, headers={**(headers or {}), **self.headers})
        except (RefusedError, OutOfDescriptorsError):
            raise
        except PeerError as error:
            raise _UnansweredError(str(error)) from None
        self._misses, self.heard_at = 0, time.monotonic()
        return reply

    def set_aside(self, state: Literal["slow", "failing", "down"], problem: str) -> None:
        if state != "down" and self.state != "live":
            return  # requests that fail together count once
        if state != self.state:
            log.warning("%s is set aside: %s", self, problem)
        now = time.monotonic()
        if state == self.state and now < self.retry_at:
            self.problem = problem
            return
        if now - self.retry_at > FORGIVEN_SECONDS:
            self._pause = 0
        self._pause = min(max(2 * self._pause, FIRST_PAUSE), LONGEST_PAUSE[state])
        self.state, self.problem, self.retry_at = state, problem, now + self._pause

    def passed_probe(self) -> None:
        """Take the peer back. A slow or failing one must also have sat out its pause."""
        if self.state == "live" or (self.usable and time.monotonic() < self.retry_at):
            return
        log.info("%s is in use", self)
        self.state, self.problem = "live", None

    def restarted(self) -> None:
        self.incarnation = next(_INCARNATIONS)

    def interrupt(self, cause: str) -> None:
        for attempt in list(self.attempts):
            attempt.interrupt(cause)

    def _missed(self, problem: str) -> None:
        # Some servers have no thread left for a probe while they stream.
        self._misses = 0 if self.attempts and self.heard_at > self._probed_at else self._misses + 1
        if self._misses >= MISSES or not self.usable:
            self.set_aside("down", problem)
        if self._misses >= MISSES:
            self.interrupt(problem)

    def _refused(self, problem: str) -> None:
        """Its requests stay, since it may be draining. After a reboot, TCP's keep-alive ends them."""
        self._misses = 0
        self.restarted()
        self.set_aside("down", problem)


class _UnansweredError(PeerError):
    """A probe got no reply, which counts as a miss."""


P = TypeVar("P", bound=Peer)


class PeerPool(Generic[P]):
    def __init__(self) -> None:
        self.peers: dict[str, P] = {}  # by URL. One that is deleted is watched until its requests have ended
        self.watched: set[P] = set()
        self._probes: dict[P, asyncio.Task[None]] = {}

    def add(self, peer: P) -> None:
        self.peers[peer.url] = peer
        self.watched.add(peer)

    async def probe(self, peers: Iterable[P]) -> None:
        await asyncio.gather(*map(self.probe_one, set(peers)))

    async def probe_one(self, peer: P) -> None:
        await peer.probe()

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Meanwhile, each peer is probed when that is due."""
        ticking = asyncio.create_task(self._keep_ticking())
        try:
            yield
        finally:
            tasks = [ticking, *self._probes.values()]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def tick(self) -> None:
        self._probes = {peer: probe for peer, probe in self._probes.items() if not probe.done()}
        for peer in list(self.watched):
            if self.peers.get(peer.url) is not peer and not peer.attempts:
                self.watched.remove(peer)
            elif peer.probe_is_due and peer not in self._probes:
                self._probes[peer] = asyncio.create_task(self.probe_one(peer))

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.tick()


class Attempt:
    """One request's stay at one peer, which a failed probe can interrupt. Every failure is a `PeerError`."""

    def __init__(self, peer: Peer, longest_silence: float) -> None:
        self._peer = peer
        self._longest_silence = longest_silence
        self._response: ClientResponse | None = None
        self._arrived = False  # the peer may have seen the request
        self._sending: asyncio.Timeout | None = None
        self._waiting_since: float | None = None  # None while it is we who keep the peer waiting
        self._interruption: str | None = None

    def __enter__(self) -> Self:
        self._peer.attempts.add(self)
        self._watch_silence()
        return self

    def __exit__(self, *_: object) -> None:
        self._alarm.cancel()
        self._peer.attempts.discard(self)
        if self._response:
            self._response.release()  # closes an unfinished one, which stops the peer's work

    async def send(
        self,
        path: str,
        body: Payload | None,
        headers: Mapping[str, str],
        method: str = "POST",
        once_with: ClientSession | None = None,
    ) -> bool:
        """Returns whether the reply is a stream.

        A peer may close an idle connection just as we reuse it, so the request is sent again if its
        connection breaks. One that must not run twice gives `once_with`, a session that reuses none.
        """
        self._check_interruption()
        url, headers = self._peer.url + path, {**headers, **self._peer.headers}
        self._waiting_since = time.monotonic()
        try:
            async with asyncio.timeout(None) as self._sending:
                try:
                    self._response = await send(once_with or self._peer.http, url, body, headers, method)
                except ClientConnectionError as error:
                    if once_with or isinstance(error, ClientConnectorError):
                        raise
                    self._arrived = True
                    self._response = await send(self._peer.http, url, body, headers, method)
        except NETWORK_ERRORS as error:
            raise self._failure(error) from None
        finally:
            self._sending = None
        self._heard()
        self._check_interruption()
        return self._response.status == 200 and self._response.content_type in _STREAM_TYPES

    @property
    def reply_headers(self) -> Mapping[str, str]:
        assert self._response
        return self._response.headers

    async def whole_reply(self) -> HttpReply:
        response = self._response
        assert response
        pieces = []
        while piece := await self.next_piece():
            pieces.append(piece)
        reply = HttpReply(response.status, response.content_type, b"".join(pieces), response.headers)
        # With neither header, a reply ends where the connection does, even if its server died.
        framed = "Content-Length" in response.headers or "Transfer-Encoding" in response.headers
        if reply.status == 200 and not framed and isinstance(reply.json(), str):
            raise PeerError("its reply was cut short")
        return reply

    async def next_piece(self) -> bytes:
        """What has arrived of the reply; nothing, once it has ended."""
        assert self._response
        self._waiting_since = time.monotonic()
        try:
            piece = await self._response.content.readany()
        except NETWORK_ERRORS as error:
            raise self._failure(error) from None
        self._heard()
        return piece

    def interrupt(self, cause: str) -> None:
        self._interruption = cause
        if self._sending and not self._sending.expired():
            self._sending.reschedule(0)
        # A reply that has all arrived is good, whatever becomes of its server while a slow caller reads.
        elif self._response and not self._response.content.is_eof():
            self._response.content.set_exception(PeerError(cause))

    def _check_interruption(self) -> None:
        if self._interruption:
            raise PeerError(self._interruption)

    def _heard(self) -> None:
        self._waiting_since, self._peer.heard_at = None, time.monotonic()

    def _failure(self, error: Exception) -> PeerError:
        failure = explain(error)
        if isinstance(failure, RefusedError):
            self._peer.restarted()
        if self._interruption:
            return PeerError(self._interruption)
        if self._arrived and isinstance(failure, UnreachableError):
            return DiedError(str(failure))
        return failure

    def _watch_silence(self) -> None:
        """One timer serves the whole request: one for each piece would cost more than relaying it."""
        silent = 0 if self._waiting_since is None else time.monotonic() - self._waiting_since
        if silent >= self._longest_silence:
            self.interrupt(f"it sent nothing for {self._longest_silence:g} s")
        else:
            loop = asyncio.get_running_loop()
            self._alarm = loop.call_later(self._longest_silence - silent, self._watch_silence)
