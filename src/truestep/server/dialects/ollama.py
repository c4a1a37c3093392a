"""Ollama's `/api/` routes, but for those that download or change models."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NotRequired, cast

from pydantic_core import to_json
from typing_extensions import TypedDict

from truestep.config import Task
from truestep.declarations import parse_duration
from truestep.engine.chat import Finish, Usage
from truestep.engine.prompting import PreparedChat
from truestep.errors import ConfigError, InvalidRequestError
from truestep.request import Request, SamplingParams
from truestep.server import catalog
from truestep.server.bodies import FAIL_FAST, Body, Objects, Texts, idle_values, must_be, option, other_names
from truestep.server.catalog import OllamaDetails, OllamaModels, OllamaVersion
from truestep.server.context import RequestContext
from truestep.server.dialects.completions import around_gap
from truestep.server.dialects.embeddings import embed_inputs
from truestep.server.errors import spelled_as
from truestep.server.fields import (
    CalledFunction,
    ResponseFormat,
    SamplingFields,
    StructureFields,
    TargetFields,
    TurnFields,
)
from truestep.server.generation import Block, Stream, TurnGeneration, arguments_object
from truestep.server.reference import COMPUTES, READS, Routes
from truestep.server.replies import Lazy, doc
from truestep.server.status import cards, get_model, serving
from truestep.server.transcript import Transcript
from truestep.text.chat import ChatRequest
from truestep.text.events import CallStart, Text, Thinking

routes = Routes()

Json = dict[str, Any]


class OllamaTarget(TargetFields):
    keep_alive: Any = option(
        None, "How long the model then stays loaded: seconds, or like `5m`. Below 0 is for ever."
    )

    async def borrow(self, context: RequestContext, task: Task | None) -> Json:
        """Wait for the model, and return the request's target."""
        model, seconds = context.choose(self.model, task), self._stay(context)
        await context.borrow(model)
        if seconds is not None:
            context.lender.keep_for(model, seconds)
        self.model = self.model or None  # clients in Go send what they did not set
        if self.model and not context.lender.find(self.model):
            self.model = catalog.served_name(self.model)
        return self.target(context)

    def unloads(self, context: RequestContext, task: Task | None) -> bool:
        """For a request with no input: if it asks that the model go, see to that, and do not load it."""
        if self._stay(context) != 0:
            return False
        model = context.choose(self.model, task)
        self.model = self.model or model.name
        context.lender.keep_for(model, 0)
        return True

    def _stay(self, context: RequestContext) -> float | None:
        if context.lender.alone or self.keep_alive in (None, ""):
            return None
        try:
            return parse_duration(self.keep_alive, "keep_alive")
        except ConfigError as error:
            raise InvalidRequestError(str(error), "keep_alive") from None


class OllamaOptions(SamplingFields):
    # How Ollama loads a model, and settings of samplers that are refused when they are on.
    harmless = frozenset(
        {"num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa", "low_vram"}
        | {"f16_kv", "use_mmap", "use_mlock", "mirostat_tau", "mirostat_eta"}
    )

    num_predict: int = option(-1, "The most tokens in the reply; 0 or less fills the context.")

    def read(self, context: RequestContext) -> SamplingParams:
        return self.sampling(
            max_tokens=self.num_predict if self.num_predict > 0 else None, **self.recommended(context)
        )


class OllamaFields(OllamaTarget, TurnFields):
    unsupported = idle_values(logprobs=(False,), top_logprobs=(0,))

    stream: bool = option(True, "Send the reply as it is made, as lines of JSON.")
    options: OllamaOptions = option(OllamaOptions(), "How to sample.")
    format: Annotated[Literal["", "json"] | Json, must_be('"json" or a schema')] = option(
        "", "Constrain the answer to JSON, or to a schema."
    )
    think: Annotated[bool | str, must_be("true, false or an effort")] | None = option(
        None, "Whether the model thinks first, or with what effort. Default: the template's."
    )

    def response_format(self) -> ResponseFormat | None:
        if isinstance(self.format, dict):
            return {"type": "json_schema", "json_schema": {"schema": self.format}}
        return {"type": "json_object"} if self.format else None

    def chat_of(self, transcript: Transcript, tools: Sequence[Json] = ()) -> ChatRequest:
        return self.chat(
            messages=transcript.messages,
            tools=tools,
            response_format=self.response_format(),
            thinking=None if self.think is None else bool(self.think),
            reasoning_effort=self.think if isinstance(self.think, str) else None,
            continue_final_message=transcript.ends_within_answer,
        )


