"""OpenAI's `/v1/chat/completions`, and the frame of choices that `/v1/completions` shares with it."""

from abc import abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Generic, Literal, NotRequired, TypeVar, cast

from pydantic_core import to_json
from typing_extensions import TypedDict

from truestep.core.output import Call
from truestep.engine.chat import CallIds, Finish, Usage, read_tool_choice
from truestep.engine.prompting import PreparedChat
from truestep.errors import ContextLengthError, InvalidRequestError
from truestep.images import Prompt
from truestep.request import Delta, Request
from truestep.scores import Scores
from truestep.server.bodies import Body, Ids, idle_values, must_be, option, other_names
from truestep.server.context import RequestContext
from truestep.server.errors import spelled_as
from truestep.server.fields import (
    Messages,
    RoutingFields,
    SamplingFields,
    StructureFields,
    TargetFields,
    TemplateFields,
    sampling_option,
)
from truestep.server.generation import Generation, Progress, Stream, StreamFields, as_deltas
from truestep.server.reference import COMPUTES, Routes
from truestep.server.replies import (
    PIECE_BYTES,
    Alternative,
    ChatLogprobs,
    FromWeights,
    Lazy,
    PromptLogprobs,
    RoutedExperts,
    TokenUsage,
    doc,
    json_pieces,
    prompt_logprobs,
    routed_experts,
    rows,
    scored_tokens,
    token_usage,
)
from truestep.text.chat import ChatRequest
from truestep.text.events import Arguments, CallStart, Text, Thinking

routes = Routes()


class StreamOptions(Body):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool = option(False, "Add a last chunk with no choices, and the usage.")
    continuous_usage_stats: bool = option(False, "Put the running usage in every chunk.")


class ChoicesBody(SamplingFields, RoutingFields, StructureFields, TargetFields, StreamFields):
    harmless = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )
    synonyms = other_names(n_predict="max_tokens")

    stream_options: StreamOptions = option(
        StreamOptions(), "Report the usage last (`include_usage`), or always (`continuous_usage_stats`)."
    )
    prompt_logprobs: int | None = option(None, "Score the prompt, with this many alternatives.")
    logprob_token_ids: Ids = option([], "Add these tokens to the alternatives at each new position.")
    return_token_ids: bool = option(False, "Add the ids of the prompt and of each choice.")
    return_tokens_as_token_ids: bool = option(False, "Spell scored tokens as `token_id:<n>`.")
    truncate_prompt_tokens: int | None = option(None, "Keep the last K tokens; -1 keeps as many as fit.")

    def cutting(self, context: RequestContext) -> dict[str, Any]:
        """The options of a prompt that `truncate` will cut: it may be long, and only its end is needed."""
        if (keep := self.truncate_prompt_tokens) is None:
            return {}
        return {"any_length": True, "keep_last": keep if keep > 0 else context.engine.max_model_len}

    def truncate(self, context: RequestContext, prompt: Prompt, max_tokens: int | None) -> Prompt:
        """The prompt's last `truncate_prompt_tokens` ids; -1 keeps as many as leave room for the reply."""
        keep = self.truncate_prompt_tokens
        if keep is None:
            return prompt
        if keep == -1:
            keep = context.engine.max_model_len - (1 if max_tokens is None else max_tokens)
            if keep < 1:
                raise ContextLengthError("max_tokens leaves no room for the prompt", "max_tokens")
        if keep < 1:
            raise InvalidRequestError(
                "truncate_prompt_tokens must be -1 or at least 1", "truncate_prompt_tokens"
            )
        if len(prompt.ids) <= keep:
            return prompt
        # Even a cut before the first placeholder could take the tokens that open its image.
        if prompt.images:
            raise InvalidRequestError(
                f"truncate_prompt_tokens would keep {keep} of {len(prompt.ids)} tokens, "
                "but a prompt with images is never cut",
                "truncate_prompt_tokens",
            )
        return Prompt(prompt.ids[-keep:])


