"""`/generate`: SGLang's route, which slime calls for rollouts and for a teacher's scores."""

import uuid
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any, cast

from fastapi import APIRouter, Response

from truestep.errors import InvalidRequestError
from truestep.images import Prompt
from truestep.request import Choice, Completion, Request, Scoring
from truestep.server.bodies import FAIL_FAST, Body, IdLists, Ids, JsonRoute, Texts, idle_values, must_be
from truestep.server.context import Context
from truestep.server.errors import spelled_as
from truestep.server.fields import SamplingFields
from truestep.server.logprobs import Row, rows
from truestep.server.replies import Json, JsonReply, Lazy
from truestep.text.detokenizer import Detokenizer
from truestep.text.tokenizer import Tokenizer

router = APIRouter(route_class=JsonRoute)

ImageData = Annotated[
    str | Annotated[list[str | Texts | None], FAIL_FAST],
    must_be("an image as a string, a list of them, or for several prompts one of those for each"),
]


class SglangSampling(SamplingFields):
    unsupported = idle_values(spaces_between_special_tokens=(False,), json_schema=(), regex=(), ebnf=())

    max_new_tokens: int = 128
    min_new_tokens: int | None = None
    sampling_seed: int | None = None
    no_stop_trim: bool = False


class SglangBody(Body):
    harmless = frozenset({"log_metrics"})
    unsupported = idle_values(
        stream=(False,),
        token_ids_logprob=([],),
        return_hidden_states=(False,),
        return_routed_experts=(False,),
    )

    text: Annotated[str | Texts, must_be("a string or a list of strings")] | None = None
    input_ids: Annotated[Ids | IdLists, must_be("token ids, or a list of them")] | None = None
    image_data: ImageData | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    sampling_params: SglangSampling = SglangSampling()
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: int = 0
    return_text_in_logprobs: bool = False
    lora_path: str | None = None  # an adapter's name, as in SGLang
    rid: str | None = None
    priority: int = 0
    cache_salt: str | None = None

    def images(self, prompts: int) -> list[list[str]]:
        """Each prompt's images. As in SGLang, a lone image goes with every prompt."""
        given = self.image_data
        if given is None or given == []:
            return []
        if isinstance(given, str):
            return [[given]] * prompts
        if prompts == 1 and all(isinstance(entry, str) for entry in given):
            return [cast(list[str], given)]
        if len(given) != prompts:
            raise InvalidRequestError(
                f"image_data has {len(given)} entries for {prompts} prompts: give one for each", "image_data"
            )
        return [[entry] if isinstance(entry, str) else entry or [] for entry in given]

    def first_row(self, prompt_ids: Sequence[int]) -> int:
        """The prompt token that `input_token_logprobs` starts at. It has no score itself."""
        last = len(prompt_ids) - 1
        return last if self.logprob_start_len == -1 else min(self.logprob_start_len, last)


