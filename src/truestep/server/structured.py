"""The request fields that shape a reply: `response_format`, `structured_outputs` and `tool_choice`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from truestep.errors import InvalidRequestError
from truestep.server.bodies import Body, must_be
from truestep.server.context import RequestContext
from truestep.text.constraints import Either
from truestep.text.grammar import Grammar
from truestep.text.reply_shape import PLAIN, ReplyShape


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None

    def as_structured_outputs(self) -> dict[str, Any]:
        if self.type != "json_schema" and self.json_schema is None:
            return {"json_object": True} if self.type == "json_object" else {}
        given = _without_nulls(self.json_schema or {})
        # The schema is always enforced, and the model is shown neither its name nor its description.
        if self.type != "json_schema" or given.keys() - {"name", "description", "strict"} != {"schema"}:
            shape = '{"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}'
            raise InvalidRequestError(f"response_format with a schema must be {shape}", "response_format")
        return {"json": given["schema"]}


class StructureFields(Body):
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: dict[str, Any] = Field(default_factory=dict)

    async def grammar(self, context: RequestContext, shape: ReplyShape = PLAIN) -> Grammar | None:
        formatted = self.response_format.as_structured_outputs()
        structured = _without_nulls(self.structured_outputs)
        if formatted and structured:
            message = "give response_format or structured_outputs, not both"
            raise InvalidRequestError(message, "structured_outputs")
        wanted = formatted or structured
        if not (wanted or shape.constrains_calls):
            return None
        grammars, param = context.engine.grammars, "response_format" if formatted else "structured_outputs"

        def compile_all() -> Grammar:
            options = []
            if wanted:
                answer = grammars.compile_source(shape.answer_source(grammars.part(wanted, param)), param)
                options += [] if shape.must_call else [answer]
            if shape.functions:
                or_text = not (wanted or shape.must_call)
                options.append(grammars.compile_source(shape.calls_source(or_text), "tools"))
            return options[0] if len(options) == 1 else lambda: Either([start() for start in options])

        return await context.compiling(compile_all)


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


ToolChoice = Annotated[
    Literal["auto", "none", "required"] | NamedTool,
    must_be('auto, none, required or {"type": "function", "function": {"name": ...}}'),
]
