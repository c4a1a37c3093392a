"""Sending an update to every replica of a model, and later to each that has missed it."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode
from weakref import WeakKeyDictionary

from pydantic_core import to_json
from starlette.exceptions import HTTPException

from truestep.errors import FleetUnavailableError, InvalidRequestError, UnknownModelError
from truestep.fleet.failover import Fleet
from truestep.fleet.journal import Journal, JournalError
from truestep.fleet.order import Update
from truestep.fleet.replica import Replica
from truestep.net.http import Payload, open_session
from truestep.net.ledger import (
    FROM_DISK,
    FROM_STREAM,
    LOAD,
    NUMBER_HEADER,
    RESUME,
    SWITCHES,
    UNKNOWN,
    UNLOAD,
    WAKE_UP,
    Mark,
    slot_of,
    version_of,
)
from truestep.net.peers import Attempt
from truestep.net.replies import HttpReply, Json, PeerError, UnreachableError

log = logging.getLogger(__name__)

RESETS = ("/reset_prefix_cache", "/reset_encoder_cache")
UPDATE_PATHS = (LOAD, UNLOAD, FROM_DISK, FROM_STREAM, *RESETS, *SWITCHES)

# Between attempts to bring a replica up to date. Each may make it read a whole checkpoint.
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 60.0

Query = Sequence[tuple[str, str]]
T = TypeVar("T")


class Delivery(NamedTuple):
    replica: Replica
    outcome: Json | HttpReply | PeerError  # the reply's fields, if it took the update


@dataclass
class _CatchingUp:
    numbers: list[int]  # of the updates that were last tried
    pause: float = 0
    retry_at: float = 0
    running: bool = False


@asynccontextmanager
async def sending_updates(fleet: Fleet, journal: Journal) -> AsyncIterator["Updates"]:
    updates = Updates(fleet, journal)
    fleet.registry.on_probe = updates.look_after
    try:
        yield updates
    finally:
        fleet.registry.on_probe = lambda replica: None
        await updates.cancel()


class Updates:
    def __init__(self, fleet: Fleet, journal: Journal) -> None:
        self._fleet = fleet
        self._registry = fleet.registry
        self._catalog = fleet.registry.catalog
        self._journal = journal
        self._order = journal.order
        # One update at a time. Resuming has a turn of its own, since new weights may be waiting for it.
        self._turns: defaultdict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._sending: set[tuple[str, str]] = set()  # models and slots
        self._catching_up: WeakKeyDictionary[Replica, _CatchingUp] = WeakKeyDictionary()
        self._tasks: set[asyncio.Task[Any]] = set()

    async def apply(self, path: str, body: Json, model: str | None, query: Query = ()) -> HttpReply:
        """It goes on if the caller leaves, since half an update would split the fleet."""
        model = body.pop("model", None) or model
        if not isinstance(model, str | None):
            raise InvalidRequestError("model must be a string", "model")
        if path in (LOAD, UNLOAD) and not isinstance(body.get("lora_name"), str):
            raise InvalidRequestError("lora_name must be a string", "lora_name")

        async def in_turn() -> HttpReply:
            async with self._turns[path if path in RESETS else SWITCHES.get(path)]:
                models = await self._prepare(path, body, model)
                reply = await self._send_to_all(path, models, body, query)
            if path == RESUME and reply.status == 200:
                # That has ended a sleep of level 0 too, which a restarted replica must not be sent.
                for name in filter(self._order.is_paused_by_sleep, models):
                    await self.apply(WAKE_UP, {}, name, [("tags", "scheduling")])
            return reply

        return await asyncio.shield(self._start(in_turn()))

    async def apply_stream(self, weights: AsyncIterable[bytes], model: str | None, query: Query) -> HttpReply:
        """One upload is read at a time, which bounds the disk that they take."""

        async def in_turn() -> HttpReply:
            async with self._turns[FROM_STREAM]:
                candidates = self._catalog.candidates(await self._prepare(FROM_STREAM, {}, model))
                if not candidates:
                    raise FleetUnavailableError("no server took the update", {})
                if not any(info.updates and info.updates["streams"] for _, info in candidates):
                    raise HTTPException(403, "no replica takes streamed weights: see --weight-transfer")
                async with self._journal.spooled(weights) as spool, self._turns[None]:
                    models = await self._prepare(FROM_STREAM, {}, model)
                    return await self._send_to_all(FROM_STREAM, models, {}, query, spool)

        return await asyncio.shield(self._start(in_turn()))

    def look_after(self, replica: Replica) -> None:
        """After each probe: record what it has taught us, and bring the replica up to date if it is not."""
        if self._journal.is_due:
            self._start(self._save_or_warn())
        progress = self._catching_up.get(replica)
        if (progress and progress.running) or not replica.usable:
            return
        if not (numbers := [update.number for update in self._missed(replica)]):
            self._catching_up.pop(replica, None)
            replica.update_problem = None
            return
        if not progress or progress.numbers != numbers:
            self._catching_up[replica] = progress = _CatchingUp(numbers)
        if time.monotonic() >= progress.retry_at:
            progress.running = True
            self._start(self._catch_up(replica, progress))

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _prepare(self, path: str, body: Json, model: str | None) -> Sequence[str]:
        """The models to update. Replicas are probed first, so that our number is above all of theirs."""
        if self._registry.members:
            await self._registry.gathered()
        await self._registry.probe(r for r in self._registry.peers.values() if r.usable or not r.silent)
        return self._models(path, body, model)

    async def _send_to_all(
        self, path: str, models: Sequence[str], body: Json, query: Query, spool: str | None = None
    ) -> HttpReply:
        slot, number = slot_of(path, body.get("lora_name")), self._order.next_number(time.time())
        kept = [(name, value) for name, value in query if name != "model"]
        updates = [
            Update(model=model, slot=slot or "", number=number, path=path, body=body, query=kept, spool=spool)
            for model in models
        ]
        if slot is None:
            deliveries = await self._deliver(updates)
            self._fleet.router.forget()
            return _reply(path, deliveries)
        slots = {(model, slot) for model in models}
        self._sending |= slots
        try:
            deliveries = await self._deliver_in_order([self._order.propose(update) for update in updates])
        finally:
            self._sending -= slots
        # Those that have missed it hear of it before the caller does.
        await self._registry.probe(r for r, got in deliveries if r.usable and not isinstance(got, dict))
        return _reply(path, deliveries)

    async def _deliver_in_order(self, updates: Sequence[Update]) -> list[Delivery]:
        deliveries: list[Delivery] = []
        try:
            await self._journal.save()
            deliveries = await self._deliver(updates)
            await self._registry.probe(replica for replica, got in deliveries if isinstance(got, dict))
        finally:
            taken = [got for _, got in deliveries if isinstance(got, dict)]
            for update in updates:
                if taken:
                    self._order.commit(update, _version(update.path, _typical(update.path, taken)))
                    self._catalog.updated.add((update.model, update.slot))
                elif any(_may_yet_take(got) for _, got in deliveries):
                    self._order.leave_open(update)
                else:
                    self._order.withdraw(update)
        await self._journal.save()
        return deliveries

    async def _deliver(self, updates: Sequence[Update]) -> list[Delivery]:
        async def deliver(replica: Replica, update: Update) -> Delivery:
            if not replica.usable:
                return Delivery(replica, UnreachableError(str(replica.problem)))
            if update.slot and not self._is_current(replica, update):
                return Delivery(replica, await self._send_behind(replica, update))
            return Delivery(replica, await self._send(replica, update))

        pairs = [(c.replica, update) for update in updates for c in self._catalog.candidates([update.model])]
        return await asyncio.gather(*(deliver(*pair) for pair in pairs))

    async def _send_behind(self, replica: Replica, update: Update) -> Json | HttpReply | PeerError:
        """A stream may hold only some tensors, and a waking only some tags: both build on earlier updates."""
        if update.path == WAKE_UP:
            return await self._send(replica, replace(update, query=[]))
        if update.spool:
            peers = (peer for peer, _ in self._catalog.candidates([update.model]))
            if any(peer.usable and self._is_current(peer, update) for peer in peers):
                # They show what it must result in. This one gets it afterwards, and is compared with them.
                return UnreachableError("it has missed earlier weights, and is being brought up to date")
            if update.base and (newest := self._order.newest(update.model, update.slot)):
                await self._send(replica, replace(update.base, number=newest.number))
        return await self._send(replica, update)

    def _is_current(self, replica: Replica, update: Update) -> bool:
        newest = self._order.newest(update.model, update.slot)
        return newest is None or replica.held(update.model, update.slot).reaches(newest)

    def _missed(self, replica: Replica) -> list[Update]:
        return [
            update
            for model, info in replica.models.items()
            if info.is_model
            for update in self._order.to_catch_up(model, partial(replica.held, model))
            if (model, update.slot) not in self._sending
        ]

    async def _catch_up(self, replica: Replica, progress: _CatchingUp) -> None:
        async def replay(update: Update, sent: Update) -> None:
            if not replica.usable or update not in self._missed(replica):
                return
            if sent.path == LOAD:
                sent = replace(sent, body=sent.body | {"load_inplace": True})
            log.info("%s has missed %s, which it is now sent", replica.url, sent.path)
            outcome = await self._send(replica, sent)
            if sent.path == UNLOAD and isinstance(outcome, dict):
                # One that was left open now counts. A replica that had nothing to unload will not say so.
                self._order.learn(sent.model, sent.slot, Mark(sent.number, None))
            await self._registry.probe([replica])
            if update in self._missed(replica):
                took = isinstance(outcome, dict)
                replica.update_problem = "it loaded other content than its peers" if took else str(outcome)

        try:
            for update in self._missed(replica):
                await replay(update, update)
                if update.base:
                    await replay(update, replace(update.base, number=update.number))
                    await replay(update, update)
            if replica.usable and self._missed(replica) and replica.update_problem:
                log.warning("%s cannot be brought up to date: %s", replica.url, replica.update_problem)
        finally:
            progress.pause = min(max(2 * progress.pause, FIRST_PAUSE), LONGEST_PAUSE)
            progress.retry_at, progress.running = time.monotonic() + progress.pause, False
            if not self._missed(replica):
                del self._catching_up[replica]

    async def _save_or_warn(self) -> None:
        try:
            await self._journal.save()
        except JournalError as error:
            log.warning("%s", error)

    def _models(self, path: str, body: Json, model: str | None) -> Sequence[str]:
        served = self._catalog.models()
        if model is None and path in RESETS:
            return served
        if model is None and path in SWITCHES:
            # A model that cannot be paused, such as a teacher beside its student, would get no requests.
            candidates = self._catalog.candidates(served)
            enabled = {info.name for _, info in candidates if info.updates and info.updates["enabled"]}
            return [name for name in served if name in enabled] or served
        holders = self._catalog.candidates([body["lora_name"]]) if path in (LOAD, UNLOAD) else []
        parents = list({candidate.info.parent for candidate in holders if candidate.info.parent})
        if model is None and path == UNLOAD:
            return parents or served
        names = self._catalog.resolve(model)
        if served and not set(names) & set(served):
            raise UnknownModelError(f"{model!r:.200} is not one of the models, {served!r:.500}", "model")
        # Requests are routed by name alone, so a name must not mean two things.
        if path == LOAD and (
            body["lora_name"] in (*served, *self._catalog.aliases) or set(parents) - set(names)
        ):
            raise InvalidRequestError(
                "lora_name is taken by a model, an alias or another's adapter", "lora_name"
            )
        return names

    async def _send(self, replica: Replica, update: Update) -> Json | HttpReply | PeerError:
        target, payload, headers = self._request(replica, update)
        async with replica.updating[update.model, update.slot]:
            incarnation = replica.incarnation
            try:
                with Attempt(replica, self._fleet.config.reply_timeout) as attempt:
                    async with open_session(reuse=False) as fresh:  # a second one would be refused as doubled
                        await attempt.send(target, payload, headers, once_with=fresh)
                        reply = await attempt.whole_reply()
            except PeerError as error:
                return error
        fields = reply.json()
        if not isinstance(fields, dict):  # vLLM answers with a sentence
            fields = {}
        if reply.status == 404 and update.path == UNLOAD and self._was_loaded(update):
            return {}  # it had missed the loading too
        if reply.status != 200 or fields.get("success") is False:
            return reply
        if replica.incarnation == incarnation:
            replica.taken[update.model, update.slot] = Mark(update.number, _version(update.path, fields))
        return fields

    def _was_loaded(self, update: Update) -> bool:
        newest = self._order.newest(update.model, update.slot)
        return newest is not None and newest.version is not None

    def _request(self, replica: Replica, update: Update) -> tuple[str, Payload, dict[str, str]]:
        body, query = update.body, update.query
        if sum(info.is_model for info in replica.models.values()) > 1:
            body, query = body | {"model": update.model}, [*query, ("model", update.model)]
        target = f"{update.path}?{urlencode(query)}" if query else update.path
        headers = {NUMBER_HEADER: str(update.number)} if update.slot else {}
        if update.spool is None:
            return target, to_json(body), headers
        spool = self._journal.spools[update.spool]
        return (
            target,
            spool,
            headers | {"Content-Type": "application/octet-stream", "Content-Length": str(spool.size)},
        )


def _version(path: str, fields: Json) -> str | None:
    """What a replica has in the slot, by its reply."""
    if path in SWITCHES:
        return path
    if path == UNLOAD:
        return None
    reported = fields.get("adapter_version" if path == LOAD else "weights_id")
    return version_of(reported) if isinstance(reported, str) else UNKNOWN


def _typical(path: str, replies: Sequence[Json]) -> Json:
    """The reply of a replica that has what most now have: a path may differ between machines."""
    counts = Counter(_version(path, fields) for fields in replies)
    counts[UNKNOWN] = 0
    return max(replies, key=lambda fields: counts[_version(path, fields)])


def _may_yet_take(outcome: Json | HttpReply | PeerError) -> bool:
    if isinstance(outcome, HttpReply):
        return outcome.status == 409 or outcome.status >= 500  # a proxy may have doubled it, or given up
    return not isinstance(outcome, UnreachableError)


def _reply(path: str, deliveries: Sequence[Delivery]) -> HttpReply:
    if not (taken := [got for _, got in deliveries if isinstance(got, dict)]):
        return _refusal(deliveries)
    report = []
    for replica, outcome in deliveries:
        problem = None if isinstance(outcome, dict) else str(outcome)
        report.append({"url": replica.url, "success": not problem, "problem": problem})
        if problem:
            log.warning("%s did not take %s: %s", replica.url, path, problem)
    fields = {**_typical(path, taken), "success": True, "replicas": report}
    return HttpReply(200, "application/json", to_json(fields))


def _refusal(deliveries: Sequence[Delivery]) -> HttpReply:
    """No replica has changed. If one says that the request is at fault, that is the answer."""
    for _, outcome in deliveries:
        if isinstance(outcome, HttpReply) and 400 <= outcome.status < 500 and outcome.status != 401:
            return outcome
    raise FleetUnavailableError("no server took the update", {r.url: str(got) for r, got in deliveries})
