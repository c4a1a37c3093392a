"""Seeded histories of a fleet under updates and faults.

The gateway's registry, probes, routing, failover, updates and saved state are real, and so is each replica's
ordering. The clock, the network, the disk and the models are not.

    python -m tests.fleet.simulation 10000
"""

import asyncio
import json
import logging
import random
import sys
import zlib
from collections import Counter
from contextlib import ExitStack, asynccontextmanager, suppress
from types import SimpleNamespace
from unittest.mock import patch

from starlette.datastructures import Headers

from tests.fleet.virtual import Connection, Session, VirtualLoop, refused
from truestep.errors import TruestepError, UnknownModelError
from truestep.fleet import failover, journal, registry, replica, reports, routing, updates
from truestep.fleet.order import UpdateOrder
from truestep.fleet.requests import RoutedRequest
from truestep.fleet.settings import FleetConfig
from truestep.net import ledger, peers
from truestep.server.errors import explain
from truestep.server.ordering import Ordering

MODEL, ADAPTER = "m", "tuned"
SLOTS = WEIGHTS, TUNED, PAUSE = "weights", f"adapter:{ADAPTER}", "pause"
TOKENS = 3
EPOCH = 1.7e9


class Process:
    """One life of a replica. Weights and adapters are just names, which each token of a reply repeats."""

    def __init__(self, history):
        self.history = history
        self.name, self.instance = MODEL, str(history.random.random())
        self.state = {WEIGHTS: "first", TUNED: None, PAUSE: "/resume"}
        self.updated, self.applied = {}, Counter()
        self.running = asyncio.Event()
        self.running.set()
        self.alive = True
        self.connections = []
        settings = SimpleNamespace(takes_updates=True, weight_transfer="stream")
        self.ordering = Ordering(SimpleNamespace(models=[self]), settings)

    @property
    def versions(self):
        weights, adapter = self.state[WEIGHTS], self.state[TUNED]
        own = {
            None: SimpleNamespace(weights_id=weights, adapter_version=None, updated=self.updated.get(WEIGHTS))
        }
        if adapter:
            own[ADAPTER] = SimpleNamespace(
                weights_id=weights, adapter_version=adapter, updated=self.updated[TUNED]
            )
        return own

    def knows(self, slot, number):
        report = self.ordering.report(self)
        return any(
            slot in marks and marks[slot].number >= number for marks in (report["held"], report["heard"])
        )

    def kill(self):
        self.alive = False
        self.running.clear()
        for connection in self.connections:
            connection.hang_up()

    async def work(self, seconds):
        await asyncio.sleep(seconds)
        await self.running.wait()

    async def serve(self, connection, path, body, headers, delay):
        self.connections.append(connection)
        await self.work(delay)
        number = int(headers.get(ledger.NUMBER_HEADER, 0))
        headers = Headers(headers if self.history.replicas_keep_order else {})
        try:
            self.ordering.read(headers)
            if path == "/v1/completions":
                await self._complete(connection, json.loads(body))
            elif body is None:
                listing = {"data": self._cards()}
                known = [slot for slot in SLOTS if self.knows(slot, self.history.numbers[slot])]
                await self.work(self.history.latency())
                connection.write(listing)
                connection.tells = known if path == "/v1/models" else ()
            else:
                fields = {"model_path": body.content} if path == ledger.FROM_STREAM else json.loads(body)
                names = SimpleNamespace(**fields)
                connection.write(
                    await self.ordering.in_order(
                        headers, path, self, names, lambda: self._update(path, fields, number)
                    )
                )
        except TruestepError as error:
            failure = explain(error)
            self.history.counts[failure.code] += 1
            connection.write(failure.body(), failure.status)
        self.connections.remove(connection)

    def _cards(self):
        cards = [
            {"id": name or MODEL, "parent": name and MODEL, "owned_by": "truestep", "task": "generate"}
            | vars(version)
            | {"system_fingerprint": self._fingerprint(name)}
            for name, version in self.versions.items()
        ]
        cards[0]["updates"] = self.ordering.report(self)
        return cards

    def _fingerprint(self, name):
        return f"{self.state[WEIGHTS]} {self.state[TUNED]}" if name == ADAPTER else self.state[WEIGHTS]

    async def _update(self, path, fields, number):
        slot = ledger.slot_of(path, fields.get("lora_name"))
        await self.work(self.history.random.uniform(0, 0.8))
        if path == ledger.UNLOAD and not self.state[TUNED]:
            raise UnknownModelError("there is no such adapter")
        if number < self.applied[slot]:
            self.history.faults.append(f"a late update took a replica back from {self.state[slot]}")
        self.applied[slot] = number
        self.state[slot] = path if slot == PAUSE else fields.get("model_path") or fields.get("lora_path")
        self.updated[slot] = EPOCH + self.history.loop.time()
        return {"weights_id": self.state[WEIGHTS], "adapter_version": self.state[TUNED]}

    async def _complete(self, connection, body):
        if body["model"] == ADAPTER and not self.state[TUNED]:
            raise UnknownModelError("there is no such adapter")
        fingerprint, resume = self._fingerprint(body["model"]), body["resume"]
        if resume.get("fingerprint", fingerprint) != fingerprint:
            connection.write({"error": {"message": "another fingerprint"}}, 409)
            return
        for at in range(sum(len(choice["output_ids"]) for choice in resume.get("choices", ())), TOKENS):
            await self.work(self.history.random.uniform(0, 0.6))
            last = at == TOKENS - 1
            choice = {"text": fingerprint, "finish_reason": "length" if last else None}
            choice["progress"] = {"token_ids": [at], "characters": at}
            connection.content_type = "text/event-stream"
            connection.write({"system_fingerprint": fingerprint, "choices": [choice]}, last=last)


