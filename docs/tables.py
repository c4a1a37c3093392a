"""Rewrite the reference's tables from the declarations of flags, routes, fields and metrics.

`make docs` runs this. Each part stands between `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel

from truestep.declarations import declarations
from truestep.metrics import Metrics
from truestep.request import SamplingParams
from truestep.server.app import server_operations
from truestep.server.dialects.openai import ChoicesBody
from truestep.server.examples import JOBS
from truestep.server.fields import SamplingFields, TargetFields, TemplateFields, TurnFields
from truestep.tools.cli.flags import TOPICS
from truestep.tools.cli.main import app

Row = tuple[str, ...]

REFERENCE = Path(__file__).with_name("reference.md")
PART = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
FLAG_HEADER = ("Flag", "Default", "Meaning")
FIELD_HEADER = ("Field", "Default", "Meaning")
# Fields that several routes take are listed once, under these names.
SHARED_FIELDS = {
    "Target": TargetFields,
    "Sampling": SamplingFields,
    "Template": TemplateFields,
    "Choice": ChoicesBody,
    "Turn": TurnFields,
}


def table(header: Sequence[str], rows: Iterable[Row]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def cell(text: str) -> str:
    """Help text in one line. Flags and patterns become code, so that Markdown leaves them alone."""
    text = " ".join(text.split()).removesuffix(".")
    code = r"(`.*?`)|(?<![\w-])(--[\w-]+|'\*.*?'|\*|~/[\w./]+)"
    return re.sub(code, lambda found: found[1] or f"`{found[2]}`", text)


def default_cell(value: Any) -> str:
    if isinstance(value, BaseModel) or value in (None, "", (), [], {}):
        return ""
    if isinstance(value, str):
        return f"`{value}`"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value)


@cache
def commands() -> dict[str, Any]:
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        if hasattr(command, "commands"):
            found |= {f"{name} {inner}": each for inner, each in command.commands.items()}
        else:
            found[name] = command
    return found


def flag_rows(command: Any) -> dict[Row, str | None]:
    """Each flag's row, with its topic."""
    options = [option for option in command.params if option.param_type_name == "option"]
    return {flag_row(option, typer.Context(command)): option.rich_help_panel for option in options}


def flag_row(option: Any, context: typer.Context) -> Row:
    spelling = ", ".join(f"`{name}`" for name in option.opts)
    if option.is_flag:
        if option.default is True:
            return f"{spelling}, `{option.secondary_opts[0]}`", "on", cell(option.help)
        return spelling, "", cell(option.help)
    if choices := re.search(r"\w+(\|\w+)+", option.get_help_record(context)[0]):
        spelling += f" ({choices[0].replace('|', ', ')})"
    elif option.metavar:
        spelling += f" {option.metavar}"
    return spelling, "required" if option.required else default_cell(option.default), cell(option.help)


def serve_flags() -> str:
    by_topic = defaultdict(list)
    for row, topic in flag_rows(commands()["serve"]).items():
        by_topic[topic].append(row)
    return paragraphs(*(f"### {topic}\n\n{table(FLAG_HEADER, by_topic[topic])}" for topic in TOPICS))


def other_commands() -> str:
    return paragraphs(*(command_section(name) for name in commands() if name != "serve"))


def command_section(name: str) -> str:
    """A command's own flags. Those that it shares with `serve` are only named."""
    of_serve, rows = flag_rows(commands()["serve"]), flag_rows(commands()[name])
    own = [row for row in rows if row not in of_serve]
    shared = [row for row in of_serve if row in rows]
    lacking = [row for row in of_serve if row not in rows]
    if len(shared) > len(lacking):
        note = f"It takes the flags of `serve` too, but for: {flag_names(lacking)}."
    else:
        note = f"As for `serve`: {flag_names(shared)}." if shared else ""
    purpose = cell(commands()[name].help) + "."
    return paragraphs(f"### `truestep {name}`", purpose, table(FLAG_HEADER, own) if own else "", note)


