"""Anthropic's `/v1/messages`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NotRequired

from typing_extensions import TypedDict

from truestep.engine.chat import Finish, Usage
from truestep.engine.prompting import PreparedChat
from truestep.errors import InvalidRequestError
from truestep.request import Request
from truestep.server.bodies import FAIL_FAST, Body, Objects, idle_values, must_be, option, other_names
from truestep.server.context import RequestContext
from truestep.server.errors import spelled_as
from truestep.server.fields import SamplingFields, TurnFields, sampling_option
from truestep.server.generation import Block, Stream, TurnGeneration, arguments_object
from truestep.server.reference import COMPUTES, READS, Routes
from truestep.server.replies import FromWeights, doc
from truestep.server.transcript import Transcript
from truestep.text.chat import ChatRequest
from truestep.text.events import CallStart, Text, Thinking

routes = Routes()

Json = dict[str, Any]
Content = Annotated[str | Objects, must_be("a string or a list of blocks")]

# Claude Code opens its system prompt with this line. It differs in each request, so nothing would be cached.
_BILLING_NOTE = "x-anthropic-billing-header:"
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class AnthropicTurn(Body):
    harmless = frozenset({"cache_control"})

    role: Literal["user", "assistant", "system"]
    content: Content


class ThinkingOptions(Body):
    harmless = frozenset({"budget_tokens", "display"})

    type: str = option(..., "`disabled` turns thinking off, and any other type turns it on.")


class OutputOptions(Body):
    effort: str | None = option(None, "For templates that take it.")
    format: Json | None = option(None, '`{"type": "json_schema", "schema": {...}}`.')


class AnthropicToolChoice(Body):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def read(self) -> Json:
        """As fields of a `ChatRequest`."""
        fields: Json = {"tool_choice": _TOOL_CHOICES[self.type]}
        if self.type == "tool":
            fields["allowed_tools"] = [self.name or ""]
        if self.type == "tool" or self.disable_parallel_tool_use:
            fields["parallel_tool_calls"] = False
        return fields


class MessagesBody(SamplingFields, TurnFields):
    harmless = frozenset(
        {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "context_management"}
    )
    synonyms = other_names(stop_sequences="stop", output_format="output_config.format")
    unsupported = idle_values(container=(), mcp_servers=([],))

    messages: Annotated[list[AnthropicTurn], FAIL_FAST] = option(
        ..., "A conversation. If the last message is the assistant's, the reply continues it."
    )
    system: Content = option("", "Text, or text blocks.")
    max_tokens: int | None = sampling_option("max_tokens")
    tools: Objects = option([], "Tools with an `input_schema`. Anthropic's own are left out.")
    tool_choice: AnthropicToolChoice = option(
        AnthropicToolChoice(type="auto"), "Whether the model may, must or must not call a tool, or which one."
    )
    thinking: ThinkingOptions | None = option(
        None, "Whether the model thinks first. Default: the template's."
    )
    output_config: OutputOptions = option(OutputOptions(), "The effort, and the answer's format.")

    def read(self, context: RequestContext) -> ChatRequest:
        transcript = Transcript()
        if system := list(_system_parts(self.system)):
            transcript.say("system", system)
        for index, turn in enumerate(self.messages):
            _add_turn(transcript, turn, f"messages[{index}].content")
        tools = list(self._tools(transcript.ignored))
        context.ignore(transcript.ignored)
        if format := self.output_config.format:
            format = {"type": format.get("type"), "json_schema": {"schema": format.get("schema")}}
        return self.chat(
            messages=transcript.messages,
            tools=tools,
            response_format=format,
            thinking=self.thinking and self.thinking.type != "disabled",
            reasoning_effort=self.output_config.effort,
            continue_final_message=transcript.ends_within_answer,
            **self.tool_choice.read(),
        )

    def _tools(self, ignored: list[str]) -> Iterator[Json]:
        for tool in self.tools:
            if tool.get("type") not in (None, "custom"):
                ignored.append(f"tools.{tool['type']}")
                continue
            fields = {**tool, "parameters": tool.get("input_schema")}
            names = ("name", "description", "parameters", "strict")
            yield {"type": "function", "function": {x: fields[x] for x in names if fields.get(x) is not None}}


def _blocks(content: object) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def _system_parts(system: Content) -> Iterator[Json]:
    for block in _blocks(system):
        part = _part(block, "system")
        if not part.get("text", "").startswith(_BILLING_NOTE):
            yield part
        elif rest := part["text"].partition("\n")[2].lstrip("\n"):  # a proxy has joined the blocks
            yield {"type": "text", "text": rest}


def _add_turn(transcript: Transcript, turn: AnthropicTurn, where: str) -> None:
    parts = []
    for index, block in enumerate(_blocks(turn.content)):
        at = f"{where}[{index}]"
        match turn.role, block:
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                transcript.think(text)
            case "assistant", {"type": "text", "text": str(text)}:
                transcript.answer(text)
            case "assistant", {
                "type": "tool_use",
                "id": str(call_id),
                "name": str(name),
                "input": dict(given),
            }:
                transcript.call(call_id, name, given)
            case "assistant", {"type": str(kind)} if kind not in ("thinking", "text", "tool_use"):
                transcript.ignored.append(f"messages.{kind}")  # redacted thinking, or a hosted tool's work
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                transcript.result(call_id, [_part(x, f"{at}.content") for x in _blocks(block.get("content"))])
            case _:
                parts.append(_part(block, at))
    if parts or not turn.content:
        transcript.say(turn.role, parts)


def _part(block: object, where: str) -> Json:
    match block:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return {"type": "text", "text": text}
        case {"type": "search_result", "title": str(title), "source": str(source), "content": [*blocks]}:
            texts = [_part(each, f"{where}.content").get("text", "") for each in blocks]
            return {"type": "text", "text": "\n".join([title, source, *texts])}
        case {"type": "tool_reference", "tool_name": str(name)}:
            return {"type": "text", "text": name}
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return {"type": "image_url", "image_url": f"data:;base64,{data}"}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image_url", "image_url": url}
    wanted = "text, an image, a plain-text document, or a whole tool_use or tool_result block"
    raise InvalidRequestError(f"{where} must be {wanted}", where)


class ContentBlock(TypedDict, total=False):
    type: Literal["text", "thinking", "tool_use"]
    text: str
    thinking: str
    signature: Annotated[str, doc("Never checked. Clients drop a thinking block that has none.")]
    id: str
    name: str
    input: Json


class MessageUsage(TypedDict):
    input_tokens: Annotated[int, doc("Without those that came from the prefix cache.")]
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class Stopping(TypedDict):
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"] | None
    stop_sequence: str | None


class AnthropicMessage(FromWeights, Stopping):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[ContentBlock]
    usage: MessageUsage


class MessageEvent(TypedDict):
    type: str
    message: NotRequired[AnthropicMessage]
    index: NotRequired[int]
    content_block: NotRequired[ContentBlock]
    delta: NotRequired[dict[str, str] | Stopping]
    usage: NotRequired[MessageUsage]


class TokenCount(TypedDict):
    input_tokens: int


@routes.post("/v1/messages", errors=(*COMPUTES, 409), task="generate")
async def create_message(
    body: MessagesBody, context: RequestContext
) -> AnthropicMessage | Stream[MessageEvent]:
    """Answer a conversation, in Anthropic's Messages API."""
    target = body.target(context)
    sampling = body.sampling(max_tokens=body.max_tokens, **body.recommended(context))
    context.engine.require_task("generate")
    with spelled_as(prompt="messages", stop="stop_sequences", response_format="output_config.format"):
        chat = await context.prepare_chat(lambda: body.read(context))
        request = await context.chat_request(chat, sampling, **target)
        return await MessageGeneration(context, body, request, chat).reply()


