"""Lending models by name. Each is loaded when first wanted, and unloaded when idle or when room is needed.

One thread does all loading and unloading. It serves the model whose oldest request has waited longest. If
that needs the room of models in use, their new requests queue behind it, so that nobody waits for ever.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from prometheus_client.registry import Collector

from truestep import hardware
from truestep.config import Task
from truestep.engine.facts import ModelFacts, Version
from truestep.engine.host import Host
from truestep.engine.served import JOBS, ServedModel
from truestep.errors import (
    EngineStoppedError,
    InvalidRequestError,
    ModelUnavailableError,
    OverloadedError,
    TruestepError,
    UnknownModelError,
)
from truestep.hardware import mebibytes

log = logging.getLogger("truestep")


@dataclass(eq=False, kw_only=True)
class HostedModel:
    name: str
    aliases: Sequence[str] = ()
    facts: ModelFacts
    engine: ServedModel | None = None  # while it is loaded
    load: Callable[[], ServedModel] | None = None  # None for one that was loaded at start-up, and stays
    first_versions: Mapping[str | None, Version] = field(default_factory=dict)  # as `load` gives it
    footprint: int = 0  # the most that it takes of the budget
    keep_alive: float = math.inf  # seconds, when idle

    # The lender's own, under its lock.
    users: int = 0
    waiting: dict[Future[ServedModel], int] = field(default_factory=dict)  # each with its place in the line
    last_used: float = 0.0
    asked_keep_alive: float | None = None  # by a request; it holds until the model is unloaded
    leaving: bool = False  # its room is needed, so it takes no new requests

    @classmethod
    def resident(cls, name: str, engine: ServedModel, aliases: Sequence[str] = ()) -> "HostedModel":
        return cls(name=name, aliases=aliases, facts=engine.facts, engine=engine)

    @property
    def kept(self) -> bool:
        """Whether it must stay: loading it again would not bring back what was changed at run time."""
        engine = self.engine
        return engine is not None and (self.load is None or engine.has_changes)

    @property
    def stopped(self) -> bool:
        """Whether its engine has died, and cannot be replaced."""
        engine = self.engine
        return engine is not None and not engine.alive and self.kept

    @property
    def adapter_names(self) -> list[str]:
        engine = self.engine
        return engine.adapter_names if engine else [name for name in self.first_versions if name is not None]

    @property
    def versions(self) -> Mapping[str | None, Version]:
        """Its own under None, then its adapters'."""
        engine = self.engine
        return engine.versions() if engine else self.first_versions

    @property
    def seconds_left(self) -> float:
        """Until it is unloaded, if nothing more is asked of it."""
        if self.kept:
            return math.inf
        stay = self.keep_alive if self.asked_keep_alive is None else self.asked_keep_alive
        return stay if self.users else stay - (time.monotonic() - self.last_used)


