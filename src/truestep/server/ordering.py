"""A server's side of a fleet's order of updates. The rule itself is in `net.ledger`."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from truestep.engine.lending import HostedModel, Lender
from truestep.net import ledger
from truestep.net.ledger import Loaded, MissedUpdateError, UpdateLedger, UpdateReport, version_of
from truestep.server.settings import ServerSettings

T = TypeVar("T")


class Ordering:
    """A model that has been updated is never unloaded, so its ledger lasts as long as the process."""

    def __init__(self, lender: Lender, settings: ServerSettings) -> None:
        self._models = {model.name: model for model in lender.models}
        self._ledgers: defaultdict[str, UpdateLedger] = defaultdict(UpdateLedger)
        self._streams = settings.weight_transfer is not None
        self._enabled = settings.takes_updates

    def report(self, model: HostedModel) -> UpdateReport:
        ours = self._ledger(model)
        held, heard = map(ledger.worth_passing_on, (ours.held, ours.heard))
        return {"enabled": self._enabled, "streams": self._streams, "held": held, "heard": heard}

    def read(self, headers: Headers) -> None:
        """Take a gateway's news, and refuse a request that needs an update which we lack."""
        news = _header(headers, ledger.NEWS_HEADER, ledger.MARKS_BY_MODEL) or {}
        for name in news.keys() & self._models if self._enabled else ():
            self._ledgers[name].hear(news[name])
        for name, needs in (_header(headers, ledger.NEEDS_HEADER, ledger.MARKS_BY_MODEL) or {}).items():
            if name in self._models and not self._ledger(self._models[name]).meets(needs):
                raise MissedUpdateError("this server has missed an update that the request needs")

    async def in_order(
        self, headers: Headers, path: str, model: HostedModel, body: object, work: Callable[[], Awaitable[T]]
    ) -> T:
        """Run a route. A numbered update is refused if it is late, and goes on if its sender leaves."""
        number = _header(headers, ledger.NUMBER_HEADER, ledger.NUMBER)
        if number is None or not (slot := ledger.slot_of(path, getattr(body, "lora_name", None))):
            return await work()
        applying = self._ledgers[model.name].apply(path, slot, number, work, partial(_loaded, model))
        task = asyncio.create_task(applying)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            await asyncio.wait([task])  # the model stays lent meanwhile
            task.exception()  # nobody is left to tell
            raise

    def _ledger(self, model: HostedModel) -> UpdateLedger:
        self._ledgers[model.name].observe(_loaded(model))
        return self._ledgers[model.name]


def _loaded(model: HostedModel) -> dict[str, Loaded]:
    return {
        ledger.WEIGHTS if name is None else ledger.ADAPTER + name: Loaded(
            version_of(version.adapter_version or version.weights_id), version.updated
        )
        for name, version in model.versions.items()
    }


def _header(headers: Headers, name: str, kind: TypeAdapter[T]) -> T | None:
    try:
        return kind.validate_json(headers[name]) if name in headers else None
    except ValidationError as error:
        raise HTTPException(400, f"the header {name} is not valid: {error.errors()[0]['msg']}") from None
