"""The Python interface."""

import _thread
import asyncio
import threading
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from os import PathLike, fspath
from types import TracebackType
from typing import Any, Self, cast, overload

from truestep import images
from truestep.config import EngineConfig, Limits
from truestep.core.output import Call
from truestep.declarations import declarations
from truestep.engine.chat import CHAT_OPTIONS, MessageReader, read_tool_choice
from truestep.engine.prompting import PreparedChat
from truestep.engine.served import Candidates, ServedModel
from truestep.errors import ConfigError, EngineStoppedError, InvalidRequestError
from truestep.named_tensors import NamedTensors, as_arrays
from truestep.request import Completion, Delta, Request, SamplingParams
from truestep.scores import Floats, Scores
from truestep.text.chat import ChatRequest

Prompt = str | Sequence[int]
Prompts = list[str] | list[list[int]]
Messages = Sequence[Mapping[str, Any]]

_CALL_OPTIONS = ("adapter", "priority", "cache_salt")
_SCORE_OPTIONS = ("top_k", "temperature", "candidates", *_CALL_OPTIONS)
_EMBED_OPTIONS = ("prompt_name", "truncate", *_CALL_OPTIONS)
_RERANK_OPTIONS = ("instruction", "truncate", *_CALL_OPTIONS)


class Stream:
    """Deltas as they are produced, for `for` or `async for`. Leaving the loop stops the work."""

    def __init__(
        self, engine: object, served: ServedModel, call: Call, readers: Sequence[MessageReader] = ()
    ) -> None:
        self._engine = engine  # a dropped engine is closed
        self._served = served
        self._call = call
        self._readers = readers  # one for each conversation of a chat
        self._closed = False

    def __iter__(self) -> Iterator[Delta]:
        with self._reading():
            for delta in self._call:
                if self._closed:
                    return
                yield self._with_message(delta)

    async def __aiter__(self) -> AsyncIterator[Delta]:
        with self._reading():
            async for delta in self._call:
                if self._closed:
                    return
                yield self._with_message(delta)

    def close(self) -> None:
        """Stop the work. Any reading, now or later, ends."""
        self._closed = True
        self._call.abort()

    def _with_message(self, delta: Delta) -> Delta:
        return self._readers[delta.prompt_index].delta(delta) if self._readers else delta

    @contextmanager
    def _reading(self) -> Iterator[None]:
        self._served.require_own_process()
        try:
            yield
        except EngineStoppedError:
            if not self._closed:
                raise
        finally:
            self.close()


