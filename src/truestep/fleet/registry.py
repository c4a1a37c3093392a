"""The fleet's replicas, listed or joined, and which of them have the latest update of each model."""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from aiohttp import ClientSession

from truestep.errors import InvalidRequestError
from truestep.fleet.replica import ModelInfo, Replica
from truestep.fleet.settings import FleetConfig
from truestep.net.peers import PeerPool

log = logging.getLogger(__name__)

# The alias for requests that name no model.
DEFAULT = "default"

Role = Literal["replica", "encoder"]


class Candidate(NamedTuple):
    """A replica that lists a model or an adapter, and what it says of it."""

    replica: Replica
    info: ModelInfo


@dataclass(frozen=True)
class LatestUpdate:
    """The latest update of a model or an adapter."""

    time: float
    version: str | None
    incarnations: Collection[int] = ()  # of the replicas that took it but report no versions

    def reached(self, candidate: Candidate) -> bool:
        has_version = self.version is not None and candidate.info.version == self.version
        return has_version or candidate.replica.incarnation in self.incarnations


class ModelCatalog:
    """Replicas report when they were updated, so every gateway and client can tell who has missed out."""

    def __init__(self, replicas: Collection[Replica], aliases: Mapping[str, Sequence[str]]) -> None:
        self.aliases = aliases
        self.seen: dict[str, Candidate] = {}  # where each model was last served: it may come back
        self._replicas = replicas  # a live view
        self._updates: dict[
            str, LatestUpdate
        ] = {}  # those that we sent, which outlast the replicas that took them

    def models(self) -> list[str]:
        """The names of the served models, without adapters."""
        return list(dict.fromkeys(m.name for r in self._replicas for m in r.models.values() if m.is_model))

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.models(), *(name for r in self._replicas for name in r.models)]))

    def resolve(self, model: str | None, task: str | None = None) -> Sequence[str]:
        """The replicas' own names for what a request asks for. With no name, it is the task's model."""
        if model is not None:
            return self.aliases.get(model, [model])
        if DEFAULT in self.aliases:
            return self.aliases[DEFAULT]
        models = self._models_for(task) if task else self.models()
        if len(models) > 1:
            raise InvalidRequestError(f"give a model: there are several, {models!r:.500}", "model")
        return models

    def _models_for(self, task: str) -> list[str]:
        served = self.models()
        if fit := [name for name in served if self.candidates([name])[0].info.task in (task, None)]:
            return fit
        if gone := [name for name, (_, info) in self.seen.items() if info.task == task]:
            return gone[-1:]
        # If all replicas have answered, none is for this task, and one of them can say so best.
        return [] if self._awaits_replicas else served

    @property
    def _awaits_replicas(self) -> bool:
        return not self._replicas or any(not r.models and not r.usable for r in self._replicas)

    def candidates(self, names: Iterable[str]) -> list[Candidate]:
        return [Candidate(r, r.models[name]) for name in names for r in self._replicas if name in r.models]

    def current(self, names: Iterable[str]) -> list[Candidate]:
        """The candidates that have missed no update: an adapter's own, or its model's."""
        candidates = [candidate for name in names for candidate in self._up_to_date(name)]
        behind = {
            parent: {c.replica for c in self.candidates([parent])}
            - {c.replica for c in self._up_to_date(parent)}
            for parent in {info.parent for _, info in candidates if info.parent}
        }
        return [c for c in candidates if not c.info.parent or c.replica not in behind[c.info.parent]]

    def expects(self, names: Sequence[str]) -> bool:
        """Whether these may be served some day, rather than being a mistake."""
        return self._awaits_replicas or any(map(self._exists, names))

    def record_update(self, name: str, version: str | None, incarnations: Collection[int]) -> None:
        """With no version and no incarnations, it is an adapter's unloading."""
        latest = self._latest(name, self.candidates([name]))
        self._updates[name] = LatestUpdate(latest.time if latest else 0, version, incarnations)
        if not (version or incarnations or self.candidates([name])):
            del self._updates[name]  # nobody has missed it

    def _exists(self, name: str) -> bool:
        candidates = self.candidates([name])
        if latest := self._latest(name, candidates):
            return bool(latest.version or latest.incarnations)
        return bool(candidates) or name in self.seen

    def _up_to_date(self, name: str) -> list[Candidate]:
        candidates = self.candidates([name])
        latest = self._latest(name, candidates)
        return list(filter(latest.reached, candidates)) if latest else candidates

    def _latest(self, name: str, candidates: Sequence[Candidate]) -> LatestUpdate | None:
        ours = self._updates.get(name)
        newest = max((info for _, info in candidates), key=lambda info: info.updated, default=None)
        if newest and newest.updated > (ours.time if ours else 0):
            return LatestUpdate(newest.updated, newest.version)
        return ours


