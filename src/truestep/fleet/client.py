"""`truestep.Client`: the gateway's routing and failover, with no gateway."""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

from pydantic_core import PydanticSerializationError, from_json, to_json

from truestep.declarations import check_setting
from truestep.errors import (
    ConfigError,
    EngineStoppedError,
    FleetUnavailableError,
    InvalidRequestError,
    NumericalError,
    TruestepError,
)
from truestep.fleet.control import Control, Upload
from truestep.fleet.failover import Answer, BrokenStreamError, Fleet, open_fleet
from truestep.fleet.requests import RoutedRequest
from truestep.fleet.settings import Aliases, FleetConfig, checked_aliases
from truestep.net.addresses import base_url, check_key
from truestep.net.background import Background
from truestep.net.replies import HttpReply, Json

if TYPE_CHECKING:
    from truestep.named_tensors import NamedTensors

T = TypeVar("T")
Prompt = str | Sequence[int]
Prompts = Prompt | Sequence[Prompt]
Messages = Sequence[Mapping[str, Any]]

# A client may sit idle for hours beside servers that are not its own.
SLEEP_AFTER_SECONDS = 30.0

Part = HttpReply | list[Json] | None


class Client:
    """Calls the best of several servers, and moves on when one slows or fails.

    Any number of threads and tasks may share it. A call's `fields` are those of its route, `model` among
    them, and it returns the route's JSON. With `stream=True` it returns the chunks, and closing or dropping
    those stops the server's work.

    `timeout` is how long a server may be silent on an attempt while it answers probes. Whatever `retries`
    is, every server is tried once. When all have failed, `status_file` is replaced atomically with
    `"is_running": false` among its other keys. The client never sets that key back.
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
        self._config = FleetConfig(
            keys=_keys([urls] if isinstance(urls, str) else urls, api_key),
            aliases=checked_aliases(aliases or {}),
            retries=check_setting.integer("retries", retries, 0),
            probe_timeout=check_setting.number("probe_timeout", probe_timeout, gt=0),
            reply_timeout=check_setting.number("timeout", timeout, gt=0),
            sleep_after=SLEEP_AFTER_SECONDS,
            try_every_replica=True,
        )
        self._control = Control(self._config.keys, timeout, probe_timeout)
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
        """`/v1/chat/completions`. Like `Engine.chat`, it takes `tools`, `thinking` and `response_format`."""
        return self._chat_call(messages, **fields).result()

    @overload
    async def achat(self, messages: Messages, *, stream: Literal[False] = ..., **fields: Any) -> Json: ...
    @overload
    async def achat(self, messages: Messages, *, stream: Literal[True], **fields: Any) -> Chunks: ...
    async def achat(self, messages: Messages, **fields: Any) -> Json | Chunks:
        return await self._chat_call(messages, **fields).aresult()

    @overload
    def complete(self, prompt: Prompts, *, stream: Literal[False] = ..., **fields: Any) -> Json: ...
    @overload
    def complete(self, prompt: Prompts, *, stream: Literal[True], **fields: Any) -> Chunks: ...
    def complete(self, prompt: Prompts, **fields: Any) -> Json | Chunks:
        """`/v1/completions`."""
        return self._call("/v1/completions", prompt=prompt, **fields).result()

    @overload
    async def acomplete(self, prompt: Prompts, *, stream: Literal[False] = ..., **fields: Any) -> Json: ...
    @overload
    async def acomplete(self, prompt: Prompts, *, stream: Literal[True], **fields: Any) -> Chunks: ...
    async def acomplete(self, prompt: Prompts, **fields: Any) -> Json | Chunks:
        return await self._call("/v1/completions", prompt=prompt, **fields).aresult()

    def embed(self, input: Prompts, **fields: Any) -> Json:
        """`/v1/embeddings`."""
        return _whole(self._call("/v1/embeddings", input=input, **fields).result())

    async def aembed(self, input: Prompts, **fields: Any) -> Json:
        return _whole(await self._call("/v1/embeddings", input=input, **fields).aresult())

    def score(self, prompt: Prompt | None = None, responses: Sequence[Prompt] = (), **fields: Any) -> Json:
        """`/v1/logprobs`: the scores of each response, after the prompt or after `messages`."""
        return _whole(self._call("/v1/logprobs", prompt=prompt, responses=responses, **fields).result())

    async def ascore(
        self, prompt: Prompt | None = None, responses: Sequence[Prompt] = (), **fields: Any
    ) -> Json:
        call = self._call("/v1/logprobs", prompt=prompt, responses=responses, **fields)
        return _whole(await call.aresult())

    def score_views(self, question: str, image_paths: Mapping[str, Any], response_ids: Sequence[int]) -> Json:
        """`/score`: the scores of a response, after named views of a scene and a question."""
        return _whole(self._views_call(question, image_paths, response_ids).result())

    async def ascore_views(
        self, question: str, image_paths: Mapping[str, Any], response_ids: Sequence[int]
    ) -> Json:
        return _whole(await self._views_call(question, image_paths, response_ids).aresult())

    # The calls below go to every server, and raise unless all take them.

    def health(self) -> dict[str, Json]:
        """Each server's `/health`, by its URL. One that does not answer has `ok: False` and a `problem`."""
        return self._wait(self._control.health)

    def update_weights(
        self,
        weights: str | os.PathLike[str] | NamedTensors,
        version: str | None = None,
        *,
        model: str | None = None,
    ) -> str:
        """From named tensors, or a folder below the servers' `--update-root`. Returns the new version."""
        if isinstance(weights, str | os.PathLike):
            body = {"model_path": os.fspath(weights), "weight_version": version, "model": model}
            return str(self._post("/update_weights_from_disk", body)["weights_version"])
        from truestep.named_tensors import as_arrays, stream_of  # brings in numpy

        query = {"weight_version": version, "model": model}
        reply = self._post("/update_weights_from_stream", None, list(stream_of(as_arrays(weights))), **query)
        return str(reply["weights_version"])

    def load_adapter(
        self, name: str, path: str | os.PathLike[str], *, replace: bool = False, model: str | None = None
    ) -> None:
        """From a folder below the servers' `--update-root`. Calls then give `model=name`."""
        body = {"lora_name": name, "lora_path": os.fspath(path), "load_inplace": replace, "model": model}
        self._post("/v1/load_lora_adapter", body)

    def unload_adapter(self, name: str) -> None:
        self._post("/v1/unload_lora_adapter", {"lora_name": name})

    def pause(self, mode: str = "wait", *, model: str | None = None) -> None:
        """New requests wait until `resume`. Running ones end first, or fail with `abort`."""
        self._post("/pause", mode=mode, clear_cache="false", model=model)

    def resume(self, *, model: str | None = None) -> None:
        self._post("/resume", model=model)

    def sleep(self, level: int = 1, mode: str = "wait", *, model: str | None = None) -> None:
        """The servers give up their caches, and at level 2 their weights, until `wake_up`."""
        self._post("/sleep", level=level, mode=mode, model=model)

    def wake_up(self, tags: Sequence[str] | None = None, *, model: str | None = None) -> None:
        self._post("/wake_up", tags=tags, model=model)

    def _post(self, path: str, body: Json | None = None, chunks: Upload | None = None, **query: Any) -> Json:
        return self._wait(lambda: self._control.post(path, query, body, chunks))

    def _wait(self, work: Callable[[], Awaitable[T]]) -> T:
        future = self._background().submit(lambda _: work())
        try:
            return future.result()
        finally:
            future.cancel()  # after KeyboardInterrupt

    def _views_call(self, question: str, paths: Mapping[str, Any], response_ids: Sequence[int]) -> ClientCall:
        return self._call("/score", question=question, image_paths=paths, response_ids=response_ids)

    def _chat_call(self, messages: Messages, thinking: bool | None = None, **fields: Any) -> ClientCall:
        return self._call("/v1/chat/completions", messages=messages, **{"enable_thinking": thinking} | fields)

    def _call(self, path: str, /, **fields: Any) -> ClientCall:
        try:
            # A copy in plain types: a retry must not see the caller's later changes.
            body = from_json(to_json({k: v for k, v in fields.items() if v is not None}, fallback=_plain))
        except (PydanticSerializationError, ValueError) as error:
            raise InvalidRequestError(f"the request cannot be written as JSON: {error}") from None
        return ClientCall(self._background(), RoutedRequest(path, body), self._status_file, owner=self)

    def _background(self) -> Background[Fleet]:
        """Started by the first call, and again in a forked process, such as a data loader's worker."""
        with self._starting:
            if self._closed:
                raise EngineStoppedError("the client is closed")
            if self._running is None or self._running.pid != os.getpid():
                self._running = Background("client", open_fleet(self._config))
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


