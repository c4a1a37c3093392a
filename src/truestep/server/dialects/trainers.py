"""RL trainers' routes: vLLM's, which prime-rl and TRL call, and SGLang's, which slime calls."""

import uuid
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Annotated, Any, NotRequired, cast

from typing_extensions import TypedDict

from truestep.engine.chat import Usage
from truestep.errors import InvalidRequestError
from truestep.images import Prompt
from truestep.request import Choice, Completion, FinishReason, Request, SamplingParams, Scoring
from truestep.server.bodies import FAIL_FAST, Body, IdLists, Ids, Texts, idle_values, must_be, option
from truestep.server.context import RequestContext
from truestep.server.errors import spelled_as
from truestep.server.fields import (
    RoutingFields,
    SamplingFields,
    StructureFields,
    TargetFields,
    one_or_many,
    sampling_option,
)
from truestep.server.reference import COMPUTES, Routes
from truestep.server.replies import (
    Alternative,
    ChatLogprobs,
    FromWeights,
    Lazy,
    PromptLogprobs,
    RoutedExperts,
    Row,
    TokenUsage,
    doc,
    packed,
    prompt_logprobs,
    routed_experts,
    rows,
    scored_tokens,
    token_usage,
)
from truestep.text.detokenizer import Detokenizer
from truestep.text.tokenizer import Tokenizer

routes = Routes()


class VllmSampling(SamplingFields, RoutingFields, StructureFields):
    harmless = frozenset({"output_kind", "detokenize", "spaces_between_special_tokens"})
    unsupported = idle_values(extra_args=({},))

    max_tokens: int | None = sampling_option("max_tokens")
    logprobs: int | None = sampling_option("logprobs")
    prompt_logprobs: int | None = sampling_option("prompt_logprobs")


class TokenGenerateBody(TargetFields):
    unsupported = idle_values(stream=(False,), features=())

    request_id: str | None = option(None, "Repeated in the reply.")
    token_ids: Ids = option(..., "The prompt.")
    sampling_params: VllmSampling = option(VllmSampling(), "How to sample, and what to score.")


class TokenChoice(TypedDict):
    index: int
    token_ids: list[int]
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason
    routed_experts: NotRequired[RoutedExperts]


class TokenGeneration(FromWeights):
    request_id: str
    choices: Iterable[TokenChoice]
    prompt_logprobs: PromptLogprobs | None
    usage: TokenUsage


@routes.post("/inference/v1/generate", errors=COMPUTES, task="generate")
async def generate_tokens(body: TokenGenerateBody, context: RequestContext) -> TokenGeneration:
    """Continue and score token ids, as vLLM does."""
    params = body.sampling_params
    sampling = params.sampling(
        max_tokens=params.max_tokens,
        logprobs=params.logprobs,
        prompt_logprobs=params.prompt_logprobs,
        **params.routing(context),
    )
    target, grammar = body.target(context), await params.compile_grammar(context)
    request = Request(prompt_ids=body.token_ids, sampling=sampling, grammar=grammar, **target)
    with spelled_as(prompt="token_ids"):
        [completion] = await context.complete([request])

    def written(index: int, choice: Choice) -> TokenChoice:
        scored = ChatLogprobs(content=Lazy(scored_tokens(rows(choice.scores), _alternative)))
        entry: TokenChoice = {
            "index": index,
            "token_ids": choice.token_ids,
            "logprobs": None if params.logprobs is None else scored,
            "finish_reason": choice.finish_reason,
        }
        if choice.routed_experts is not None:
            entry["routed_experts"] = routed_experts(choice.routed_experts)
        return entry

    scored = None
    if params.prompt_logprobs is not None:
        scored = prompt_logprobs(
            completion.prompt_scores, params.prompt_logprobs, context.tokenizer.token_text
        )
    return {
        "request_id": body.request_id or uuid.uuid4().hex,
        "model": body.model or context.model_name,
        "weights_version": completion.weights_version,
        "choices": Lazy(written(index, choice) for index, choice in enumerate(completion.choices)),
        "prompt_logprobs": scored,
        "usage": token_usage(Usage.of([completion])),
    }


