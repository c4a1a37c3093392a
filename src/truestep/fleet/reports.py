"""The fleet as a whole: its models, its health and its metrics."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from truestep.fleet.attempt import Attempt, BackendError
from truestep.fleet.backend import Backend
from truestep.fleet.cards import Json
from truestep.fleet.catalog import Catalog
from truestep.fleet.failover import Fleet
from truestep.fleet.registry import Registry

OURS = "truestep:gateway_"
_COMMENT = re.compile(r"# (HELP|TYPE) ([a-zA-Z_:][\w:]*) .*")
_SAMPLE = re.compile(r"([a-zA-Z_:][\w:]*)(?:\{(.*)\})? +(\S+)(?: +\d+)?")


def model_cards(catalog: Catalog) -> list[Json]:
    """Models, adapters and aliases that can be served now."""

    def card(name: str, names: Sequence[str]) -> Json | None:
        offers = [offer for offer in catalog.current(names) if offer.backend.usable]
        if not offers:
            return None
        alias = {"alias_of": list(names)} if name in catalog.aliases and name not in names else {}
        return {"object": "model", **offers[0].card.entry, "id": name, "replicas": len(offers), **alias}

    names = dict.fromkeys([*catalog.names(), *catalog.aliases])
    return [found for name in names if (found := card(name, catalog.resolve(name)))]


def health(registry: Registry, detailed: bool) -> Json:
    catalog = registry.catalog
    current = {(offer.backend, offer.card.name) for offer in catalog.current(catalog.names())}
    serving = {backend for backend, _ in current if backend.usable}
    report: Json = {
        "ok": bool(serving),
        "gateway": True,
        "live_replicas": sum(backend.state == "live" for backend in serving),
        "live_encoders": len(registry.encoders),
    }
    if not detailed:
        return report
    parents = {card.name: card.parent for b in registry.backends.values() for card in b.cards.values()}

    served = {name for _, name in current}

    def describe(backend: Backend) -> Json:
        due = [*backend.cards, *(name for name in served if parents[name] in backend.cards)]
        return {
            "url": backend.url,
            "state": backend.state,
            "problem": backend.problem,
            "models": list(backend.cards),
            "missed_updates": sorted({name for name in due if (backend, name) not in current}),
            "native": any(card.native for card in backend.cards.values()),
            "joined": backend.url in registry.members,
            "in_flight": len(backend.interrupts),
            "seconds_per_token": backend.pace.recent,
        }

    return report | {
        "models": [card["id"] for card in model_cards(catalog)],
        "replicas": list(map(describe, registry.backends.values())),
        "encoders": [{"url": url, "model": e.model, "state": "live"} for url, e in registry.encoders.items()],
    }


async def metrics(fleet: Fleet, encoder_key: str | None) -> bytes:
    """Ours, then every backend's and encoder's, each labelled with its URL."""
    servers = [backend for backend in fleet.registry.backends.values() if backend.usable]
    servers += [Backend(url, encoder_key) for url in fleet.registry.encoders]
    pages = await asyncio.gather(*(_scrape(fleet, server) for server in servers))
    theirs = await asyncio.to_thread(merged, {s.url: page for s, page in zip(servers, pages, strict=True)})
    return generate_latest(_OwnMetrics(fleet)) + theirs.encode()


async def _scrape(fleet: Fleet, backend: Backend) -> str:
    with suppress(BackendError), Attempt(fleet.http, backend, fleet.plan.probe_timeout) as attempt:
        await attempt.send("/metrics", None, {})
        if (reply := await attempt.whole()).status == 200 and reply.content_type == "text/plain":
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
                labels = (
                    re.sub(r"(^|,)backend=", r"\1exported_backend=", labels)
                    if "backend=" in labels
                    else labels
                )
                own = family if family and name.startswith(family) else name
                samples[own].append(f'{name}{{backend="{url}"{labels and ","}{labels}}} {value}')
    return "".join(f"{line}\n" for name, own in samples.items() for line in (*comments[name].values(), *own))


class _OwnMetrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        live = GaugeMetricFamily(f"{OURS}backend_live", "1 if the backend is in use.", labels=["backend"])
        load = GaugeMetricFamily(f"{OURS}backend_in_flight", "Choices that it holds.", labels=["backend"])
        pace = GaugeMetricFamily(
            f"{OURS}backend_seconds_per_token", "Its latency, lately.", labels=["backend"]
        )
        attempts = CounterMetricFamily(f"{OURS}attempts", "Requests sent.", labels=["backend", "outcome"])
        for url, backend in self._fleet.registry.backends.items():
            live.add_metric([url], backend.state == "live")
            load.add_metric([url], backend.load.choices)
            if backend.pace.recent is not None:
                pace.add_metric([url], backend.pace.recent)
            for outcome in ("answered", "declined", "failed"):
                attempts.add_metric([url, outcome], backend.outcomes[outcome])
        yield from (live, load, pace, attempts)
        resumed = self._fleet.resumed_streams
        yield CounterMetricFamily(f"{OURS}resumed_streams", "Streams that moved to another replica.", resumed)
