"""OpenAI's `/v1/responses`."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired

from typing_extensions import TypedDict

from truestep.engine.chat import Finish, Usage, read_tool_choice
from truestep.engine.prompting import PreparedChat
from truestep.errors import InvalidRequestError
from truestep.request import Request
from truestep.server.bodies import Body, Objects, Texts, idle_values, must_be, option
from truestep.server.context import RequestContext
from truestep.server.errors import spelled_as
from truestep.server.fields import SamplingFields, TurnFields, sampling_option
from truestep.server.generation import Block, Stream, TurnGeneration
from truestep.server.reference import COMPUTES, Routes
from truestep.server.replies import FromWeights, doc
from truestep.server.transcript import Transcript
from truestep.text.chat import ChatRequest
from truestep.text.events import CallStart, Text, Thinking

routes = Routes()

Json = dict[str, Any]


class Reasoning(Body):
    harmless = frozenset({"summary", "generate_summary", "context", "mode"})

    effort: str | None = option(None, "For templates that take it; `none` turns thinking off.")


class TextOptions(Body):
    harmless = frozenset({"verbosity"})

    format: Json = option({"type": "text"}, "`text`, `json_object`, or `json_schema` with a `schema`.")

    def response_format(self) -> Json:
        """As chat completions spell it."""
        if self.format.get("type") != "json_schema":
            return self.format
        return {"type": "json_schema", "json_schema": {k: v for k, v in self.format.items() if k != "type"}}


class ResponsesBody(SamplingFields, TurnFields):
    harmless = frozenset(
        {"user", "service_tier", "safety_identifier", "stream_options", "max_tool_calls", "truncation"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "client_metadata"}
    )
    unsupported = idle_values(background=(False,), conversation=(), prompt=(), top_logprobs=(0,))

    input: Annotated[str | Objects, must_be("a string or a list of items")] = option([], "Text, or items.")
    instructions: str | None = option(None, "A system message, for this response only.")
    previous_response_id: str | None = option(None, "Go on from a stored response.")
    includes_history: bool = option(False, "A gateway has put that response's conversation in `input`.")
    store: bool = option(True, "Keep the response in memory, for `previous_response_id`.")
    tools: Objects = option([], "`function`, `custom` and `namespace` tools. Others are left out.")
    tool_choice: Annotated[str | Json, must_be("a string or an object")] = option(
        "auto", "Whether the model may, must or must not call a tool, or which one."
    )
    parallel_tool_calls: bool | None = option(None, "Allow several calls in one reply.")
    text: TextOptions = option(TextOptions(), "The answer's format.")
    reasoning: Reasoning = option(Reasoning(), "How much the model thinks.")
    max_output_tokens: int | None = sampling_option("max_tokens")
    include: Texts = option([], "Without effect, but log-probabilities are refused.")
    metadata: Json = option({}, "Repeated in the reply.")

    def read(self, context: RequestContext, items: Sequence[Json]) -> ChatRequest:
        if "message.output_text.logprobs" in self.include:
            raise InvalidRequestError("include: for log-probabilities, use /v1/chat/completions", "include")
        transcript = Transcript()
        if self.instructions:
            transcript.say("system", self.instructions)
        for index, item in enumerate(items):
            _add_item(transcript, item, f"input[{index}]")
        tools = list(_tools(self.tools, transcript.ignored))
        context.ignore(transcript.ignored)
        choice = self.tool_choice
        if isinstance(choice, dict):
            choice = {"type": "allowed_tools", "allowed_tools": choice} if "tools" in choice else choice
        return self.chat(
            messages=transcript.messages,
            tools=tools,
            response_format=self.text.response_format(),
            reasoning_effort=self.reasoning.effort,
            **read_tool_choice(choice, self.parallel_tool_calls),
        )


def _tools(given: Sequence[Any], ignored: list[str], namespace: object = None) -> Iterator[Json]:
    """As chat completions spell them. The model sees a namespace's tool as `namespace.name`."""
    for tool in given:
        match tool:
            case {"type": "function", "name": str()}:
                fields = {name: tool.get(name) for name in ("description", "parameters", "strict")}
                yield _tool("function", _full_name(namespace, tool["name"]), fields)
            case {"type": "custom", "name": str()}:
                format = tool.get("format")
                if isinstance(format, dict) and format.get("type") == "grammar":
                    grammar = {name: format.get(name) for name in ("syntax", "definition")}
                    format = {"type": "grammar", "grammar": grammar}
                fields = {"description": tool.get("description"), "format": format}
                yield _tool("custom", _full_name(namespace, tool["name"]), fields)
            case {"type": "namespace", "name": str(name), "tools": [*inner]} if namespace is None:
                yield from _tools(inner, ignored, name)
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                ignored.append(f"tools.{kind}")  # one that OpenAI hosts
            case _:
                raise InvalidRequestError("each of tools needs a type and a name", "tools")


