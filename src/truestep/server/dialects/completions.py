"""OpenAI's `/v1/completions`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NotRequired, cast

from typing_extensions import TypedDict

from truestep.engine.facts import fill_in_tokens
from truestep.errors import InvalidRequestError
from truestep.request import Delta, Request
from truestep.server.bodies import Prompts, option
from truestep.server.context import RequestContext
from truestep.server.dialects.openai import Choice, Choices, ChoicesBody, ChoicesGeneration
from truestep.server.fields import one_or_many, sampling_option
from truestep.server.generation import Stream
from truestep.server.reference import COMPUTES, Routes
from truestep.server.replies import Lazy, PromptLogprobs, Row, prompt_logprobs, rows
from truestep.text.detokenizer import Detokenizer

routes = Routes()


def around_gap(context: RequestContext, prefix: str | list[int], suffix: str) -> str:
    """The prompt that makes a code model write what lies between two texts."""
    if not isinstance(prefix, str):
        raise InvalidRequestError("suffix needs a prompt that is text", "suffix")
    if (tokens := fill_in_tokens(context.tokenizer)) is None:
        raise InvalidRequestError("suffix needs a model with fill-in-the-middle tokens", "suffix")
    return f"{tokens[0]}{prefix}{tokens[1]}{suffix}{tokens[2]}"


class CompletionBody(ChoicesBody):
    prompt: Prompts = option(..., "Text, token ids, or a list of either.")
    suffix: str = option("", "Write what belongs between the prompt and this text.")
    max_tokens: int = option(16, "The most tokens in a choice; -1 fills the context.")
    logprobs: int | None = sampling_option("logprobs")
    echo: bool = option(False, "Put the prompt before the text; with `logprobs`, score it too.")
    add_special_tokens: bool = option(True, "Let the tokenizer add its start token to a text.")

    def prompt_top_k(self) -> int | None:
        """The prompt is scored once, widely enough for both `echo` and `prompt_logprobs`."""
        for_echo = 0 if self.logprobs is None and self.logprob_token_ids else self.logprobs
        wanted = [k for k in (self.prompt_logprobs, for_echo if self.echo else None) if k is not None]
        # A negative count is the one that the engine must see, and refuse.
        return max(wanted, key=lambda k: (k < 0, k), default=None)


class TextLogprobs(TypedDict):
    tokens: Iterable[str]
    token_logprobs: Iterable[float | None]
    text_offset: Iterable[int]
    top_logprobs: Iterable[dict[str, float] | None]


class TextChoice(Choice):
    text: str
    logprobs: TextLogprobs | None
    prompt_logprobs: NotRequired[PromptLogprobs]


@routes.post("/v1/completions", errors=(*COMPUTES, 409), task="generate")
async def complete(
    body: CompletionBody, context: RequestContext
) -> Choices[TextChoice] | Stream[Choices[TextChoice]]:
    """Continue one prompt or several, and score their tokens."""
    target = body.target(context)
    prompts = one_or_many(body.prompt)
    sampling = body.sampling(
        max_tokens=body.max_tokens,
        logprobs=body.logprobs,
        logprob_token_ids=body.logprob_token_ids or None,
        prompt_logprobs=body.prompt_top_k(),
        **body.recommended(context),
        **body.routing(context),
    )
    context.engine.check_choices(len(prompts) * max(sampling.n, 1))
    if body.suffix:
        if body.echo or body.truncate_prompt_tokens is not None:
            raise InvalidRequestError("suffix cannot go with echo or truncate_prompt_tokens", "suffix")
        if len(prompts) > 1:  # each would hold a copy of the suffix
            raise InvalidRequestError("suffix goes with one prompt", "suffix")
        prompts = [around_gap(context, prompts[0], body.suffix)]
    made = await context.plain_prompts(
        prompts, add_special_tokens=body.add_special_tokens, **body.cutting(context)
    )
    # Checked on the text, since a tokenizer may turn an empty one into a lone start token.
    if "" in prompts:
        raise InvalidRequestError("the prompt is empty", "prompt")
    shared = {"sampling": sampling, "grammar": await body.compile_grammar(context), **target}
    requests = [
        Request.from_prompt(body.truncate(context, each, sampling.max_tokens), **shared) for each in made
    ]
    return await TextGeneration(context, body, requests).reply()


class _Cursor:
    """Follows where in a choice's text each token starts."""

    def __init__(self, detokenizer: Detokenizer, offset: int) -> None:
        self.detokenizer = detokenizer
        self.offset = offset

    def advance(self, token: int) -> int:
        start = self.offset
        self.offset += len(self.detokenizer.push(token))
        return start


