"""OpenAI's `/v1/embeddings`."""

import asyncio
from collections.abc import Iterable
from typing import Literal

from typing_extensions import TypedDict

from truestep.server.bodies import Prompts, idle_values, option
from truestep.server.context import RequestContext
from truestep.server.errors import spelled_as
from truestep.server.fields import TargetFields, one_or_many
from truestep.server.reference import COMPUTES, Routes
from truestep.server.replies import FromWeights, Lazy, packed

routes = Routes()

WHOLE_CONTEXT = -1


class EmbeddingBody(TargetFields):
    harmless = frozenset({"user"})
    unsupported = idle_values(add_special_tokens=(True,))

    input: Prompts = option(..., "Text, token ids, or a list of either.")
    encoding_format: Literal["float", "base64"] = option("float", "`base64` packs little-endian float32.")
    dimensions: int | None = option(None, "Keep only the first dimensions of each vector.")
    prompt_name: str | None = option(None, "Put one of the checkpoint's named prompts before each text.")
    truncate_prompt_tokens: int | None = option(None, "Cut each input to K tokens; -1 cuts to the context.")

    def truncate(self) -> bool | int:
        count = self.truncate_prompt_tokens
        return False if count is None else True if count == WHOLE_CONTEXT else count


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Embeddings(FromWeights):
    object: Literal["list"]
    data: Iterable[Embedding]
    usage: EmbeddingUsage


@routes.post("/v1/embeddings", errors=COMPUTES)
async def embed(body: EmbeddingBody, context: RequestContext) -> Embeddings:
    """One vector for each input."""
    target, embedder = body.target(context), context.engine.embedder
    with spelled_as(prompt="input", truncate="truncate_prompt_tokens"):
        requests = await asyncio.to_thread(
            embedder.requests,
            one_or_many(body.input) if body.input != [] else [],
            prompt_name=body.prompt_name,
            truncate=body.truncate(),
            dimensions=body.dimensions,
            **target,
        )
        completions = await context.complete(requests)
    vectors = await asyncio.to_thread(embedder.vectors, completions, body.dimensions)
    written = (packed(x) if body.encoding_format == "base64" else x.tolist() for x in vectors)
    tokens = sum(len(request.prompt_ids) for request in requests)
    return {
        "object": "list",
        "model": body.model or context.model_name,
        "weights_version": completions[0].weights_version,
        "data": Lazy(
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(written)
        ),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