class ClientCall:
    """One call, for its caller's thread or loop. It reads on demand, so a slow reader piles up nothing."""

    def __init__(
        self, background: Background[Fleet], request: RoutedRequest, status_file: Path | None, owner: object
    ) -> None:
        self._background = background
        self._request = request
        self._status_file = status_file
        self._owner = owner  # keeps the client alive, since one that is collected closes
        self._answer: Answer | None = None
        self._reading: Future[Part] | None = None
        self._turn = asyncio.Lock()

    def result(self) -> Json | Chunks:
        return self._opened(self.read())

    async def aresult(self) -> Json | Chunks:
        return self._opened(await self.aread())

    def read(self) -> Part:
        self._reading = self._background.submit(self._next)
        try:
            return self._reading.result()
        except BaseException:  # KeyboardInterrupt too
            self.close()
            raise

    async def aread(self) -> Part:
        self._reading = self._background.submit(self._next)
        try:
            return await asyncio.wrap_future(self._reading)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop the server's work."""
        if self._reading:
            self._reading.cancel()
        with suppress(EngineStoppedError):
            self._background.submit(self._end)

    async def _next(self, fleet: Fleet) -> Part:
        async with self._turn:
            self._answer = self._answer or fleet.answer(self._request)
            try:
                part = await anext(self._answer, None)
                if isinstance(part, HttpReply):
                    await anext(self._answer, None)
                return part
            except FleetUnavailableError as error:
                if self._status_file and not isinstance(error, BrokenStreamError):
                    try:
                        mark_stopped(self._status_file)
                    except (OSError, ValueError) as problem:
                        error.add_note(f"{self._status_file} could not be updated: {problem}")
                raise

    async def _end(self, _: Fleet) -> None:
        async with self._turn:
            if self._answer:
                await self._answer.aclose()

    def _opened(self, first: Part) -> Json | Chunks:
        if not isinstance(first, HttpReply):
            return Chunks(self, first or [])
        if first.status != 200:
            raise _refusal(first.error)
        if not isinstance(reply := first.json(), dict):
            raise TruestepError("the server's reply is not a JSON object")
        return reply


