"""The commands that do a job and exit: `batch`, `chat`, `quantize` and `bench`."""

import asyncio
import gc
import random
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import uvloop
from rich.console import Console
from rich.progress import Progress
from typer import Argument, Context, Option

from truestep.config import EngineConfig, Limits
from truestep.declarations import check_setting, flag
from truestep.errors import ConfigError, TruestepError, excerpt
from truestep.net.replies import PeerError
from truestep.roster import RosterEntry, RosterSettings
from truestep.server.settings import ServerSettings
from truestep.tools.bench.compare import Comparison, Table, as_json, compare, warm_up
from truestep.tools.bench.load import PRESETS, BenchClient, Workload, parse_server
from truestep.tools.cli.flags import flags_of, from_flags, names_from, with_flags
from truestep.tools.cli.servers import loaded, prepare_process, read_flags
from truestep.tools.offline.batch import BatchRun, LossyStream, ProgressLine
from truestep.tools.offline.endpoint import ApiEndpoint, LocalEndpoint, RemoteEndpoint
from truestep.tools.offline.lines import Ledger, grouped
from truestep.tools.offline.results import Results

# Enough to keep a few servers full; a line that waits there costs only its connection.
REMOTE_CONCURRENCY = 256

Url = Annotated[str | None, Option(metavar="URL", help="Use this server or gateway, and load no model.")]
ApiKey = Annotated[str | None, Option(help="The key of the server at --url.")]

# The flags of `serve` that mean something without a socket.
with_loading_flags = with_flags(
    *flags_of(ServerSettings, only=("served_model_name", "max_body_size", "max_json_depth")),
    *flags_of(RosterSettings, only=("models_file",)),
    *flags_of(EngineConfig, Limits),
)


class Target:
    """A server at `--url`, or models of our own. It checks its settings at once, and loads when opened."""

    def __init__(
        self, ctx: Context, model: str | None, url: str | None, api_key: str | None, flags: dict[str, Any]
    ) -> None:
        self.model_name = model
        self._roster: list[RosterEntry] = []
        typed = names_from(ctx, "COMMANDLINE")
        if url is not None and "model" in typed and "url" not in typed:
            url = None  # a model on the command line wins over TRUESTEP_URL
        if url is not None:
            if idle := [flag(name) for name in typed if name in flags]:
                raise ConfigError(f"{idle[0]} is for a model that is loaded here, not for one at --url")
            self._remote = RemoteEndpoint(url, api_key)
            return
        listed = flags["models_file"] is not None  # then the model's name only chooses, as with --url
        if model is None and not listed:
            raise ConfigError("name a model to load, or give --url")
        self._roster, settings = read_flags([] if listed else [str(model)], flags | {"api_key": api_key})
        self._settings = replace(settings, api_key=None, access_log=False)  # the key is for encoder workers
        self.model_name = settings.served_model_name or model

    @contextmanager
    def open(self) -> Iterator[ApiEndpoint]:
        if not self._roster:
            yield self._remote
            return
        with loaded(self._roster, self._settings) as lender:
            from truestep.server.app import Application

            endpoint = LocalEndpoint(Application(lender, self._settings))
            gc.freeze()  # as a server does
            yield endpoint

    @property
    def usual_concurrency(self) -> int:
        if not self._roster:
            return REMOTE_CONCURRENCY
        # A full queue behind the running sequences, even if they all end in one step.
        config = self._roster[0].config
        return min(2 * config.max_num_seqs, config.limits.max_waiting_calls)


