"""OpenAI's `/v1/embeddings`."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

from truestep.errors import InvalidRequestError
from truestep.request import Completion
from truestep.scores import Floats
from truestep.server.bodies import Prompts, idle_values, option
from truestep.server.context import RequestContext
from truestep.server.errors import spelled_as
from truestep.server.fields import TargetFields, one_or_many
from truestep.server.reference import COMPUTES, Routes
from truestep.server.replies import FromWeights, Lazy, packed

routes = Routes()

WHOLE_CONTEXT = -1
_LANGCHAIN = (
    "LangChain's OpenAIEmbeddings sends another tokenizer's ids: pass check_embedding_ctx_length=False"
)


class EmbeddingBody(TargetFields):
    harmless = frozenset({"user"})
    unsupported = idle_values(add_special_tokens=(True,), normalize=(), embed_dtype=("float32",))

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


async def embed_inputs(
    context: RequestContext, inputs: Sequence[str | list[int]], dimensions: int | None, **options: Any
) -> tuple[Floats, list[Completion]]:
    embedder = context.engine.embedder
    with spelled_as(prompt="input"):
        requests = await asyncio.to_thread(embedder.requests, inputs, dimensions=dimensions, **options)
        completions = await context.complete(requests)
    return await asyncio.to_thread(embedder.vectors, completions, dimensions), completions


async def _check_ids(context: RequestContext, inputs: Sequence[Any]) -> None:
    """Another tokenizer's ids give a vector like any other, so nothing else would tell the client."""
    tokenizer, size = context.tokenizer, context.engine.vocab_size
    if (largest := await context.over_body(lambda: max(max(ids, default=0) for ids in inputs))) >= size:
        found = f"input has the token id {largest}, outside the vocabulary of {size}"
        raise InvalidRequestError(f"{found}. {_LANGCHAIN}", "input")
    ids = inputs[0]
    if min(ids, default=-1) < 0 or len(ids) > context.engine.max_model_len:
        return  # the engine refuses these, or cuts them
    if await asyncio.to_thread(lambda: tokenizer.encode(tokenizer.decode(ids, True)) != ids):
        context.warn(f"the ids in input are not those that this model's tokenizer gives. {_LANGCHAIN}")


@routes.post("/v1/embeddings", errors=COMPUTES, task="embed")
async def embed(body: EmbeddingBody, context: RequestContext) -> Embeddings:
    """One vector for each input."""
    inputs = one_or_many(body.input) if body.input != [] else []
    options = {"prompt_name": body.prompt_name, "truncate": body.truncate(), **body.target(context)}
    context.engine.require_task("embed")
    if inputs and isinstance(inputs[0], list):
        await _check_ids(context, inputs)
    with spelled_as(truncate="truncate_prompt_tokens"):
        vectors, completions = await embed_inputs(context, inputs, body.dimensions, **options)
    written = (packed(x) if body.encoding_format == "base64" else x.tolist() for x in vectors)
    tokens = sum(len(each.prompt_token_ids) for each in completions)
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