class OllamaFunction(CalledFunction):
    harmless = frozenset({"index"})


class OllamaCall(Body):
    harmless = frozenset({"type"})

    id: str | None = None
    function: OllamaFunction


class OllamaTurn(Body):
    synonyms = other_names(name="tool_name")

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: Texts = option([], "In base64.")
    tool_calls: Annotated[list[OllamaCall], FAIL_FAST] = option([], "The assistant's.")
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChatBody(OllamaFields):
    messages: Annotated[list[OllamaTurn], FAIL_FAST] = option([], "A conversation.")
    tools: Objects = option([], 'What the model may call: `{"type": "function", "function": {...}}`.')

    def read(self) -> ChatRequest:
        transcript = Transcript()
        # Most clients send no ids: results then answer the calls in order.
        unanswered: deque[str] = deque()
        for index, turn in enumerate(self.messages):
            content = _content(turn.content, turn.images)
            if turn.role == "assistant":
                transcript.think(turn.thinking)
                transcript.answer(content)
                unanswered = deque(call.id or f"call_{index}_{at}" for at, call in enumerate(turn.tool_calls))
                for call_id, call in zip(unanswered, turn.tool_calls, strict=True):
                    transcript.call(call_id, call.function.name, call.function.arguments)
            elif turn.role == "tool":
                in_order = unanswered.popleft() if unanswered else ""
                transcript.result(turn.tool_call_id or in_order, content, turn.tool_name)
            else:
                transcript.say(turn.role, content)
        return self.chat_of(transcript, self.tools)


class OllamaGenerateBody(OllamaFields):
    unsupported = idle_values(template=("",), context=([],))

    prompt: str = option("", "A user's message, or with `raw` the whole prompt.")
    system: str = option("", "A system message.")
    images: Texts = option([], "In base64.")
    raw: bool = option(False, "Use no chat template.")
    suffix: str = option("", "Write what belongs between the prompt and this text.")

    def read(self) -> ChatRequest:
        transcript = Transcript()
        if self.system:
            transcript.say("system", self.system)
        transcript.say("user", _content(self.prompt, self.images))
        return self.chat_of(transcript)


def _image_urls(images: Sequence[str]) -> list[str]:
    return [f"data:;base64,{image}" for image in images]


def _content(text: str, images: Sequence[str]) -> str | list[Json]:
    parts: list[Json] = [{"type": "image_url", "image_url": url} for url in _image_urls(images)]
    return [*parts, {"type": "text", "text": text}] if parts else text


class OllamaCalled(TypedDict):
    index: int
    name: str
    arguments: Json


class OllamaMadeCall(TypedDict):
    id: str
    function: OllamaCalled


class OllamaAnswer(TypedDict):
    role: Literal["assistant"]
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[Annotated[list[OllamaMadeCall], doc("Each comes whole, even in a stream.")]]


class OllamaEnd(TypedDict, total=False):
    done_reason: Literal["stop", "length", "load", "unload"]
    weights_version: str
    total_duration: Annotated[int, doc("Durations are in nanoseconds.")]
    load_duration: int
    prompt_eval_count: int
    prompt_eval_duration: int
    eval_count: int
    eval_duration: int


class OllamaReply(OllamaEnd):
    model: str
    created_at: str
    done: bool
    message: NotRequired[Annotated[OllamaAnswer, doc("From `/api/chat`.")]]
    response: NotRequired[Annotated[str, doc("From `/api/generate`.")]]
    thinking: NotRequired[Annotated[str, doc("From `/api/generate`.")]]


@routes.post("/api/chat", errors=(*COMPUTES, 409), borrows=False)
async def chat(body: OllamaChatBody, context: RequestContext) -> OllamaReply | Stream[OllamaReply]:
    """Answer a conversation, as Ollama does."""
    if not body.messages:
        reply = await _load_or_unload(context, body, "generate")
        return {**reply, "message": {"role": "assistant", "content": ""}}
    target = await body.borrow(context, "generate")
    context.engine.require_task("generate")
    with spelled_as(prompt="messages", max_tokens="num_predict", response_format="format"):
        prepared = await context.prepare_chat(body.read)
        request = await context.chat_request(prepared, body.options.read(context), **target)
        return await OllamaGeneration(context, body, request, prepared).reply()