@with_loading_flags
def batch(
    ctx: Context,
    input_file: Annotated[Path, Argument(metavar="IN.jsonl", help="Requests, as OpenAI's batch lines.")],
    output_file: Annotated[
        Path, Option("-o", "--output-file", metavar="OUT.jsonl", help="A row for each line. It is resumed.")
    ],
    model: Annotated[
        str | None,
        Option(help="The model to load; with --url or --models-file, the one for lines that name none."),
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    concurrency: Annotated[
        int | None,
        Option(
            min=1, help=f"Lines in flight. Default: 2 × --max-num-seqs, or {REMOTE_CONCURRENCY} with --url."
        ),
    ] = None,
    retry_seconds: Annotated[int, Option(min=0, help="How long to wait for a server that is down.")] = 60,
    retry_errors: Annotated[bool, Option("--retry-errors", help="Run the lines that failed again.")] = False,
    **flags: Any,
) -> None:
    """Run a file of requests; run it again to resume."""
    target = Target(ctx, model, url, api_key, flags)
    if output_file.exists() and input_file.exists() and output_file.samefile(input_file):
        raise ConfigError("the output must not be the input file")
    with redirect_stderr(LossyStream(sys.stderr)), ExitStack() as stack:
        try:
            ledger = stack.enter_context(closing(Ledger(input_file, target.model_name)))
            results = stack.enter_context(closing(Results(output_file)))
            results.resume(ledger, retry_errors)
        except sqlite3.OperationalError as error:
            raise ConfigError(f"cannot keep an index in the temporary folder (TMPDIR): {error}") from None
        if results.rows:
            _say(f"{output_file} already has {results.rows:,} of {ledger.total:,} lines")
        if results.rows < ledger.total:
            _run_batch(target, ledger, results, concurrency or target.usual_concurrency, retry_seconds)
        elif not ledger.total:
            _say(f"{input_file} has no requests")
        if results.first_error:
            _say(f"{results.errors:,} failed, such as {excerpt(results.first_error)}")
            _say("Mend those lines and run again, or add --retry-errors to send them as they are")


def _run_batch(
    target: Target, ledger: Ledger, results: Results, concurrency: int, retry_seconds: int
) -> None:
    with target.open() as endpoint:
        progress = ProgressLine(results, ledger.total)
        run = BatchRun(endpoint, results, progress, target.model_name, retry_seconds)
        try:
            uvloop.run(run.run(grouped(ledger.open_lines()), concurrency))
        except PeerError as error:
            raise TruestepError(
                f"{endpoint.name} is not answering ({error}). "
                f"{ledger.total - results.rows:,} lines are left: run again to go on"
            ) from None
        finally:
            progress.finish()
            results.sync()


def _say(message: str) -> None:
    print(message, file=sys.stderr)


@with_loading_flags
def chat(
    ctx: Context,
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="The model to load; with --url or --models-file, the one to ask for."),
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.7,
    max_tokens: Annotated[int | None, Option(min=1, help="In a reply. Default: fill the context.")] = None,
    **flags: Any,
) -> None:
    """Chat with a model in the terminal."""
    # Pillow is slow to import for every other command.
    from truestep.tools.offline.chat import ChatSession, TerminalChat

    target = Target(ctx, model, url, api_key, flags)
    with target.open() as endpoint, asyncio.Runner() as runner:
        name = runner.run(_choose_model(endpoint, target.model_name))
        options = {"model": name, "temperature": temperature, "max_tokens": max_tokens}
        TerminalChat(ChatSession(endpoint, system, options), runner).run()


async def _choose_model(endpoint: ApiEndpoint, wanted: str | None) -> str:
    try:
        return await endpoint.chat_model(wanted)
    except PeerError as error:
        raise ConfigError(f"{endpoint.name} is not answering ({error})") from None
    finally:
        await endpoint.disconnect()


@with_flags(*flags_of(EngineConfig, only=("revision", "threads", "isa")))
def quantize(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A hub name, folder or GGUF file, with 16- or 32-bit weights.")
    ],
    output_dir: Annotated[Path, Option("-o", "--output-dir", metavar="DIR", help="Where the file goes.")],
    calibration_tokens: Annotated[
        int, Option(min=1, help="How much text the model writes to calibrate on.")
    ] = 6144,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
    **flags: Any,
) -> None:
    """Write a 4-bit GGUF file, calibrated on the model's own text."""
    config = from_flags(EngineConfig, flags, model=model, backend="native")
    prepare_process(config)
    from truestep.tools.quantizer.convert import quantize_model  # numpy reads the environment as it loads

    console = Console(stderr=True)
    with Progress(console=console, disable=not console.is_terminal) as progress:

        def stage(name: str, total: int) -> Callable[[int], None]:
            task, done = progress.add_task(name, total=total), 0

            def advance(count: int) -> None:
                nonlocal done
                progress.advance(task, count)
                before, done = done, done + count
                if progress.disable and 10 * done // total > 10 * before // total:  # a log gets each tenth
                    print(f"{name}: {100 * done // total}%", file=sys.stderr, flush=True)

            return advance

        path = quantize_model(config, output_dir.expanduser(), calibration_tokens, overwrite, stage)
    print(f"Wrote {path} ({path.stat().st_size / 1e6:,.1f} MB)")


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
    check_setting.number("--timeout", timeout, gt=0)
    if rate is not None:
        check_setting.number("--rate", rate, gt=0)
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
