"""Runs servers in turn on one workload, and sums up their rounds."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median, quantiles

from truestep.tools.bench.client import Client, ReplyError
from truestep.tools.bench.load import Round, run_round
from truestep.tools.bench.workloads import Workload, draw_traffic

Percentiles = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Figures:
    """One server on one workload. With an `error`, it has no figures at all."""

    server: str
    error: str | None = None
    tokens_per_second: float | None = None  # the median of `rounds`
    rounds: list[float] = field(default_factory=list)
    first_token_ms: Percentiles | None = None
    between_tokens_ms: Percentiles | None = None
    request_ms: Percentiles | None = None


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    figures: list[Figures]
    ratio: float | None


def warm_up(client: Client, max_token_id: int) -> Client:
    """Find the model's name, and keep the cost of a first request out of the figures."""
    try:
        client = replace(client, model=client.model or client.first_model())
        client.complete([max_token_id] * 3, 4)
    except ReplyError as error:
        raise ReplyError(f"cannot measure {client.name} at {client.url}: {error}") from None
    return client


def compare(
    clients: Sequence[Client], workload: Workload, rounds: int, rng: random.Random, max_token_id: int
) -> Comparison:
    """Servers take turns within each round, because a machine's speed drifts from minute to minute."""
    done: dict[str, list[Round]] = {client.name: [] for client in clients}
    errors: dict[str, str] = {}
    for number in range(1, rounds + 1):
        traffic = draw_traffic(workload, rng, max_token_id)
        for client in clients:
            if client.name not in errors:
                try:
                    done[client.name].append(run_round(client, workload, traffic))
                except ReplyError as error:
                    errors[client.name] = f"round {number}: {error}"
    figures = [
        Figures(server=name, error=errors[name]) if name in errors else summarise(name, done[name])
        for name in done
    ]
    return Comparison(workload, figures, median_ratio(figures))


def summarise(server: str, rounds: Sequence[Round]) -> Figures:
    speeds = [entry.throughput for entry in rounds]
    timings = [timing for entry in rounds for timing in entry.timings]
    return Figures(
        server=server,
        tokens_per_second=median(speeds),
        rounds=speeds,
        first_token_ms=_percentiles(t.chunks[0] - t.start for t in timings if t.chunks),
        between_tokens_ms=_percentiles(b - a for t in timings for a, b in pairwise(t.chunks)),
        request_ms=_percentiles(t.end - t.start for t in timings),
    )


def median_ratio(figures: Sequence[Figures]) -> float | None:
    """The first server's speed over the best other's in the same round."""
    first, others = figures[0].rounds, [entry.rounds for entry in figures[1:] if entry.rounds]
    if not first or not others:
        return None
    best: list[float] = [max(speeds) for speeds in zip(*others, strict=True)]
    return median(own / other for own, other in zip(first, best, strict=True))


def _percentiles(seconds: Iterable[float]) -> Percentiles | None:
    values = [1000 * value for value in seconds]
    if not values:
        return None
    cuts = quantiles(values, n=100, method="inclusive") if len(values) > 1 else values * 99
    return {f"p{rank}": cuts[rank - 1] for rank in (50, 90, 99)}
