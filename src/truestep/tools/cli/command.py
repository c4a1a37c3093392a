"""What the commands that take settings share: `TRUESTEP_*` variables, lists of values, and help by topic."""

import os
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

import typer
from typer.core import TyperCommand

from truestep.declarations import flag
from truestep.errors import ConfigError
from truestep.tools.cli.flags import PAIRS, TOPICS

PREFIX = "TRUESTEP_"
VARIABLES = (
    f"Each flag can also be set by a variable: --max-body-size by {PREFIX}MAX_BODY_SIZE. The flag wins."
)
# One environment must suit every command, also where a flag means something else to one of them.
OWN_VARIABLES = {("gateway", "backend"): "backends"}


def variable(command: Any, name: str) -> str:
    return PREFIX + OWN_VARIABLES.get((command.name, name), name).upper()


class Command(TyperCommand):
    # Contexts, parameters and formatters are `Any` because typer keeps their classes private.

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.default_map = self._read_variables()
        _warn_of_misspelt_variables(ctx)
        try:
            return super().parse_args(ctx, self._repeat_list_flags(args))
        except typer.BadParameter as error:
            if error.param and error.param.name in _set_by_variables(ctx):
                error.param_hint = variable(self, error.param.name)
            raise

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            flags = re.findall(r"--[\w-]+", str(error))
            if blamed := [variable(self, name) for name in _set_by_variables(ctx) if flag(name) in flags]:
                raise ConfigError(f"{error} (set by {', '.join(blamed)})") from None
            raise

    def format_options(self, ctx: Any, formatter: Any) -> None:
        ctx.default_map = None  # or the help would show a key as its flag's default
        rows = defaultdict(list)
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            if row := parameter.get_help_record(ctx):
                rows[getattr(parameter, "rich_help_panel", None) or usual].append(row)
        for topic in dict.fromkeys(("Arguments", "Options", *TOPICS, *rows)):
            if topic in rows:
                with formatter.section(topic):
                    formatter.write_dl(rows[topic])
        formatter.write_paragraph()
        formatter.write_text(VARIABLES)

    def _read_variables(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for parameter in self.params:
            name = str(parameter.name)
            text = os.environ.get(variable(self, name))
            # Kubernetes sets TRUESTEP_PORT=tcp://... in every pod beside a service called truestep.
            if text is None or (name.endswith("port") and text.startswith("tcp://")):
                continue
            try:
                values[name] = shlex.split(text) if parameter.multiple or parameter.nargs == -1 else text
            except ValueError as error:
                raise ConfigError(f"{variable(self, name)} cannot be split into values: {error}") from None
        return values

    def _repeat_list_flags(self, arguments: Sequence[str]) -> list[str]:
        """Turn `--flag a b`, as vLLM takes it, into `--flag a --flag b`, as typer does."""
        options: dict[str, Any] = {name: x for x in self.params for name in (*x.opts, *x.secondary_opts)}
        positions_left = sum(x.param_type_name == "argument" for x in self.params)
        repeated, current, has_value = [], "", True
        for argument in arguments:
            option = options.get(current)
            if argument.startswith("-"):
                current, equals, _ = argument.partition("=")
                has_value = bool(equals) or (current in options and options[current].is_flag)
            elif not has_value:
                has_value = True
            # Only its place tells a list's value from the model's name.
            elif (
                option
                and option.multiple
                and ("=" in argument if _takes_pairs(option) else not positions_left)
            ):
                repeated.append(current)
            else:
                current, positions_left = "", positions_left - 1
            repeated.append(argument)
        return repeated


def _takes_pairs(option: Any) -> bool:
    return bool(option.metavar == PAIRS)


def _names_from(ctx: Any, source: str) -> list[str]:
    sources = {parameter.name: ctx.get_parameter_source(parameter.name) for parameter in ctx.command.params}
    return [name for name, found in sources.items() if found and found.name == source]


def _set_by_variables(ctx: Any) -> list[str]:
    return _names_from(ctx, "DEFAULT_MAP")


def set_by_flags(ctx: Any) -> list[str]:
    return _names_from(ctx, "COMMANDLINE")


def _warn_of_misspelt_variables(ctx: Any) -> None:
    """Only near misses: other programs' variables may have our prefix."""
    commands = ctx.find_root().command.commands.values()
    known = {variable(each, x.name).removeprefix(PREFIX) for each in commands for x in each.params}
    for name in (name.removeprefix(PREFIX) for name in os.environ if name.startswith(PREFIX)):
        if name not in known and (meant := get_close_matches(name, known, 1, 0.85)):
            print(f"warning: {PREFIX}{name} sets nothing: did you mean {PREFIX}{meant[0]}?", file=sys.stderr)
