"""The fleet's backends: those that were listed, and those that joined."""

import asyncio
import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import aiohttp

from truestep.fleet.backend import Backend
from truestep.fleet.catalog import Catalog
from truestep.fleet.plan import Plan
from truestep.fleet.probing import Prober

log = logging.getLogger(__name__)

TICK_SECONDS = 0.2

Role = Literal["replica", "encoder"]


@dataclass(frozen=True)
class Member:
    """A server that has joined."""

    role: Role
    instance: str  # new with each start of its process
    model: str
    expires: float


class Registry:
    def __init__(self, http: aiohttp.ClientSession, plan: Plan) -> None:
        self.backends: dict[str, Backend] = {}
        self.members: dict[str, Member] = {}
        self.catalog = Catalog(self.backends.values(), plan.aliases)
        self._http = http
        self._plan = plan
        self._probers: dict[Backend, Prober] = {}  # also of departed backends that still hold requests
        self._probes: dict[Backend, asyncio.Task[None]] = {}
        self._used_at = self._gathered_at = time.monotonic()
        for url, key in plan.keys.items():
            self._add(url, key)

    @property
    def encoders(self) -> dict[str, Member]:
        return {url: member for url, member in self.members.items() if member.role == "encoder"}

    async def probe(self, backends: Iterable[Backend]) -> None:
        await asyncio.gather(*(self._probe(self._probers[b]) for b in set(backends) if b in self._probers))

    async def wake(self) -> None:
        """Call before each request."""
        if self._asleep:
            await self.probe(backend for backend in self.backends.values() if backend.usable)
        self._used_at = time.monotonic()

    def expect_members(self, seconds: float) -> None:
        """If we have restarted, our members will be back within this time."""
        self._gathered_at = time.monotonic() + seconds

    async def gathered(self) -> None:
        """Wait until they are: part of a fleet would give wrong answers about what is served."""
        if (left := self._gathered_at - time.monotonic()) > 0:
            await asyncio.sleep(left)
            await self.probe(backend for backend in self.backends.values() if backend.state == "starting")

    async def watch(self) -> None:
        """Probe each backend when it is due, and drop members that have gone quiet, until cancelled."""
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                if not self._asleep:
                    self._tick()
        finally:
            for probe in self._probes.values():
                probe.cancel()
            await asyncio.gather(*self._probes.values(), return_exceptions=True)

    def join(self, url: str, member: Member, key: str | None) -> None:
        known = self.members.get(url)
        if known and (known.instance, known.role) != (member.instance, member.role):
            self.leave(url, "it has restarted")
        if url not in self.members:
            log.info("The %s at %s has joined", member.role, url)
        self.members[url] = member
        if member.role == "replica" and url not in self.backends:
            self._add(url, key)

    def leave(self, url: str, reason: str) -> None:
        log.info("The %s at %s has left: %s", self.members.pop(url).role, url, reason)
        if url in self.backends and url not in self._plan.keys:
            del self.backends[url]

    def keep_members(self) -> None:
        """We can hear no more heartbeats, but our last streams may still need another replica."""
        self.members = {url: replace(member, expires=math.inf) for url, member in self.members.items()}

    def interrupt(self, cause: str) -> None:
        for backend in self._probers:
            backend.interrupt(cause)

    @property
    def _asleep(self) -> bool:
        unused = time.monotonic() - self._used_at > self._plan.sleep_after
        return unused and not any(backend.interrupts for backend in self._probers)

    async def _probe(self, prober: Prober) -> None:
        await prober.probe()
        self.catalog.remember(prober.backend)

    def _add(self, url: str, key: str | None) -> None:
        self.backends[url] = backend = Backend(url, key)
        self._probers[backend] = Prober(self._http, backend, self._plan)

    def _tick(self) -> None:
        now = time.monotonic()
        for url in [url for url, member in self.members.items() if member.expires < now]:
            self.leave(url, "its heartbeats have stopped")
        self._probes = {backend: probe for backend, probe in self._probes.items() if not probe.done()}
        for backend, prober in list(self._probers.items()):
            if self.backends.get(backend.url) is not backend and not backend.interrupts:
                del self._probers[backend]
            elif prober.due and backend not in self._probes:
                self._probes[backend] = asyncio.create_task(self._probe(prober))