def flag_names(rows: Sequence[Row]) -> str:
    """Some of `serve`'s flags. A topic's name stands for all of its flags."""
    of_serve = flag_rows(commands()["serve"])
    partial = {topic for row, topic in of_serve.items() if row not in rows}
    topics = [f"[{topic}](#{topic.lower()})" for topic in TOPICS if topic not in partial]
    return ", ".join(topics + [row[0].split()[0].rstrip(",") for row in rows if of_serve[row] in partial])


def routes() -> str:
    described = {
        f"{operation.method} {operation.path}".replace(":path}", "}"): operation.description
        for operation in server_operations()
    }
    tables = []
    for job, examples in JOBS.items():
        names = defaultdict(list)
        for name in filter(described.__contains__, examples):
            names[cell(described[name])].append(f"`{name}`")
        if names:
            tables.append(table((job, ""), [(", ".join(each), does) for does, each in names.items()]))
    return paragraphs(*tables)


def field_rows(body: Any, prefix: str = "") -> list[Row]:
    """An object of sampling fields is followed by the fields that it adds to them."""
    rows: list[Row] = []
    for name, field in body.model_fields.items():
        default = "required" if field.is_required() else default_cell(field.default)
        meaning, inner = cell(field.description), field.annotation
        if isinstance(inner, type) and issubclass(inner, SamplingFields):
            rows.append((f"`{name}`", default, f"{meaning}, with the [sampling fields](#sampling-fields)"))
            rows += field_rows(inner, f"{name}.")
        elif not (prefix and name in SamplingFields.model_fields):
            rows.append((f"`{prefix}{name}`", default, meaning))
    return rows


def body_section(title: str, body: Any, twins: Sequence[str] = ()) -> str:
    """A body's own fields, after the names of routes with the same body and links to the shared fields."""
    bases = {name: base for name, base in SHARED_FIELDS.items() if base in body.__mro__[1:]}
    inherited = {row for base in bases.values() for row in field_rows(base)}
    links = ", ".join(f"[{name.lower()}](#{name.lower()}-fields)" for name in bases)
    notes = [f"Also {', '.join(twins)}." if twins else "", f"Shared fields: {links}." if links else ""]
    own = [row for row in field_rows(body) if row not in inherited]
    return paragraphs(f"### {title}", " ".join(filter(None, notes)), table(FIELD_HEADER, own))


def fields() -> str:
    in_order = [name for examples in JOBS.values() for name in examples]
    bodies = {f"{operation.method} {operation.path}": operation.body for operation in server_operations()}
    names = defaultdict(list)
    for name in filter(bodies.get, in_order):
        names[bodies[name]].append(f"`{name}`")
    return paragraphs(
        *(body_section(f"{name} fields", body) for name, body in SHARED_FIELDS.items()),
        *(body_section(first, body, others) for body, (first, *others) in names.items()),
    )


def python_options() -> str:
    rows = [
        (f"`{name}`", cell(declared.help))
        for name, declared in declarations(SamplingParams).items()
        if name not in SamplingFields.model_fields
    ]
    return table(("Option", "Meaning"), rows)


def metrics() -> str:
    rows = []
    for family in Metrics().registry.collect():
        name = family.name.removeprefix("truestep:") + ("_total" if family.type == "counter" else "")
        rows.append((f"`{name}`", family.type, cell(family.documentation)))
    return table(("Metric", "Type", "Meaning"), rows)


PARTS = {
    "serve": serve_flags,
    "commands": other_commands,
    "routes": routes,
    "fields": fields,
    "options": python_options,
    "metrics": metrics,
}


def refreshed(text: str) -> str:
    return PART.sub(lambda part: f"{part[1]}\n{PARTS[part[2]]()}\n\n{part[3]}", text)


if __name__ == "__main__":
    REFERENCE.write_text(refreshed(REFERENCE.read_text()))
