"""`/v1/chat/completions`."""

from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import replace

from fastapi import APIRouter, Response

from truestep.errors import InvalidRequestError
from truestep.request import Delta, Request
from truestep.scores import Scores
from truestep.server.bodies import JsonRoute, idle_values
from truestep.server.context import Context
from truestep.server.errors import spelled_as
from truestep.server.fields import Messages, TemplateFields
from truestep.server.generation import Generation, GenerationFields
from truestep.server.logprobs import chat_logprobs, prompt_logprobs
from truestep.server.replies import Json

router = APIRouter(route_class=JsonRoute)


class ChatBody(GenerationFields, TemplateFields):
    harmless = GenerationFields.harmless | {"parallel_tool_calls", "prediction"}
    unsupported = idle_values(
        **GenerationFields.unsupported,
        tools=([],),
        tool_choice=("none", "auto"),
        functions=([],),
        function_call=("none", "auto"),
        modalities=(["text"],),
        echo=(False,),
        add_special_tokens=(False,),
    )

    messages: Messages
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, context: Context) -> Response:
    """Answer a conversation, through the model's chat template."""
    target = body.target(context)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs: true", "top_logprobs")
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    sampling = body.sampling(
        max_tokens=max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
    )
    truncating = body.truncate_prompt_tokens is not None
    with spelled_as(prompt="messages", logprobs="top_logprobs"):
        prompt = await body.chat_prompt(context, body.messages, any_length=truncating)
        request = Request.from_prompt(body.truncate(context, prompt, max_tokens), sampling=sampling, **target)
        return await ChatGeneration(context, body, [request]).reply()


class ChatGeneration(Generation):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def content(self, delta: Delta, opening: bool) -> Json:
        message = {"role": "assistant", "content": delta.text} if opening else {"content": delta.text}
        scored = self.requests[0].sampling.logprobs is not None
        return {
            "delta" if self.options.stream else "message": message,
            "logprobs": chat_logprobs(delta.scores, self._name) if scored else None,
        }

    async def streamed(self, deltas: AsyncIterable[Delta]) -> AsyncIterator[Delta]:
        opened = len(self.delivered_ids)
        async for delta in super().streamed(deltas):
            if delta.index == opened and delta.scores is not None:
                # The OpenAI client's stream helper counts the scores of a choice's first chunk twice.
                yield replace(delta, text="", token_ids=[], scores=None, finish_reason=None, stop_reason=None)
            opened = max(opened, delta.index + 1)
            yield delta

    def prompt_fields(self, prompt_scores: Scores | None) -> Json:
        fields: Json = {}
        if self.options.return_token_ids:
            fields["prompt_token_ids"] = self.requests[0].prompt_ids
        if (top_k := self.options.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = prompt_logprobs(prompt_scores, top_k, self.spell)
        return fields

    def _name(self, token: int) -> Json:
        return {"token": self.spell(token), "bytes": list(self.context.tokenizer.token_bytes(token))}
