"""What a route works with: the engine, the settings, and the calls that end with its request."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Annotated, Any

import fastapi

from truestep.engine.call import Call
from truestep.engine.core import EngineCore
from truestep.errors import UnknownModelError
from truestep.images import Prompt
from truestep.prompts.chat import image_references
from truestep.prompts.grammar import Grammar
from truestep.request import Request
from truestep.server.settings import ServerSettings
from truestep.server.threads import PromptThreads


class RequestContext:
    def __init__(self, engine: EngineCore, settings: ServerSettings, threads: PromptThreads) -> None:
        self.engine = engine
        self.tokenizer = engine.tokenizer
        self.settings = settings
        self.model_name = settings.served_model_name or engine.config.model
        self._threads = threads
        self._calls: list[Call] = []

    def adapter(self, model: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the served model."""
        if model is None or model == self.model_name:
            return None
        if model not in self.engine.adapter_names:
            raise UnknownModelError(f"the model {model[:200]!r} is not served here: see /v1/models", "model")
        return model

    async def plain_prompts(
        self, prompts: Sequence[str | list[int]], images: Sequence[Sequence[str]] = (), **options: Any
    ) -> list[Prompt]:
        """`Prompter.plain` for each text or id list. `images`, if given, has a list for each."""

        def make_all() -> list[Prompt]:
            pairs = zip(prompts, images or [()] * len(prompts), strict=True)
            return [self.engine.prompter.plain(prompt, own, **options) for prompt, own in pairs]

        references = [image for own in images for image in own]
        if references or any(isinstance(prompt, str) for prompt in prompts):
            return await self._threads.run(make_all, references)
        return make_all()

    async def chat_prompt(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Prompt:
        """`Prompter.chat`."""
        has_parts = not all(isinstance(message["content"], str) for message in messages)
        references = await asyncio.to_thread(image_references, messages) if has_parts else []
        return await self._threads.run(lambda: self.engine.prompter.chat(messages, **options), references)

    async def compiling(self, compile_all: Callable[[], Grammar]) -> Grammar:
        return await self._threads.compile(compile_all)

    def submit(self, requests: Sequence[Request]) -> Call:
        """Start a call that is aborted when this HTTP request ends, however it ends."""
        self._calls.append(call := self.engine.submit(requests))
        return call

    def close(self) -> None:
        for call in self._calls:
            call.abort()


async def _open_context(request: fastapi.Request) -> AsyncIterator[RequestContext]:
    state = request.app.state
    context = RequestContext(state.engine, state.settings, state.threads)
    try:
        yield context
    finally:
        context.close()


Context = Annotated[RequestContext, fastapi.Depends(_open_context)]
