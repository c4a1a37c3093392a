"""The Python interface."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from os import PathLike, fspath
from types import TracebackType
from typing import Any, Self, cast, overload

from truestep.config import EngineConfig, Limits
from truestep.engine.call import Call
from truestep.engine.candidates import Candidates
from truestep.engine.core import EngineCore
from truestep.errors import ConfigError, EngineStoppedError, InvalidRequestError
from truestep.request import Completion, Delta, Request, SamplingParams
from truestep.scores import Scores

Prompt = str | Sequence[int]
Prompts = list[str] | list[list[int]]
Messages = Sequence[Mapping[str, Any]]

_CALL_OPTIONS = ("adapter", "priority", "cache_salt")
_CHAT_OPTIONS = ("add_generation_prompt", "continue_final_message", "chat_template_kwargs")


class Stream:
    """Deltas as they are produced, for `for` or `async for`. Leaving the loop stops the work."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def __iter__(self) -> Iterator[Delta]:
        try:
            yield from self._call
        finally:
            self.close()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        try:
            async for delta in self._call:
                yield delta
        finally:
            self.close()

    def close(self) -> None:
        self._call.abort()


class Engine:
    """A model, loaded and running. Any number of threads and tasks may use it, and are batched together.

    `settings` are the flags of `truestep serve`, spelled with underscores. The `options` of a call are the
    fields of `SamplingParams`, and `adapter`, `priority` and `cache_salt`.
    """

    def __init__(self, model: str | PathLike[str], *, show_progress: bool = False, **settings: Any) -> None:
        limits = Limits(**_take(settings, [limit.name for limit in fields(Limits)]))
        known = _take(settings, [entry.name for entry in fields(EngineConfig) if entry.name != "limits"])
        if settings:
            raise ConfigError(f"there is no setting named {', '.join(settings)}")
        self._running: EngineCore | None = EngineCore(
            EngineConfig(model=fspath(model), limits=limits, **known), show_progress
        )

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
        core, self._running = self._running, None
        if core:
            core.close()

    @property
    def tokenizer_sha256(self) -> str:
        """Equals `tokenizer_fingerprint` of any tokenizer that gives ids the same meaning."""
        return self._core.tokenizer.fingerprint

    @overload
    def generate(self, prompt: Prompt, params: SamplingParams | None = ..., **options: Any) -> Completion: ...
    @overload
    def generate(
        self, prompt: Prompts, params: SamplingParams | None = ..., **options: Any
    ) -> list[Completion]: ...
    def generate(self, prompt: Prompt | Prompts, params: SamplingParams | None = None, **options: Any) -> Any:
        """Continue a text or a list of token ids. A list of prompts gives a list of completions."""
        completions = _result(self._generate(prompt, params, options))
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
        completions = await _async_result(self._generate(prompt, params, options))
        return completions if _is_many(prompt) else completions[0]

    def stream(
        self, prompt: Prompt | Prompts, params: SamplingParams | None = None, **options: Any
    ) -> Stream:
        return Stream(self._generate(prompt, params, options))

    @overload
    def chat(self, messages: Messages, params: SamplingParams | None = ..., **options: Any) -> Completion: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], params: SamplingParams | None = ..., **options: Any
    ) -> list[Completion]: ...
    def chat(self, messages: Any, params: SamplingParams | None = None, **options: Any) -> Any:
        """Reply to a conversation. A list of conversations gives a list of completions."""
        return self.generate(self._render(messages, options), params, **options)

    @overload
    async def achat(
        self, messages: Messages, params: SamplingParams | None = ..., **options: Any
    ) -> Completion: ...
    @overload
    async def achat(
        self, messages: Sequence[Messages], params: SamplingParams | None = ..., **options: Any
    ) -> list[Completion]: ...
    async def achat(self, messages: Any, params: SamplingParams | None = None, **options: Any) -> Any:
        return await self.agenerate(self._render(messages, options), params, **options)

    def stream_chat(self, messages: Messages, params: SamplingParams | None = None, **options: Any) -> Stream:
        return self.stream(self._render(messages, options), params, **options)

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
        return _scores(_result(self._score(prompt, messages, responses, options)))

    async def ascore(
        self,
        prompt: Prompt | None = None,
        responses: Sequence[Prompt] = (),
        *,
        messages: Messages | None = None,
        **options: Any,
    ) -> list[Scores]:
        """Takes the same arguments as `score`."""
        return _scores(await _async_result(self._score(prompt, messages, responses, options)))

    def load_adapter(self, name: str, path: str | PathLike[str], *, replace: bool = False) -> None:
        """Load a PEFT LoRA adapter, for calls with `adapter=name`."""
        self._core.load_adapter(name, fspath(path), replace)

    def unload_adapter(self, name: str) -> None:
        self._core.unload_adapter(name)

    def update_weights(self, path: str | PathLike[str], version: str | None = None) -> str:
        """Replace the weights, once earlier calls have ended, and return their version."""
        return self._core.update_weights(fspath(path), version)

    @property
    def _core(self) -> EngineCore:
        if self._running is None:
            raise EngineStoppedError("the engine is closed")
        return self._running

    def _encode(self, prompt: Prompt) -> Sequence[int]:
        if isinstance(prompt, str):
            return self._core.tokenizer.encode(prompt, max_tokens=self._core.max_model_len)
        if not hasattr(prompt, "__len__") or isinstance(prompt, Mapping):
            raise InvalidRequestError(
                f"a prompt is a text or token ids, not {type(prompt).__name__}", "prompt"
            )
        return prompt.tolist() if hasattr(prompt, "tolist") else prompt

    def _render(self, messages: Any, options: dict[str, Any]) -> Any:
        core, chat = self._core, _take(options, _CHAT_OPTIONS)
        chat.setdefault("add_generation_prompt", not chat.get("continue_final_message"))
        many = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        prompts = [
            core.tokenizer.encode_chat(conversation, max_tokens=core.max_model_len, **chat)
            for conversation in (messages if many else [messages])
        ]
        return prompts if many else prompts[0]

    def _generate(self, prompt: Any, params: SamplingParams | None, options: dict[str, Any]) -> Call:
        shared = _take(options, _CALL_OPTIONS)
        sampling = replace(params or SamplingParams(), **options)
        prompts = prompt if _is_many(prompt) else [prompt]
        self._core.check_choices(len(prompts))
        return self._core.submit(
            [Request(prompt_ids=self._encode(p), sampling=sampling, **shared) for p in prompts]
        )

    def _score(
        self,
        prompt: Prompt | None,
        messages: Messages | None,
        responses: Sequence[Prompt],
        options: dict[str, Any],
    ) -> Call:
        if (prompt is None) == (messages is None):
            raise InvalidRequestError("give either a prompt or messages", "prompt")
        prompt_ids = self._render(messages, options) if prompt is None else self._encode(prompt)
        return self._core.submit(self._core.scoring_requests(prompt_ids, responses, **options))


def _take(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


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
