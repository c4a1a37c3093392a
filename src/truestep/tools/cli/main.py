"""The `truestep` command."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from truestep.errors import TruestepError, printable
from truestep.tools.cli.cluster import cluster
from truestep.tools.cli.flags import Command
from truestep.tools.cli.jobs import batch, bench, chat, quantize
from truestep.tools.cli.models import list_models, pull
from truestep.tools.cli.servers import encoder, gateway, serve
from truestep.version import version

# Plain help, because the boxed kind cuts long flags short on an 80-column terminal.
app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (serve, chat, pull, batch, quantize, gateway, encoder):
    app.command(cls=Command)(command)
app.command("list")(list_models)
app.command()(bench)  # it calls other people's servers, so our variables must not reach it
app.add_typer(cluster, name="cluster")


def _show_version(asked: bool) -> None:
    if asked:
        print("truestep", version())
        raise typer.Exit


@app.callback()
def _describe(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Fast inference for language models that gives the same bits every time."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. A mistake is one line, not a traceback."""
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        status = app(list(arguments), "truestep", standalone_mode=False)
    except typer.TyperException as error:
        return _fail(error.format_message(), 2)
    except TruestepError as error:
        return _fail(str(error), 1)
    return int(status or 0)


def _fail(message: str, status: int) -> int:
    print("error:", printable(" ".join(message.split())), file=sys.stderr)
    return status
