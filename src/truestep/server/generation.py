"""Running one call and writing its reply: whole, streamed, or resumed where another replica stopped.

A streamed token passes through this file, the reply parser and its dialect's file, and no other.
"""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Generic, TypeVar

from pydantic import Field
from pydantic_core import from_json, to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from typing_extensions import TypedDict

from truestep.core.output import Call
from truestep.engine.chat import CallIds, Finish, Usage
from truestep.engine.prompting import PreparedChat
from truestep.errors import InvalidRequestError
from truestep.request import Completion, Delta, Request
from truestep.server.bodies import FAIL_FAST, Body, Ids, option
from truestep.server.context import RequestContext
from truestep.server.errors import Failure, dialect_of, error_event, explain
from truestep.server.middleware import Visit
from truestep.server.replies import PIECE_BYTES
from truestep.text.events import Arguments, CallStart, Event, Text, Thinking

Whole = TypeVar("Whole")
Chunk = TypeVar("Chunk")


class Progress(TypedDict):
    """What another replica needs to go on from a chunk."""

    token_ids: list[int]
    characters: int
    cached_tokens: int


class Delivered(Body):
    """What the client has of one choice: the sum of its chunks' `progress`."""

    index: int
    output_ids: Ids = Field(default_factory=list)
    characters: int = Field(default=0, ge=0)
    cached_tokens: int = Field(default=0, ge=0)
    finished: bool = False


class TurnState(Body):
    """What a `TurnGeneration` cannot work out again from the tokens."""

    id: str = Field(pattern="^[0-9a-f]{32}$")
    created: int = Field(ge=0, lt=2**33)
    chunks: int = Field(ge=0, lt=2**63)
    thinking_tokens: int = Field(ge=0, lt=2**63)


class Resume(Body):
    seed: int | None = Field(default=None, ge=0, lt=2**63)  # for a request that has none of its own
    fingerprint: str | None = None
    choices: Annotated[list[Delivered], FAIL_FAST] = Field(default_factory=list)
    state: TurnState | None = None

    def require(self, ours: str | None) -> None:
        """Another build or other weights would go on with other tokens."""
        if (self.choices or self.fingerprint) and (ours is None or ours != self.fingerprint):
            here = "this back end has none" if ours is None else f"this server's is {ours}"
            raise HTTPException(409, f"a stream resumes only under its own system_fingerprint, and {here}")

    def seeded(self, requests: Sequence[Request]) -> Sequence[Request]:
        """Each prompt gets a seed of its own, or equal prompts would get equal replies."""
        if self.seed is None or requests[0].sampling.seed is not None:
            return requests
        return [
            replace(request, sampling=replace(request.sampling, seed=seed))
            for seed, request in enumerate(requests, self.seed)
        ]

    def remainder(self, requests: Sequence[Request]) -> Sequence[Request]:
        """The requests, with only their unfinished choices."""
        if not self.choices:
            return requests
        sampling = requests[0].sampling
        if sampling.seed is None and sampling.temperature:
            raise InvalidRequestError("resume needs the seed that the stream began with", "seed")
        known = {choice.index: choice for choice in self.choices}
        count, n = len(self.choices), sampling.n
        if sorted(known) != list(range(count)) or count > len(requests) * n:
            message = "resume.choices must list each choice that has opened once, from index 0 on"
            raise InvalidRequestError(message, "resume.choices")

        def unfinished(first: int) -> dict[int, list[int]]:
            own = (known.get(index) or Delivered(index=index) for index in range(first, first + n))
            return {choice.index - first: choice.output_ids for choice in own if not choice.finished}

        return [replace(request, resumed=unfinished(at * n)) for at, request in enumerate(requests)]


class StreamFields(Body):
    stream: bool = option(False, "Send the reply as it is made.")
    resume: Resume | None = option(None, "Go on with a stream that another replica began, for a gateway.")


