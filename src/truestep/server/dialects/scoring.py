"""A teacher's scores: `/v1/logprobs` for many responses to one prompt, `/score` for views of a scene."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NotRequired

from numpy.typing import NDArray
from typing_extensions import TypedDict

from truestep.errors import BadImageError, ContextLengthError, InvalidRequestError
from truestep.request import Completion
from truestep.server.bodies import FAIL_FAST, Body, IdLists, Ids, TextOrIds, idle_values, must_be, option
from truestep.server.context import RequestContext
from truestep.server.errors import spelled_as
from truestep.server.fields import PromptFields, TargetFields
from truestep.server.reference import COMPUTES, Routes
from truestep.server.replies import FromWeights, Lazy, doc, floored, packed
from truestep.server.settings import ServerSettings
from truestep.text.chat import ChatRequest

routes = Routes()

Candidates = Annotated[
    Ids | Annotated[list[IdLists], FAIL_FAST],
    must_be("a list of token ids, or for each response a list of token ids for each position"),
]


class ScoringBody(PromptFields, TargetFields):
    harmless = frozenset({"user", "metadata"})

    responses: Annotated[list[TextOrIds], FAIL_FAST] = option(
        ..., "Texts, each tokenised alone, or id lists."
    )
    top_logprobs: int = option(0, "Add this many of the likeliest tokens at each position.")
    candidate_ids: Candidates | None = option(None, "Add these tokens' scores.")
    return_entropy: bool = option(False, "Add the entropy at each position, in nats.")
    temperature: float = option(1.0, "Divide the logits by this first.")
    encoding_format: Literal["float", "base64"] = option("float", "`base64` packs the arrays of scores.")
    tokenizer_sha256: str | None = option(None, "Refuse unless this is the tokenizer's fingerprint.")


class ScoredResponse(TypedDict):
    index: int
    token_ids: list[int]
    token_logprobs: Annotated[list[float] | str, doc("As `base64`, arrays are little-endian, by rows.")]
    top_ids: NotRequired[Annotated[Iterable[list[int]] | str, doc("With `top_logprobs`; best first.")]]
    top_logprobs: NotRequired[Iterable[list[float]] | str]
    candidate_logprobs: NotRequired[Iterable[list[float]] | str]
    entropy: NotRequired[list[float] | str]


class ScoringUsage(TypedDict):
    prompt_tokens: int
    response_tokens: int
    total_tokens: int
    cached_tokens: int


class ScoredResponses(FromWeights):
    object: Literal["list"]
    temperature: float
    encoding_format: Literal["float", "base64"]
    data: Iterable[ScoredResponse]
    usage: ScoringUsage


@routes.post("/v1/logprobs", errors=COMPUTES, task="generate")
async def score(body: ScoringBody, context: RequestContext) -> ScoredResponses:
    """Score each token of each response, computing the prompt once."""
    target = body.target(context)
    context.engine.require_task("generate")
    ours = context.tokenizer.fingerprint
    if body.tokenizer_sha256 is not None and body.tokenizer_sha256.lower() != ours:
        message = f"tokenizer_sha256 is not the served tokenizer's, {ours}: the same ids mean other tokens"
        raise InvalidRequestError(message, "tokenizer_sha256")
    context.engine.check_choices(len(body.responses))
    prompt = await body.make_prompt(context)
    with spelled_as(top_k="top_logprobs", candidates="candidate_ids"):
        requests = await asyncio.to_thread(
            context.engine.scoring_requests,
            prompt,
            body.responses,
            top_k=body.top_logprobs,
            temperature=body.temperature,
            candidates=body.candidate_ids,
            **target,
        )
        completions = await context.complete(requests)
    response_tokens = sum(len(completion.prompt_token_ids) - len(prompt.ids) for completion in completions)
    return {
        "object": "list",
        "model": body.model or context.model_name,
        "weights_version": completions[0].weights_version,
        "temperature": body.temperature,
        "encoding_format": body.encoding_format,
        "data": Lazy(_entry(index, completion, body) for index, completion in enumerate(completions)),
        "usage": {
            "prompt_tokens": len(prompt.ids),
            "response_tokens": response_tokens,
            "total_tokens": len(prompt.ids) + response_tokens,
            "cached_tokens": sum(completion.cached_tokens for completion in completions),
        },
    }


def _entry(index: int, completion: Completion, body: ScoringBody) -> ScoredResponse:
    def write(array: NDArray[Any]) -> Any:
        if body.encoding_format == "base64":
            return packed(array)
        return array.tolist() if array.ndim == 1 else Lazy(row.tolist() for row in array)

    scores = completion.prompt_scores
    assert scores is not None
    logprobs = write(floored(scores.token_logprobs))
    entry = ScoredResponse(index=index, token_ids=scores.token_ids.tolist(), token_logprobs=logprobs)
    if body.top_logprobs:
        entry["top_ids"], entry["top_logprobs"] = write(scores.top_ids), write(floored(scores.top_logprobs))
    if body.candidate_ids is not None:
        entry["candidate_logprobs"] = write(floored(scores.candidate_logprobs))
    if body.return_entropy:
        entry["entropy"] = write(scores.entropy)
    return entry


class ViewsBody(Body):
    unsupported = idle_values(temperature=(1,))

    question: str = option(..., "The text after the images.")
    image_paths: Annotated[dict[str, str], must_be("an object from view names to paths")] = option(
        ..., "From each view's name to a file below `--media-root`."
    )
    response_ids: Ids = option(..., "The tokens to score.")


class ViewScores(TypedDict):
    token_logps: list[float]
    prompt_tokens: int
    response_tokens: int


@routes.post("/score", errors=COMPUTES, task="generate")
async def score_views(body: ViewsBody, context: RequestContext) -> ViewScores:
    """Score each token of a response, given the views and then the question as one user message."""
    response = body.response_ids
    if not response:
        raise InvalidRequestError("response_ids is empty")
    views = choose_views(body.image_paths, context.settings)
    parts = [{"type": "image", "path": body.image_paths[name]} for name in views]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": body.question}]}]
    try:
        prompt = (await context.prepare_chat(lambda: ChatRequest(messages=messages))).prompt
    except BadImageError as error:
        view = f"view {error.index} ({views[error.index]!r:.100})"
        raise InvalidRequestError(f"{view}: {error}", "image_paths") from error
    if (total := len(prompt.ids) + len(response)) > (limit := context.engine.max_model_len):
        raise ContextLengthError(
            f"the prompt has {len(prompt.ids)} tokens and the response {len(response)}, {total} in all, "
            f"but the maximum context length is {limit}"
        )
    with spelled_as(responses="response_ids"):
        requests = context.engine.scoring_requests(prompt, [response])
    [completion] = await context.complete(requests)
    assert completion.prompt_scores is not None
    return {
        "token_logps": floored(completion.prompt_scores.token_logprobs).tolist(),
        "prompt_tokens": len(prompt.ids),
        "response_tokens": len(response),
    }


def choose_views(given: Mapping[str, str], settings: ServerSettings) -> list[str]:
    """The names of the views that go into the prompt, in order. Only `--num-views` leaves any out."""
    order, count = settings.view_names, settings.num_views
    chosen = (order or list(given))[:count]
    if missing := [name for name in chosen if name not in given]:
        raise InvalidRequestError(
            f"too few views: image_paths lacks {missing}, and --view-order asks for {chosen}"
        )
    if len(chosen) < (count or 1):
        needed = f"--num-views is {count}" if count else "at least one is needed"
        raise InvalidRequestError(f"too few views: image_paths has {len(given)}, but {needed}")
    if count is None and len(given) > len(chosen):
        strays = [name for name in given if name not in chosen]
        raise InvalidRequestError(f"image_paths has views that --view-order does not name: {strays!r:.200}")
    return chosen
