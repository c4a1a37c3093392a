"""What a route works with: the engine, the settings, and the calls that end with its request."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Annotated

import fastapi

from truestep.engine.call import Call
from truestep.engine.core import EngineCore
from truestep.errors import UnknownModelError
from truestep.request import Request
from truestep.server.settings import ServerSettings


class RequestContext:
    def __init__(self, engine: EngineCore, settings: ServerSettings) -> None:
        self.engine = engine
        self.tokenizer = engine.tokenizer
        self.settings = settings
        self.model_name = settings.served_model_name or engine.config.model
        self._calls: list[Call] = []

    def adapter(self, model: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the served model."""
        if model is None or model == self.model_name:
            return None
        if model not in self.engine.adapter_names:
            raise UnknownModelError(f"the model {model[:200]!r} is not served here: see /v1/models", "model")
        return model

    async def encode(
        self, prompts: Sequence[str | list[int]], *, add_special_tokens: bool = True, any_length: bool = False
    ) -> list[list[int]]:
        """The ids of each prompt. Text too long for the context is refused early, unless `any_length`."""
        limit = None if any_length else self.engine.max_model_len

        def encode_all() -> list[list[int]]:
            return [
                self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens, max_tokens=limit)
                if isinstance(prompt, str)
                else prompt
                for prompt in prompts
            ]

        has_text = any(isinstance(prompt, str) for prompt in prompts)
        return await asyncio.to_thread(encode_all) if has_text else encode_all()

    def submit(self, requests: Sequence[Request]) -> Call:
        """Start a call that is aborted when this HTTP request ends, however it ends."""
        self._calls.append(call := self.engine.submit(requests))
        return call

    def close(self) -> None:
        for call in self._calls:
            call.abort()


async def _open_context(request: fastapi.Request) -> AsyncIterator[RequestContext]:
    context = RequestContext(request.app.state.engine, request.app.state.settings)
    try:
        yield context
    finally:
        context.close()


Context = Annotated[RequestContext, fastapi.Depends(_open_context)]
