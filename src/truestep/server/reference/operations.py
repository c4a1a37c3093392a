"""The server's routes, as the document lists them. Each brings its own body and description."""

from collections.abc import Iterable
from inspect import getdoc, signature
from typing import Any

from fastapi.routing import APIRoute, APIRouter

from truestep.server.reference import openai_replies as openai
from truestep.server.reference import other_replies as other
from truestep.server.reference.document import Failure, Operation

_READS = (400, 404, 413)
_COMPUTES = (*_READS, 429, 500, 503)
_UPDATES = (400, 403, 413, 503)

# Routes write their replies by hand, for speed. A test holds real ones against these.
_REPLIES: dict[str, dict[str, Any]] = {
    "/v1/completions": {
        "reply": openai.TextCompletion,
        "event": openai.TextCompletion | Failure,
        "errors": (*_COMPUTES, 409),
    },
    "/v1/chat/completions": {
        "reply": openai.ChatCompletion,
        "event": openai.ChatChunk | Failure,
        "errors": (*_COMPUTES, 409),
    },
    "/v1/embeddings": {"reply": openai.Embeddings, "errors": _COMPUTES},
    "/v1/logprobs": {"reply": other.ScoredResponses, "errors": _COMPUTES},
    "/score": {"reply": other.ViewScores, "errors": _COMPUTES},
    "/inference/v1/generate": {"reply": other.TokenGeneration, "errors": _COMPUTES},
    "/generate": {"reply": other.SglangResult | list[other.SglangResult], "errors": _COMPUTES},
    "/tokenize": {"reply": other.Tokens, "errors": (*_READS, 429)},
    "/detokenize": {"reply": other.Text, "errors": _READS},
    "/tokenizer_info": {"reply": other.TokenizerInfo},
    "/health": {"reply": other.Health, "errors": (503,)},
    "/metrics": {"reply": str},
    "/v1/models": {"reply": openai.Models, "errors": (503,)},
    "/v1/models/{model}": {"reply": openai.Model, "errors": (404,)},
    "/v1/load_lora_adapter": {"reply": other.Update, "errors": _UPDATES},
    "/v1/unload_lora_adapter": {"reply": other.Update, "errors": (*_UPDATES, 404)},
    "/update_weights_from_disk": {"reply": other.Update, "errors": _UPDATES},
    "/reset_prefix_cache": {"reply": other.Update, "errors": (503,)},
}


def operations_of(routers: Iterable[APIRouter]) -> list[Operation]:
    return [_operation(x) for router in routers for x in router.routes if isinstance(x, APIRoute)]


def _operation(route: APIRoute) -> Operation:
    body = signature(route.endpoint).parameters.get("body")
    return Operation(
        method=min(route.methods or ()),
        path=route.path_format,
        description=getdoc(route.endpoint) or "",
        body=body.annotation if body else None,
        **_REPLIES[route.path_format],
    )
