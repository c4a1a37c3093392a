"""Request fields that several dialects share."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, Strict, model_validator

from truestep.errors import InvalidRequestError
from truestep.images import Prompt
from truestep.request import SamplingParams
from truestep.server.bodies import FAIL_FAST, Body, Ids, TextOrIds, Texts, idle_values, must_be
from truestep.server.context import RequestContext
from truestep.text.tools import Function, Tool, read_functions


class SamplingFields(Body):
    """The fields that have the same name and meaning here as in the engine, which checks their ranges."""

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Annotated[
        dict[Annotated[int, Strict(False)], float], must_be("an object from token ids to numbers")
    ] = Field(default_factory=dict)
    seed: int | None = None
    stop: Annotated[str | Texts, must_be("a string or a list of strings")] = Field(default_factory=list)
    stop_token_ids: Ids = Field(default_factory=list)
    min_tokens: int = 0
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    def sampling(self, **others: Any) -> SamplingParams:
        shared = {name: getattr(self, name) for name in SamplingFields.model_fields}
        return SamplingParams(**shared | others)


class TargetFields(Body):
    """Which model runs a request, how soon, and whose cache it shares."""

    model: str | None = None
    priority: int = 0
    cache_salt: str | None = None

    def target(self, context: RequestContext) -> dict[str, Any]:
        return {
            "adapter": context.adapter(self.model),
            "priority": self.priority,
            "cache_salt": self.cache_salt,
        }


class CalledFunction(Body):
    harmless = frozenset({"parsed_arguments"})

    name: str
    arguments: Annotated[str | dict[str, Any], must_be("JSON text or an object")] = ""


class ToolCall(Body):
    harmless = frozenset({"index"})

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    # Clients send our own replies back to us, with the fields that their types add.
    harmless = frozenset({"annotations", "parsed"})
    unsupported = idle_values(function_call=(), audio=())

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | Annotated[list[dict[str, Any]], FAIL_FAST] | None, must_be("a string or a list of parts")
    ] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], FAIL_FAST] = Field(default_factory=list)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant":
            if self.content is None:
                raise InvalidRequestError("only the assistant's messages may go without", "content")
            if self.tool_calls:
                raise InvalidRequestError("only the assistant's messages may have these", "tool_calls")
        return self

    def plain(self) -> dict[str, Any]:
        return vars(self) | {"tool_calls": [call.model_dump() for call in self.tool_calls] or None}


Messages = Annotated[list[Message], FAIL_FAST]


class TemplateFields(Body):
    """How messages become a prompt."""

    add_generation_prompt: bool | None = None  # on, unless the last message is to be continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    # Left as they came: the template shows their keys in this order.
    tools: Annotated[list[dict[str, Any]], FAIL_FAST] = Field(default_factory=list)

    async def functions(self, context: RequestContext) -> list[Function]:
        depth = context.engine.config.limits.max_schema_depth
        return await context.over_body(lambda: read_functions(self.tools, depth))

    def offered_tools(self) -> Sequence[Tool]:
        return self.tools

    async def chat_prompt(
        self, context: RequestContext, messages: Messages, *, any_length: bool = False
    ) -> Prompt:
        # Each takes a token at least, and the template is slow to find that out.
        if len(messages) > (limit := context.engine.max_model_len) and not any_length:
            found = f"there are {len(messages)} messages"
            raise InvalidRequestError(f"{found}, but the maximum context length is {limit}", "messages")
        opens_turn = self.add_generation_prompt
        return await context.chat_prompt(
            await context.over_body(lambda: [message.plain() for message in messages]),
            tools=self.offered_tools(),
            mm_processor_kwargs=self.mm_processor_kwargs,
            add_generation_prompt=not self.continue_final_message if opens_turn is None else opens_turn,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.chat_template_kwargs,
            any_length=any_length,
        )


class PromptFields(TemplateFields):
    """One prompt, given as text, ids or messages."""

    prompt: TextOrIds | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None  # on for text; a chat template adds its own

    async def make_prompt(self, context: RequestContext, *, any_length: bool = False) -> Prompt:
        if self.messages is not None and self.prompt is None:
            if self.add_special_tokens:
                raise InvalidRequestError("the chat template adds the special tokens", "add_special_tokens")
            await self.functions(context)  # refuses bad tools
            return await self.chat_prompt(context, self.messages, any_length=any_length)
        if self.prompt is None or self.messages is not None:
            raise InvalidRequestError("give either prompt or messages", "prompt")
        for name in TemplateFields.model_fields:
            if getattr(self, name):
                raise InvalidRequestError(f"{name} applies to messages, not to a prompt", name)
        [prompt] = await context.plain_prompts(
            [self.prompt], add_special_tokens=self.add_special_tokens is not False, any_length=any_length
        )
        return prompt
