"""`/v1/logprobs`: the scores of many responses to one prompt."""

import asyncio
import base64
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from numpy.typing import NDArray

from truestep.errors import InvalidRequestError
from truestep.request import Completion
from truestep.server.bodies import FAIL_FAST, IdLists, Ids, JsonRoute, TextOrIds, must_be
from truestep.server.context import Context
from truestep.server.errors import spelled_as
from truestep.server.fields import PromptFields, TargetFields
from truestep.server.logprobs import floored
from truestep.server.replies import Json, JsonReply, Lazy

router = APIRouter(route_class=JsonRoute)

Candidates = Annotated[
    Ids | Annotated[list[IdLists], FAIL_FAST],
    must_be("a list of token ids, or for each response a list of token ids for each position"),
]


class ScoringBody(PromptFields, TargetFields):
    harmless = frozenset({"user", "metadata"})

    responses: Annotated[list[TextOrIds], FAIL_FAST]
    top_logprobs: int = 0
    candidate_ids: Candidates | None = None
    return_entropy: bool = False
    temperature: float = 1.0
    encoding_format: Literal["float", "base64"] = "float"
    tokenizer_sha256: str | None = None


@router.post("/v1/logprobs")
async def score(body: ScoringBody, context: Context) -> Response:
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
    return JsonReply(
        {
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
    )


def _entry(index: int, completion: Completion, body: ScoringBody) -> Json:
    scores = completion.prompt_scores
    assert scores is not None
    arrays: dict[str, NDArray[Any]] = {"token_logprobs": floored(scores.token_logprobs)}
    if body.top_logprobs:
        arrays |= {"top_ids": scores.top_ids, "top_logprobs": floored(scores.top_logprobs)}
    if body.candidate_ids is not None:
        arrays["candidate_logprobs"] = floored(scores.candidate_logprobs)
    if body.return_entropy:
        arrays["entropy"] = scores.entropy
    write = _base64 if body.encoding_format == "base64" else _numbers
    written = {name: write(array) for name, array in arrays.items()}
    return {"index": index, "token_ids": scores.token_ids.tolist(), **written}


def _base64(array: NDArray[Any]) -> bytes:
    return base64.b64encode(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())


def _numbers(array: NDArray[Any]) -> Any:
    return array.tolist() if array.ndim == 1 else Lazy(row.tolist() for row in array)
