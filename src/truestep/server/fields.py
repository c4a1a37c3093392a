"""Request fields that several dialects share."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NotRequired, Self, cast

from pydantic import BeforeValidator, Field, Strict, create_model, model_validator
from typing_extensions import TypedDict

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
    other_names,
)
from truestep.server.context import RequestContext
from truestep.server.generation import StreamFields
from truestep.server.replies import doc
from truestep.text.chat import ChatRequest
from truestep.text.grammar import Grammar, answer_format


def _biases_by_id(given: Any) -> Any:
    """llama.cpp also takes a list of pairs, where `false` bans a token."""
    if not isinstance(given, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        return given
    return {str(token): -100 if bias is False else bias for token, bias in given}


# How JSON spells the sampling fields that are not plain numbers.
_CONTAINERS: dict[Any, Any] = {
    Sequence[int]: Ids,
    Sequence[str | Sequence[int]]: Texts,
    str | Sequence[str]: Annotated[str | Texts, must_be("a string or a list of strings")],
    Mapping[int, float]: Annotated[
        dict[Annotated[int, Strict(False)], float],
        BeforeValidator(_biases_by_id),
        must_be("an object from token ids to numbers"),
    ],
}
# Dialects differ in these, and declare them themselves.
_SPELLED_APART = (
    "max_tokens",
    "logprobs",
    "prompt_logprobs",
    "logprob_token_ids",
    "structured_outputs",
    "return_routed_experts",
    "routed_experts_prompt_start",
)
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

    synonyms = other_names(repeat_penalty="repetition_penalty")
    # vLLM's, then llama.cpp's and Ollama's.
    unsupported = idle_values(
        best_of=(1,),
        use_beam_search=(False,),
        length_penalty=(1,),
        spaces_between_special_tokens=(False,),
        logprob_token_ids=([],),
        logits_processors=([],),
        prompt_embeds=(),
        structural_tag=(),
        thinking_token_budget=(-1,),
        typical_p=(1,),
        tfs_z=(1,),
        top_n_sigma=(-1, 0),
        mirostat=(0,),
        dynatemp_range=(0,),
        dry_multiplier=(0,),
        xtc_probability=(0,),
        n_probs=(0,),
        lora=([],),
    )

    def recommended(self, context: RequestContext) -> dict[str, Any]:
        """What --generation-config auto gives the fields that this request leaves out."""
        defaults = context.engine.sampling_defaults
        return {name: value for name, value in defaults.items() if name not in self.model_fields_set}

    def sampling(self, **others: Any) -> SamplingParams:
        """Values that the engine would refuse or misread get the meaning that llama.cpp gives them."""
        given = {name: getattr(self, name) for name in _SAMPLING} | others
        if given["top_p"] == 0:
            given |= {"top_p": 1.0, "top_k": 1}
        for name in ("seed", "max_tokens"):
            if given.get(name) == -1:
                given[name] = None
        stops = [given["stop"]] if isinstance(given["stop"], str) else given["stop"]
        given["stop"] = [stop for stop in stops if stop]
        return SamplingParams(**given)


class RoutingFields(Body):
    return_routed_experts: bool | None = option(
        None, "Add the experts that each token was routed to. Default: if the server records them."
    )
    routed_experts_prompt_start: int = option(0, "Leave out those of this many prompt tokens.")

    def routing(self, context: RequestContext) -> dict[str, Any]:
        """vLLM's clients do not ask: its server gives the routes whenever it records them."""
        wanted = self.return_routed_experts
        if wanted is None:
            wanted = context.engine.config.enable_return_routed_experts
        return {
            "return_routed_experts": wanted,
            "routed_experts_prompt_start": self.routed_experts_prompt_start,
        }


class ModelField(Body):
    model: str | None = option(
        None, "A served name, an alias or an adapter. Default: the only model of this route's task."
    )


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


