"""The functions that a model may call, and the ways in which models write calls."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from truestep.errors import InvalidRequestError
from truestep.text.chat import Message
from truestep.text.schemas import Schema, check_schema

Tool = Mapping[str, Any]  # as in OpenAI's API, which is also what chat templates take

_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Schema
    strict: bool


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A call is a JSON object with a name and arguments: between tags, or else at the start of the reply."""

    arguments_key: str
    opener: str = ""
    closer: str = ""
    in_template: bool = True  # else we write the tools and calls into the messages
    takes_system: bool = True
    thinks: bool = False

    @property
    def name(self) -> str:
        if not self.in_template:
            return "built-in"
        return "hermes" if self.opener else "llama3"


HERMES = ToolFormat(arguments_key="arguments", opener="<tool_call>", closer="</tool_call>")
LLAMA3 = ToolFormat(arguments_key="parameters")


def read_functions(tools: Sequence[Tool], max_schema_depth: int) -> list[Function]:
    functions: dict[str, Function] = {}
    for index, tool in enumerate(tools):
        where = f"tools[{index}]"
        if tool.get("type") != "function" or not isinstance(tool.get("function"), Mapping):
            raise InvalidRequestError(f'{where} must be {{"type": "function", "function": {{...}}}}', where)
        function = _function(tool["function"], max_schema_depth, f"{where}.function")
        if functions.setdefault(function.name, function) is not function:
            raise InvalidRequestError(f"{where} has the name {function.name} of an earlier tool", where)
    return list(functions.values())


def _function(fields: Mapping[str, Any], max_schema_depth: int, where: str) -> Function:
    def refusal(field: str, reason: str) -> InvalidRequestError:
        return InvalidRequestError(f"{where}.{field} {reason}", f"{where}.{field}")

    given = {field: value for field, value in fields.items() if value is not None}
    if unknown := next((field for field in given if field not in _FUNCTION_FIELDS), None):
        raise refusal(unknown[:50], f"is not one of {', '.join(_FUNCTION_FIELDS)}")
    if not (isinstance(name := given.get("name"), str) and _NAME.fullmatch(name)):
        raise refusal("name", "must be 1 to 128 letters, digits or marks from _-.:/")
    if not isinstance(strict := given.get("strict", False), bool):
        raise refusal("strict", "must be true or false")
    parameters = check_schema(given.get("parameters", {}), max_schema_depth, f"{where}.parameters")
    if parameters.get("type", "object") != "object":
        raise refusal("parameters", 'must have the type "object"')
    return Function(name, parameters, strict)


def detect_format(render: Callable[[Sequence[Message], Mapping[str, Any]], str]) -> ToolFormat:
    """See how a chat template writes a sample call. `render` takes messages and template variables."""

    def shown(messages: Sequence[Message], **variables: Any) -> str:
        try:
            return re.sub(r"\s", "", render(messages, variables))
        except InvalidRequestError:
            return ""

    question = {"role": "user", "content": "?"}
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
    offered = {"name": "offered_function", "description": "f", "parameters": parameters}
    call = {"id": "call", "type": "function", "function": {"name": "called", "arguments": {"x": 1}}}
    conversation: list[Message] = [
        question,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call", "content": "its_result"},
    ]
    text = shown(conversation, tools=[{"type": "function", "function": offered}])
    if "offered_function" in text and "its_result" in text:
        for known in (HERMES, LLAMA3):
            if f'{known.opener}{{"name":"called","{known.arguments_key}":{{"x":1}}}}{known.closer}' in text:
                return known
    takes_system = "its_orders" in shown([{"role": "system", "content": "its_orders"}, question])
    return replace(HERMES, in_template=False, takes_system=takes_system)
