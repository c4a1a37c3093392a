"""The fleet as a whole: its models, its health and its metrics."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from truestep.fleet.failover import Fleet
from truestep.fleet.registry import ModelCatalog, Registry
from truestep.fleet.replica import Replica
from truestep.net.addresses import authorization
from truestep.net.http import fetch
from truestep.net.replies import Json, PeerError

OURS = "truestep:gateway_"
_COMMENT = re.compile(r"# (HELP|TYPE) ([a-zA-Z_:][\w:]*) .*")
_SAMPLE = re.compile(r"([a-zA-Z_:][\w:]*)(?:\{(.*)\})? +(\S+)(?: +\d+)?")


def listed_models(catalog: ModelCatalog) -> list[Json]:
    """Models, adapters and aliases that can be served now."""

    def entry(name: str, names: Sequence[str]) -> Json | None:
        candidates = [candidate for candidate in catalog.current(names) if candidate.replica.usable]
        if not candidates:
            return None
        alias = {"alias_of": list(names)} if name in catalog.aliases and name not in names else {}
        return {
            "object": "model",
            **candidates[0].info.entry,
            "id": name,
            "replicas": len(candidates),
            "loaded": any(candidate.info.is_loaded for candidate in candidates),
            **alias,
        }

    names = dict.fromkeys([*catalog.names(), *catalog.aliases])
    return list(filter(None, (entry(name, catalog.resolve(name)) for name in names)))


def health(registry: Registry, detailed: bool) -> Json:
    catalog = registry.catalog
    current = {(replica, info.name) for replica, info in catalog.current(catalog.names())}
    serving = {replica for replica, _ in current if replica.usable}
    report: Json = {
        "ok": bool(serving),
        "gateway": True,
        "live_replicas": sum(replica.state == "live" for replica in serving),
        "live_encoders": len(registry.encoders),
    }
    if not detailed:
        return report
    parents = {info.name: info.parent for r in registry.peers.values() for info in r.models.values()}
    served = {name for _, name in current}

    def describe(replica: Replica) -> Json:
        due = [*replica.models, *(name for name in served if parents[name] in replica.models)]
        return {
            "url": replica.url,
            "state": replica.state,
            "problem": replica.problem,
            "models": list(replica.models),
            "missed_updates": sorted({name for name in due if (replica, name) not in current}),
            "update_problem": replica.update_problem,
            "native": any(info.native for info in replica.models.values()),
            "joined": replica.url in registry.members,
            "in_flight": len(replica.attempts),
            "seconds_per_token": replica.latency.recent,
        }

    return report | {
        "models": [info["id"] for info in listed_models(catalog)],
        "replicas": list(map(describe, registry.peers.values())),
        "encoders": [{"url": url, "model": e.model, "state": "live"} for url, e in registry.encoders.items()],
    }


async def metrics(fleet: Fleet, encoder_key: str | None) -> bytes:
    """Ours, then every replica's and encoder's, each labelled with its URL."""
    servers = {replica.url: replica.headers for replica in fleet.registry.usable}
    servers |= dict.fromkeys(fleet.registry.encoders, authorization(encoder_key))
    pages = await asyncio.gather(*(_scrape(fleet, url, headers) for url, headers in servers.items()))
    theirs = await asyncio.to_thread(merged, dict(zip(servers, pages, strict=True)))
    return generate_latest(_OwnMetrics(fleet)) + theirs.encode()


async def _scrape(fleet: Fleet, url: str, headers: Mapping[str, str]) -> str:
    with suppress(PeerError, TimeoutError):
        async with asyncio.timeout(fleet.config.probe_timeout):
            reply = await fetch(fleet.http, f"{url}/metrics", headers=headers)
        if reply.status == 200 and reply.content_type == "text/plain":
            return reply.body.decode(errors="replace")
    return ""


def merged(pages: Mapping[str, str]) -> str:
    """Line by line, since the library's parser would take seconds over a hundred replicas."""
    comments: defaultdict[str, dict[str, str]] = defaultdict(dict)
    samples: defaultdict[str, list[str]] = defaultdict(list)  # Prometheus wants each family in one place
    for url, page in pages.items():
        family = ""
        for line in page.splitlines():
            if comment := _COMMENT.fullmatch(line):
                family = comment[2]
                comments[family].setdefault(comment[1], line)
            elif (sample := _SAMPLE.fullmatch(line)) and not sample[1].startswith(OURS):
                name, labels, value = sample.groups("")
                if "backend=" in labels:
                    labels = re.sub(r"(^|,)backend=", r"\1exported_backend=", labels)
                own = family if family and name.startswith(family) else name
                samples[own].append(f'{name}{{backend="{url}"{labels and ","}{labels}}} {value}')
    return "".join(f"{line}\n" for name, own in samples.items() for line in (*comments[name].values(), *own))


class _OwnMetrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        live = GaugeMetricFamily(f"{OURS}backend_live", "1 if the replica is in use.", labels=["backend"])
        load = GaugeMetricFamily(f"{OURS}backend_in_flight", "Choices that it holds.", labels=["backend"])
        latency = GaugeMetricFamily(
            f"{OURS}backend_seconds_per_token", "Its latency, lately.", labels=["backend"]
        )
        attempts = CounterMetricFamily(f"{OURS}attempts", "Requests sent.", labels=["backend", "outcome"])
        for url, replica in self._fleet.registry.peers.items():
            live.add_metric([url], replica.state == "live")
            load.add_metric([url], replica.load.choices)
            if replica.latency.recent is not None:
                latency.add_metric([url], replica.latency.recent)
            for outcome in ("answered", "declined", "failed"):
                attempts.add_metric([url, outcome], replica.outcomes[outcome])
        yield from (live, load, latency, attempts)
        resumed = self._fleet.resumed_streams
        yield CounterMetricFamily(f"{OURS}resumed_streams", "Streams that moved to another replica.", resumed)