class Engine:
    """A model, loaded and running. Any number of threads and tasks may use it, and are batched together.

    `settings` are the flags of `truestep serve`, spelled with underscores. The `options` of a call are the
    fields of `SamplingParams`, and `adapter`, `priority`, `cache_salt`, `images` and `mm_processor_kwargs`.

    The engines of a process share one thread pool, and `max_memory` caps the whole process. Where PyTorch is
    installed, transformers imports it: `truestep serve` prevents that, but a program may need both.
    """

    def __init__(self, model: str | PathLike[str], *, show_progress: bool = False, **settings: Any) -> None:
        limits = Limits(**_take(settings, [limit.name for limit in fields(Limits)]))
        known = _take(settings, list(declarations(EngineConfig)))
        if settings:
            raise ConfigError(f"there is no setting named {', '.join(settings)}")
        self._running: ServedModel | None = ServedModel(
            EngineConfig(model=fspath(model), limits=limits, **known), show_progress, any_path=True
        )
        self._finalizer = weakref.finalize(self, _close_soon, self._served)
        self._finalizer.atexit = False  # the served model sees to that

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        """End the threads and free the memory. Unfinished calls fail."""
        served, self._running = self._running, None
        if served:
            self._finalizer.detach()
            served.close()

    @property
    def tokenizer_sha256(self) -> str:
        """Equals `tokenizer_fingerprint` of any tokenizer that gives ids the same meaning."""
        return self._served.tokenizer.fingerprint

    @overload
    def generate(self, prompt: Prompt, params: SamplingParams | None = ..., **options: Any) -> Completion: ...
    @overload
    def generate(
        self, prompt: Prompts, params: SamplingParams | None = ..., **options: Any
    ) -> list[Completion]: ...
    def generate(self, prompt: Prompt | Prompts, params: SamplingParams | None = None, **options: Any) -> Any:
        """Continue a text or a list of token ids. A list of prompts gives a list of completions."""
        completions = _result(self._generate(self._prompts(prompt, options), params, options))
        return completions if _is_many(prompt) else completions[0]

    @overload
    async def agenerate(
        self, prompt: Prompt, params: SamplingParams | None = ..., **options: Any
    ) -> Completion: ...
    @overload
    async def agenerate(
        self, prompt: Prompts, params: SamplingParams | None = ..., **options: Any
    ) -> list[Completion]: ...
    async def agenerate(
        self, prompt: Prompt | Prompts, params: SamplingParams | None = None, **options: Any
    ) -> Any:
        prompts = await asyncio.to_thread(self._prompts, prompt, options)
        completions = await self._agenerate(prompts, params, options)
        return completions if _is_many(prompt) else completions[0]

    def stream(
        self, prompt: Prompt | Prompts, params: SamplingParams | None = None, **options: Any
    ) -> Stream:
        return Stream(self, self._served, self._generate(self._prompts(prompt, options), params, options))

    @overload
    def chat(self, messages: Messages, params: SamplingParams | None = ..., **options: Any) -> Completion: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], params: SamplingParams | None = ..., **options: Any
    ) -> list[Completion]: ...
    def chat(self, messages: Any, params: SamplingParams | None = None, **options: Any) -> Any:
        """Reply to a conversation. A list of conversations gives a list of completions.

        `tools`, `tool_choice`, `parallel_tool_calls`, `response_format` and `reasoning_effort` are as in
        OpenAI's API, and so is each choice's `message`. `thinking` turns thinking on or off.
        """
        chats, requests = self._chat_requests(messages, params, options)
        completions = _with_messages(chats, requests, _result(self._served.submit(requests)))
        return completions if _is_many_chats(messages) else completions[0]

    @overload
    async def achat(
        self, messages: Messages, params: SamplingParams | None = ..., **options: Any
    ) -> Completion: ...
    @overload
    async def achat(
        self, messages: Sequence[Messages], params: SamplingParams | None = ..., **options: Any
    ) -> list[Completion]: ...
    async def achat(self, messages: Any, params: SamplingParams | None = None, **options: Any) -> Any:
        chats, requests = await asyncio.to_thread(self._chat_requests, messages, params, options)
        completions = _with_messages(chats, requests, await _async_result(self._served.submit(requests)))
        return completions if _is_many_chats(messages) else completions[0]

    def stream_chat(self, messages: Messages, params: SamplingParams | None = None, **options: Any) -> Stream:
        chats, requests = self._chat_requests(messages, params, options)
        call = self._served.submit(requests)
        return Stream(self, self._served, call, list(map(MessageReader, chats, requests)))

    def score(
        self,
        prompt: Prompt | None = None,
        responses: Sequence[Prompt] = (),
        *,
        messages: Messages | None = None,
        top_k: int = 0,
        temperature: float = 1.0,
        candidates: Candidates | None = None,
        **options: Any,
    ) -> list[Scores]:
        """The scores of each response's tokens, after the prompt or conversation."""
        options |= {"top_k": top_k, "temperature": temperature, "candidates": candidates}
        return _scores(_result(self._served.submit(self._scoring(prompt, messages, responses, options))))

    async def ascore(
        self,
        prompt: Prompt | None = None,
        responses: Sequence[Prompt] = (),
        *,
        messages: Messages | None = None,
        **options: Any,
    ) -> list[Scores]:
        """Takes the same arguments as `score`."""
        requests = await asyncio.to_thread(self._scoring, prompt, messages, responses, options)
        return _scores(await _async_result(self._served.submit(requests)))

    def embed(self, inputs: Prompt | Prompts, *, dimensions: int | None = None, **options: Any) -> Floats:
        """The vector of a text or a list of token ids. A list of inputs gives a row for each.

        The options are `prompt_name`, `truncate`, `adapter`, `priority` and `cache_salt`.
        """
        inputs = _plain(inputs)
        completions = _result(self._served.submit(self._pooling(inputs, dimensions, options)))
        return self._vectors(inputs, completions, dimensions)

    async def aembed(
        self, inputs: Prompt | Prompts, *, dimensions: int | None = None, **options: Any
    ) -> Floats:
        inputs = _plain(inputs)
        requests = await asyncio.to_thread(self._pooling, inputs, dimensions, options)
        return self._vectors(inputs, await _async_result(self._served.submit(requests)), dimensions)

    def rerank(self, query: str, documents: Sequence[str], **options: Any) -> Floats:
        """How relevant each document is to the query, from 0 to 1, in the documents' order.

        The options are `instruction`, `truncate`, `adapter`, `priority` and `cache_salt`.
        """
        requests = self._pairs(query, documents, options)
        return self._served.reranker.scores(_result(self._served.submit(requests)))

    async def arerank(self, query: str, documents: Sequence[str], **options: Any) -> Floats:
        requests = await asyncio.to_thread(self._pairs, query, documents, options)
        return self._served.reranker.scores(await _async_result(self._served.submit(requests)))

    def load_adapter(self, name: str, path: str | PathLike[str], *, replace: bool = False) -> None:
        """Load a PEFT LoRA adapter, for calls with `adapter=name`."""
        self._served.updates.load_adapter(name, fspath(path), replace)

    def unload_adapter(self, name: str) -> None:
        self._served.updates.unload_adapter(name)

    def update_weights(self, path: str | PathLike[str] | NamedTensors, version: str | None = None) -> str:
        """Replace the weights, once earlier calls have ended, and return their version.

        In place of a folder, give numpy or PyTorch tensors: a `state_dict()`, or pairs of name and tensor.
        """
        served = self._served
        if isinstance(path, str | PathLike):
            served.updates.update_weights(fspath(path), version)
        else:  # for a GPU, the arrays are kept, so they must not be the trainer's own
            served.updates.update_weights(as_arrays(path, copy=bool(served.config.gpus)), version)
        return served.weights_version

    def sleep(self, level: int = 1) -> None:
        """Give up the cache, and at level 2 the weights, once earlier calls have ended. Later calls fail."""
        self._served.sleeper.sleep(level, "wait")

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        self._served.sleeper.wake_up(tags)

    @property
    def _served(self) -> ServedModel:
        if self._running is None:
            raise EngineStoppedError("the engine is closed")
        self._running.require_own_process()
        return self._running

    def _prompts(self, prompt: Any, options: dict[str, Any]) -> list[images.Prompt]:
        """From one prompt or a list of them. With a list, `images` holds one list for each prompt."""
        prompts, given = prompt if _is_many(prompt) else [prompt], options.pop("images", None)
        self._served.check_choices(len(prompts))
        pictures = [()] * len(prompts) if given is None else given if _is_many(prompt) else [given]
        if (
            not isinstance(pictures, list | tuple)
            or len(pictures) != len(prompts)
            or not all(isinstance(own, list | tuple) for own in pictures)
        ):
            raise InvalidRequestError("images must be a list of images for each prompt", "images")
        shared = _take(options, ["mm_processor_kwargs"])
        return [
            self._served.prompter.plain(_plain(p), own, **shared)
            for p, own in zip(prompts, pictures, strict=True)
        ]

    def _chats(self, messages: Any, options: dict[str, Any]) -> list[PreparedChat]:
        self._served.require_task("generate")
        conversations = messages if _is_many_chats(messages) else [messages]
        self._served.check_choices(len(conversations))
        shared = {name: value for name, value in _take(options, CHAT_OPTIONS).items() if value is not None}
        shared |= read_tool_choice(shared.get("tool_choice", "auto"), shared.get("parallel_tool_calls"))
        return [self._served.prompter.prepare(ChatRequest(messages=each, **shared)) for each in conversations]

    def _chat_requests(
        self, messages: Any, params: SamplingParams | None, options: dict[str, Any]
    ) -> tuple[list[PreparedChat], list[Request]]:
        # A chat's grammar also allows for thinking and calls, so it takes the place of the sampling's.
        options.setdefault("structured_outputs", getattr(params, "structured_outputs", None))
        chats, target = self._chats(messages, options), _take(options, _CALL_OPTIONS)
        sampling = replace(
            _sampling(params, options, self._served.sampling_defaults), structured_outputs=None
        )
        return chats, [chat.request(sampling, chat.grammar(), **target) for chat in chats]

    def _generate(
        self, prompts: list[images.Prompt], params: SamplingParams | None, options: dict[str, Any]
    ) -> Call:
        return self._served.submit(self._requests(prompts, params, options))

    async def _agenerate(
        self, prompts: list[images.Prompt], params: SamplingParams | None, options: dict[str, Any]
    ) -> list[Completion]:
        requests = await asyncio.to_thread(self._requests, prompts, params, options)
        return await _async_result(self._served.submit(requests))

    def _requests(
        self, prompts: list[images.Prompt], params: SamplingParams | None, options: dict[str, Any]
    ) -> list[Request]:
        shared = _take(options, _CALL_OPTIONS)
        sampling = _sampling(params, options, self._served.sampling_defaults)
        if sampling.structured_outputs is not None:
            shared["grammar"] = self._served.grammars.compile(sampling.structured_outputs)
        return [Request.from_prompt(prompt, sampling=sampling, **shared) for prompt in prompts]

    def _pooling(self, inputs: Any, dimensions: int | None, options: dict[str, Any]) -> list[Request]:
        _refuse_unknown(options, _EMBED_OPTIONS)
        items = [_plain(item) for item in (inputs if _is_many(inputs) else [inputs])]
        return self._served.embedder.requests(items, dimensions=dimensions, **options)

    def _pairs(self, query: str, documents: Sequence[str], options: dict[str, Any]) -> list[Request]:
        _refuse_unknown(options, _RERANK_OPTIONS)
        return self._served.reranker.requests(query, documents, **options)

    def _vectors(self, inputs: Any, completions: list[Completion], dimensions: int | None) -> Floats:
        vectors = self._served.embedder.vectors(completions, dimensions)
        return vectors if _is_many(inputs) else vectors.reshape(-1)

    def _scoring(
        self,
        prompt: Prompt | None,
        messages: Messages | None,
        responses: Sequence[Prompt],
        options: dict[str, Any],
    ) -> list[Request]:
        if (prompt is None) == (messages is None) or _is_many(prompt) or _is_many_chats(messages):
            raise InvalidRequestError("give either one prompt or one list of messages", "prompt")
        if prompt is None:
            _refuse_unknown(_take(options, ["response_format", "structured_outputs"]), ())
            context = self._chats(messages, options)[0].prompt
        else:
            (context,) = self._prompts(prompt, options)
        _refuse_unknown(options, _SCORE_OPTIONS)
        return self._served.scoring_requests(context, responses, **options)