class Lender:
    """Any thread may call it, and no call but `close` blocks."""

    def __init__(
        self, models: Sequence[HostedModel], host: Host | None, budget: int, max_waiting: int
    ) -> None:
        """Without a host there is one model, which is served whatever a request names."""
        self.models = models
        self.alone = host is None
        self.max_waiting = max_waiting
        self._host, self._budget = host, budget
        self._changed = threading.Condition()
        self._places = count()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="truestep-host", daemon=True)
        if host:
            self._report(host)
            self._thread.start()

    @classmethod
    def of_one(cls, engine: ServedModel, name: str | None = None, aliases: Sequence[str] = ()) -> "Lender":
        model = HostedModel.resident(name or engine.config.model, engine, aliases)
        return cls([model], None, 0, engine.config.limits.max_waiting_calls)

    @property
    def metrics(self) -> Collector:
        if self._host:
            return self._host.metrics
        engine = self.models[0].engine
        assert engine
        return engine.registry

    def find(self, name: str) -> HostedModel | None:
        """The model that has this name, alias or adapter."""
        return next((x for x in self.models if name in (x.name, *x.aliases, *x.adapter_names)), None)

    def choose(self, name: str | None, task: Task | None) -> HostedModel:
        """With no name, it is the task's only model. With no task either, the only one that generates."""
        if len(self.models) == 1 and (self.alone or name is None):
            return self.models[0]
        if name is None:
            able = [model for model in self.models if model.facts.task == (task or "generate")]
            if len(able) == 1:
                return able[0]
            if task and not able:
                raise InvalidRequestError(f"no model here can {JOBS[task]}: see /v1/models", "model")
            names = [model.name for model in able or self.models]
            raise InvalidRequestError(f"give a model: there are several, {names!r:.500}", "model")
        if (model := self.find(name)) is None:
            raise UnknownModelError(f"the model {name!r:.200} is not served here: see /v1/models", "model")
        if task and task != model.facts.task:  # refused now, so that it is not loaded in vain
            can = JOBS[model.facts.task]
            raise InvalidRequestError(f"this model cannot {JOBS[task]}; it can {can}", "model")
        return model

    def borrow(self, model: HostedModel) -> Future[ServedModel]:
        """The engine stays loaded until the loan is given back. Do that whether or not it has come."""
        loan: Future[ServedModel] = Future()
        with self._changed:
            if self._is_ready(model):
                self._grant(model, loan)
                return loan
            if self._closed:
                raise EngineStoppedError("the engine is closed")
            if sum(len(each.waiting) for each in self.models) >= self.max_waiting:
                most = self.max_waiting
                raise OverloadedError(f"{most} calls are waiting for their models (--max-waiting-calls)")
            model.waiting[loan] = next(self._places)
            self._changed.notify()
        return loan

    def give_back(self, model: HostedModel, loan: Future[ServedModel]) -> None:
        with self._changed:
            if loan in model.waiting:
                del model.waiting[loan]
            elif not loan.cancelled() and not loan.exception():
                model.users -= 1
                model.last_used = time.monotonic()
            # A request may have changed a model that was to leave, so that now it must stay.
            if not model.users or model.leaving or not loan.done() or loan.cancelled():
                self._changed.notify()

    def keep_for(self, model: HostedModel, seconds: float) -> None:
        """Set how long a loaded model stays when idle."""
        with self._changed:
            if model.engine:
                model.asked_keep_alive = seconds
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for model in self.models:
                self._refuse(model, partial(EngineStoppedError, "the engine is closed"))
            self._changed.notify()
        self._close_engines()
        if self._thread.is_alive():
            self._thread.join()
            self._close_engines()  # one may have been loading

    def _close_engines(self) -> None:
        for model in self.models:
            if engine := model.engine:
                engine.close()

    def _is_ready(self, model: HostedModel) -> bool:
        """A dead engine that cannot be replaced is lent too: it tells the request what happened."""
        return model.engine is not None and (model.kept or (model.engine.alive and not model.leaving))

    def _grant(self, model: HostedModel, loan: Future[ServedModel]) -> None:
        if loan.set_running_or_notify_cancel():
            assert model.engine
            model.users += 1
            model.last_used = time.monotonic()
            loan.set_result(model.engine)

    def _refuse(self, model: HostedModel, error: Callable[[], Exception]) -> None:
        waiting, model.waiting = model.waiting, {}
        for loan in waiting:
            if loan.set_running_or_notify_cancel():
                loan.set_exception(error())

    def _admit(self, model: HostedModel) -> None:
        waiting, model.waiting = model.waiting, {}
        for loan in waiting:
            self._grant(model, loan)

    def _run(self) -> None:
        while True:
            with self._changed:
                while not self._closed and (job := self._next_job()) is None:
                    self._changed.wait(self._seconds_to_next_expiry())
                if self._closed:
                    return
            assert job
            job()
            job = None  # an unloading's job holds the engine
            hardware.return_free_memory()

    def _next_job(self) -> Callable[[], None] | None:
        wanted, leaving = self._next_to_load()
        for model in self.models:
            model.leaving = model in leaving
            if self._is_ready(model):
                self._admit(model)
        for model in self.models:
            if model.engine and not model.users and not model.kept and (reason := self._why_unload(model)):
                engine, model.engine, model.asked_keep_alive = model.engine, None, None
                return partial(self._unload, model, engine, reason)
        return partial(self._load, wanted) if wanted and not leaving else None

    def _next_to_load(self) -> tuple[HostedModel | None, list[HostedModel]]:
        """The model that has been awaited longest, and those that must make room for it."""
        absent = [model for model in self.models if model.waiting and not model.engine]
        for model in sorted(absent, key=lambda model: min(model.waiting.values())):
            if (leaving := self._make_room(model)) is not None:
                return model, leaving
            self._refuse(model, partial(ModelUnavailableError, self._why_no_room(model)))
        return None, []

    def _make_room(self, wanted: HostedModel) -> list[HostedModel] | None:
        """Idle models go first, then the least recently used. None if they would all not be enough."""
        loaded = [model for model in self.models if model.engine]
        short = sum(model.footprint for model in [wanted, *loaded]) - self._budget
        leaving = []
        # Those already leaving come before the other busy ones, or the choice might never settle.
        for model in sorted(loaded, key=lambda model: (model.users > 0, not model.leaving, model.last_used)):
            if short > 0 and not model.kept:
                leaving.append(model)
                short -= model.footprint
        if short > 0:
            return None
        for model in leaving[::-1]:  # a large one may have made the small ones before it needless
            if model.footprint <= -short:
                leaving.remove(model)
                short += model.footprint
        return leaving

    def _why_no_room(self, model: HostedModel) -> str:
        message = f"{model.name} needs {mebibytes(model.footprint)}, but all models together have "
        message += f"{mebibytes(max(self._budget, 0))} (--max-memory, --max-memory-utilization)"
        kept = [other for other in self.models if other.kept and other.footprint]
        if model.footprint <= self._budget:
            names, size = ", ".join(x.name for x in kept), mebibytes(sum(x.footprint for x in kept))
            message += f". {size} is held by {names}, whose weights or adapters were changed at run time"
        return message

    def _why_unload(self, model: HostedModel) -> str | None:
        if model.engine and not model.engine.alive:
            return "its engine has stopped"
        if model.leaving:
            return "its room is needed"
        return "it is idle" if model.seconds_left <= 0 else None

    def _seconds_to_next_expiry(self) -> float:
        idle = [model.seconds_left for model in self.models if model.engine and not model.users]
        return min([threading.TIMEOUT_MAX, *idle])

    def _load(self, model: HostedModel) -> None:
        assert model.load and self._host
        started = time.perf_counter()
        try:
            engine = model.load()
        except Exception as error:
            self._host.metrics.of(model.name).forget_parts()
            message = f"{model.name} could not be loaded: "
            log.error("%s%s", message, error, exc_info=not isinstance(error, TruestepError))
            message += str(error) if isinstance(error, TruestepError) else "the server's log has the cause"
            with self._changed:
                self._refuse(model, partial(ModelUnavailableError, message))
            return
        log.info("Loaded %s in %.1f s: %s", model.name, time.perf_counter() - started, engine.description)
        self._host.metrics.loads.labels(model.name).inc()
        with self._changed:
            model.engine, model.last_used = engine, time.monotonic()
            self._admit(model)  # at once, so that it is never unloaded before it has served them

    def _unload(self, model: HostedModel, engine: ServedModel, reason: str) -> None:
        assert self._host
        try:
            engine.close()
        except Exception:  # this thread must live on, or every waiting request would hang
            log.exception("%s was not closed cleanly", model.name)
        self._host.metrics.of(model.name).forget_parts()
        log.info("Unloaded %s: %s", model.name, reason)

    def _report(self, host: Host) -> None:
        metrics = host.metrics
        metrics.budget.set(self._budget)
        for model in self.models:
            metrics.loads.labels(model.name).inc(1 if model.engine else 0)
            metrics.footprint.labels(model.name).set(model.footprint)
            metrics.loaded.labels(model.name).set_function(partial(_is_loaded, model))
            metrics.waiting.labels(model.name).set_function(partial(_waiting_calls, model))


def _is_loaded(model: HostedModel) -> bool:
    return model.engine is not None


def _waiting_calls(model: HostedModel) -> int:
    return len(model.waiting)
