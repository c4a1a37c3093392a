"""`/v1/chat/completions`."""

import hashlib
import uuid
from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from dataclasses import replace
from functools import cached_property

from fastapi import APIRouter, Response

from truestep.errors import InvalidRequestError
from truestep.images import Prompt
from truestep.request import Delta, Request
from truestep.scores import Scores
from truestep.server.bodies import JsonRoute, idle_values
from truestep.server.context import Context, RequestContext
from truestep.server.errors import spelled_as
from truestep.server.fields import Messages, TemplateFields
from truestep.server.generation import Generation, GenerationFields
from truestep.server.logprobs import chat_logprobs, prompt_logprobs
from truestep.server.replies import Json
from truestep.server.structured import NamedTool, ToolChoice
from truestep.text.reply_parser import CallPiece, ReplyParser
from truestep.text.reply_shape import PLAIN, ReplyShape, Thinking, thinking_after, thinking_within
from truestep.text.tools import Function, Tool

router = APIRouter(route_class=JsonRoute)

# Enough to hold a tag and the line breaks after it.
_PROMPT_END_TOKENS = 12


class ChatBody(GenerationFields, TemplateFields):
    harmless = GenerationFields.harmless | {"prediction"}
    unsupported = idle_values(
        **GenerationFields.unsupported,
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
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool | None = None

    def offered_tools(self) -> Sequence[Tool]:
        return () if self.tool_choice == "none" else self.tools

    def shape(self, context: RequestContext, prompt: Prompt, functions: Sequence[Function]) -> ReplyShape:
        shape = ReplyShape(thinking=self._thinking(context, prompt))
        choice, named = self.tool_choice, isinstance(self.tool_choice, NamedTool)
        if isinstance(choice, NamedTool):
            functions = [function for function in functions if function.name == choice.function.name]
        must_call = named or choice == "required"
        if must_call and not functions:
            raise InvalidRequestError("tool_choice asks for a function that is not in tools", "tool_choice")
        if choice == "none" or not functions:
            return shape
        format = context.engine.prompter.tool_format
        # Models that were not trained on the format tend to repeat a call until they run out of tokens.
        parallel = format.in_template if self.parallel_tool_calls is None else self.parallel_tool_calls
        parallel = parallel and not named
        return replace(shape, functions=functions, format=format, must_call=must_call, parallel=parallel)

    def _thinking(self, context: RequestContext, prompt: Prompt) -> Thinking:
        if self.continue_final_message:
            return thinking_within(str(self.messages[-1].content))
        end = context.tokenizer.decode(prompt.ids[-_PROMPT_END_TOKENS:])
        return thinking_after(end, context.tokenizer.chat_template or "")


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, context: Context) -> Response:
    """Answer a conversation, through the model's chat template."""
    target = body.target(context)
    context.engine.require_task("generate")
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs: true", "top_logprobs")
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    truncating = body.truncate_prompt_tokens is not None
    with spelled_as(prompt="messages", logprobs="top_logprobs"):
        functions = await body.functions(context)
        prompt = await body.chat_prompt(context, body.messages, any_length=truncating)
        shape = body.shape(context, prompt, functions)
        sampling = body.sampling(
            max_tokens=max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
            skip_special_tokens=body.skip_special_tokens and not _hides_tags(context, shape),
        )
        request = Request.from_prompt(
            body.truncate(context, prompt, max_tokens),
            sampling=sampling,
            grammar=await body.grammar(context, shape),
            **target,
        )
        return await ChatGeneration(context, body, request, shape).reply()


def _hides_tags(context: RequestContext, shape: ReplyShape) -> bool:
    """Whether skipping special tokens would take the tags that the parser needs."""
    tokenizer = context.tokenizer
    return any(tag not in tokenizer.decode(tokenizer.encode(tag, False), True) for tag in shape.tags)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


class ChatGeneration(Generation):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, context: RequestContext, body: ChatBody, request: Request, shape: ReplyShape) -> None:
        super().__init__(context, body, [request])
        self._plain = shape == PLAIN
        self._parsers: defaultdict[int, ReplyParser] = defaultdict(lambda: ReplyParser(shape))

    def content(self, delta: Delta, opening: bool) -> Json:
        parser = self._parsers[delta.index]
        parsed = parser.push(delta.text, last=delta.finish_reason is not None)
        message: Json = {"role": "assistant"} if opening else {}
        if parsed.content or self._plain:
            message["content"] = parsed.content
        elif not self.options.stream:
            message["content"] = None if parsed.calls or parsed.reasoning else ""
        if parsed.reasoning:
            message["reasoning_content"] = parsed.reasoning
        if parsed.calls:
            message["tool_calls"] = [self._call(delta.index, piece) for piece in parsed.calls]
        scored = self.requests[0].sampling.logprobs is not None
        content = {
            "delta" if self.options.stream else "message": message,
            "logprobs": chat_logprobs(delta.scores, self._name) if scored else None,
        }
        called = delta.finish_reason == "stop" and parser.made_calls
        return {**content, "finish_reason": "tool_calls"} if called else content

    def replay(self, delta: Delta, text: str) -> None:
        self._parsers[delta.index].push(text)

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

    def _call(self, choice: int, piece: CallPiece) -> Json:
        call: Json = {"index": piece.index} if self.options.stream else {}
        if piece.name is None:
            return call | {"function": {"arguments": piece.arguments}}
        function = {"name": piece.name, "arguments": piece.arguments}
        return call | {"id": self._call_id(choice, piece.index), "type": "function", "function": function}

    def _call_id(self, choice: int, index: int) -> str:
        return f"call_{_digest((self._origin, choice, index))[:24]}"

    @cached_property
    def _origin(self) -> str:
        """With a seed, it is the same on every replica, and still differs from turn to turn."""
        seed = self.requests[0].sampling.seed
        return uuid.uuid4().hex if seed is None else _digest((seed, self.requests[0].prompt_ids))

    def _name(self, token: int) -> Json:
        return {"token": self.spell(token), "bytes": list(self.context.tokenizer.token_bytes(token))}
