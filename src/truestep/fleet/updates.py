"""Sending an update to every replica of a model, and noting who missed it."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from pydantic_core import from_json, to_json

from truestep.errors import FleetUnavailableError, InvalidRequestError, UnknownModelError
from truestep.fleet.attempt import Attempt, BackendError, Reply
from truestep.fleet.backend import Backend
from truestep.fleet.cards import Json
from truestep.fleet.failover import Fleet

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
        self._running: set[asyncio.Task[Reply]] = set()

    async def apply(self, path: str, body: Json, model: str | None) -> Reply:
        """It goes on if the caller leaves, since half an update would split the fleet."""
        model = body.pop("model", None) or model
        if not isinstance(model, str | None):
            raise InvalidRequestError("model must be a string", "model")
        if path in (LOAD, UNLOAD) and not isinstance(body.get("lora_name"), str):
            raise InvalidRequestError("lora_name must be a string", "lora_name")
        self._running.add(task := asyncio.create_task(self._in_turn(path, body, model)))
        task.add_done_callback(self._running.discard)
        return await asyncio.shield(task)

    async def _in_turn(self, path: str, body: Json, model: str | None) -> Reply:
        async with self._turn:
            if self._registry.members:
                await self._registry.gathered()
            await self._registry.probe(b for b in self._registry.backends.values() if not b.cards)
            models = self._models(path, body, model)
            backends = list(dict.fromkeys(offer.backend for offer in self._catalog.offers(models)))
            results = await asyncio.gather(*(self._send(backend, path, body) for backend in backends))
            await self._registry.probe(backend for backend in backends if backend.usable)
            outcomes = dict(zip(backends, results, strict=True))
            reached = {backend: got for backend, got in outcomes.items() if isinstance(got, dict)}
            if not reached:
                return _refusal(outcomes)
            reply = self._record(path, body, models, reached)
        replicas = []
        for backend, outcome in outcomes.items():
            problem = None if backend in reached else str(outcome)
            replicas.append({"url": backend.url, "success": not problem, "problem": problem})
            if problem:
                log.warning("%s did not take %s: %s", backend.url, path, problem)
        return Reply(200, "application/json", to_json({**reply, "success": True, "replicas": replicas}))

    def _models(self, path: str, body: Json, model: str | None) -> Sequence[str]:
        served = self._catalog.models()
        if model is None and path == RESET:
            return served
        holders = self._catalog.offers([body["lora_name"]]) if path in (LOAD, UNLOAD) else []
        parents = list({offer.card.parent for offer in holders if offer.card.parent})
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

    async def _send(self, backend: Backend, path: str, body: Json) -> Json | Reply | BackendError:
        """The reply's fields, if the backend took the update."""
        try:
            with Attempt(self._fleet.http, backend, self._fleet.plan.reply_timeout) as attempt:
                await attempt.send(path, to_json(body), {})
                reply = await attempt.whole()
        except BackendError as error:
            return error
        if reply.status != 200:
            return reply
        with suppress(ValueError):  # vLLM answers with a sentence
            if isinstance(fields := from_json(reply.body), dict):
                return reply if fields.get("success") is False else fields
        return {}

    def _record(self, path: str, body: Json, models: Sequence[str], reached: dict[Backend, Json]) -> Json:
        """Returns the reply of a replica that has what most now have: a path may differ between machines."""
        field = "weights_id" if path == WEIGHTS else "adapter_version"
        versions = {
            backend: got[field] for backend, got in reached.items() if isinstance(got.get(field), str)
        }
        version = max(counts := Counter(versions.values()), key=counts.__getitem__, default=None)
        unversioned = {backend.life for backend in reached if backend not in versions}
        if path == RESET:
            self._fleet.router.forget()
        elif path == UNLOAD:
            self._catalog.release(body["lora_name"], None, ())
        else:
            for name in models if path == WEIGHTS else [body["lora_name"]]:
                self._catalog.release(name, version, unversioned)
        return next(got for backend, got in reached.items() if versions.get(backend) == version)


def _refusal(outcomes: dict[Backend, Json | Reply | BackendError]) -> Reply:
    """No replica has changed. If one says that the request is at fault, that is the answer."""
    for outcome in outcomes.values():
        if isinstance(outcome, Reply) and 400 <= outcome.status < 500 and outcome.status != 401:
            return outcome
    raise FleetUnavailableError("no server took the update", {b.url: str(got) for b, got in outcomes.items()})
