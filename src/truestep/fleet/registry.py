"""The fleet's replicas, listed or joined, and which of them have the latest update of each model."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from aiohttp import ClientSession

from truestep.errors import InvalidRequestError
from truestep.fleet.order import UpdateOrder
from truestep.fleet.replica import ModelInfo, Replica
from truestep.fleet.settings import FleetConfig
from truestep.net.http import takes_connections
from truestep.net.ledger import ADAPTER, WEIGHTS, Marks, as_header, version_of
from truestep.net.peers import PeerPool

log = logging.getLogger(__name__)

# The alias for requests that name no model.
DEFAULT = "default"
# Of the news in one probe, which must stay well within a server's limit on headers.
NEWS_BYTES = 4096

Role = Literal["replica", "encoder"]


class Candidate(NamedTuple):
    """A replica that lists a model or an adapter, and what it says of it."""

    replica: Replica
    info: ModelInfo


class ModelCatalog:
    """What the replicas serve, and which of them have missed no update."""

    def __init__(self, replicas: Collection[Replica], aliases: Mapping[str, Sequence[str]]) -> None:
        self.aliases = aliases
        self.seen: dict[str, Candidate] = {}  # where each model was last served: it may come back
        self.order = UpdateOrder()
        # Listed replicas that have been frozen since a gateway started with no state: any may have an update
        # that no other knows of. That doubt ends for a model's slot once this gateway has updated it.
        self.frozen: set[Replica] = set()
        self.updated: set[tuple[str, str]] = set()
        self._replicas = replicas  # a live view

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
        models = self._models_for(task) if task else self._generating_models() or self.models()
        if len(models) > 1:
            raise InvalidRequestError(f"give a model: there are several, {models!r:.500}", "model")
        return models

    def _generating_models(self) -> list[str]:
        return [name for name in self.models() if self.candidates([name])[0].info.task in ("generate", None)]

    def _models_for(self, task: str) -> list[str]:
        served = self.models()
        if fit := [name for name in served if self.candidates([name])[0].info.task in (task, None)]:
            return fit
        if gone := [name for name, (_, info) in self.seen.items() if info.task == task]:
            return gone[-1:]
        # If all replicas have answered, none is for this task, and one of them can say so best.
        return [] if self._awaits_replicas else served[:1]

    @property
    def _awaits_replicas(self) -> bool:
        return not self._replicas or any(not r.models and not r.usable for r in self._replicas)

    def candidates(self, names: Iterable[str]) -> list[Candidate]:
        return [Candidate(r, r.models[name]) for name in names for r in self._replicas if name in r.models]

    def current(self, names: Iterable[str]) -> list[Candidate]:
        """The candidates that have missed no update: an adapter's own, or its model's."""
        return [c for c in self.candidates(names) if self._is_current(c) and not self.is_in_doubt(c)]

    def needs(self, info: ModelInfo) -> Marks:
        return self.order.needs(info.model, info.adapter)

    def is_in_doubt(self, candidate: Candidate) -> bool:
        replica, info = candidate
        if not (self.frozen and (report := replica.report(info.model)) and report["enabled"]):
            return False
        return not {(info.model, WEIGHTS), (info.model, info.slot)} <= self.updated

    def expects(self, names: Sequence[str]) -> bool:
        """Whether these may be served some day, rather than being a mistake."""
        return self._awaits_replicas or any(map(self._exists, names))

    def learn_from(self, replica: Replica) -> None:
        for name, info in replica.models.items():
            if info.is_model:
                self.seen[name] = Candidate(replica, info)
            if info.is_model and info.updates:
                # What it has heard comes first: it may hold the wrong content under the same number.
                for slot, mark in (*info.updates["heard"].items(), *info.updates["held"].items()):
                    self.order.learn(name, slot, mark)
            if info.version and info.updated and not replica.report(info.model):
                self.order.learn_unnumbered(info.model, info.slot, version_of(info.version), info.updated)

    def news_for(self, replica: Replica) -> dict[str, Marks]:
        """The newest updates that it has not heard of, as many as fit in a probe."""
        news: dict[str, Marks] = {}
        room = NEWS_BYTES
        for name, info in replica.models.items():
            if not (info.is_model and info.is_direct and info.updates and info.updates["enabled"]):
                continue
            for slot, mark in self.order.marks(name).items():
                if info.updates["heard"].get(slot) == mark:
                    continue
                if (size := len(as_header({name: {slot: mark}}))) <= room:
                    news.setdefault(name, {})[slot] = mark
                    room -= size
        return news

    def _is_current(self, candidate: Candidate) -> bool:
        replica, info = candidate
        return all(replica.held(info.model, slot).reaches(mark) for slot, mark in self.needs(info).items())

    def _exists(self, name: str) -> bool:
        """An adapter that nobody lists may be on its way back, and a listed one on its way out."""
        slot = ADAPTER + name
        marks = {model: mark for model in self.order.state.newest if (mark := self.order.newest(model, slot))}
        if any(
            mark.version is not None and self.order.can_replay(model, slot) for model, mark in marks.items()
        ):
            return True
        unloaded = {model for model, mark in marks.items() if mark.version is None}
        return name in self.seen or any(info.parent not in unloaded for _, info in self.candidates([name]))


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
        self.on_probe: Callable[[Replica], None] = lambda replica: None
        self._http = http
        self._config = config
        self._used_at = self._gathered_at = time.monotonic()
        self._keeps_order = False
        self._unheard: set[Replica] = set()
        for url, key in config.keys.items():
            self.add(Replica(http, url, key, config.probe_timeout))

    def keep_order(self, order: UpdateOrder, complete: bool) -> None:
        """For a gateway, before its first probe. `complete` says that `order` is from before its restart."""
        self.catalog.order, self._keeps_order = order, True
        self._unheard = set() if complete else set(self.peers.values())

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
        if self._keeps_order:
            peer.news = self.catalog.news_for(peer)
        await peer.probe()
        if self._keeps_order:
            self.catalog.learn_from(peer)
        else:  # a client cannot bring a replica up to date, so it follows what the replicas say now
            self.catalog.order = UpdateOrder()
            for replica in self.peers.values():
                self.catalog.learn_from(replica)
        if not peer.silent:
            self.catalog.frozen.discard(peer)
        if peer in self._unheard:
            self._unheard.remove(peer)
            if peer.silent and await takes_connections(peer.url, self._config.probe_timeout):
                self.catalog.frozen.add(peer)
        self.on_probe(peer)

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