@routes.post("/v1/messages/count_tokens", errors=(*READS, 429))
async def count_tokens(body: MessagesBody, context: RequestContext) -> TokenCount:
    """The length of a conversation's prompt, which may be more than the context holds."""
    context.adapter(body.model)
    chat = await context.prepare_chat(lambda: body.read(context), any_length=True)
    return {"input_tokens": len(chat.prompt.ids)}


def _message_usage(usage: Usage) -> MessageUsage:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
    }


class MessageGeneration(TurnGeneration[AnthropicMessage, MessageEvent]):
    def __init__(
        self, context: RequestContext, body: MessagesBody, request: Request, chat: PreparedChat
    ) -> None:
        super().__init__(context, body, request, chat)
        self._content: list[ContentBlock] = []
        self._stopping: Stopping = {"stop_reason": None, "stop_sequence": None}

    def start(self) -> Iterator[MessageEvent]:
        yield {"type": "message_start", "message": self.result()}

    def open(self, block: Block) -> Iterator[MessageEvent]:
        match block:
            case Text():
                self._content.append({"type": "text", "text": ""})
            case Thinking():
                self._content.append({"type": "thinking", "thinking": "", "signature": ""})
            case CallStart(index=index, name=name):
                self._content.append(
                    {"type": "tool_use", "id": self.call_ids.of(0, index), "name": name, "input": {}}
                )
        yield {
            "type": "content_block_start",
            "index": len(self._content) - 1,
            "content_block": self._content[-1],
        }

    def extend(self, block: Block, text: str) -> Iterator[MessageEvent]:
        match block:
            case Text():
                yield self._delta(type="text_delta", text=text)
            case Thinking():
                yield self._delta(type="thinking_delta", thinking=text)
            case CallStart():
                yield self._delta(type="input_json_delta", partial_json=text)

    def close(self, block: Block, text: str, complete: bool) -> Iterator[MessageEvent]:
        match block:
            case Text():
                self._content[-1]["text"] = text
            case Thinking():
                self._content[-1] |= {"thinking": text, "signature": self.id}
                yield self._delta(type="signature_delta", signature=self.id)
            case CallStart():
                self._content[-1]["input"] = arguments_object(text)
        yield {"type": "content_block_stop", "index": len(self._content) - 1}

    def finish(self, finish: Finish, usage: Usage) -> Iterator[MessageEvent]:
        match finish:
            case Finish("tool_calls"):
                self._stopping["stop_reason"] = "tool_use"
            case Finish("length"):
                self._stopping["stop_reason"] = "max_tokens"
            case Finish(_, str(sequence)):
                self._stopping = {"stop_reason": "stop_sequence", "stop_sequence": sequence}
            case _:
                self._stopping["stop_reason"] = "end_turn"
        yield {"type": "message_delta", "delta": self._stopping, "usage": _message_usage(usage)}
        yield {"type": "message_stop"}

    def result(self) -> AnthropicMessage:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "weights_version": self.weights_version,
            "content": self._content,
            "usage": _message_usage(self.tally.usage()),
            **self._stopping,
        }

    def _delta(self, **delta: str) -> MessageEvent:
        return {"type": "content_block_delta", "index": len(self._content) - 1, "delta": delta}
