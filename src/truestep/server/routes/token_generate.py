"""`/inference/v1/generate`: vLLM's ids-in, ids-out route, which prime-rl and TRL call."""

import uuid

from fastapi import APIRouter, Response

from truestep.request import Choice, Request
from truestep.server.bodies import Ids, JsonRoute, idle_values
from truestep.server.context import Context
from truestep.server.errors import spelled_as
from truestep.server.fields import SamplingFields, TargetFields
from truestep.server.generation import GenerationFields
from truestep.server.logprobs import chat_logprobs, prompt_logprobs
from truestep.server.replies import Json, JsonReply, Lazy
from truestep.server.structured import StructureFields
from truestep.server.usage import total_usage

router = APIRouter(route_class=JsonRoute)


class VllmSampling(SamplingFields, StructureFields):
    harmless = frozenset({"output_kind", "detokenize", "spaces_between_special_tokens"})
    unsupported = idle_values(**GenerationFields.unsupported, extra_args=({},))

    max_tokens: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None


class TokenGenerateBody(TargetFields):
    unsupported = idle_values(stream=(False,), features=())

    request_id: str | None = None
    token_ids: Ids
    sampling_params: VllmSampling = VllmSampling()


@router.post("/inference/v1/generate")
async def generate_tokens(body: TokenGenerateBody, context: Context) -> Response:
    """Continue and score token ids, as vLLM does."""
    params = body.sampling_params
    sampling = params.sampling(
        max_tokens=params.max_tokens, logprobs=params.logprobs, prompt_logprobs=params.prompt_logprobs
    )
    target, grammar = body.target(context), await params.grammar(context)
    request = Request(prompt_ids=body.token_ids, sampling=sampling, grammar=grammar, **target)
    with spelled_as(prompt="token_ids"):
        [completion] = await context.complete([request])

    def written(index: int, choice: Choice) -> Json:
        return {
            "index": index,
            "token_ids": choice.token_ids,
            "logprobs": None if params.logprobs is None else chat_logprobs(choice.scores, _name),
            "finish_reason": choice.finish_reason,
        }

    scored = None
    if params.prompt_logprobs is not None:
        scored = prompt_logprobs(
            completion.prompt_scores, params.prompt_logprobs, context.tokenizer.token_text
        )
    return JsonReply(
        {
            "request_id": body.request_id or uuid.uuid4().hex,
            "model": body.model or context.model_name,
            "weights_version": completion.weights_version,
            "choices": Lazy(written(index, choice) for index, choice in enumerate(completion.choices)),
            "prompt_logprobs": scored,
            "usage": total_usage([completion]),
        }
    )


def _name(token: int) -> Json:
    # Clients of vLLM before 0.32 read `token`, and later ones `token_id`.
    return {"token": f"token_id:{token}", "token_id": token}
