"""`/v1/embeddings`."""

import asyncio
import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response

from truestep.scores import Floats
from truestep.server.bodies import IdLists, Ids, JsonRoute, Texts, idle_values, must_be
from truestep.server.context import Context
from truestep.server.errors import spelled_as
from truestep.server.fields import TargetFields
from truestep.server.replies import JsonReply, Lazy

router = APIRouter(route_class=JsonRoute)

WHOLE_CONTEXT = -1


class EmbeddingBody(TargetFields):
    harmless = frozenset({"user"})
    unsupported = idle_values(add_special_tokens=(True,))

    input: Annotated[str | Ids | Texts | IdLists, must_be("a string, token ids, or a list of either")]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate_prompt_tokens: int | None = None

    def inputs(self) -> Sequence[str | list[int]]:
        given: Any = self.input
        is_one = isinstance(given, str) or (given and isinstance(given[0], int))
        return [given] if is_one else list(given)

    def truncate(self) -> bool | int:
        count = self.truncate_prompt_tokens
        return False if count is None else True if count == WHOLE_CONTEXT else count


@router.post("/v1/embeddings")
async def embed(body: EmbeddingBody, context: Context) -> Response:
    """One vector for each input."""
    target, embedder = body.target(context), context.engine.embedder
    with spelled_as(prompt="input", truncate="truncate_prompt_tokens"):
        requests = await asyncio.to_thread(
            embedder.requests,
            body.inputs(),
            prompt_name=body.prompt_name,
            truncate=body.truncate(),
            dimensions=body.dimensions,
            **target,
        )
        completions = await context.complete(requests)
    vectors = await asyncio.to_thread(embedder.vectors, completions, body.dimensions)
    write = _base64 if body.encoding_format == "base64" else _numbers
    tokens = sum(len(request.prompt_ids) for request in requests)
    return JsonReply(
        {
            "object": "list",
            "model": body.model or context.model_name,
            "weights_version": completions[0].weights_version,
            "data": Lazy(
                {"object": "embedding", "index": index, "embedding": write(vector)}
                for index, vector in enumerate(vectors)
            ),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
    )


def _base64(vector: Floats) -> bytes:
    return base64.b64encode(vector.astype("<f4", copy=False).tobytes())


def _numbers(vector: Floats) -> Any:
    return vector.tolist()