@dataclass(frozen=True)
class Member:
    """A server that has joined."""

    role: Role
    instance: str  # new with each start of its process
    model: str
    expires: float


class Registry(PeerPool[Replica]):
    def __init__(self, http: ClientSession, config: FleetConfig) -> None:
        super().__init__()
        self.members: dict[str, Member] = {}
        self.catalog = ModelCatalog(self.peers.values(), config.aliases)
        self._http = http
        self._config = config
        self._used_at = self._gathered_at = time.monotonic()
        for url, key in config.keys.items():
            self.add(Replica(http, url, key, config.probe_timeout))

    @property
    def usable(self) -> list[Replica]:
        return [replica for replica in self.peers.values() if replica.usable]

    @property
    def encoders(self) -> dict[str, Member]:
        return {url: member for url, member in self.members.items() if member.role == "encoder"}

    async def wake(self) -> None:
        """Call before each request: an idle client has stopped probing, so what it knows is old."""
        if self._asleep:
            await self.probe(self.usable)
        self._used_at = time.monotonic()

    def expect_members(self, seconds: float) -> None:
        """If this gateway has restarted, its members will have joined again within this time."""
        self._gathered_at = time.monotonic() + seconds

    async def gathered(self) -> None:
        """Wait for the expected members: part of a fleet would give wrong answers about what is served."""
        if (left := self._gathered_at - time.monotonic()) > 0:
            await asyncio.sleep(left)
            await self.probe(replica for replica in self.peers.values() if replica.state == "starting")

    def join(self, url: str, member: Member, key: str | None) -> None:
        known = self.members.get(url)
        if known and (known.instance, known.role) != (member.instance, member.role):
            self.leave(url, "it has restarted")
        if url not in self.members:
            log.info("The %s at %s has joined", member.role, url)
        self.members[url] = member
        if member.role == "replica" and url not in self.peers:
            self.add(Replica(self._http, url, key, self._config.probe_timeout))

    def leave(self, url: str, reason: str) -> None:
        log.info("The %s at %s has left: %s", self.members.pop(url).role, url, reason)
        if url not in self._config.keys:
            self.peers.pop(url, None)

    def keep_members(self) -> None:
        """A draining gateway hears no heartbeats, but its last streams may still need another replica."""
        self.members = {url: replace(member, expires=math.inf) for url, member in self.members.items()}

    async def probe_one(self, peer: Replica) -> None:
        await peer.probe()
        self.catalog.seen |= {
            name: Candidate(peer, info) for name, info in peer.models.items() if info.is_model
        }

    def tick(self) -> None:
        now = time.monotonic()
        for url in [url for url, member in self.members.items() if member.expires < now]:
            self.leave(url, "its heartbeats have stopped")
        if not self._asleep:
            super().tick()

    @property
    def _asleep(self) -> bool:
        unused = time.monotonic() - self._used_at > self._config.sleep_after
        return unused and not any(replica.attempts for replica in self.watched)