class Chunks:
    """A stream's chunks, for `for` or `async for`. Closing or dropping it stops the server's work."""

    def __init__(self, call: ClientCall, first: list[Json]) -> None:
        self._call = call
        self._ready = deque(first)
        self._ended = False

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Json:
        if not self._ready and not self._ended:
            self._take(self._call.read())
        return self._pop(StopIteration)

    async def __anext__(self) -> Json:
        if not self._ready and not self._ended:
            self._take(await self._call.aread())
        return self._pop(StopAsyncIteration)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        self._ready.clear()
        if not self._ended:
            self._ended = True
            self._call.close()

    def _take(self, part: Part) -> None:
        assert not isinstance(part, HttpReply)
        self._ready += part or ()
        self._ended = part is None

    def _pop(self, end: type[Exception]) -> Json:
        if not self._ready:
            raise end
        if error := (chunk := self._ready.popleft()).get("error"):
            self.close()
            raise _refusal(error)
        return chunk


def _refusal(error: dict[str, Any]) -> TruestepError:
    if error.get("code") == "numerical_error":
        return NumericalError(error["message"])
    return InvalidRequestError(error["message"], error.get("param"))


def mark_stopped(path: Path) -> None:
    """Tell a supervisor that no server is left: set `is_running` to false, and keep the other keys.

    A reader sees the old file or the new one. After an OSError or a ValueError, the file is as it was.
    """
    path = path.resolve()  # a link stays a link
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        data = b""
    status = json.loads(data) if data.strip() else {}
    if not isinstance(status, dict):
        raise ValueError("it does not hold a JSON object")
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            file.write(json.dumps(status | {"is_running": False}, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
