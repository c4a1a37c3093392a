"""`truestep batch`."""

import sqlite3
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any

import uvloop
from typer import Argument, Context, Option

from truestep.errors import ConfigError, TruestepError
from truestep.net.replies import PeerError
from truestep.terminal import excerpt
from truestep.tools.cli.target import ApiKey, Target, Url, add_loading_flags
from truestep.tools.offline.batch import BatchRun, ProgressLine
from truestep.tools.offline.lines import Ledger, grouped
from truestep.tools.offline.results import Results

# Enough to keep a few servers full; a line that waits there costs only its connection.
REMOTE_CONCURRENCY = 256


def batch(
    ctx: Context,
    input_file: Annotated[Path, Argument(metavar="IN.jsonl", help="Requests, as OpenAI's batch lines.")],
    output_file: Annotated[
        Path, Option("-o", "--output-file", metavar="OUT.jsonl", help="A row for each line. It is resumed.")
    ],
    model: Annotated[
        str | None, Option(help="The model to load; with --url, the one for lines that name none.")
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
    with ExitStack() as stack:
        try:
            ledger = stack.enter_context(closing(Ledger(input_file, target.model_name)))
            results = stack.enter_context(closing(Results(output_file)))
            results.resume(ledger, retry_errors)
        except sqlite3.OperationalError as error:
            raise ConfigError(f"cannot keep an index in the temporary folder (TMPDIR): {error}") from None
        if results.rows:
            _say(f"{output_file} already has {results.rows:,} of {ledger.total:,} lines")
        if results.rows < ledger.total:
            _run(target, ledger, results, concurrency or _usual_concurrency(target), retry_seconds)
        elif not ledger.total:
            _say(f"{input_file} has no requests")
        if results.first_error:
            _say(f"{results.errors:,} failed, such as {excerpt(results.first_error)}")
            _say("Mend those lines and run again, or add --retry-errors to send them as they are")


add_loading_flags(batch)


def _run(target: Target, ledger: Ledger, results: Results, concurrency: int, patience: int) -> None:
    with target.open() as endpoint:
        progress = ProgressLine(results, ledger.total)
        run = BatchRun(endpoint, results, progress, target.model_name, patience)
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


def _usual_concurrency(target: Target) -> int:
    if target.config is None:
        return REMOTE_CONCURRENCY
    # A full queue behind the running sequences, even if they all end in one step.
    return min(2 * target.config.max_num_seqs, target.config.limits.max_waiting_calls)


def _say(message: str) -> None:
    print(message, file=sys.stderr)