class Choice(TypedDict):
    index: Annotated[int, doc("Choice `i` of prompt `p` has the index `p × n + i`.")]
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    stop_reason: Annotated[str | int | None, doc("The stop string or token id that matched.")]
    token_ids: NotRequired[Annotated[list[int], doc("With `return_token_ids`.")]]
    prompt_token_ids: NotRequired[Annotated[Sequence[int], doc("With `return_token_ids`.")]]
    routed_experts: NotRequired[RoutedExperts]
    progress: NotRequired[Annotated[Progress, doc("With `resume`.")]]


Spelled = TypeVar("Spelled", bound=Choice)
ObjectName = Literal["text_completion", "chat.completion", "chat.completion.chunk"]


class Choices(FromWeights, Generic[Spelled]):
    id: str
    object: ObjectName
    created: int
    system_fingerprint: Annotated[str | None, doc("Equal ones give a seeded request the same bits.")]
    choices: Iterable[Spelled]
    usage: NotRequired[Annotated[TokenUsage | None, doc("In a stream, only as `stream_options` asks.")]]
    prompt_token_ids: NotRequired[Annotated[Sequence[int], doc("In a chat, with `return_token_ids`.")]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class ChoicesGeneration(Generation[Choices[Spelled], Choices[Spelled]]):
    """A whole reply is spelled like a chunk in which each choice has one large delta."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[ObjectName]
    chunk_object: ClassVar[ObjectName]
    stream_end = b"data: [DONE]\n\n"

    def __init__(
        self,
        context: RequestContext,
        body: ChoicesBody,
        requests: Sequence[Request],
        chat: PreparedChat | None = None,
    ) -> None:
        super().__init__(context, body, requests, chat)
        self.options = body
        self.spell = "token_id:{}".format if body.return_tokens_as_token_ids else context.tokenizer.token_text
        self.scored = requests[0].sampling.logprobs is not None or bool(body.logprob_token_ids)

    @abstractmethod
    def fill(self, choice: Choice, delta: Delta, opening: bool) -> Spelled:
        """Add the route's own fields to a choice."""

    def replay(self, delta: Delta) -> None:
        """A plain text's chunks do not depend on the text before them."""

    def add_prompt_fields(self, reply: Choices[Spelled], prompt_scores: Scores | None) -> None:
        """Add the route's own fields to a whole reply, or to a first chunk."""

    async def whole(self, call: Call) -> Choices[Spelled]:
        completions = await self.context.collect(call)
        self.stamp(completions[0].weights_version)
        reply = self._frame(Lazy(self._choice(delta, opening=True) for delta in as_deltas(completions)))
        reply["usage"] = token_usage(Usage.of(completions))
        self.add_prompt_fields(reply, completions[0].prompt_scores)
        return reply

    def write(self, delta: Delta, opening: bool) -> Iterator[bytes]:
        choice, options = self._choice(delta, opening), self.options.stream_options
        if self.reports_progress:
            choice["progress"] = self.tally.progress(choice["index"], delta)
        small = not self.scored and delta.prompt_scores is None
        if small and not opening and not options.continuous_usage_stats:
            yield to_json(choice).join(self._around_choice)
            return
        chunk = self._frame([choice])
        if opening and not choice["index"]:
            self.add_prompt_fields(chunk, delta.prompt_scores)
        if options.continuous_usage_stats:
            chunk["usage"] = token_usage(self.tally.usage())
        elif options.include_usage:
            chunk["usage"] = None
        if small:
            yield b"data: %s\n\n" % to_json(chunk)
            return
        for index, piece in enumerate(json_pieces(chunk)):  # scores are `Lazy`, and may be huge
            yield (b"" if index else b"data: ") + piece + (b"" if len(piece) >= PIECE_BYTES else b"\n\n")

    def write_last(self, usage: Usage) -> Iterator[bytes]:
        if self.options.stream_options.include_usage:
            yield b"data: %s\n\n" % to_json({**self._frame([]), "usage": token_usage(usage)})

    @cached_property
    def _around_choice(self) -> tuple[bytes, bytes]:
        """Most chunks differ only in their choice, and the rest takes longer to encode than that does."""
        usage = b',"usage":null' if self.options.stream_options.include_usage else b""
        return b"data: " + to_json(self._frame([])).removesuffix(b"]}"), b"]%s}\n\n" % usage

    def _frame(self, choices: Iterable[Spelled]) -> Choices[Spelled]:
        return {
            "id": f"{self.id_prefix}-{self.id}",
            "object": self.chunk_object if self.streams else self.whole_object,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": self.fingerprint,
            "weights_version": self.weights_version,
            "choices": choices,
        }

    def _choice(self, delta: Delta, opening: bool) -> Spelled:
        choice: Choice = {
            "index": delta.prompt_index * self.n + delta.index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self.options.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if opening:
                choice["prompt_token_ids"] = self.requests[delta.prompt_index].prompt_ids
        if delta.routed_experts is not None:
            choice["routed_experts"] = routed_experts(delta.routed_experts)
        return self.fill(choice, delta, opening)


class ToolName(TypedDict):
    name: str


class NamedTools(TypedDict):
    type: Literal["function", "custom", "allowed_tools"]
    function: NotRequired[ToolName]
    custom: NotRequired[ToolName]
    allowed_tools: NotRequired[Annotated[dict[str, Any], doc("`mode`, and the `tools` that may be called.")]]


class ChatBody(ChoicesBody, TemplateFields):
    harmless = frozenset({"prediction", "verbosity"})
    unsupported = idle_values(
        functions=([],),
        function_call=("none", "auto"),
        modalities=(["text"],),
        audio=(),
        chat_template=(),
        documents=([],),
        include_reasoning=(True,),
        echo=(False,),
        add_special_tokens=(False,),
    )

    messages: Messages = option(..., "A conversation, which goes through the model's chat template.")
    max_tokens: int | None = sampling_option("max_tokens")
    max_completion_tokens: int | None = option(None, "The same as `max_tokens`, and wins over it.")
    logprobs: bool = option(False, "Score each new token.")
    top_logprobs: int = option(0, "Add this many of the likeliest tokens at each position.")
    tool_choice: Annotated[str | NamedTools, must_be("a string, or an object that names tools")] = option(
        "auto", "Whether the model may, must or must not call a tool, or which one."
    )
    parallel_tool_calls: bool | None = option(None, "Allow several calls in one reply.")

    def read(self) -> ChatRequest:
        return self.chat(
            self.messages,
            response_format=self.response_format,
            structured_outputs=self.structured_outputs,
            **read_tool_choice(self.tool_choice, self.parallel_tool_calls),
        )


class Called(TypedDict, total=False):
    name: str
    arguments: Annotated[str, doc("A function's, as JSON text; in a stream, its next piece.")]
    input: Annotated[str, doc("The same, for a custom tool.")]


class MadeCall(TypedDict, total=False):
    index: Annotated[int, doc("In a stream, where `id`, `type` and `name` come once.")]
    id: str
    type: Literal["function", "custom"]
    function: Called
    custom: Called


# A call's type, and the field that holds what it was given.
_Spelling = tuple[Literal["function", "custom"], Literal["arguments", "input"]]
_FUNCTION: _Spelling = ("function", "arguments")
_CUSTOM: _Spelling = ("custom", "input")


class Answer(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: Annotated[str, doc("What a thinking model wrote before its answer.")]
    tool_calls: list[MadeCall]


class ChatChoice(Choice):
    message: NotRequired[Annotated[Answer, doc("In a whole reply.")]]
    delta: NotRequired[Annotated[Answer, doc("In a stream.")]]
    logprobs: ChatLogprobs | None


@routes.post("/v1/chat/completions", errors=(*COMPUTES, 409), task="generate")
async def chat(body: ChatBody, context: RequestContext) -> Choices[ChatChoice] | Stream[Choices[ChatChoice]]:
    """Answer a conversation, through the model's chat template."""
    target = body.target(context)
    context.engine.require_task("generate")
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs: true", "top_logprobs")
    sampling = body.sampling(
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        logprob_token_ids=body.logprob_token_ids or None,
        prompt_logprobs=body.prompt_logprobs,
        **body.recommended(context),
        **body.routing(context),
    )
    with spelled_as(prompt="messages", logprobs="top_logprobs"):
        prepared = await context.prepare_chat(body.read, **body.cutting(context))
        prepared = replace(prepared, prompt=body.truncate(context, prepared.prompt, sampling.max_tokens))
        request = await context.chat_request(prepared, sampling, **target)
        return await ChatGeneration(context, body, request, prepared).reply()


class ChatGeneration(ChoicesGeneration[ChatChoice]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, context: RequestContext, body: ChatBody, request: Request, chat: PreparedChat) -> None:
        super().__init__(context, body, [request], chat)
        self._plain = chat.plain
        self._call_ids = CallIds(self.requests[0])
        self._is_custom: dict[int, bool] = {}  # of each choice's latest call

    def fill(self, choice: Choice, delta: Delta, opening: bool) -> ChatChoice:
        answer: Answer = {"role": "assistant"} if opening else {}
        content = ""
        for event in self.events(delta):
            match event:
                case Text():
                    content += event.text
                case Thinking():
                    answer["reasoning_content"] = answer.get("reasoning_content", "") + event.text
                case CallStart() | Arguments():
                    self._add_to_calls(answer.setdefault("tool_calls", []), delta.index, event)
                case Finish():
                    choice["finish_reason"] = event.reason
        if content or self._plain:
            answer["content"] = content
        elif not self.streams:
            answer["content"] = None if "tool_calls" in answer or "reasoning_content" in answer else ""
        filled = cast(ChatChoice, choice)
        filled["delta" if self.streams else "message"] = answer
        filled["logprobs"] = None
        if self.scored:
            scored = rows(delta.scores, None, self.options.logprob_token_ids)
            filled["logprobs"] = {"content": Lazy(scored_tokens(scored, self._alternative))}
        return filled

    async def streamed(self, deltas: AsyncIterable[Delta]) -> AsyncIterator[Delta]:
        opened = self.tally.opened
        async for delta in super().streamed(deltas):
            if delta.index == opened and delta.scores is not None:
                # The OpenAI client's stream helper counts the scores of a choice's first chunk twice.
                yield replace(
                    delta,
                    text="",
                    token_ids=[],
                    scores=None,
                    finish_reason=None,
                    stop_reason=None,
                    routed_experts=None,
                )
            opened = max(opened, delta.index + 1)
            yield delta

    def add_prompt_fields(self, reply: Choices[ChatChoice], prompt_scores: Scores | None) -> None:
        if self.options.return_token_ids:
            reply["prompt_token_ids"] = self.requests[0].prompt_ids
        if (top_k := self.options.prompt_logprobs) is not None:
            reply["prompt_logprobs"] = prompt_logprobs(prompt_scores, top_k, self.spell)

    def _add_to_calls(self, calls: list[MadeCall], choice: int, event: CallStart | Arguments) -> None:
        if isinstance(event, CallStart):
            self._is_custom[choice] = event.freeform
        kind, field = _CUSTOM if self._is_custom[choice] else _FUNCTION
        if isinstance(event, CallStart) or not calls:
            calls.append({"index": event.index} if self.streams else {})
            calls[-1][kind] = {}
            calls[-1][kind][field] = ""
        if isinstance(event, CallStart):
            calls[-1] |= {"id": self._call_ids.of(choice, event.index), "type": kind}
            calls[-1][kind]["name"] = event.name
        else:
            calls[-1][kind][field] += event.text

    def replay(self, delta: Delta) -> None:
        for event in self.events(delta):
            if isinstance(event, CallStart):
                self._is_custom[delta.index] = event.freeform

    def _alternative(self, token: int, logprob: float) -> Alternative:
        spelled = list(self.context.tokenizer.token_bytes(token))
        return {"token": self.spell(token), "bytes": spelled, "logprob": logprob}
