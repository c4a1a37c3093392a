"""`truestep cluster`."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from truestep.errors import ConfigError, printable
from truestep.fleet.cluster.local import LocalCluster
from truestep.fleet.settings import GatewaySettings
from truestep.tools.cli.flags import from_flags

if TYPE_CHECKING:
    from truestep.fleet.cluster.actors import Actors
    from truestep.fleet.cluster.spec import ActorName, ServerGroup
    from truestep.fleet.cluster.supervisor import Report

cluster = typer.Typer(help="Run a gateway, replicas and encoders on Ray.", rich_markup_mode=None)

Address = Annotated[
    str | None,
    typer.Option(
        envvar="RAY_ADDRESS",
        metavar="HOST:PORT",
        help="The head of a Ray cluster that this machine is in, or auto. Default: a local cluster.",
    ),
]
OWN_KEYS = ("count", "cpus", "gpus", "accelerator_type", "label_selector", "resources")
NOTHING = "No fleet is running"


@cluster.command()
def up(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE.toml", help="The servers to run.")],
    address: Address = None,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for every server.")] = 1800,
    room_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that new servers wait for a node, before old ones make way.")
    ] = 15,
) -> None:
    """Start the servers in a file, or change the running fleet to match it."""
    from truestep.fleet.cluster.rollout import roll_out, shortage
    from truestep.fleet.cluster.spec import read_spec

    spec, api_key = read_spec(file), os.environ.get("TRUESTEP_API_KEY")
    if api_key == "":
        raise ConfigError("TRUESTEP_API_KEY is empty")
    for group in (spec.gateway, *spec.workers):
        _check_flags(context.find_root(), group)
    is_new = address is None and not LocalCluster.of_user().find()
    has_workers = False
    try:
        with _connected(address, start=True) as actors:
            assert actors
            if lack := shortage(spec, actors.nodes()):
                if address is None:
                    raise ConfigError(lack)
                typer.echo(f"warning: {lack}; waiting for nodes to join", err=True)
            try:
                url = roll_out(actors, spec, api_key, timeout, typer.echo, room_timeout)
                typer.echo(f"Serving on {url}")
            finally:
                has_workers = any(name.role != "gateway" for name in actors.names)
    except BaseException:
        if is_new and not has_workers:  # a first try that came to nothing leaves nothing
            LocalCluster.of_user().stop()
        raise


@cluster.command()
def status(address: Address = None) -> None:
    """List the servers. The exit status is 0 only if all of them are serving."""
    from truestep.fleet.cluster.rollout import ANSWER_SECONDS

    with _connected(address) as actors:
        reports = actors.reports(ANSWER_SECONDS) if actors else {}
    typer.echo(_table(reports) if reports else NOTHING)
    if reports and address is None:
        typer.echo(f"Logs: {LocalCluster.of_user().logs}/worker-*.err")
    if {report.state for report in reports.values()} != {"serving"}:
        raise typer.Exit(1)


@cluster.command()
def down(address: Address = None) -> None:
    """Drain and stop the servers, and the local Ray cluster if `up` started one."""
    from truestep.fleet.cluster.rollout import take_down

    try:
        with _connected(address) as actors:
            count = len(actors.names) if actors else 0
            if actors:
                take_down(actors)
    finally:
        if address is None:
            LocalCluster.of_user().stop()
    typer.echo(f"Stopped {count} {'server' if count == 1 else 'servers'}" if count else NOTHING)


def _connected(address: str | None, start: bool = False) -> AbstractContextManager["Actors | None"]:
    """It gives None if there is no local cluster."""
    from truestep.fleet.cluster.actors import connect, require_ray

    require_ray()
    if address is not None:
        return connect(address)
    local = LocalCluster.of_user()
    address = local.start() if start else local.find()
    return connect(address, local.environment) if address else nullcontext()


def _check_flags(root: Any, group: "ServerGroup") -> None:
    """With the command's own parser, before anything starts."""
    from truestep.fleet.cluster.spec import COMMANDS, arguments

    name = COMMANDS[group.role]
    command = root.command.commands[name]
    known = {x.name: x for x in command.params if x.param_type_name == "option"}
    for key, value in group.flags.items():
        if key not in known:
            meant = get_close_matches(key, [*known, *OWN_KEYS], 1)
            hint = f": did you mean {meant[0]}?" if meant else ""
            raise ConfigError(f"{key} in {group.where} is not a flag of truestep {name}{hint}")
        if isinstance(value, list) and not known[key].multiple:
            raise ConfigError(f"{key} in {group.where} takes one value, not a list")
        try:
            parsed = command.make_context(
                name, [*filter(None, [group.model]), *arguments({key: value})], root
            )
            if group.role == "gateway":  # unlike a worker, it may have to stop before its successor starts
                from_flags(GatewaySettings, parsed.params)
        except (typer.TyperException, ConfigError) as error:
            cause = error.format_message() if isinstance(error, typer.TyperException) else error
            raise ConfigError(f"{key} in {group.where} cannot be {value!r}: {cause}") from None


def _table(reports: Mapping["ActorName", "Report"]) -> str:
    rows: list[tuple[str, ...]] = [
        ("ROLE", "MODEL", "STATE", "URL", "NODE", "PID", "RESTARTS", "LAST PROBLEM")
    ]
    for name, x in reports.items():
        cells = (name.role, name.model, x.state, x.url, x.node, x.pid or "", x.restarts)
        rows.append((*(str(cell) or "-" for cell in cells), printable(x.problem)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