@router.post("/generate")
async def generate(body: SglangBody, context: Context) -> Response:
    """Continue and score prompts, as SGLang does."""
    adapter = context.adapter(body.lora_path)
    given = body.text if body.input_ids is None else body.input_ids
    if not given or (body.text is not None and body.input_ids is not None):
        raise InvalidRequestError("give either text or input_ids, and not empty", "input_ids")
    if body.logprob_start_len < -1:
        raise InvalidRequestError("logprob_start_len must be -1 or more", "logprob_start_len")
    single = isinstance(given, str) or isinstance(given[0], int)
    prompts = cast(Sequence[str | list[int]], [given] if single else given)
    params = body.sampling_params
    context.engine.check_choices(len(prompts) * max(params.n, 1))
    images = body.images(len(prompts))
    if any(images) and not context.engine.prompter.takes_images:
        raise InvalidRequestError("this model takes no images", "image_data")
    # A short path can stand for a large file, and every file is held until the call ends.
    if (count := sum(map(len, images))) > (limit := context.engine.config.limits.max_images):
        raise InvalidRequestError(
            f"the call has {count} images, but the limit is {limit} (--max-images)", "image_data"
        )
    sampling = params.sampling(
        max_tokens=params.max_new_tokens,
        min_tokens=params.min_tokens if params.min_new_tokens is None else params.min_new_tokens,
        seed=params.seed if params.sampling_seed is None else params.sampling_seed,
        logprobs=body.top_logprobs_num if body.return_logprob else None,
    )

    def request(prompt: Prompt) -> Request:
        start = body.first_row(prompt.ids) + 1
        scored = body.return_logprob and start < len(prompt.ids)
        return Request.from_prompt(
            prompt,
            sampling=sampling,
            scoring=Scoring(start=start, top_k=body.top_logprobs_num) if scored else None,
            adapter=adapter,
            priority=body.priority,
            cache_salt=body.cache_salt,
        )

    made = await context.plain_prompts(
        prompts, images, mm_processor_kwargs=body.mm_processor_kwargs, allow_bare_base64=True
    )
    requests = [request(prompt) for prompt in made]
    with spelled_as(max_tokens="max_new_tokens", min_tokens="min_new_tokens", logprobs="top_logprobs_num"):
        completions = await context.complete(requests)
    results = (
        _result(body, context.tokenizer, completion, choice)
        for completion in completions
        for choice in completion.choices
    )
    return JsonReply(next(results) if single and params.n == 1 else Lazy(results))


def _result(body: SglangBody, tokenizer: Tokenizer, completion: Completion, choice: Choice) -> Json:
    text = choice.text
    if choice.finish_reason == "length":
        finish: Json = {"type": "length", "length": len(choice.token_ids)}
    else:
        matched = choice.token_ids[-1] if choice.stop_reason is None else choice.stop_reason
        finish = {"type": "stop", "matched": matched}
        if body.sampling_params.no_stop_trim and isinstance(matched, str):
            text += matched
        elif body.sampling_params.no_stop_trim:
            before = completion.prompt_token_ids + choice.token_ids[:-1]
            skip = body.sampling_params.skip_special_tokens
            text += Detokenizer(tokenizer.spelling, before, skip).push(choice.token_ids[-1])
    meta = {
        "id": body.rid or uuid.uuid4().hex,
        "finish_reason": finish,
        "prompt_tokens": len(completion.prompt_token_ids),
        "completion_tokens": len(choice.token_ids),
        "cached_tokens": completion.cached_tokens,
        "weight_version": completion.weights_version,
    }
    if body.return_logprob:
        meta |= _logprobs(body, tokenizer, completion, choice)
    return {
        "text": text,
        "output_ids": choice.token_ids,
        "meta_info": meta,
        "weights_version": completion.weights_version,
    }


def _logprobs(body: SglangBody, tokenizer: Tokenizer, completion: Completion, choice: Choice) -> Json:
    def triple(token: int, logprob: float | None) -> list[Any]:
        return [logprob, token, tokenizer.token_text(token) if body.return_text_in_logprobs else None]

    def chosen(row: Row) -> list[Any]:
        return triple(row.token, row.logprob)

    def top(row: Row) -> list[list[Any]]:
        return [triple(token, logprob) for token, logprob in row.top]

    prompt_ids = completion.prompt_token_ids
    first = triple(prompt_ids[body.first_row(prompt_ids)], None)
    fields = {
        "input_token_logprobs": Lazy(chain([first], map(chosen, rows(completion.prompt_scores, 0)))),
        "output_token_logprobs": Lazy(map(chosen, rows(choice.scores, 0))),
    }
    if body.top_logprobs_num:
        fields["input_top_logprobs"] = Lazy(chain([None], map(top, rows(completion.prompt_scores))))
        fields["output_top_logprobs"] = Lazy(map(top, rows(choice.scores)))
    return fields
