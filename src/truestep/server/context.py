"""What a route works with: the engine, the settings, and the calls that end with its request."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, TypeVar

import fastapi

from truestep.core.output import Call
from truestep.engine.served import ServedModel
from truestep.errors import InvalidRequestError, UnknownModelError
from truestep.images import Prompt
from truestep.request import Completion, Request
from truestep.server.bodies import LARGE_BODY
from truestep.server.settings import ServerSettings
from truestep.server.threads import PromptThreads
from truestep.text.chat import image_references
from truestep.text.grammar import Grammar

T = TypeVar("T")

# Checking this many ids takes a few milliseconds.
_MANY_IDS = 50_000


class RequestContext:
    def __init__(
        self, engine: ServedModel, settings: ServerSettings, threads: PromptThreads, body_bytes: int
    ) -> None:
        self.engine = engine
        self.tokenizer = engine.tokenizer
        self.settings = settings
        self.model_name = settings.served_model_name or engine.config.model
        self._threads = threads
        self._large = body_bytes > LARGE_BODY
        self._body_bytes = body_bytes
        self._calls: list[Call] = []
        self._closed = False

    def adapter(self, model: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the served model."""
        if model is None or model == self.model_name:
            return None
        if model not in self.engine.adapter_names:
            raise UnknownModelError(f"the model {model[:200]!r} is not served here: see /v1/models", "model")
        return model

    async def over_body(self, work: Callable[[], T]) -> T:
        """Do work that grows with the body: at once if that is small, else on a thread."""
        return await asyncio.to_thread(work) if self._large else work()

    async def plain_prompts(
        self, prompts: Sequence[str | list[int]], images: Sequence[Sequence[str]] = (), **options: Any
    ) -> list[Prompt]:
        """`Prompter.plain` for each text or id list. `images`, if given, has a list for each."""

        def make_all() -> list[Prompt]:
            made, limit = [], self.engine.max_model_len
            for index, (prompt, own) in enumerate(zip(prompts, images or [()] * len(prompts), strict=True)):
                made.append(self.engine.prompter.plain(prompt, own, **options))
                # The engine would refuse it too, but only after all the others had been tokenised.
                if len(prompts) > 1 and len(made[-1].ids) > limit and not options.get("any_length"):
                    found = f"prompt {index} has {len(made[-1].ids)} tokens"
                    raise InvalidRequestError(f"{found}, but the maximum context length is {limit}", "prompt")
            return made

        references = [image for own in images for image in own]
        if references or any(isinstance(prompt, str) for prompt in prompts):
            return await self._threads.run(make_all, references, self._body_bytes)
        return make_all()

    async def chat_prompt(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Prompt:
        """`Prompter.chat`."""
        references = await self.over_body(lambda: image_references(messages))
        make = partial(self.engine.prompter.chat, messages, **options)
        return await self._threads.run(make, references, self._body_bytes)

    async def compiling(self, compile_all: Callable[[], Grammar]) -> Grammar:
        return await self._threads.compile(compile_all)

    async def start(self, requests: Sequence[Request]) -> Call:
        """Start a call that is aborted when this HTTP request ends, however it ends."""
        if self._large or sum(len(request.prompt_ids) for request in requests) > _MANY_IDS:
            return await asyncio.to_thread(self._submit, requests)
        return self._submit(requests)

    async def complete(self, requests: Sequence[Request]) -> list[Completion]:
        return await (await self.start(requests)).completions()

    def _submit(self, requests: Sequence[Request]) -> Call:
        self._calls.append(call := self.engine.submit(requests))
        if self._closed:  # the client left while a thread checked its requests
            call.abort()
        return call

    def close(self) -> None:
        self._closed = True
        for call in self._calls:
            call.abort()


async def _open_context(request: fastapi.Request) -> AsyncIterator[RequestContext]:
    state = request.app.state
    context = RequestContext(state.engine, state.settings, state.threads, len(await request.body()))
    try:
        yield context
    finally:
        context.close()


Context = Annotated[RequestContext, fastapi.Depends(_open_context)]