class ResponseFormat(TypedDict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NotRequired[Annotated[dict[str, Any] | None, doc('`{"name": ..., "schema": {...}}`.')]]


def _with_nested_schema(given: Any) -> Any:
    """llama.cpp takes the schema beside the type."""
    if isinstance(given, dict) and given.get("schema") is not None:
        return {"type": "json_schema", "json_schema": given}
    return given


class StructureFields(Body):
    synonyms = other_names(
        guided_json="structured_outputs.json",
        guided_regex="structured_outputs.regex",
        guided_choice="structured_outputs.choice",
        guided_grammar="structured_outputs.grammar",
        json_schema="structured_outputs.json",
        grammar="structured_outputs.grammar",
    )

    response_format: Annotated[ResponseFormat | None, BeforeValidator(_with_nested_schema)] = option(
        None, "Constrain the reply to JSON, or to a schema."
    )
    structured_outputs: dict[str, Any] | None = sampling_option("structured_outputs")

    async def compile_grammar(self, context: RequestContext) -> Grammar | None:
        """For a prompt that is not a chat."""
        if (answer := answer_format(self.response_format, self.structured_outputs)) is None:
            return None
        return await context.threads.compile(lambda: context.engine.grammars.compile_answer(answer))


class CalledFunction(Body):
    harmless = frozenset({"parsed_arguments"})

    name: str
    arguments: Annotated[str | dict[str, Any], must_be("JSON text or an object")] = ""


class CalledTool(Body):
    name: str
    input: str = ""


class ToolCall(Body):
    harmless = frozenset({"index", "provider_specific_fields"})

    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: CalledFunction | None = None
    custom: CalledTool | None = None

    @model_validator(mode="after")
    def _has_its_call(self) -> Self:
        if getattr(self, self.type) is None:
            raise InvalidRequestError("this field is required", self.type)
        return self


class Message(Body):
    # Clients send our own replies back to us, with the fields that their types add.
    harmless = frozenset(
        {"annotations", "parsed", "id", "refusal", "cache_control", "provider_specific_fields"}
    )
    synonyms = other_names(reasoning="reasoning_content")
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
        calls = [call.model_dump(exclude_none=True) for call in self.tool_calls]
        content = self.content
        if isinstance(content, list):
            content = [_refusal_as_text(part) for part in content]
        return vars(self) | {"content": content, "tool_calls": calls or None}


def _refusal_as_text(part: dict[str, Any]) -> dict[str, Any]:
    return {"type": "text", "text": part.get("refusal")} if part.get("type") == "refusal" else part


Messages = Annotated[list[Message], FAIL_FAST]


class TemplateFields(Body):
    """How messages become a prompt."""

    add_generation_prompt: bool | None = option(None, "Open the assistant's turn, as is usual.")
    continue_final_message: bool = option(False, "Continue the last message instead of starting a new one.")
    chat_template_kwargs: dict[str, Any] = option({}, "Variables for the chat template.")
    mm_processor_kwargs: dict[str, Any] = option({}, "Options of the image processor.")
    reasoning_effort: str | None = option(None, "For templates that take it; `none` turns thinking off.")
    enable_thinking: bool | None = option(None, "Whether the model thinks first. Default: the template's.")
    tools: Objects = option([], 'What the model may call: `{"type": "function", "function": {...}}`.')

    def chat(self, messages: Messages, **others: Any) -> ChatRequest:
        shared = {name: getattr(self, name) for name in TemplateFields.model_fields}
        shared["thinking"] = shared.pop("enable_thinking")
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


class TurnFields(TargetFields, StreamFields):
    """Our additions to the dialects whose reply is one turn."""

    chat_template_kwargs: dict[str, Any] = option({}, "Variables for the chat template.")
    mm_processor_kwargs: dict[str, Any] = option({}, "Options of the image processor.")

    def chat(self, **fields: Any) -> ChatRequest:
        return ChatRequest(
            chat_template_kwargs=self.chat_template_kwargs,
            mm_processor_kwargs=self.mm_processor_kwargs,
            **fields,
        )
