"""Health probes. A long prompt and a frozen server are both silent, but only the first answers these."""

import asyncio
import math
import time

import aiohttp

from truestep.fleet.attempt import BackendError, Reply, describe, is_refusal
from truestep.fleet.backend import Backend
from truestep.fleet.cards import read_cards
from truestep.fleet.plan import Plan

# Shorter than a replica takes to restart, so that one is never back unnoticed, without its updates.
INTERVAL = 2.0
# How long a backend that holds requests may be silent before it is probed.
SILENCE_SECONDS = 1.0
# One missed probe may be a stall of our own process, so it takes two.
MISSES = 2
# A draining server refuses probes while it finishes its requests. So does a machine that has rebooted.
DRAIN_SECONDS = 120.0


class Prober:
    def __init__(self, http: aiohttp.ClientSession, backend: Backend, plan: Plan) -> None:
        self.backend = backend
        self._http = http
        self._plan = plan
        self._turn = asyncio.Lock()  # so that an older answer never replaces a newer one
        self._asked_at = -math.inf
        self._misses = 0

    @property
    def due(self) -> bool:
        now, backend = time.monotonic(), self.backend
        if backend.interrupts and (
            self._misses or now - max(backend.heard_at, self._asked_at) > SILENCE_SECONDS
        ):
            return True
        if backend.state != "live" and now >= backend.retry_at:
            return True
        return backend.usable and now - self._asked_at > INTERVAL

    async def probe(self) -> None:
        """Bring what we know of the backend up to date. Callers that wait together share one probe."""
        called = time.monotonic()
        async with self._turn:
            if self._asked_at > called:
                return
            self._asked_at = time.monotonic()
            try:
                async with asyncio.timeout(self._plan.probe_timeout):
                    await self._ask()
            except TimeoutError:
                self._missed(f"it answers no probe within {self._plan.probe_timeout:g} s")
            except aiohttp.ClientError as error:
                if is_refusal(error):
                    self._refused(describe(error))
                else:
                    self._missed(describe(error))
            except BackendError as error:
                self.backend.set_aside("down", str(error))
            else:
                self.backend.answered()

    async def _ask(self) -> None:
        # Unlike our replicas, other servers may list their models long after they have died.
        ours = self.backend.state == "live" and any(card.from_replica for card in self.backend.cards.values())
        if not ours and (health := await self._get("/health")).status >= 500:
            raise BackendError(
                str(health) if b'"error"' in health.body else "it reports that it cannot serve"
            )
        models = await self._get("/v1/models")
        if models.status in (401, 403):
            raise BackendError("it refuses our API key" if self.backend.headers else "it wants an API key")
        if models.status != 200:
            raise BackendError(f"asked for /v1/models, {models}")
        try:
            self.backend.cards = read_cards(models.body)
        except ValueError:
            raise BackendError("its /v1/models is not in OpenAI's format") from None

    async def _get(self, path: str) -> Reply:
        backend = self.backend
        async with self._http.get(backend.url + path, headers=backend.headers, allow_redirects=False) as got:
            reply = Reply(got.status, got.content_type, await got.read())
        self._misses, backend.heard_at = 0, time.monotonic()
        return reply

    def _missed(self, problem: str) -> None:
        backend = self.backend
        # Some servers have no thread left for a probe while they stream.
        self._misses = 0 if backend.interrupts and backend.heard_at > self._asked_at else self._misses + 1
        if self._misses >= MISSES or not backend.usable:
            backend.set_aside("down", problem)
        if self._misses >= MISSES:
            backend.interrupt(problem)

    def _refused(self, problem: str) -> None:
        self._misses = 0
        self.backend.restarted()
        self.backend.set_aside("down", problem)
        if time.monotonic() - self.backend.heard_at > DRAIN_SECONDS:
            self.backend.interrupt(problem)
