"""The `truestep` command."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from truestep.errors import TruestepError
from truestep.terminal import harmless
from truestep.tools.cli.batch import batch
from truestep.tools.cli.bench import bench
from truestep.tools.cli.chat import chat
from truestep.tools.cli.cluster import cluster
from truestep.tools.cli.command import Command
from truestep.tools.cli.encoder import encoder
from truestep.tools.cli.gateway import gateway
from truestep.tools.cli.quantize import quantize
from truestep.tools.cli.serve import serve
from truestep.version import version

# Plain help, because the boxed kind cuts long flags short on an 80-column terminal.
app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (serve, chat, batch, quantize, gateway, encoder):
    app.command(cls=Command)(command)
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
    print("error:", harmless(" ".join(message.split())), file=sys.stderr)
    return status
