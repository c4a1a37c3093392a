"""`truestep.Client`: the gateway's routing and failover, with no gateway."""

import asyncio
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, overload

from pydantic_core import PydanticSerializationError, from_json, to_json

from truestep.addresses import base_url
from truestep.background import Background
from truestep.errors import (
    ConfigError,
    EngineStoppedError,
    InvalidRequestError,
)
from truestep.fleet.cards import Json
from truestep.fleet.exchange import Chunks, Exchange
from truestep.fleet.failover import Fleet, open_fleet
from truestep.fleet.job import Job
from truestep.fleet.plan import Aliases, Plan, check_key, check_retries, check_seconds, checked_aliases

Prompt = str | Sequence[int]
Prompts = Prompt | Sequence[Prompt]
Messages = Sequence[Mapping[str, Any]]

# A client may sit idle for hours beside servers that are not its own.
SLEEP_AFTER_SECONDS = 30.0


class Client:
    """Calls the best of several servers, and moves on when one slows or fails.

    Any number of threads and tasks may share it. A call's `fields` are those of its route, `model` among
    them, and it returns the route's JSON.
    """

    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        api_key: str | Mapping[str, str] | None = None,
        aliases: Aliases | None = None,
        retries: int = 3,
        timeout: float = 600.0,
        probe_timeout: float = 3.0,
        status_file: str | os.PathLike[str] | None = None,
    ) -> None:
        check_retries("retries", retries)
        check_seconds("timeout", timeout)
        check_seconds("probe_timeout", probe_timeout)
        self._plan = Plan(
            keys=_keys([urls] if isinstance(urls, str) else urls, api_key),
            aliases=checked_aliases(aliases or {}),
            retries=retries,
            probe_timeout=probe_timeout,
            reply_timeout=timeout,
            sleep_after=SLEEP_AFTER_SECONDS,
            try_every_backend=True,
        )
        self._status_file = None if status_file is None else Path(status_file).absolute()
        if self._status_file and self._status_file.is_dir():
            raise ConfigError(f"status_file must be a file, and {self._status_file} is a folder")
        self._running: Background[Fleet] | None = None
        self._starting = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        """End the connections and the probes. Unfinished calls fail."""
        with self._starting:
            self._closed = True
        if self._running:
            self._running.close()

    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = ..., **fields: Any) -> Json: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **fields: Any) -> Chunks: ...
    def chat(self, messages: Messages, **fields: Any) -> Json | Chunks:
        """`/v1/chat/completions`."""
        return self._exchange("/v1/chat/completions", messages=messages, **fields).result()

    @overload
    async def achat(self, messages: Messages, *, stream: Literal[False] = ..., **fields: Any) -> Json: ...
    @overload
    async def achat(self, messages: Messages, *, stream: Literal[True], **fields: Any) -> Chunks: ...
    async def achat(self, messages: Messages, **fields: Any) -> Json | Chunks:
        return await self._exchange("/v1/chat/completions", messages=messages, **fields).aresult()

    @overload
    def complete(self, prompt: Prompts, *, stream: Literal[False] = ..., **fields: Any) -> Json: ...
    @overload
    def complete(self, prompt: Prompts, *, stream: Literal[True], **fields: Any) -> Chunks: ...
    def complete(self, prompt: Prompts, **fields: Any) -> Json | Chunks:
        """`/v1/completions`."""
        return self._exchange("/v1/completions", prompt=prompt, **fields).result()

    @overload
    async def acomplete(self, prompt: Prompts, *, stream: Literal[False] = ..., **fields: Any) -> Json: ...
    @overload
    async def acomplete(self, prompt: Prompts, *, stream: Literal[True], **fields: Any) -> Chunks: ...
    async def acomplete(self, prompt: Prompts, **fields: Any) -> Json | Chunks:
        return await self._exchange("/v1/completions", prompt=prompt, **fields).aresult()

    def embed(self, input: Prompts, **fields: Any) -> Json:
        """`/v1/embeddings`."""
        return _whole(self._exchange("/v1/embeddings", input=input, **fields).result())

    async def aembed(self, input: Prompts, **fields: Any) -> Json:
        return _whole(await self._exchange("/v1/embeddings", input=input, **fields).aresult())

    def score(self, prompt: Prompt | None = None, responses: Sequence[Prompt] = (), **fields: Any) -> Json:
        """`/v1/logprobs`: the scores of each response, after the prompt or after `messages`."""
        return _whole(self._exchange("/v1/logprobs", prompt=prompt, responses=responses, **fields).result())

    async def ascore(
        self, prompt: Prompt | None = None, responses: Sequence[Prompt] = (), **fields: Any
    ) -> Json:
        exchange = self._exchange("/v1/logprobs", prompt=prompt, responses=responses, **fields)
        return _whole(await exchange.aresult())

    def _exchange(self, path: str, /, **fields: Any) -> Exchange:
        try:
            # A copy in plain types: a retry must not see the caller's later changes.
            body = from_json(to_json({k: v for k, v in fields.items() if v is not None}, fallback=_plain))
        except (PydanticSerializationError, ValueError) as error:
            raise InvalidRequestError(f"the request cannot be written as JSON: {error}") from None
        return Exchange(self._background(), Job(path, body), self._status_file, owner=self)

    def _background(self) -> Background[Fleet]:
        """Started by the first call, and again in a forked process, such as a data loader's worker."""
        with self._starting:
            if self._closed:
                raise EngineStoppedError("the client is closed")
            if self._running is None or self._running.pid != os.getpid():
                self._running = Background("client", open_fleet(self._plan))
                weakref.finalize(self, self._running.close, False).atexit = False
            return self._running


def _keys(urls: Sequence[str], given: str | Mapping[str, str] | None) -> dict[str, str | None]:
    listed = [base_url(url, "Client") for url in urls]
    if not listed:
        raise ConfigError("Client needs the URL of at least one server")
    if not isinstance(given, Mapping):
        key = os.environ.get("TRUESTEP_API_KEY") or None if given is None else given
        check_key("api_key", key)
        return dict.fromkeys(listed, key)
    keys = {base_url(url, "api_key"): key for url, key in given.items()}
    for url, key in keys.items():
        check_key(f"the api_key of {url}", key)
        if url not in listed:
            raise ConfigError(f"api_key has a key for {url}, which is not one of the servers")
    return {url: keys.get(url) for url in listed}


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # arrays and tensors
        return value.tolist()
    raise ValueError(f"it holds a {type(value).__name__}")


def _whole(result: Json | Chunks) -> Json:
    if isinstance(result, Chunks):
        result.close()
        raise InvalidRequestError("this call does not stream", "stream")
    return result