def _close_soon(served: ServedModel) -> None:
    # The collector may run on a thread that closing joins, or under any lock: even one `Thread.start` needs.
    _thread.start_new_thread(threading.Thread(target=served.close, daemon=True).start, ())


def _plain(prompt: Any) -> Any:
    if not hasattr(prompt, "__len__") or isinstance(prompt, Mapping):
        raise InvalidRequestError(f"a prompt is a text or token ids, not {type(prompt).__name__}", "prompt")
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt


def _sampling(
    params: SamplingParams | None, options: dict[str, Any], defaults: dict[str, Any]
) -> SamplingParams:
    _refuse_unknown(options, [option.name for option in fields(SamplingParams)])
    if not isinstance(params, SamplingParams | None):
        raise InvalidRequestError(f"params must be SamplingParams, not {type(params).__name__}", "params")
    return replace(params or SamplingParams(**defaults), **options)


def _with_messages(
    chats: list[PreparedChat], requests: list[Request], completions: list[Completion]
) -> list[Completion]:
    readers = map(MessageReader, chats, requests)
    return [reader.completion(completion) for reader, completion in zip(readers, completions, strict=True)]


def _is_many_chats(messages: object) -> bool:
    return isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)


def _take(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _refuse_unknown(options: dict[str, Any], known: Sequence[str]) -> None:
    for name in options:
        if name not in known:
            raise InvalidRequestError(f"this call has no option named {name}", name)


def _is_many(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and hasattr(prompt[0], "__len__")


def _result(call: Call) -> list[Completion]:
    try:
        return call.result()
    finally:
        call.abort()  # after KeyboardInterrupt


async def _async_result(call: Call) -> list[Completion]:
    try:
        return await call.completions()
    finally:
        call.abort()  # after cancellation


def _scores(completions: list[Completion]) -> list[Scores]:
    return [cast(Scores, completion.prompt_scores) for completion in completions]
