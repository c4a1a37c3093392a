"""One request's search for a backend that will serve it, and when to give up."""

import asyncio
from collections.abc import Sequence

from truestep.errors import FleetUnavailableError, OverloadedError, TruestepError, UnknownModelError
from truestep.fleet.attempt import BackendError, BusyError, DiedError, MissingModelError, UnreachableError
from truestep.fleet.backend import Backend
from truestep.fleet.catalog import Offer
from truestep.fleet.job import OPENAI_PATHS, Job
from truestep.fleet.plan import Plan
from truestep.fleet.registry import Registry

# Between rounds. Together, the first three outlast a heartbeat: a restarted gateway refuses nobody.
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 8.0


class BrokenStreamError(FleetUnavailableError):
    """A stream's backend has failed, and no other can finish it. They may be fine for new requests."""


class Search:
    """Goes in rounds, each of which tries a backend at most once."""

    def __init__(self, registry: Registry, plan: Plan, job: Job) -> None:
        self._registry = registry
        self._catalog = registry.catalog
        self._plan = plan
        self._job = job
        self._names: Sequence[str] = ()
        self._errors: dict[Backend, BackendError] = {}
        self._tried: set[Backend] = set()
        self._failures = self._rounds = 0
        self._outdated = False  # what the backends serve has changed since they were probed

    async def options(self, fingerprint: str | None) -> list[Offer]:
        """The backends that may be tried next: for a stream that has begun, those with its fingerprint."""
        if refreshed := self._outdated:
            await self._refresh()
        while True:
            if self._registry.members:  # the first to rejoin may be one that has missed an update
                await self._registry.gathered()
            self._names = self._names or self._catalog.resolve(self._job.model)
            able = self._able(fingerprint)
            untried = [offer for offer in able if offer.backend.usable and offer.backend not in self._tried]
            spent = self._failures > self._plan.retries
            if untried and (not spent or self._plan.try_every_backend):
                return untried
            if not able and not fingerprint and not self._catalog.expects(self._names):
                if refreshed:
                    raise self._unknown_model()
                refreshed = True  # an adapter may have been loaded since the last probe
                await self._refresh()
            elif spent or self._rounds >= self._plan.retries:
                raise self._all_failed(fingerprint)
            else:
                await self._next_round()

    def failed(self, backend: Backend, error: BackendError) -> None:
        self._errors[backend] = error
        self._tried.add(backend)
        self._outdated = isinstance(error, MissingModelError)
        # The count limits the harm of a request that brings servers down, so only those that saw it count.
        self._failures += isinstance(error, DiedError) or not isinstance(error, UnreachableError)

    def advanced(self) -> None:
        """A stream has delivered tokens, so it may outlive any number of replicas."""
        self._failures = self._rounds = 0
        self._tried.clear()

    def _able(self, fingerprint: str | None) -> list[Offer]:
        if fingerprint:
            return [o for o in self._catalog.offers(self._names) if o.card.fingerprint == fingerprint]
        offers = self._catalog.current(self._names)
        if self._job.path in OPENAI_PATHS:
            return offers
        # Other servers lack the remaining routes, or mean something else by them.
        return [offer for offer in offers if offer.card.native] or offers

    async def _refresh(self) -> None:
        await self._registry.gathered()
        await self._registry.probe(backend for backend in self._registry.backends.values() if backend.usable)

    async def _next_round(self) -> None:
        await asyncio.sleep(min(FIRST_PAUSE * 2 ** min(self._rounds, 8), LONGEST_PAUSE))
        self._rounds += 1
        self._tried.clear()
        await self._registry.probe(self._concerned())

    def _concerned(self) -> list[Backend]:
        """Those that serve the model, or might. Failing that, all of them."""
        backends = list(self._registry.backends.values())
        return [b for b in backends if not b.cards or b.cards.keys() & self._names] or backends

    def _unknown_model(self) -> UnknownModelError:
        served = [name for name in self._catalog.names() if self._catalog.current([name])]
        message = f"the model {self._job.model!r:.200} is not served here; these are: {served!r:.500}"
        return UnknownModelError(message, "model")

    def _all_failed(self, fingerprint: str | None) -> TruestepError:
        able = {offer.backend for offer in self._able(fingerprint)}
        current = {offer.backend for offer in self._catalog.current(self._names)}

        def cause(backend: Backend) -> str:
            if not backend.usable:
                return str(backend.problem)
            if backend in self._errors:
                return str(self._errors[backend])
            if not backend.cards.keys() & self._names:
                return "it does not serve this model"
            if backend in able:
                return "it was not tried, since the retries had run out"
            if fingerprint:
                return "it would not give the same bits, so it cannot finish the stream"
            return "it has no such route" if backend in current else "it has missed an update"

        causes = {backend.url: cause(backend) for backend in (*self._errors, *self._concerned())}
        wanted = "this request" if self._job.model is None else f"{self._job.model!r:.200}"
        others_serve = fingerprint and any(backend.usable for backend in current - able)
        kind = BrokenStreamError if others_serve else FleetUnavailableError
        error = kind(f"no server could serve {wanted}", causes)
        if any(isinstance(self._errors.get(backend), BusyError) for backend in able if backend.usable):
            return OverloadedError(str(error))
        return error
