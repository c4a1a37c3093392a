"""Runs servers in turn on one workload, and reports their figures as a table and as JSON."""

import json
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from statistics import median, quantiles

import uvloop

from truestep.net.replies import PeerError
from truestep.tools.bench.load import BenchClient, Round, Workload, draw_traffic, run_round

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


async def warm_up(client: BenchClient, max_token_id: int) -> None:
    """Find the model's name, and keep the cost of a first request out of the figures."""
    try:
        async with client.connected():
            client.model = client.model or await client.first_model()
            await client.complete([max_token_id] * 3, 4)
    except PeerError as error:
        raise PeerError(f"cannot measure {client.name} at {client.url}: {error}") from None


def compare(
    clients: Sequence[BenchClient], workload: Workload, rounds: int, rng: random.Random, max_token_id: int
) -> Comparison:
    """Servers take turns within each round, because a machine's speed drifts from minute to minute."""
    done: dict[str, list[Round]] = {client.name: [] for client in clients}
    errors: dict[str, str] = {}
    for number in range(1, rounds + 1):
        traffic = draw_traffic(workload, rng, max_token_id)
        for client in clients:
            if client.name not in errors:
                try:
                    done[client.name].append(uvloop.run(run_round(client, workload, traffic)))
                except PeerError as error:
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


class Table:
    """Columns have fixed widths, so that a workload's rows can be printed as soon as it ends."""

    def __init__(self, servers: Sequence[str], streamed: bool) -> None:
        self._name_width = max(map(len, ["server", *servers]))
        self._streamed = streamed

    def header(self) -> Iterator[str]:
        titles = ["first token, ms", "between tokens, ms", "request, ms"]
        yield self._row("", "", "", "", titles)
        yield self._row("workload", "server", "tokens/s", "ratio", [_spread(["p50", "p90", "p99"])] * 3)

    def rows(self, comparison: Comparison) -> Iterator[str]:
        name, ratio = comparison.workload.name, f"{comparison.ratio:.2f}" if comparison.ratio else ""
        for entry in comparison.figures:
            if entry.error:
                yield f"{self._row(name, entry.server, 'void', '', [])}  {entry.error}"
            else:
                times = [entry.first_token_ms, entry.between_tokens_ms, entry.request_ms]
                speed = f"{entry.tokens_per_second:.1f}"
                yield self._row(name, entry.server, speed, ratio, list(map(_milliseconds, times)))
            name = ratio = ""

    def _row(self, workload: str, server: str, speed: str, ratio: str, times: list[str]) -> str:
        shown = "".join(f"  {cell:>20}" for cell in (times if self._streamed else times[-1:]))
        return f"{workload:8}  {server:{self._name_width}}  {speed:>8}  {ratio:>5}{shown}".rstrip()


def as_json(clients: Sequence[BenchClient], comparisons: Sequence[Comparison], **settings: int) -> str:
    servers = [{"name": client.name, "url": client.url, "model": client.model} for client in clients]
    results = [asdict(comparison) for comparison in comparisons]
    return json.dumps({**settings, "servers": servers, "results": results}, indent=2) + "\n"


def _milliseconds(percentiles: Percentiles | None) -> str:
    if percentiles is None:
        return _spread(["-"] * 3)
    return _spread([f"{value:.{1 if value < 100 else 0}f}" for value in percentiles.values()])


def _spread(cells: list[str]) -> str:
    return " ".join(f"{cell:>6}" for cell in cells)