@routes.post("/api/generate", errors=(*COMPUTES, 409), borrows=False)
async def generate(body: OllamaGenerateBody, context: RequestContext) -> OllamaReply | Stream[OllamaReply]:
    """Answer one message, or continue a text, as Ollama does."""
    if not (body.prompt or body.suffix or body.images):
        return {**await _load_or_unload(context, body, None), "response": ""}
    target = await body.borrow(context, "generate")
    sampling = body.options.read(context)
    context.engine.require_task("generate")
    with spelled_as(messages="prompt", max_tokens="num_predict", response_format="format"):
        if body.raw or body.suffix or not context.tokenizer.chat_template:
            text = around_gap(context, body.prompt, body.suffix) if body.suffix else body.prompt
            [prompt] = await context.plain_prompts([text], [_image_urls(body.images)])
            grammar = await StructureFields(response_format=body.response_format()).compile_grammar(context)
            prepared = None
            request = Request.from_prompt(prompt, sampling=sampling, grammar=grammar, **target)
        else:
            prepared = await context.prepare_chat(body.read)
            request = await context.chat_request(prepared, sampling, **target)
        return await OllamaGeneration(context, body, request, prepared).reply()


async def _load_or_unload(context: RequestContext, body: OllamaFields, task: Task | None) -> OllamaReply:
    """A request without a prompt asks Ollama to load the model, or with a `keep_alive` of 0 to unload it."""
    reason: Literal["load", "unload"] = "unload"
    if not body.unloads(context, task):
        await body.borrow(context, task)
        if task:
            context.engine.require_task(task)
        reason = "load"
    model, now = body.model or context.model_name, catalog.timestamp(time.time())
    return {"model": model, "created_at": now, "done": True, "done_reason": reason}


class OllamaGeneration(TurnGeneration[OllamaReply, OllamaReply]):
    def __init__(
        self, context: RequestContext, body: OllamaFields, request: Request, chat: PreparedChat | None
    ) -> None:
        super().__init__(context, body, request, chat)
        self._is_chat = isinstance(body, OllamaChatBody)
        self._created_at = catalog.timestamp(self.created)
        self._arrived = self._first_token = time.perf_counter_ns()
        self._text = self._thinking = ""
        self._calls: list[OllamaMadeCall] = []
        self._end: OllamaEnd = {}

    def frame(self, chunk: OllamaReply) -> bytes:
        return to_json(chunk) + b"\n"

    def start(self) -> Iterator[OllamaReply]:
        self._first_token = time.perf_counter_ns()
        return iter(())

    def extend(self, block: Block, text: str) -> Iterator[OllamaReply]:
        if isinstance(block, Text):
            yield self._chunk(text=text)
        elif isinstance(block, Thinking):
            yield self._chunk(thinking=text)

    def close(self, block: Block, text: str, complete: bool) -> Iterator[OllamaReply]:
        match block:
            case Text():
                self._text += text
            case Thinking():
                self._thinking += text
            case CallStart(index=index, name=name) if complete:  # clients run every call that they get
                called: OllamaCalled = {"index": index, "name": name, "arguments": arguments_object(text)}
                self._calls.append({"id": self.call_ids.of(0, index), "function": called})
                yield self._chunk(calls=self._calls[-1:])

    def finish(self, finish: Finish, usage: Usage) -> Iterator[OllamaReply]:
        now = time.perf_counter_ns()
        self._end = {
            "done_reason": "length" if finish.reason == "length" else "stop",
            "weights_version": self.weights_version,
            "total_duration": now - self._arrived,
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": self._first_token - self._arrived,
            "eval_count": usage.output_tokens,
            "eval_duration": now - self._first_token,
        }
        yield self._chunk()

    def result(self) -> OllamaReply:
        return self._chunk(self._text, self._thinking, self._calls)

    def _chunk(self, text: str = "", thinking: str = "", calls: Sequence[OllamaMadeCall] = ()) -> OllamaReply:
        chunk: OllamaReply = {"model": self.model, "created_at": self._created_at, "done": bool(self._end)}
        holder: OllamaReply | OllamaAnswer = chunk
        if self._is_chat:
            chunk["message"] = holder = OllamaAnswer(role="assistant", content=text)
            if calls:
                chunk["message"]["tool_calls"] = list(calls)
        else:
            chunk["response"] = text
        if thinking:
            holder["thinking"] = thinking
        return cast(OllamaReply, {**chunk, **self._end})


