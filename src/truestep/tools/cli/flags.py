"""Flags and `TRUESTEP_*` variables made from settings dataclasses, so that a new field is a new flag."""

import json
import os
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, TypeVar, get_origin

import typer
from typer.core import TyperCommand

from truestep.declarations import Bytes, Declaration, declarations, flag
from truestep.errors import ConfigError

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

PREFIX = "TRUESTEP_"
VARIABLES = (
    f"Each flag can also be set by a variable: --max-body-size by {PREFIX}MAX_BODY_SIZE. The flag wins."
)
# One environment must suit every command, also where a flag means something else to one of them.
OWN_VARIABLES = {("gateway", "backend"): "backends"}
PAIRS = "NAME=VALUE..."
TOPICS = ("Server", "TLS", "Fleet", "Model", "Compute", "GPU", "Cache", "Images", "Limits")

# For each kind of container: the type that typer parses, and what the help shows.
_CONTAINERS: dict[Any, tuple[Any, str]] = {
    Sequence: (list[str], "TEXT..."),
    Mapping: (list[str], PAIRS),
    dict: (str, "JSON"),
}


def flags_of(*classes: type, only: Collection[str] | None = None) -> Iterator[Parameter]:
    for settings in classes:
        for name, declared in declarations(settings).items():
            # A server leaves room for updates when it has --update-root.
            if name != "enable_updates" and (only is None or name in only):
                yield _option(declared)


def with_flags(*flags: Parameter) -> Callable[[Function], Function]:
    """Make a command's `**flags` stand for these."""

    def decorate(command: Function) -> Function:
        own = [each for each in signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
        command.__signature__ = Signature([*own, *flags])  # type: ignore[attr-defined]
        return command

    return decorate


def from_flags(settings: type[T], given: Mapping[str, Any], **others: Any) -> T:
    """The settings that the parsed flags give. `others` are for fields that no flag has set."""
    return settings(**others | flag_values(settings, given))


def flag_values(settings: type, given: Mapping[str, Any]) -> dict[str, Any]:
    declared = declarations(settings).items()
    return {name: _value(each, given[name]) for name, each in declared if given.get(name) is not None}


def _option(declared: Declaration) -> Parameter:
    kind = str if isinstance(declared.bounds, Bytes) else declared.kind
    kind, metavar = _CONTAINERS.get(get_origin(kind), (kind, None))
    name = flag(declared.name)
    if kind is bool:
        name += f"/--no-{name[2:]}"
    option = typer.Option(name, help=declared.help, metavar=metavar, rich_help_panel=declared.topic)
    default = None if metavar else declared.default
    return Parameter(
        declared.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def _value(declared: Declaration, given: Any) -> Any:
    container = get_origin(declared.kind)
    if container is dict:
        return _json_object(declared.name, given)
    if container is Mapping:
        return _pairs(declared.name, given)
    return tuple(given) if container is Sequence else given


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ConfigError(f"{flag(name)} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{flag(name)} takes a JSON object, not {text}")
    return value


def _pairs(name: str, items: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items:
        key, _, value = item.partition("=")
        if not key or not value:
            raise ConfigError(f"{flag(name)} takes NAME=VALUE, not {item!r}")
        if key in pairs:
            raise ConfigError(f"{flag(name)} names {key!r} twice")
        pairs[key] = value
    return pairs


def _variable(command: Any, name: str) -> str:
    return PREFIX + OWN_VARIABLES.get((command.name, name), name).upper()


class Command(TyperCommand):
    """Adds variables, lists of values after one flag, and help by topic.

    Contexts, parameters and formatters are `Any` because typer keeps their classes private.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.default_map = self._read_variables()
        _warn_of_misspelt_variables(ctx)
        try:
            return super().parse_args(ctx, self._repeat_list_flags(args))
        except typer.BadParameter as error:
            if error.param and error.param.name in names_from(ctx, "DEFAULT_MAP"):
                error.param_hint = _variable(self, error.param.name)
            raise

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            flags = re.findall(r"--[\w-]+", str(error))
            if blamed := [
                _variable(self, name) for name in names_from(ctx, "DEFAULT_MAP") if flag(name) in flags
            ]:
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
            text = os.environ.get(_variable(self, name))
            # Kubernetes sets TRUESTEP_PORT=tcp://... in every pod beside a service called truestep.
            if text is None or (name.endswith("port") and text.startswith("tcp://")):
                continue
            try:
                values[name] = shlex.split(text) if parameter.multiple or parameter.nargs == -1 else text
            except ValueError as error:
                raise ConfigError(f"{_variable(self, name)} cannot be split into values: {error}") from None
        return values

    def _repeat_list_flags(self, arguments: Sequence[str]) -> list[str]:
        """Turn `--flag a b`, as vLLM takes it, into `--flag a --flag b`, as typer does."""
        options: dict[str, Any] = {name: x for x in self.params for name in (*x.opts, *x.secondary_opts)}
        positions_left = sum(x.param_type_name == "argument" and x.nargs == 1 for x in self.params)
        repeated, current, has_value = [], "", True
        for argument in arguments:
            option = options.get(current)
            # Only its place, or the `=` of a pair, tells a list's value from the model's name.
            is_value = "=" in argument if option and option.metavar == PAIRS else positions_left <= 0
            if argument.startswith("-"):
                current, equals, _ = argument.partition("=")
                has_value = bool(equals) or (current in options and options[current].is_flag)
            elif not has_value:
                has_value = True
            elif option and option.multiple and is_value:
                repeated.append(current)
            else:
                current, positions_left = "", positions_left - 1
            repeated.append(argument)
        return repeated


def names_from(ctx: Any, source: str) -> list[str]:
    """The parameters that were set on the `COMMANDLINE`, or by variables through the `DEFAULT_MAP`."""
    sources = {parameter.name: ctx.get_parameter_source(parameter.name) for parameter in ctx.command.params}
    return [name for name, found in sources.items() if found and found.name == source]


def _warn_of_misspelt_variables(ctx: Any) -> None:
    """Only near misses: other programs' variables may have our prefix."""
    commands = ctx.find_root().command.commands.values()
    known = {_variable(each, x.name).removeprefix(PREFIX) for each in commands for x in each.params}
    for name in (name.removeprefix(PREFIX) for name in os.environ if name.startswith(PREFIX)):
        if name not in known and (meant := get_close_matches(name, known, 1, 0.85)):
            print(f"warning: {PREFIX}{name} sets nothing: did you mean {PREFIX}{meant[0]}?", file=sys.stderr)