def _alternative(token: int, logprob: float) -> Alternative:
    # Clients of vLLM before 0.32 read `token`, and later ones `token_id`.
    return {"token": f"token_id:{token}", "token_id": token, "logprob": logprob}


ImageData = Annotated[
    str | Annotated[list[str | Texts | None], FAIL_FAST],
    must_be("an image as a string, a list of them, or for several prompts one of those for each"),
]


class SglangSampling(SamplingFields):
    unsupported = idle_values(json_schema=(), regex=(), ebnf=(), stop_regex=([],))

    max_new_tokens: int = option(128, "The most tokens in a choice.")
    min_new_tokens: int | None = option(None, "The same as `min_tokens`.")
    sampling_seed: int | None = option(None, "The same as `seed`.")
    no_stop_trim: bool = option(False, "Keep the stop string or token in the text.")


class SglangBody(Body):
    harmless = frozenset({"log_metrics"})
    unsupported = idle_values(
        stream=(False,),
        token_ids_logprob=([],),
        input_embeds=(),
        audio_data=([],),
        video_data=([],),
        custom_logit_processor=(),
        session_params=({},),
        return_hidden_states=(False,),
    )

    text: Annotated[str | Texts, must_be("a string or a list of strings")] | None = option(
        None, "One prompt or a list; or give `input_ids`."
    )
    input_ids: Annotated[Ids | IdLists, must_be("token ids, or a list of them")] | None = option(
        None, "One prompt or a list, as token ids."
    )
    image_data: ImageData | None = option(None, "An image or a list; with several prompts, one for each.")
    mm_processor_kwargs: dict[str, Any] | None = option(None, "Options of the image processor.")
    sampling_params: SglangSampling = option(SglangSampling(), "How to sample.")
    return_logprob: bool = option(False, "Add the scores of the prompt and of the output.")
    logprob_start_len: int = option(-1, "The prompt token that the scores start at; -1 is the last.")
    top_logprobs_num: int = option(0, "Add this many of the likeliest tokens at each position.")
    return_text_in_logprobs: bool = option(False, "Fill in each scored token's text.")
    return_routed_experts: bool = option(False, "Add the experts that each token was routed to.")
    routed_experts_start_len: int = option(0, "Leave out those of this many prompt tokens.")
    lora_path: str | None = option(None, "An adapter's name.")
    rid: str | None = option(None, "Repeated in the reply, as `meta_info.id`.")
    priority: int = option(0, "Lower runs first.")
    cache_salt: str | None = option(None, "Share cached prompts only with requests that have the same salt.")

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


SglangRow = Annotated[tuple[float | None, int, str | None], doc("A score, an id and its text.")]


class SglangFinish(TypedDict):
    type: FinishReason
    length: NotRequired[int]
    matched: NotRequired[str | int]


class SglangMeta(TypedDict):
    id: str
    finish_reason: SglangFinish
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    weight_version: str
    routed_experts: NotRequired[
        Annotated[str, doc("int32 in base64: `[tokens - 1, layers, experts a token]`.")]
    ]
    input_token_logprobs: NotRequired[Iterable[SglangRow]]
    output_token_logprobs: NotRequired[Iterable[SglangRow]]
    input_top_logprobs: NotRequired[Iterable[list[SglangRow] | None]]
    output_top_logprobs: NotRequired[Iterable[list[SglangRow]]]


class SglangResult(TypedDict):
    text: str
    output_ids: list[int]
    meta_info: SglangMeta
    weights_version: str


