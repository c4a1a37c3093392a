"""`/v1/completions`."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Annotated, cast

from fastapi import APIRouter, Response

from truestep.errors import InvalidRequestError
from truestep.request import Delta, Request
from truestep.server.bodies import IdLists, Ids, JsonRoute, Texts, idle_values, must_be
from truestep.server.context import Context, RequestContext
from truestep.server.generation import Generation, GenerationFields
from truestep.server.logprobs import Row, prompt_logprobs, rows, top_by_text
from truestep.server.replies import Json, Lazy
from truestep.text.detokenizer import Detokenizer

router = APIRouter(route_class=JsonRoute)


class CompletionBody(GenerationFields):
    unsupported = idle_values(**GenerationFields.unsupported, suffix=("",))

    prompt: Annotated[str | Ids | Texts | IdLists, must_be("a string, token ids, or a list of either")]
    max_tokens: int = 16
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def prompts(self) -> Sequence[str | list[int]]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [cast(str | list[int], self.prompt)]
        return cast(Sequence[str | list[int]], self.prompt)

    def prompt_top_k(self) -> int | None:
        """The prompt is scored once, widely enough for both `echo` and `prompt_logprobs`."""
        wanted = [k for k in (self.prompt_logprobs, self.logprobs if self.echo else None) if k is not None]
        # A negative count is the one that the engine must see, and refuse.
        return max(wanted, key=lambda k: (k < 0, k), default=None)


@router.post("/v1/completions")
async def complete(body: CompletionBody, context: Context) -> Response:
    """Continue one prompt or several, and score their tokens."""
    target = body.target(context)
    prompts = body.prompts()
    context.engine.check_choices(len(prompts) * max(body.n, 1))
    truncating = body.truncate_prompt_tokens is not None
    made = await context.plain_prompts(
        prompts, add_special_tokens=body.add_special_tokens, any_length=truncating
    )
    # Checked on the text, since a tokenizer may turn an empty one into a lone start token.
    if "" in prompts:
        raise InvalidRequestError("the prompt is empty", "prompt")
    sampling = body.sampling(
        max_tokens=body.max_tokens, logprobs=body.logprobs, prompt_logprobs=body.prompt_top_k()
    )
    shared = {"sampling": sampling, "grammar": await body.grammar(context), **target}
    requests = [Request.from_prompt(body.truncate(context, each, body.max_tokens), **shared) for each in made]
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


class TextGeneration(Generation):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, context: RequestContext, body: CompletionBody, requests: Sequence[Request]) -> None:
        super().__init__(context, body, requests)
        self.body = body
        self._cursors: dict[int, _Cursor] = {}

    def content(self, delta: Delta, opening: bool) -> Json:
        echoed = self._prompt_text(delta.prompt_index) if opening and self.body.echo else None
        content: Json = {"text": (echoed or "") + delta.text, "logprobs": None}
        if self.body.logprobs is not None:
            content["logprobs"] = self._logprobs(delta, echoed)
        if opening and (top_k := self.body.prompt_logprobs) is not None:
            content["prompt_logprobs"] = prompt_logprobs(delta.prompt_scores, top_k, self.spell)
        return content

    def _prompt_text(self, index: int) -> str:
        given = self.body.prompts()[index]
        if isinstance(given, str) and self.body.truncate_prompt_tokens is None:
            return given
        return self.context.tokenizer.decode(self.requests[index].prompt_ids)

    def _cursor(self, delta: Delta) -> _Cursor:
        if (index := self.index(delta)) not in self._cursors:
            prompt_ids = self.requests[delta.prompt_index].prompt_ids
            detokenizer = Detokenizer(
                self.context.tokenizer.spelling, prompt_ids, self.body.skip_special_tokens
            )
            start = len(self._prompt_text(delta.prompt_index)) if self.body.echo else 0
            self._cursors[index] = cursor = _Cursor(detokenizer, start)
            for token in self.delivered_ids.get(index, ()):
                cursor.advance(token)
        return self._cursors[index]

    def _logprobs(self, delta: Delta, echoed: str | None) -> Json:
        prompt_ids = self.requests[delta.prompt_index].prompt_ids
        tokens = delta.token_ids
        offsets: Iterator[int] = map(self._cursor(delta).advance, tokens)
        if echoed is not None:
            tokens = [*prompt_ids, *tokens]
            offsets = chain(self._prompt_offsets(prompt_ids, echoed), offsets)

        def scored(top_k: int | None) -> Iterator[Row | None]:
            if echoed is not None:
                yield None  # nothing predicts the first token
                yield from rows(delta.prompt_scores, top_k)
            yield from rows(delta.scores, top_k)

        return {
            "tokens": Lazy(map(self.spell, tokens)),
            "token_logprobs": Lazy(row and row.logprob for row in scored(0)),
            "text_offset": Lazy(offsets),
            "top_logprobs": Lazy(row and top_by_text(row, self.spell) for row in scored(self.body.logprobs)),
        }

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
