"""What the models of one process share: the cores, one budget of memory, and the metrics."""

import os
from collections.abc import Iterator
from functools import cache
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric
from prometheus_client.registry import Collector

from truestep import hardware
from truestep.backends.cores import Cores
from truestep.config import EngineConfig
from truestep.declarations import parse_size
from truestep.engine.memory import Allowance
from truestep.metrics import Metrics


class Tenant(Protocol):
    config: EngineConfig

    def untouched_cache_bytes(self) -> int:
        """What its cache will yet take from the system as it fills."""


class Host:
    def __init__(self, cores: int | None = None) -> None:
        self.cores = Cores(cores or hardware.usable_cpus())
        self.tenants: set[Tenant] = set()  # the models that are loaded
        self.metrics = HostMetrics()

    def allowance(self, config: EngineConfig) -> Allowance:
        """For a model that stays loaded, and so takes what the others have left."""
        on_cpu = [tenant for tenant in self.tenants.copy() if not tenant.config.gpus]
        promised = sum(tenant.untouched_cache_bytes() for tenant in on_cpu)
        return Allowance(promised=promised, under_cap=self._under_cap(config, promised))

    def budget(self, config: EngineConfig) -> int:
        """For all the models that come and go."""
        promised = self.allowance(config).promised
        share = int(hardware.available_memory() * config.max_memory_utilization) - promised
        under_cap = self._under_cap(config, promised)
        return share if under_cap is None else min(share, under_cap)

    def _under_cap(self, config: EngineConfig, promised: int) -> int | None:
        if config.max_memory is None:
            return None
        return parse_size(config.max_memory) - hardware.resident_memory() - promised


@cache
def shared_host() -> Host:
    """That of every `Engine` in this process."""
    return Host()


os.register_at_fork(after_in_child=shared_host.cache_clear)  # the child has none of its threads


class HostMetrics(Collector):
    """Each model's metrics, labelled with its name, and the host's own. They outlast a model's unloading."""

    def __init__(self) -> None:
        self._models: dict[str, Metrics] = {}
        self._own = own = CollectorRegistry()
        label = ["model_name"]
        self.loaded = Gauge("truestep:model_loaded", "1 while a model is in memory.", label, registry=own)
        self.loads = Counter("truestep:model_loads", "Times that a model was loaded.", label, registry=own)
        self.footprint = Gauge("truestep:model_memory_bytes", "What it takes at most.", label, registry=own)
        self.waiting = Gauge("truestep:model_waiting_calls", "Calls that wait for it.", label, registry=own)
        self.budget = Gauge("truestep:memory_budget_bytes", "Memory for all the models.", registry=own)

    def of(self, name: str) -> Metrics:
        if name not in self._models:
            self._models[name] = Metrics()
        return self._models[name]

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}  # Prometheus wants each family in one place
        for name, metrics in list(self._models.items()):
            for own in metrics.registry.collect():
                family = families.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                family.samples += [x._replace(labels={"model_name": name, **x.labels}) for x in own.samples]
        yield from families.values()
        yield from self._own.collect()