class Tally:
    """A stream's running counts, which start from what another replica has delivered."""

    def __init__(self, requests: Sequence[Request], delivered: Sequence[Delivered]) -> None:
        self._n = requests[0].sampling.n
        self._prompt_tokens = sum(len(request.prompt_ids) for request in requests)
        self._completion_tokens = sum(len(choice.output_ids) for choice in delivered)
        self._cached_tokens = 0
        self._prompt_hits: dict[int, int] = {}
        # By choice.
        self._hits: dict[int, int] = {}
        self._received: dict[int, int] = {}  # characters that the client had before this stream
        self._produced: dict[int, int] = {}  # characters from the engine, which starts over
        for choice in delivered:
            self._open(choice.index, choice.cached_tokens, choice.characters)

    @property
    def opened(self) -> int:
        return len(self._hits)

    def add(self, index: int, delta: Delta) -> int:
        """Count a delta of this choice, and return how many of its characters the client has already."""
        if index not in self._hits:
            self._open(index, delta.cached_tokens, 0)
        self._completion_tokens += len(delta.token_ids)
        repeated = max(0, self._received[index] - self._produced[index])
        self._produced[index] += len(delta.text)
        return repeated

    def progress(self, index: int, delta: Delta) -> Progress:
        characters = max(self._received[index], self._produced[index])
        return {"token_ids": delta.token_ids, "characters": characters, "cached_tokens": self._hits[index]}

    def usage(self) -> Usage:
        return Usage(self._prompt_tokens, self._completion_tokens, self._cached_tokens)

    def _open(self, index: int, hits: int, characters: int) -> None:
        self._hits[index], self._received[index], self._produced[index] = hits, characters, 0
        # A prompt counts once, so its hits are those of the choice that computed the most of it.
        prompt = index // self._n
        counted = self._prompt_hits.get(prompt, 0)
        self._prompt_hits[prompt] = min(hits, self._prompt_hits.get(prompt, hits))
        self._cached_tokens += self._prompt_hits[prompt] - counted


async def in_opening_order(deltas: AsyncIterable[Delta], n: int, opened: int = 0) -> AsyncIterator[Delta]:
    """Hold a choice back until all before it have opened: the OpenAI client appends them as they come."""
    held: defaultdict[int, list[Delta]] = defaultdict(list)
    async for delta in deltas:
        index = delta.prompt_index * n + delta.index
        if index < opened:
            yield delta
            continue
        held[index].append(delta)
        while opened in held:
            for ready in held.pop(opened):
                yield ready
            opened += 1


def as_deltas(completions: Sequence[Completion]) -> Iterator[Delta]:
    """Each finished choice as one delta, so that a dialect spells streamed and whole choices alike."""
    for prompt_index, completion in enumerate(completions):
        for index, choice in enumerate(completion.choices):
            yield Delta(
                prompt_index=prompt_index,
                index=index,
                text=choice.text,
                token_ids=choice.token_ids,
                scores=choice.scores,
                prompt_scores=completion.prompt_scores,
                finish_reason=choice.finish_reason,
                stop_reason=choice.stop_reason,
                cached_tokens=completion.cached_tokens,
                weights_version=completion.weights_version,
                routed_experts=choice.routed_experts,
            )


def _within(context_length: int, request: Request) -> Request:
    """Clients ask for as many tokens as any model might give. The reply ends where the context does."""
    room = context_length - len(request.prompt_ids)
    if 0 < room < (request.sampling.max_tokens or 0):
        return replace(request, sampling=replace(request.sampling, max_tokens=room))
    return request


class Stream(Response, Generic[Chunk]):
    """Sends bytes as they are made. `Chunk` tells the OpenAPI document what they spell."""

    def __init__(self, writes: AsyncIterator[bytes], media_type: str) -> None:
        self.media_type = media_type
        self.init_headers({"Cache-Control": "no-store"})
        self._writes = writes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        # In a task of its own, or each token would wake every frame from the router down.
        await asyncio.create_task(self._send_writes(scope["visit"]))
        await send({"type": "http.response.body", "body": b""})

    async def _send_writes(self, visit: Visit) -> None:
        pause_at = PIECE_BYTES
        async for data in self._writes:
            await visit.send({"type": "http.response.body", "body": data, "more_body": True})
            visit.bytes_sent += len(data)
            if visit.bytes_sent >= pause_at:  # `send` suspends only for a client that reads slowly
                pause_at = visit.bytes_sent + PIECE_BYTES
                await asyncio.sleep(0)