class MemoryJournal(journal.Journal):
    """`disk` is the state folder, if there is one. A gateway that has been killed writes no more."""

    def __init__(self, disk):
        super().__init__()
        self.disk = disk
        if disk:
            self.order, self.restored = UpdateOrder(journal._STATE.validate_json(disk["state"])), True
            self.spools = dict(disk["spools"])

    async def _write(self, state):
        files = {"state": journal._STATE.dump_json(state), "spools": dict(self.spools)}
        await asyncio.sleep(0.02)
        if self.disk is not None:
            self.disk.update(files)

    @asynccontextmanager
    async def spooled(self, weights):
        self.spools[weights.name] = weights
        self._receiving.add(weights.name)
        yield weights.name
        self._receiving.remove(weights.name)


class History:
    def __init__(self, seed, replicas_keep_order=True):
        self.random = chance = random.Random(seed)
        self.replicas_keep_order = replicas_keep_order
        self.loop = VirtualLoop()
        self.loop.set_exception_handler(lambda _, context: self.faults.append(repr(context)))
        self.disk = {} if chance.random() < 0.5 else None
        self.joins = chance.random() < 0.4
        self.processes = {f"http://replica{n}": Process(self) for n in range(chance.choice((1, 2, 2, 3)))}
        self.faults, self.counts = [], Counter()
        # For each slot: all that was ever sent, where the acknowledged one is, and its number.
        self.sent = {slot: [state] for slot, state in Process(self).state.items()}
        self.acknowledged, self.numbers = dict.fromkeys(SLOTS, 0), dict.fromkeys(SLOTS, 0)
        self.untold = set()  # slots whose acknowledged update no replica has yet told this gateway of
        self.promised = []  # to each request: what had been acknowledged when it began
        self.clock_error = self.last_number = self.late_until = 0
        self.unreliable = True
        self.gateway = self.sender = self.fleet = self.updates = self.journal = None
        self.callers, self.tasks = [], []

    def run(self):
        """Returns what went wrong."""
        clock = SimpleNamespace(
            monotonic=self.loop.time, time=lambda: EPOCH + self.loop.time() + self.clock_error
        )
        with ExitStack() as patches:
            for module in (peers, registry, replica, failover, routing, updates):
                patches.enter_context(patch.object(module, "time", clock))
            for module in (failover, updates):
                patches.enter_context(
                    patch.object(module, "open_session", lambda *_, **__: Session(self.connect))
                )
            patches.enter_context(patch.object(registry, "takes_connections", self.takes_connections))
            patches.enter_context(patch.object(peers, "TICK_SECONDS", 0.5))
            # Sets of replicas then have the same order in every run.
            patches.enter_context(
                patch.object(peers.Peer, "__hash__", lambda peer: zlib.crc32(peer.url.encode()))
            )
            self.loop.run_until_complete(self.play())
            while tasks := asyncio.all_tasks(self.loop):
                for task in tasks:
                    task.cancel()
                self.loop.run_until_complete(asyncio.sleep(0))
            self.loop.run_until_complete(self.loop.shutdown_asyncgens())
            self.loop.close()
        return self.faults

    def start(self, work):
        self.tasks.append(task := self.loop.create_task(work))
        task.add_done_callback(lambda _: task.cancelled() or task.result())
        return task

    def latency(self):
        return self.random.uniform(0, 0.6 if self.random.random() < 0.1 else 0.02)

    def connect(self, url, body, headers):
        address, _, rest = url.removeprefix("http://").partition("/")
        address, path = f"http://{address}", f"/{rest}"
        if not self.processes[address].alive:
            raise refused()
        connection = ToldConnection(self)
        if ledger.NUMBER_HEADER in headers and self.unreliable:
            self.last_number = max(self.last_number, int(headers[ledger.NUMBER_HEADER]))
            if (luck := self.random.random()) < 0.3:
                self.start(self.deliver_late(address, path, body, headers))
            if luck < 0.15:
                self.counts["late"] += 1
                connection.hang_up()
                return connection
            self.counts["doubled"] += luck < 0.3
        self.start(self.processes[address].serve(connection, path, body, headers, self.latency()))
        return connection

    async def deliver_late(self, address, *message):
        """To whichever process has the address by then."""
        delay = self.random.uniform(0, 8)
        self.late_until = max(self.late_until, self.loop.time() + delay + 1)
        await asyncio.sleep(delay)
        await self.processes[address].serve(Connection(), *message, 0)

    async def takes_connections(self, url, seconds):
        return self.processes[url].alive

    async def play(self):
        await self.start_gateway()
        events = {
            self.send_update: 6,
            self.freeze_or_thaw: 4,
            self.kill_or_start: 2,
            self.restart_replica: 1,
            self.restart_gateway: 1,
            self.hide_the_newest: 0.3,
        }
        for event in self.random.choices(list(events), list(events.values()), k=12):
            await event(self.random.choice(list(self.processes)))
            await asyncio.sleep(self.random.expovariate(1))
            self.callers.append(self.start(self.request(self.random.choice((MODEL, MODEL, ADAPTER)))))
        await self.converge()

    async def freeze_or_thaw(self, url):
        if (process := self.processes[url]).running.is_set():
            self.counts["freezes"] += 1
            process.running.clear()
        elif process.alive:
            process.running.set()

    async def kill_or_start(self, url):
        if self.processes[url].alive:
            self.counts["kills"] += 1
            self.processes[url].kill()
            self.excuse_what_is_lost()
        else:
            self.processes[url] = Process(self)

    async def restart_replica(self, url):
        """Too quickly for a probe to notice."""
        if self.processes[url].alive:
            await self.kill_or_start(url)
        await self.kill_or_start(url)

    async def restart_gateway(self, _):
        self.counts["gateway restarts"] += 1
        self.journal.disk = None
        for task in (self.gateway, *self.callers):
            task.cancel()
        await asyncio.sleep(self.random.uniform(0.1, 1))
        if self.disk is None:
            self.untold = set(SLOTS)
            self.excuse_what_is_lost()
        else:
            self.clock_error = self.random.choice((0, -1000, 1000))
        await self.start_gateway()

    async def hide_the_newest(self, url):
        """The gateway restarts while the only replica that has any update is frozen."""
        self.processes[url].running.clear()
        for other in sorted(self.processes.keys() - {url}):
            await self.restart_replica(other)
        await self.restart_gateway(url)

    def excuse_what_is_lost(self):
        """With no state folder, an update needs a replica that knows of it: running, or listed and frozen."""
        there = [p for p in self.processes.values() if p.running.is_set() or (p.alive and not self.joins)]
        for slot in self.untold:
            if self.acknowledged[slot] and not any(p.knows(slot, self.numbers[slot]) for p in there):
                self.counts["updates lost with no state folder"] += 1
                self.acknowledged[slot] = self.numbers[slot] = 0
                for oldest in self.promised:
                    oldest[slot] = 0

    async def start_gateway(self):
        ready = asyncio.Event()
        keys = {} if self.joins else dict.fromkeys(self.processes)
        config = FleetConfig(keys=keys, aliases={}, retries=2, probe_timeout=3, reply_timeout=3600)
        self.journal = kept = MemoryJournal(self.disk)

        async def serve():
            async with (
                failover.open_fleet(config, kept) as self.fleet,
                updates.sending_updates(self.fleet, kept) as self.updates,
            ):
                ready.set()
                await (self.hear_heartbeats() if self.joins else asyncio.Event().wait())

        self.gateway = self.start(serve())
        await ready.wait()
        if self.joins:  # a caller that does not wait for the members, but no fault before they are known
            self.callers.append(self.start(self.request(MODEL)))
            await asyncio.sleep(3)

    async def hear_heartbeats(self):
        self.fleet.registry.expect_members(2.5)
        while True:
            for url, process in self.processes.items():
                await asyncio.sleep(0.3)
                if process.running.is_set():
                    member = registry.Member("replica", process.instance, MODEL, self.loop.time() + 5)
                    self.fleet.registry.join(url, member, None)

    async def send_update(self, _, slot=None):
        """Like a trainer, it waits for one update before it sends the next."""
        if self.sender is None or self.sender.done():
            slot = slot or self.random.choice((WEIGHTS, WEIGHTS, WEIGHTS, TUNED, TUNED, PAUSE))
            self.sender = self.start(self.update(slot))
            self.callers.append(self.sender)

    async def update(self, slot):
        sent, chance = self.sent[slot], self.random.random()
        content = f"{slot[0]}{len(sent)}"
        if slot == PAUSE:
            content = "/pause" if chance < 0.5 else "/resume"
            sending = self.updates.apply(content, {}, MODEL)
        elif slot == TUNED and chance < 0.3 and self.unreliable:
            content, sending = None, self.updates.apply(ledger.UNLOAD, {"lora_name": ADAPTER}, MODEL)
        elif slot == TUNED:
            sending = self.updates.apply(ledger.LOAD, {"lora_name": ADAPTER, "lora_path": content}, MODEL)
        elif chance < 0.4:
            sending = self.updates.apply_stream(
                SimpleNamespace(name=content, content=content, size=1), MODEL, ()
            )
        else:
            content = self.random.choice(sent) if chance > 0.85 else content  # it is told to go back
            sending = self.updates.apply(ledger.FROM_DISK, {"model_path": content}, MODEL)
        sent.append(content)
        with suppress(TruestepError):
            if (await sending).status == 200:
                self.counts["updates acknowledged"] += 1
                self.acknowledged[slot], self.numbers[slot] = len(sent) - 1, self.last_number
                self.untold.discard(slot)
                self.callers.append(self.start(self.request(ADAPTER if slot == TUNED else MODEL)))

    async def request(self, model):
        oldest, tokens = dict(self.acknowledged), []
        self.promised.append(oldest)
        routed = RoutedRequest("/v1/completions", {"model": model, "stream": True})
        resumed = self.fleet.resumed_streams
        with suppress(TruestepError):
            async for events in self.fleet.answer(routed):
                tokens += [event["choices"][0]["text"] for event in events]
            self.counts["replies"] += 1
            self.counts["resumed"] += self.fleet.resumed_streams > resumed
            if len(tokens) != TOKENS:
                self.faults.append(f"a reply has the tokens {tokens}")
        if len(set(tokens)) > 1:
            self.faults.append(f"a reply mixes versions: {tokens}")
        for slot, content in zip(SLOTS, tokens[0].split() if tokens else (), strict=False):
            if content not in self.sent[slot][oldest[slot] :]:
                self.faults.append(
                    f"{content} served a request after {self.sent[slot][oldest[slot]]} was acknowledged"
                )

    async def converge(self):
        self.unreliable = False
        for url, process in self.processes.items():
            if not process.running.is_set():
                await (self.freeze_or_thaw(url) if process.alive else self.kill_or_start(url))
        await asyncio.sleep(self.late_until - self.loop.time())
        if self.sender:
            await asyncio.wait([self.sender])
        if self.disk is None and self.counts["gateway restarts"]:  # it has nothing to replay
            await asyncio.sleep(2)
            for slot in SLOTS:
                await self.update(slot)
        for _ in range(120):
            if self.has_converged():
                break
            await asyncio.sleep(1)
        else:
            self.faults.append(
                f"no convergence: {[p.state for p in self.processes.values()]} after {self.sent}"
            )
        replies = self.counts["replies"]
        await self.request(MODEL)
        if self.counts["replies"] == replies:
            self.faults.append("the fleet has converged, but does not serve")

    def has_converged(self):
        first, *others = (process.state for process in self.processes.values())
        listed = reports.health(self.fleet.registry, detailed=True)["replicas"]
        return (
            all(first[slot] in self.sent[slot][self.acknowledged[slot] :] for slot in SLOTS)
            and all(state == first for state in others)
            and [(each["state"] != "down", each["missed_updates"]) for each in listed]
            == [(True, [])] * len(self.processes)
        )


class ToldConnection(Connection):
    """Notes when a gateway reads a probe's reply from a replica that knows of the acknowledged update."""

    tells = ()

    def __init__(self, history):
        super().__init__()
        self._history = history

    async def read(self):
        self._history.untold -= set(self.tells)
        return await self.readany()


def simulate(seeds, **options):
    """The faults by seed, and counts of what happened."""
    faults, counts = {}, Counter()
    logging.disable(logging.WARNING)
    try:
        for seed in seeds:
            history = History(seed, **options)
            if found := history.run():
                faults[seed] = found
            counts += history.counts
    finally:
        logging.disable(logging.NOTSET)
    return faults, counts


if __name__ == "__main__":
    faults, counts = simulate(range(*map(int, sys.argv[1:])))
    print(dict(counts), f"{len(faults)} histories failed", *list(faults.items())[:10], sep="\n")
    sys.exit(bool(faults))
