"""Comparisons as a table and as JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from truestep.tools.bench.client import Client
from truestep.tools.bench.compare import Comparison, Percentiles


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


def as_json(clients: Sequence[Client], comparisons: Sequence[Comparison], **settings: int) -> str:
    servers = [{"name": client.name, "url": client.url, "model": client.model} for client in clients]
    results = [asdict(comparison) for comparison in comparisons]
    return json.dumps({**settings, "servers": servers, "results": results}, indent=2) + "\n"


def _milliseconds(percentiles: Percentiles | None) -> str:
    if percentiles is None:
        return _spread(["-"] * 3)
    return _spread([f"{value:.{1 if value < 100 else 0}f}" for value in percentiles.values()])


def _spread(cells: list[str]) -> str:
    return " ".join(f"{cell:>6}" for cell in cells)
