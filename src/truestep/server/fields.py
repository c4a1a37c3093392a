"""Request fields that several dialects share."""

from typing import Annotated, Any, Literal

from pydantic import Field, Strict

from truestep.errors import InvalidRequestError
from truestep.images import Prompt
from truestep.request import SamplingParams
from truestep.server.bodies import FAIL_FAST, Body, Ids, TextOrIds, Texts, idle_values, must_be
from truestep.server.context import RequestContext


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


class Message(Body):
    # Clients send our own replies back to us, with the fields that their types add.
    harmless = frozenset({"annotations", "parsed"})
    unsupported = idle_values(tool_calls=([],), tool_call_id=(), function_call=(), audio=())

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        str | Annotated[list[dict[str, Any]], FAIL_FAST], must_be("a string or a list of parts")
    ]
    name: str | None = None


Messages = Annotated[list[Message], FAIL_FAST]


class TemplateFields(Body):
    """How messages become a prompt."""

    add_generation_prompt: bool | None = None  # on, unless the last message is to be continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] = Field(default_factory=dict)

    async def chat_prompt(
        self, context: RequestContext, messages: Messages, *, any_length: bool = False
    ) -> Prompt:
        opens_turn = self.add_generation_prompt
        return await context.chat_prompt(
            [vars(message) for message in messages],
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