class TextGeneration(ChoicesGeneration[TextChoice]):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, context: RequestContext, body: CompletionBody, requests: Sequence[Request]) -> None:
        super().__init__(context, body, requests)
        self.body = body
        self._delivered = {choice.index: choice.output_ids for choice in self.resume.choices}
        self._cursors: dict[int, _Cursor] = {}

    def fill(self, choice: Choice, delta: Delta, opening: bool) -> TextChoice:
        echoed = self._prompt_text(delta.prompt_index) if opening and self.body.echo else None
        filled = cast(TextChoice, choice)
        filled["text"] = (echoed or "") + delta.text
        filled["logprobs"] = self._logprobs(choice["index"], delta, echoed) if self.scored else None
        if opening and (top_k := self.body.prompt_logprobs) is not None:
            filled["prompt_logprobs"] = prompt_logprobs(delta.prompt_scores, top_k, self.spell)
        return filled

    def _prompt_text(self, index: int) -> str:
        given = one_or_many(self.body.prompt)[index]
        if isinstance(given, str) and self.body.truncate_prompt_tokens is None:
            return given
        return self.context.tokenizer.decode(self.requests[index].prompt_ids)

    def _cursor(self, index: int, delta: Delta) -> _Cursor:
        if index not in self._cursors:
            prompt_ids = self.requests[delta.prompt_index].prompt_ids
            skips = self.requests[0].sampling.skip_special_tokens
            detokenizer = Detokenizer(self.context.tokenizer.spelling, prompt_ids, skips)
            start = len(self._prompt_text(delta.prompt_index)) if self.body.echo else 0
            self._cursors[index] = cursor = _Cursor(detokenizer, start)
            for token in self._delivered.get(index, ()):
                cursor.advance(token)
        return self._cursors[index]

    def _logprobs(self, index: int, delta: Delta, echoed: str | None) -> TextLogprobs:
        prompt_ids = self.requests[delta.prompt_index].prompt_ids
        tokens = delta.token_ids
        offsets: Iterator[int] = map(self._cursor(index, delta).advance, tokens)
        if echoed is not None:
            tokens = [*prompt_ids, *tokens]
            offsets = chain(self._prompt_offsets(prompt_ids, echoed), offsets)

        def scored(top_k: int | None) -> Iterator[Row | None]:
            if echoed is not None:
                yield None  # nothing predicts the first token
                yield from rows(delta.prompt_scores, top_k)
            yield from rows(delta.scores, top_k, self.body.logprob_token_ids)

        return {
            "tokens": Lazy(map(self.spell, tokens)),
            "token_logprobs": Lazy(None if row is None else row.logprob for row in scored(0)),
            "text_offset": Lazy(offsets),
            "top_logprobs": Lazy(map(self._top, scored(self.body.logprobs))),
        }

    def _top(self, row: Row | None) -> dict[str, float] | None:
        """Of two tokens that are spelled alike, the likelier stays."""
        if row is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in (*row.top, (row.token, row.logprob)):
            top.setdefault(self.spell(token), logprob)
        return top

    def _prompt_offsets(self, prompt_ids: Sequence[int], text: str) -> Iterator[int]:
        detokenizer = Detokenizer(self.context.tokenizer.spelling, [], False)
        offset = 0
        for token in prompt_ids:
            yield min(offset, len(text))
            piece = detokenizer.push(token)
            # A start token that the tokenizer added, or the space after it, is not in the client's text.
            if offset or text.startswith(piece):
                offset += len(piece)
            elif text.startswith(piece.lstrip(" ")):
                offset += len(piece.lstrip(" "))