class Generation(ABC, Generic[Whole, Chunk]):
    """One call. A dialect spells its deltas, or for a chat the events that they hold."""

    stream_end = b""

    def __init__(
        self,
        context: RequestContext,
        options: StreamFields,
        requests: Sequence[Request],
        chat: PreparedChat | None = None,
    ) -> None:
        if options.resume is not None and not options.stream:
            raise InvalidRequestError("resume needs stream: true", "resume")
        self.context = context
        self.streams = options.stream
        self.stream_type = dialect_of(context.path).stream_type
        self.reports_progress = options.resume is not None
        self.resume = options.resume or Resume()
        self.requests = self.resume.seeded([_within(context.engine.max_model_len, x) for x in requests])
        self.n = requests[0].sampling.n
        context.engine.check_choices(len(requests) * self.n)
        self.model = requests[0].adapter or context.model_name
        self.id, self.created = uuid.uuid4().hex, int(time.time())
        self.fingerprint: str | None = None
        self.weights_version = ""  # known from the first token on
        self.tally = Tally(self.requests, self.resume.choices)
        self._parsers = [chat.parser() for _ in range(self.n)] if chat else []

    @abstractmethod
    async def whole(self, call: Call) -> Whole: ...

    @abstractmethod
    def write(self, delta: Delta, opening: bool) -> Iterator[bytes]:
        """The stream's bytes for a delta. `opening` marks the first of its choice."""

    def write_last(self, usage: Usage) -> Iterator[bytes]:
        """What follows the last delta."""
        return iter(())

    def write_error(self, failure: Failure) -> bytes:
        return error_event(failure, self.context.path)

    @abstractmethod
    def replay(self, delta: Delta) -> None:
        """Take note of text that another replica has delivered."""

    def streamed(self, deltas: AsyncIterable[Delta]) -> AsyncIterator[Delta]:
        if len(self.requests) * self.n == 1:  # its tokens are spared a generator
            return aiter(deltas)
        return in_opening_order(deltas, self.n, self.tally.opened)

    def events(self, delta: Delta) -> list[Event | Finish]:
        """What a delta holds. A choice's last event is a `Finish`."""
        events: list[Event | Finish] = []
        called = False
        if self._parsers:
            parser = self._parsers[delta.index]
            events += parser.push(delta.text, last=delta.finish_reason is not None)
            called = delta.finish_reason == "stop" and parser.made_calls
        elif delta.text:
            events.append(Text(delta.text))
        if delta.finish_reason:
            events.append(Finish("tool_calls" if called else delta.finish_reason, delta.stop_reason))
        return events

    async def reply(self) -> Whole | Stream[Chunk]:
        self.stamp(None)
        call = await self.context.start(self.resume.remainder(self.requests))
        self.context.usage = self.tally.usage
        return Stream(self._writes(call), self.stream_type) if self.streams else await self.whole(call)

    def stamp(self, weights_version: str | None) -> None:
        """Name the weights that answer. They may be replaced between a call's arrival and its first step."""
        self.fingerprint = self.context.engine.fingerprint(self.requests[0].adapter, weights_version)
        self.resume.require(self.fingerprint)
        self.weights_version = weights_version or ""

    async def _writes(self, deltas: AsyncIterable[Delta]) -> AsyncIterator[bytes]:
        try:
            async for delta in self.streamed(deltas):
                if not self.weights_version:
                    self.stamp(delta.weights_version)
                index = delta.prompt_index * self.n + delta.index
                opening = index == self.tally.opened
                if repeated := self.tally.add(index, delta):
                    self.replay(replace(delta, text=delta.text[:repeated], finish_reason=None))
                    delta = replace(delta, text=delta.text[repeated:])
                for data in self.write(delta, opening):
                    yield data
            for data in self.write_last(self.tally.usage()):
                yield data
        except Exception as error:
            failure = explain(error)
            self.context.visit.notes["error"] = failure.code
            yield self.write_error(failure)
        yield self.stream_end


Block = Text | Thinking | CallStart  # a block's first event stands for it


