"""Sending an update to every replica of a model, and noting who missed it."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence

from pydantic_core import to_json

from truestep.errors import FleetUnavailableError, InvalidRequestError, UnknownModelError
from truestep.fleet.failover import Fleet
from truestep.fleet.replica import Replica
from truestep.net.http import open_session
from truestep.net.peers import Attempt
from truestep.net.replies import HttpReply, Json, PeerError

log = logging.getLogger(__name__)

LOAD = "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"
WEIGHTS = "/update_weights_from_disk"
RESET = "/reset_prefix_cache"
UPDATE_PATHS = (LOAD, UNLOAD, WEIGHTS, RESET)


class Updates:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._registry = fleet.registry
        self._catalog = fleet.registry.catalog
        self._turn = asyncio.Lock()  # every replica gets the updates in the same order
        self._running: set[asyncio.Task[HttpReply]] = set()

    async def apply(self, path: str, body: Json, model: str | None) -> HttpReply:
        """It goes on if the caller leaves, since half an update would split the fleet."""
        model = body.pop("model", None) or model
        if not isinstance(model, str | None):
            raise InvalidRequestError("model must be a string", "model")
        if path in (LOAD, UNLOAD) and not isinstance(body.get("lora_name"), str):
            raise InvalidRequestError("lora_name must be a string", "lora_name")
        self._running.add(task := asyncio.create_task(self._in_turn(path, body, model)))
        task.add_done_callback(self._running.discard)
        return await asyncio.shield(task)

    async def _in_turn(self, path: str, body: Json, model: str | None) -> HttpReply:
        async with self._turn:
            if self._registry.members:
                await self._registry.gathered()
            await self._registry.probe(r for r in self._registry.peers.values() if not r.models)
            models = self._models(path, body, model)
            replicas = list(
                dict.fromkeys(candidate.replica for candidate in self._catalog.candidates(models))
            )
            results = await asyncio.gather(*(self._send(replica, path, body) for replica in replicas))
            await self._registry.probe(replica for replica in replicas if replica.usable)
            outcomes = dict(zip(replicas, results, strict=True))
            reached = {replica: got for replica, got in outcomes.items() if isinstance(got, dict)}
            if not reached:
                return _refusal(outcomes)
            reply = self._record(path, body, models, reached)
        report = []
        for replica, outcome in outcomes.items():
            problem = None if replica in reached else str(outcome)
            report.append({"url": replica.url, "success": not problem, "problem": problem})
            if problem:
                log.warning("%s did not take %s: %s", replica.url, path, problem)
        return HttpReply(200, "application/json", to_json({**reply, "success": True, "replicas": report}))

    def _models(self, path: str, body: Json, model: str | None) -> Sequence[str]:
        served = self._catalog.models()
        if model is None and path == RESET:
            return served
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
        return [name for name in names if name in served]

    async def _send(self, replica: Replica, path: str, body: Json) -> Json | HttpReply | PeerError:
        """The reply's fields, if the replica took the update."""
        try:
            with Attempt(replica, self._fleet.config.reply_timeout) as attempt:
                async with open_session(
                    reuse=False
                ) as fresh:  # a second load would be refused as a duplicate
                    await attempt.send(path, to_json(body), {}, once_with=fresh)
                    reply = await attempt.whole_reply()
        except PeerError as error:
            return error
        if reply.status != 200:
            return reply
        if not isinstance(fields := reply.json(), dict):  # vLLM answers with a sentence
            return {}
        return reply if fields.get("success") is False else fields

    def _record(self, path: str, body: Json, models: Sequence[str], reached: dict[Replica, Json]) -> Json:
        """Returns the reply of a replica that has what most now have: a path may differ between machines."""
        field = "weights_id" if path == WEIGHTS else "adapter_version"
        versions = {
            replica: got[field] for replica, got in reached.items() if isinstance(got.get(field), str)
        }
        version = max(counts := Counter(versions.values()), key=counts.__getitem__, default=None)
        unversioned = {replica.incarnation for replica in reached if replica not in versions}
        if path == RESET:
            self._fleet.router.forget()
        elif path == UNLOAD:
            self._catalog.record_update(body["lora_name"], None, ())
        else:
            for name in models if path == WEIGHTS else [body["lora_name"]]:
                self._catalog.record_update(name, version, unversioned)
        return next(got for replica, got in reached.items() if versions.get(replica) == version)


def _refusal(outcomes: dict[Replica, Json | HttpReply | PeerError]) -> HttpReply:
    """No replica has changed. If one says that the request is at fault, that is the answer."""
    for outcome in outcomes.values():
        if isinstance(outcome, HttpReply) and 400 <= outcome.status < 500 and outcome.status != 401:
            return outcome
    raise FleetUnavailableError("no server took the update", {r.url: str(got) for r, got in outcomes.items()})