class OllamaEmbedBody(OllamaTarget):
    harmless = frozenset({"options"})

    input: Annotated[str | Texts, must_be("a string or a list of strings")] = option([], "What to embed.")
    truncate: bool = option(True, "Cut each input to the context.")
    dimensions: int | None = option(None, "Keep only the first dimensions of each vector.")


class OllamaEmbeddings(TypedDict):
    model: str
    embeddings: Iterable[list[float]]
    prompt_eval_count: int


@routes.post("/api/embed", errors=COMPUTES, borrows=False)
async def embed(body: OllamaEmbedBody, context: RequestContext) -> OllamaEmbeddings:
    """One vector for each input, as Ollama gives them."""
    if not body.input and body.unloads(context, "embed"):
        return {"model": str(body.model), "embeddings": [], "prompt_eval_count": 0}
    target = await body.borrow(context, "embed")
    inputs = [body.input] if isinstance(body.input, str) else body.input
    model = body.model or context.model_name
    if not body.input:  # this asks Ollama to load the model
        return {"model": model, "embeddings": [], "prompt_eval_count": 0}
    vectors, completions = await embed_inputs(
        context, inputs, body.dimensions, truncate=body.truncate, **target
    )
    tokens = Usage.of(completions).prompt_tokens
    return {"model": model, "embeddings": Lazy(x.tolist() for x in vectors), "prompt_eval_count": tokens}


class OllamaEmbeddingBody(OllamaTarget):
    harmless = frozenset({"options"})

    prompt: str = option(..., "What to embed.")


class OllamaEmbedding(TypedDict):
    embedding: list[float]


@routes.post("/api/embeddings", errors=COMPUTES, borrows=False)
async def embed_one(body: OllamaEmbeddingBody, context: RequestContext) -> OllamaEmbedding:
    """Ollama's older route for one vector."""
    target = await body.borrow(context, "embed")
    vectors, _ = await embed_inputs(context, [body.prompt], None, truncate=True, **target)
    return {"embedding": vectors[0].tolist()}


class OllamaShowBody(OllamaTarget):
    harmless = frozenset({"verbose"})
    synonyms = other_names(name="model")


class OllamaShown(TypedDict):
    modified_at: str
    template: str
    details: OllamaDetails
    model_info: Annotated[Json, doc("Clients read the context length from it.")]
    capabilities: list[str]


@routes.post("/api/show", errors=READS, borrows=False)
async def show(body: OllamaShowBody, context: RequestContext) -> OllamaShown:
    """What a model can do, and its context length."""
    model = context.choose(body.model)
    name, facts = body.model or model.name, model.facts
    card = await get_model(name if context.lender.find(name) else catalog.served_name(name), context)
    listed = catalog.ollama_model(card)
    able = {
        "completion": facts.task == "generate",
        "embedding": facts.task == "embed",
        "tools": facts.task == "generate" and bool(facts.chat_template),
        "thinking": facts.thinks,
        "vision": facts.takes_images,
        "insert": facts.fills_in,
    }
    return {
        "modified_at": listed["modified_at"],
        "template": facts.chat_template or "",
        "details": listed["details"],
        "model_info": {"general.architecture": "truestep", "truestep.context_length": facts.max_model_len},
        "capabilities": [name for name, has in able.items() if has],
    }


@routes.get("/api/tags", errors=(503,), borrows=False)
async def tags(context: RequestContext) -> OllamaModels:
    """The served models with their adapters and aliases, as Ollama lists them."""
    return catalog.ollama_tags(card for model in serving(context) for card in cards(model))


@routes.get("/api/ps", errors=(503,), borrows=False)
async def running(context: RequestContext) -> OllamaModels:
    """The models that are loaded, with the most memory that each takes, and when it will be unloaded."""
    return {
        "models": [
            catalog.ollama_model(card, model.footprint, model.seconds_left)
            for model in serving(context)
            for card in cards(model)
            if card["loaded"] and "alias_of" not in card
        ]
    }


@routes.get("/api/version", borrows=False)
async def version(context: RequestContext) -> OllamaVersion:
    """The release of Ollama whose API these routes follow."""
    return catalog.ollama_version()