class TurnGeneration(Generation[Whole, Chunk]):
    """One choice, as a run of blocks: thinking, text and calls. A dialect spells each block's life.

    A whole reply is made by the same steps, and so is the delivered part of a resumed one; their chunks are
    dropped. With `resume`, each write goes in an envelope, so that a gateway need not read the dialect.
    """

    def __init__(
        self, context: RequestContext, options: StreamFields, request: Request, chat: PreparedChat | None
    ) -> None:
        if request.sampling.n != 1:
            raise InvalidRequestError("n must be 1: this route's reply holds one choice", "n")
        super().__init__(context, options, [request], chat)
        self.call_ids = CallIds(self.requests[0])
        self.chunks_sent = self.thinking_tokens = 0
        if state := self.resume.state:
            self.id, self.created = state.id, state.created
            self.chunks_sent, self.thinking_tokens = state.chunks, state.thinking_tokens
        if any(choice.finished for choice in self.resume.choices):
            raise InvalidRequestError("the stream has ended, so nothing is left to resume", "resume.choices")
        if self.reports_progress:
            self.stream_type = "text/event-stream"
        self.output_ids = [token for choice in self.resume.choices for token in choice.output_ids]
        self._started = False
        self._block: Block | None = None
        self._pieces: list[str] = []

    def start(self) -> Iterator[Chunk]:
        return iter(())

    def open(self, block: Block) -> Iterator[Chunk]:
        return iter(())

    @abstractmethod
    def extend(self, block: Block, text: str) -> Iterator[Chunk]: ...

    @abstractmethod
    def close(self, block: Block, text: str, complete: bool) -> Iterator[Chunk]:
        """`text` is all of the block's. It is not `complete` if the reply ran out of tokens within it."""

    @abstractmethod
    def finish(self, finish: Finish, usage: Usage) -> Iterator[Chunk]: ...

    @abstractmethod
    def result(self) -> Whole:
        """The whole reply, after `finish`."""

    def frame(self, chunk: Any) -> bytes:
        return b"event: %s\ndata: %s\n\n" % (chunk["type"].encode(), to_json(chunk))

    def for_gateway(self) -> Mapping[str, Any]:
        """More fields for the last envelope."""
        return {}

    async def whole(self, call: Call) -> Whole:
        async for delta in call:
            self.weights_version = delta.weights_version
            self.tally.add(0, delta)
            self.output_ids += delta.token_ids
            self.replay(delta)
        return self.result()

    def replay(self, delta: Delta) -> None:
        for _ in self._chunks(delta, opening=False, is_new=not self.streams):
            pass

    def write(self, delta: Delta, opening: bool) -> Iterator[bytes]:
        self.output_ids += delta.token_ids
        data = b""
        for chunk in self._chunks(delta, opening, is_new=True):
            data += self.frame(chunk)
            self.chunks_sent += 1
        if self.reports_progress:
            yield b"data: %s\n\n" % to_json(self._envelope(data, delta))
        elif data:
            yield data

    def write_error(self, failure: Failure) -> bytes:
        data = super().write_error(failure)
        return b"data: %s\n\n" % to_json({**failure.body(), "send": data}) if self.reports_progress else data

    def _envelope(self, data: bytes, delta: Delta) -> dict[str, Any]:
        ends = delta.finish_reason is not None
        counts = {"chunks": self.chunks_sent, "thinking_tokens": self.thinking_tokens}
        return {
            "send": data,
            "fingerprint": self.fingerprint,
            "choices": [{"index": 0, **self.tally.progress(0, delta), "finished": ends}],
            "state": {"id": self.id, "created": self.created, **counts},
            "end": ends,
            **(self.for_gateway() if ends else {}),
        }

    def _chunks(self, delta: Delta, opening: bool, is_new: bool) -> Iterator[Chunk]:
        if not self._started:
            self._started = True
            for chunk in self.start():
                if opening:  # else another replica has sent it
                    yield chunk
        for event in self.events(delta):
            goes_on = isinstance(event, Text | Thinking) and type(event) is type(self._block)
            if not goes_on and not isinstance(event, Arguments):
                yield from self._switch_to(event)
            if isinstance(event, Text | Thinking | Arguments):
                assert self._block
                self._pieces.append(event.text)
                yield from self.extend(self._block, event.text)
            if is_new and isinstance(event, Thinking):
                self.thinking_tokens = len(self.output_ids)

    def _switch_to(self, event: Block | Finish) -> Iterator[Chunk]:
        if self._block:
            cut_short = isinstance(event, Finish) and event.reason == "length"
            yield from self.close(self._block, "".join(self._pieces), not cut_short)
        if isinstance(event, Finish):
            yield from self.finish(event, self.tally.usage())
        else:
            self._block, self._pieces = event, []
            yield from self.open(event)


def arguments_object(text: str) -> dict[str, Any]:
    """For dialects whose calls hold an object. A call that was cut short gives as much as it has."""
    try:
        value = from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
