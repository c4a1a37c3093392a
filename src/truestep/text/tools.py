"""The tools that a model may call: functions of JSON arguments, and free-form ones that take a text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truestep.errors import InvalidRequestError
from truestep.text.schemas import Schema, check_schema

Tool = Mapping[str, Any]  # as in OpenAI's chat API, which is also what chat templates take

# Models know only functions, so a free-form tool is shown as a function of this one argument.
FREEFORM_ARGUMENT = "input"

_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Function:
    name: str
    parameters: Schema
    shown: Tool  # what the chat template gets
    where: str  # the place of its parameters in the request
    strict: bool = False
    freeform: bool = False
    lark: str | None = None  # the grammar of a free-form tool's input


def read_functions(tools: Sequence[Tool], max_schema_depth: int) -> list[Function]:
    functions: dict[str, Function] = {}
    for index, tool in enumerate(tools):
        where = f"tools[{index}]"
        match tool:
            case {"type": "function", "function": Mapping() as fields}:
                function = _function(fields, max_schema_depth, f"{where}.function")
            case {"type": "custom", "custom": Mapping() as fields}:
                function = _freeform(fields, f"{where}.custom")
            case _:
                shapes = '{"type": "function", "function": {...}} or {"type": "custom", "custom": {...}}'
                raise InvalidRequestError(f"{where} must be {shapes}", where)
        if functions.setdefault(function.name, function) is not function:
            raise InvalidRequestError(f"{where} has the name {function.name} of an earlier tool", where)
    return list(functions.values())


def _function(fields: Mapping[str, Any], max_schema_depth: int, where: str) -> Function:
    # The keys get one order, so that every API's spelling of a tool gives the same prompt.
    shown = {key: fields[key] for key in ("name", "description", "parameters") if fields.get(key) is not None}
    if not isinstance(strict := fields.get("strict"), bool | None):
        raise _refusal(f"{where}.strict", "must be true or false")
    parameters = check_schema(shown.get("parameters", {}), max_schema_depth, f"{where}.parameters")
    if parameters.get("type", "object") != "object":
        raise _refusal(f"{where}.parameters", 'must have the type "object"')
    return Function(
        name=_name(fields, where),
        parameters=parameters,
        shown={"type": "function", "function": {**shown, "strict": True} if strict else shown},
        where=f"{where}.parameters",
        strict=bool(strict),
    )


def _freeform(fields: Mapping[str, Any], where: str) -> Function:
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    enforced = {"type": "string"}
    lark: str | None = None
    match fields.get("format"):
        case None | {"type": "text"}:
            pass
        case {"type": "grammar", "grammar": {"syntax": "regex", "definition": str(pattern)}}:
            text["description"] += f" It must match this regular expression: {pattern}"
            enforced["pattern"] = f"^(?:{pattern})$"
        case {"type": "grammar", "grammar": {"syntax": "lark", "definition": str(definition)}}:
            lark = definition
            text["description"] += f" It must follow this Lark grammar:\n{lark}"
        case _:
            grammar = '{"type": "grammar", "grammar": {"syntax": "lark" or "regex", "definition": ...}}'
            raise _refusal(f"{where}.format", f'must be {{"type": "text"}} or {grammar}')

    def parameters(argument: Schema) -> Schema:
        return {
            "type": "object",
            "properties": {FREEFORM_ARGUMENT: argument},
            "required": [FREEFORM_ARGUMENT],
        }

    name = _name(fields, where)
    shown = {"name": name, "description": fields.get("description") or "", "parameters": parameters(text)}
    return Function(
        name=name,
        parameters=parameters(enforced),
        shown={"type": "function", "function": shown},
        where=f"{where}.format",
        strict="pattern" in enforced,
        freeform=True,
        lark=lark,
    )


def _name(fields: Mapping[str, Any], where: str) -> str:
    if not (isinstance(name := fields.get("name"), str) and _NAME.fullmatch(name)):
        raise _refusal(f"{where}.name", "must be 1 to 128 letters, digits or marks from _-.:/")
    return name


def _refusal(where: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{where} {reason}", where)