@routes.post("/generate", errors=COMPUTES, task="generate", named_by=("lora_path", "model"))
async def generate(body: SglangBody, context: RequestContext) -> SglangResult | Iterable[SglangResult]:
    """Continue and score prompts, as SGLang does."""
    adapter = context.adapter(body.lora_path)
    given = body.text if body.input_ids is None else body.input_ids
    if not given or (body.text is not None and body.input_ids is not None):
        raise InvalidRequestError("give either text or input_ids, and not empty", "input_ids")
    if body.logprob_start_len < -1:
        raise InvalidRequestError("logprob_start_len must be -1 or more", "logprob_start_len")
    prompts, params = one_or_many(given), body.sampling_params
    synonyms = {"min_tokens": params.min_new_tokens, "seed": params.sampling_seed}
    sampling = params.sampling(
        max_tokens=params.max_new_tokens,
        logprobs=body.top_logprobs_num if body.return_logprob else None,
        return_routed_experts=body.return_routed_experts,
        routed_experts_prompt_start=body.routed_experts_start_len,
        **{name: value for name, value in synonyms.items() if value is not None},
    )
    context.engine.check_choices(len(prompts) * max(sampling.n, 1))
    images = body.images(len(prompts))
    if any(images) and not context.engine.prompter.takes_images:
        raise InvalidRequestError("this model takes no images", "image_data")
    # A short path can stand for a large file, and every file is held until the call ends.
    if (count := sum(map(len, images))) > (limit := context.engine.config.limits.max_images):
        raise InvalidRequestError(
            f"the call has {count} images, but the limit is {limit} (--max-images)", "image_data"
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
    with spelled_as(
        max_tokens="max_new_tokens",
        min_tokens="min_new_tokens",
        logprobs="top_logprobs_num",
        routed_experts_prompt_start="routed_experts_start_len",
    ):
        completions = await context.complete(requests)
    results = (
        _result(body, sampling, context.tokenizer, completion, choice)
        for completion in completions
        for choice in completion.choices
    )
    return next(results) if prompts is not given and sampling.n == 1 else Lazy(results)


def _result(
    body: SglangBody, sampling: SamplingParams, tokenizer: Tokenizer, completion: Completion, choice: Choice
) -> SglangResult:
    text = choice.text
    if choice.finish_reason == "length":
        finish: SglangFinish = {"type": "length", "length": len(choice.token_ids)}
    else:
        matched = choice.token_ids[-1] if choice.stop_reason is None else choice.stop_reason
        finish = {"type": "stop", "matched": matched}
        if body.sampling_params.no_stop_trim and isinstance(matched, str):
            text += matched
        elif body.sampling_params.no_stop_trim:
            before = completion.prompt_token_ids + choice.token_ids[:-1]
            skip = sampling.skip_special_tokens
            text += Detokenizer(tokenizer.spelling, before, skip).push(choice.token_ids[-1])
    meta: SglangMeta = {
        "id": body.rid or uuid.uuid4().hex,
        "finish_reason": finish,
        "prompt_tokens": len(completion.prompt_token_ids),
        "completion_tokens": len(choice.token_ids),
        "cached_tokens": completion.cached_tokens,
        "weight_version": completion.weights_version,
    }
    if choice.routed_experts is not None:
        meta["routed_experts"] = packed(choice.routed_experts.astype("int32"))
    if body.return_logprob:
        _add_logprobs(meta, body, tokenizer, completion, choice)
    return {
        "text": text,
        "output_ids": choice.token_ids,
        "meta_info": meta,
        "weights_version": completion.weights_version,
    }


def _add_logprobs(
    meta: SglangMeta, body: SglangBody, tokenizer: Tokenizer, completion: Completion, choice: Choice
) -> None:
    def triple(token: int, logprob: float | None) -> SglangRow:
        return logprob, token, tokenizer.token_text(token) if body.return_text_in_logprobs else None

    def chosen(row: Row) -> SglangRow:
        return triple(row.token, row.logprob)

    def top(row: Row) -> list[SglangRow]:
        return [triple(token, logprob) for token, logprob in row.top]

    prompt_ids = completion.prompt_token_ids
    first = triple(prompt_ids[body.first_row(prompt_ids)], None)
    meta["input_token_logprobs"] = Lazy(chain([first], map(chosen, rows(completion.prompt_scores, 0))))
    meta["output_token_logprobs"] = Lazy(map(chosen, rows(choice.scores, 0)))
    if body.top_logprobs_num:
        meta["input_top_logprobs"] = Lazy(chain([None], map(top, rows(completion.prompt_scores))))
        meta["output_top_logprobs"] = Lazy(map(top, rows(choice.scores)))