def _tool(kind: str, name: str, fields: Json) -> Json:
    return {"type": kind, kind: {"name": name} | {key: x for key, x in fields.items() if x is not None}}


def _full_name(namespace: object, name: str) -> str:
    return f"{namespace!s:.128}.{name}" if namespace else name


def _add_item(transcript: Transcript, item: Json, where: str) -> None:
    kind = item.get("type") or "message"
    match kind, item:
        case "message", {"role": "assistant", "content": content}:
            transcript.answer(_content(content, f"{where}.content"))
        case "message", {"role": "system" | "developer" | "user" as role, "content": content}:
            transcript.say(role, _content(content, f"{where}.content"))
        case "reasoning", _:
            transcript.think(_content(item.get("content") or item.get("summary") or "", f"{where}.content"))
        case "function_call", {"call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
            transcript.call(call_id, _full_name(item.get("namespace"), name), arguments)
        case "custom_tool_call", {"call_id": str(call_id), "name": str(name), "input": str(text)}:
            transcript.call(call_id, _full_name(item.get("namespace"), name), text, freeform=True)
        case "function_call_output" | "custom_tool_call_output", {"call_id": str(call_id), "output": output}:
            transcript.result(call_id, _content(output, f"{where}.output"))
        case str(), _ if kind not in _ITEM_FIELDS:
            transcript.ignored.append(f"input.{kind}")  # what a hosted tool did
        case _:
            raise InvalidRequestError(f"{where} needs {_ITEM_FIELDS.get(str(kind), 'a type')}", where)


_ITEM_FIELDS = {
    "message": "content, and the role system, developer, user or assistant",
    "function_call": "call_id, name and arguments, as strings",
    "custom_tool_call": "call_id, name and input, as strings",
    "function_call_output": "call_id and output",
    "custom_tool_call_output": "call_id and output",
}


def _content(content: object, where: str) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequestError(f"{where} must be a string or a list of parts", where)
    parts: list[Json] = []
    for index, part in enumerate(content):
        match part:
            case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "input_image", "image_url": str(url)}:
                parts.append({"type": "image_url", "image_url": url})
            case _:
                at = f"{where}[{index}]"
                raise InvalidRequestError(f"{at} must be text, or an input_image with an image_url", at)
    return parts


Status = Literal["in_progress", "completed", "incomplete"]


class OutputPart(TypedDict):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: NotRequired[list[Any]]
    logprobs: NotRequired[list[Any]]


class OutputItem(TypedDict):
    type: Literal["reasoning", "message", "function_call", "custom_tool_call"]
    id: str
    status: Status
    role: NotRequired[Literal["assistant"]]
    content: NotRequired[list[OutputPart]]
    summary: NotRequired[Annotated[list[Any], doc("Empty: the thinking itself is in `content`.")]]
    call_id: NotRequired[str]
    namespace: NotRequired[str]
    name: NotRequired[str]
    arguments: NotRequired[str]
    input: NotRequired[str]


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: Annotated[dict[str, int], doc("`cached_tokens` came from the prefix cache.")]
    output_tokens: int
    output_tokens_details: Annotated[dict[str, int], doc("`reasoning_tokens`.")]
    total_tokens: int


