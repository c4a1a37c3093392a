"""Request fields that several dialects share."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, cast

from pydantic import Field, Strict, create_model, model_validator

from truestep.declarations import declarations
from truestep.errors import InvalidRequestError
from truestep.images import Prompt
from truestep.request import SamplingParams
from truestep.server.bodies import (
    FAIL_FAST,
    Body,
    Ids,
    Objects,
    TextOrIds,
    Texts,
    idle_values,
    must_be,
    option,
)
from truestep.server.context import RequestContext
from truestep.text.chat import ChatRequest
from truestep.text.grammar import Grammar, answer_format

# How JSON spells the sampling fields that are not plain numbers.
_CONTAINERS: dict[Any, Any] = {
    Sequence[int]: Ids,
    Sequence[str | Sequence[int]]: Texts,
    str | Sequence[str]: Annotated[str | Texts, must_be("a string or a list of strings")],
    Mapping[int, float]: Annotated[
        dict[Annotated[int, Strict(False)], float], must_be("an object from token ids to numbers")
    ],
}
# Dialects differ in these, and declare them themselves.
_SPELLED_APART = ("max_tokens", "logprobs", "prompt_logprobs", "logprob_token_ids", "structured_outputs")
_SAMPLING: dict[str, Any] = {
    name: (_CONTAINERS.get(each.kind, each.kind), option(each.default, each.help))
    for name, each in declarations(SamplingParams).items()
    if name not in _SPELLED_APART
}
if TYPE_CHECKING:
    _Declared = Body
else:
    _Declared = create_model("SamplingParams", __base__=Body, **_SAMPLING)


def sampling_option(name: str) -> Any:
    """A field that means what `SamplingParams` says it does, and is unset by default."""
    return option(None, declarations(SamplingParams)[name].help)


def one_or_many(given: str | Sequence[Any]) -> list[str | list[int]]:
    """The prompts in a field that holds a text, ids, or a list of either."""
    is_one = isinstance(given, str) or not given or isinstance(given[0], int)
    return cast(list[str | list[int]], [given] if is_one else given)


class SamplingFields(_Declared):
    """The fields that have the same name and meaning here as in the engine, which checks their ranges."""

    unsupported = idle_values(
        best_of=(1,),
        use_beam_search=(False,),
        length_penalty=(1,),
        include_stop_str_in_output=(False,),
        spaces_between_special_tokens=(False,),
        bad_words=([],),
    )

    def sampling(self, **others: Any) -> SamplingParams:
        return SamplingParams(**{name: getattr(self, name) for name in _SAMPLING} | others)


class ModelField(Body):
    model: str | None = option(None, "The served name, or an adapter's. Default: the served model.")


class TargetFields(ModelField):
    """Which model runs a request, how soon, and whose cache it shares."""

    priority: int = option(0, "Lower runs first.")
    cache_salt: str | None = option(None, "Share cached prompts only with requests that have the same salt.")

    def target(self, context: RequestContext) -> dict[str, Any]:
        return {
            "adapter": context.adapter(self.model),
            "priority": self.priority,
            "cache_salt": self.cache_salt,
        }


class StructureFields(Body):
    response_format: dict[str, Any] | None = option(None, "Constrain the reply to JSON, or to a schema.")
    structured_outputs: dict[str, Any] | None = sampling_option("structured_outputs")

    async def grammar(self, context: RequestContext) -> Grammar | None:
        """For a prompt that is not a chat."""
        if (answer := answer_format(self.response_format, self.structured_outputs)) is None:
            return None
        return await context.threads.compile(lambda: context.engine.grammars.compile_answer(answer))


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
    content: Annotated[str | Objects | None, must_be("a string or a list of parts")] = option(
        None, "Text, or parts of the types `text` and `image_url`."
    )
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

    add_generation_prompt: bool | None = option(None, "Open the assistant's turn, as is usual.")
    continue_final_message: bool = option(False, "Continue the last message instead of starting a new one.")
    chat_template_kwargs: dict[str, Any] = option({}, "Variables for the chat template.")
    mm_processor_kwargs: dict[str, Any] = option({}, "Options of the image processor.")
    tools: Objects = option([], 'What the model may call: `{"type": "function", "function": {...}}`.')

    def chat(self, messages: Messages, **others: Any) -> ChatRequest:
        shared = {name: getattr(self, name) for name in TemplateFields.model_fields}
        return ChatRequest(messages=[message.plain() for message in messages], **shared, **others)


class PromptFields(TemplateFields):
    """One prompt, given as text, ids or messages."""

    prompt: TextOrIds | None = option(None, "Text or token ids; or give `messages`.")
    messages: Messages | None = option(None, "A conversation, which goes through the chat template.")
    add_special_tokens: bool | None = option(None, "Let the tokenizer add its start token. Default: to text.")

    async def make_prompt(self, context: RequestContext, *, any_length: bool = False) -> Prompt:
        if (messages := self.messages) is not None and self.prompt is None:
            if self.add_special_tokens:
                raise InvalidRequestError("the chat template adds the special tokens", "add_special_tokens")
            return (await context.prepare_chat(lambda: self.chat(messages), any_length)).prompt
        if self.prompt is None or self.messages is not None:
            raise InvalidRequestError("give either prompt or messages", "prompt")
        for name in TemplateFields.model_fields:
            if getattr(self, name):
                raise InvalidRequestError(f"{name} applies to messages, not to a prompt", name)
        [prompt] = await context.plain_prompts(
            [self.prompt], add_special_tokens=self.add_special_tokens is not False, any_length=any_length
        )
        return prompt
