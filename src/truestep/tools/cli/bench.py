"""`truestep bench`."""

import random
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Annotated, Any

import uvloop
from typer import Argument, Option

from truestep.declarations import flag
from truestep.errors import ConfigError
from truestep.tools.bench.compare import Comparison, Table, as_json, compare, warm_up
from truestep.tools.bench.load import PRESETS, BenchClient, Workload, parse_server


def bench(
    servers: Annotated[list[str], Argument(metavar="[NAME=]URL...", help="The ratio is the first one's.")],
    workload: Annotated[
        str | None, Option(help=f"Presets, with commas: {', '.join(PRESETS)}; or all.")
    ] = None,
    input_tokens: Annotated[int | None, Option(min=1, help="Tokens in a prompt. Default: 128.")] = None,
    output_tokens: Annotated[int | None, Option(min=1, help="Tokens in a reply. Default: 64.")] = None,
    requests: Annotated[
        int | None, Option(min=1, help="In a round. Default: 4 × concurrency, or 16.")
    ] = None,
    concurrency: Annotated[int | None, Option(min=1, help="Requests in flight. Default: 1.")] = None,
    rate: Annotated[float | None, Option(help="Poisson arrivals a second, whatever is in flight.")] = None,
    stream: Annotated[
        bool | None, Option(help="Stream, to time tokens. Default: on, but for presets.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Turns that each server takes.")] = 3,
    max_token_id: Annotated[int, Option(min=1, help="The largest id in a prompt.")] = 29_999,
    seed: Annotated[int | None, Option(help="For prompts and arrivals. Default: random.")] = None,
    model: Annotated[str | None, Option(help="Default: the first that each server lists.")] = None,
    api_key: Annotated[str | None, Option(envvar="TRUESTEP_BENCH_API_KEY", help="Sent to every URL.")] = None,
    timeout: Annotated[float, Option(help="Seconds that a server may stay silent.")] = 600.0,
    json_file: Annotated[Path | None, Option("--json", metavar="FILE", help="Save the figures.")] = None,
) -> int:
    """Measure the throughput and latency of OpenAI-compatible servers, in turn."""
    for name, value in (("rate", rate), ("timeout", timeout)):
        if value is not None and not 0 < value < inf:
            raise ConfigError(f"{flag(name)} must be above 0, not {value}")
    shape = {"input_tokens": input_tokens, "output_tokens": output_tokens, "requests": requests}
    workloads = choose_workloads(workload, stream, **shape, concurrency=concurrency, rate=rate)
    clients = _clients(servers, api_key, timeout, model)
    for client in clients:
        uvloop.run(warm_up(client, max_token_id))
    # A fixed default would let a second run find its prompts in a server's cache.
    seed = random.getrandbits(32) if seed is None else seed
    rng = random.Random(seed)
    comparisons: list[Comparison] = []

    def save() -> None:
        if json_file:
            _write(json_file, as_json(clients, comparisons, seed=seed, max_token_id=max_token_id))

    save()  # a bad path should fail now, not after the run
    table = Table([client.name for client in clients], workloads[0].stream)
    print(*table.header(), sep="\n", flush=True)
    for chosen in workloads:
        comparisons.append(compare(clients, chosen, rounds, rng, max_token_id))
        save()
        print(*table.rows(comparisons[-1]), sep="\n", flush=True)
    return int(any(comparison.figures[0].error for comparison in comparisons))


def choose_workloads(presets: str | None, stream: bool | None, **shape: Any) -> list[Workload]:
    given = {name: value for name, value in shape.items() if value is not None}
    if presets is not None:
        if given:
            raise ConfigError(f"--workload sets its own shape, so drop {', '.join(map(flag, given))}")
        names = list(PRESETS) if presets == "all" else [name.strip() for name in presets.split(",")]
        if unknown := [name for name in names if name not in PRESETS]:
            raise ConfigError(f"there is no workload {unknown[0]!r}: choose from {', '.join(PRESETS)}")
        return [replace(PRESETS[name], stream=bool(stream)) for name in dict.fromkeys(names)]
    if "rate" not in given:
        given.setdefault("concurrency", 1)
    elif "concurrency" in given:
        raise ConfigError("give --rate or --concurrency, not both")
    defaults = {"input_tokens": 128, "output_tokens": 64, "requests": 4 * given.get("concurrency", 4)}
    return [Workload(name="custom", stream=stream is not False, **defaults | given)]


def _clients(servers: list[str], api_key: str | None, timeout: float, model: str | None) -> list[BenchClient]:
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise ConfigError("--api-key must be printable ASCII")
    clients = [BenchClient(*parse_server(spec), api_key, timeout, model or "") for spec in servers]
    if len({client.name for client in clients}) < len(clients):
        raise ConfigError("two servers have the same name: tell them apart with NAME=URL")
    return clients


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"--json cannot write {path}: {error.strerror}") from None