class ModelResponse(FromWeights):
    id: str
    object: Literal["response"]
    created_at: int
    status: Status
    error: None
    incomplete_details: dict[str, str] | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    store: bool
    instructions: Annotated[str | None, doc("This and the fields below repeat the request.")]
    previous_response_id: str | None
    tools: list[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool
    text: Json
    reasoning: Json
    max_output_tokens: int | None
    temperature: float
    top_p: float
    metadata: Json


class ResponseEvent(TypedDict, total=False):
    type: str
    sequence_number: int
    response: ModelResponse
    output_index: int
    item: OutputItem
    item_id: str
    content_index: int
    part: OutputPart
    delta: str
    text: str
    logprobs: list[Any]
    name: str
    arguments: str
    input: str


class Deleted(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


@routes.post("/v1/responses", errors=(*COMPUTES, 409), task="generate")
async def respond(body: ResponsesBody, context: RequestContext) -> ModelResponse | Stream[ResponseEvent]:
    """Answer a conversation, in OpenAI's Responses API."""
    target = body.target(context)
    sampling = body.sampling(max_tokens=body.max_output_tokens, **body.recommended(context))
    context.engine.require_task("generate")
    previous_id = None if body.includes_history else body.previous_response_id
    items = await asyncio.to_thread(context.conversations.expand, body.input, previous_id)
    with spelled_as(
        prompt="input", messages="input", max_tokens="max_output_tokens", response_format="text.format"
    ):
        chat = await context.prepare_chat(lambda: body.read(context, items))
        request = await context.chat_request(chat, sampling, **target)
        return await ResponseGeneration(context, body, request, chat, items).reply()


@routes.get("/v1/responses/{response_id}", errors=(404,), borrows=False)
async def retrieve(response_id: str, context: RequestContext) -> ModelResponse:
    """A stored response."""
    response: ModelResponse = context.conversations.get(response_id)
    return response


@routes.route("DELETE", "/v1/responses/{response_id}", errors=(404,), borrows=False)
async def delete(response_id: str, context: RequestContext) -> Deleted:
    """Forget a stored response."""
    context.conversations.delete(response_id)
    return {"id": response_id, "object": "response", "deleted": True}


# For each type of item: the start of its id, and the name of the events that carry its text.
_SPELLINGS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}


class ResponseGeneration(TurnGeneration[ModelResponse, ResponseEvent]):
    def __init__(
        self,
        context: RequestContext,
        body: ResponsesBody,
        request: Request,
        chat: PreparedChat,
        inputs: Sequence[Json],
    ) -> None:
        super().__init__(context, body, request, chat)
        self._inputs = inputs
        self._namespaces = [tool["name"] for tool in body.tools if tool.get("type") == "namespace"]
        self._output: list[OutputItem] = []
        self._response: ModelResponse = {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "weights_version": "",
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "store": body.store and context.conversations.max_bytes > 0,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "text": {"format": body.text.format},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "max_output_tokens": body.max_output_tokens,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "metadata": body.metadata,
        }

    def start(self) -> Iterator[ResponseEvent]:
        self._response["weights_version"] = self.weights_version
        yield self._event("created", {"response": self._response})
        yield self._event("in_progress", {"response": self._response})

    def open(self, block: Block) -> Iterator[ResponseEvent]:
        item = self._item(block)
        item["id"] = f"{_SPELLINGS[item['type']][0]}_{self.id}_{len(self._output)}"
        self._output.append(item)
        yield self._event("output_item.added", {"output_index": len(self._output) - 1, "item": item})
        if not isinstance(block, CallStart):
            part: OutputPart = {"type": "reasoning_text", "text": ""}
            if isinstance(block, Text):
                part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            item["content"].append(part)
            yield self._about_item("content_part.added", {"part": part})

    def extend(self, block: Block, text: str) -> Iterator[ResponseEvent]:
        yield self._about_text("delta", {"delta": text})

    def close(self, block: Block, text: str, complete: bool) -> Iterator[ResponseEvent]:
        item = self._output[-1]
        if not isinstance(block, CallStart):
            item["content"][0]["text"] = text
            yield self._about_text("done", {"text": text})
            yield self._about_item("content_part.done", {"part": item["content"][0]})
        elif block.freeform:
            item["input"] = text
            yield self._about_text("done", {"input": text})
        else:
            item["arguments"] = text
            yield self._about_text("done", {"name": item["name"], "arguments": text})
        item["status"] = "completed" if complete else "incomplete"
        yield self._event("output_item.done", {"output_index": len(self._output) - 1, "item": item})

    def finish(self, finish: Finish, usage: Usage) -> Iterator[ResponseEvent]:
        response = self._response
        response["status"] = "completed"
        if finish.reason == "length":
            response["status"], response["incomplete_details"] = "incomplete", {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.thinking_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
        self.context.conversations.put(self._inputs, response)
        yield self._event(response["status"], {"response": response})

    def result(self) -> ModelResponse:
        return self._response

    def for_gateway(self) -> Mapping[str, Any]:
        return {"response": self._response}

    def _item(self, block: Block) -> OutputItem:
        item: OutputItem = {"type": "message", "id": "", "status": "in_progress"}
        match block:
            case Text():
                item |= {"role": "assistant", "content": []}
            case Thinking():
                item |= {"type": "reasoning", "summary": [], "content": []}
            case CallStart(index=index, name=name):
                item |= {"call_id": self.call_ids.of(0, index), "name": name}
                if namespace := next((x for x in self._namespaces if name.startswith(f"{x}.")), None):
                    item |= {"namespace": namespace, "name": name.removeprefix(f"{namespace}.")}
                if block.freeform:
                    item |= {"type": "custom_tool_call", "input": ""}
                else:
                    item |= {"type": "function_call", "arguments": ""}
        return item

    def _about_text(self, stage: str, fields: ResponseEvent) -> ResponseEvent:
        kind = self._output[-1]["type"]
        if kind == "message":
            fields["logprobs"] = []
        return self._about_item(f"{_SPELLINGS[kind][1]}.{stage}", fields)

    def _about_item(self, name: str, fields: ResponseEvent) -> ResponseEvent:
        item = self._output[-1]
        if "content" in item:
            fields["content_index"] = 0
        return self._event(name, {"item_id": item["id"], "output_index": len(self._output) - 1, **fields})

    def _event(self, name: str, fields: ResponseEvent) -> ResponseEvent:
        return {"type": f"response.{name}", "sequence_number": self.chunks_sent, **fields}
