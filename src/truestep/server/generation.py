"""What completions and chat share: their common fields, and the frame around their choices."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from fastapi import Response

from truestep.core.output import Call
from truestep.errors import InvalidRequestError
from truestep.images import Prompt
from truestep.request import Completion, Delta, Request
from truestep.scores import Scores
from truestep.server.bodies import Body, idle_values
from truestep.server.context import RequestContext
from truestep.server.fields import SamplingFields, TargetFields
from truestep.server.logprobs import speller
from truestep.server.replies import EventStream, Json, JsonReply, Lazy
from truestep.server.resume import Resume
from truestep.server.structured import StructureFields
from truestep.server.usage import Tally, total_usage


class StreamOptions(Body):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationFields(SamplingFields, StructureFields, TargetFields):
    harmless = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )
    unsupported = idle_values(
        best_of=(1,),
        use_beam_search=(False,),
        length_penalty=(1,),
        include_stop_str_in_output=(False,),
        spaces_between_special_tokens=(False,),
        bad_words=([],),
    )

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: int | None = None
    resume: Resume | None = None

    def truncate(self, context: RequestContext, prompt: Prompt, max_tokens: int | None) -> Prompt:
        """The prompt's last `truncate_prompt_tokens` ids; -1 keeps as many as leave room for the reply."""
        keep = self.truncate_prompt_tokens
        if keep is None:
            return prompt
        if keep == -1:
            keep = max(1, context.engine.max_model_len - (1 if max_tokens is None else max_tokens))
        if keep < 1:
            raise InvalidRequestError(
                "truncate_prompt_tokens must be -1 or at least 1", "truncate_prompt_tokens"
            )
        if len(prompt.ids) <= keep:
            return prompt
        # Even a cut before the first placeholder could take the tokens that open its image.
        if prompt.images:
            raise InvalidRequestError(
                f"truncate_prompt_tokens would keep {keep} of {len(prompt.ids)} tokens, "
                "but a prompt with images is never cut",
                "truncate_prompt_tokens",
            )
        return Prompt(prompt.ids[-keep:])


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


def _as_deltas(completions: Sequence[Completion]) -> Iterator[Delta]:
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
            )


class Generation(ABC):
    """Runs one call and writes its reply, whole or streamed. A dialect adds what its choices hold."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, context: RequestContext, body: GenerationFields, requests: Sequence[Request]) -> None:
        self.context = context
        self.options = body
        self._resume = body.resume or Resume()
        self.requests = self._resume.seeded(requests)
        self.spell = speller(context.tokenizer, body.return_tokens_as_token_ids)
        self.delivered_ids = {choice.index: choice.output_ids for choice in self._resume.choices}
        self._head: Json = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": body.model or context.model_name,
        }

    @abstractmethod
    def content(self, delta: Delta, opening: bool) -> Json:
        """The dialect's own fields of a choice. `opening` marks the choice's first delta."""

    def replay(self, delta: Delta, text: str) -> None:  # noqa: B027  (most dialects need not)
        """Take note of text of this delta's choice that another replica has delivered."""

    def prompt_fields(self, prompt_scores: Scores | None) -> Json:
        """The dialect's own top-level fields, for a whole reply or a first chunk."""
        return {}

    def streamed(self, deltas: AsyncIterable[Delta]) -> AsyncIterator[Delta]:
        """The deltas that become chunks, one each."""
        return in_opening_order(deltas, self.options.n, len(self.delivered_ids))

    async def reply(self) -> Response:
        call = await self._start()
        if self.options.stream:
            return EventStream(self._chunks(call))
        completions = await call.completions()
        self._stamp(completions[0].weights_version)
        return JsonReply(
            {
                **self._head,
                "choices": Lazy(self._choice(delta, opening=True) for delta in _as_deltas(completions)),
                "usage": total_usage(completions),
                **self.prompt_fields(completions[0].prompt_scores),
            }
        )

    async def _start(self) -> Call:
        if self.options.resume is not None and not self.options.stream:
            raise InvalidRequestError("resume needs stream: true", "resume")
        self._stamp(None)
        self.context.engine.check_choices(len(self.requests) * self.options.n)
        return await self.context.start(self._resume.remainder(self.requests))

    def _stamp(self, weights_version: str | None) -> None:
        """Name the weights that answer. They may be replaced between a call's arrival and its first step."""
        fingerprint = self.context.engine.fingerprint(self.requests[0].adapter, weights_version)
        self._resume.require(fingerprint)
        self._head["system_fingerprint"] = fingerprint
        if weights_version is not None:
            self._head["weights_version"] = weights_version

    def _choice(self, delta: Delta, opening: bool) -> Json:
        choice = {
            "index": self.index(delta),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            **self.content(delta, opening),
        }
        if self.options.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if opening:
                choice["prompt_token_ids"] = self.requests[delta.prompt_index].prompt_ids
        return choice

    def index(self, delta: Delta) -> int:
        return delta.prompt_index * self.options.n + delta.index

    async def _chunks(self, deltas: AsyncIterable[Delta]) -> AsyncIterator[Json]:
        options = self.options.stream_options
        tally = Tally(self.requests, self._resume.choices)
        async for delta in self.streamed(deltas):
            if "weights_version" not in self._head:
                self._stamp(delta.weights_version)
            index = self.index(delta)
            opening = index == tally.opened
            if repeated := tally.add(index, delta):
                self.replay(delta, delta.text[:repeated])
                delta = replace(delta, text=delta.text[repeated:])
            choice = self._choice(delta, opening)
            if self.options.resume is not None:
                choice["progress"] = {"token_ids": delta.token_ids, **tally.progress(index)}
            chunk: Json = {**self._head, "choices": [choice]}
            if opening and not index:
                chunk |= self.prompt_fields(delta.prompt_scores)
            if options.continuous_usage_stats:
                chunk["usage"] = tally.usage()
            elif options.include_usage:
                chunk["usage"] = None
            yield chunk
        if options.include_usage:
            yield {**self._head, "choices": [], "usage": tally.usage()}
