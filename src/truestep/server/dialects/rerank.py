"""Reranking, in the shape that Cohere's and Jina's clients send."""

import asyncio
import secrets
from typing import Annotated, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from truestep.errors import InvalidRequestError
from truestep.server.bodies import idle_values, must_be, option
from truestep.server.context import RequestContext
from truestep.server.dialects.embeddings import EmbeddingUsage
from truestep.server.errors import spelled_as
from truestep.server.fields import TargetFields
from truestep.server.reference import COMPUTES, Routes
from truestep.server.replies import FromWeights

routes = Routes()

Documents = Annotated[list[str | dict[str, object]], must_be("a list of texts, or of objects with a text")]
AtLeastOne = Annotated[int, Field(ge=1)]


class RerankBody(TargetFields):
    harmless = frozenset({"user"})
    unsupported = idle_values(max_chunks_per_doc=(1,), rank_fields=(["text"],), return_embeddings=(False,))

    query: str = option(..., "What the documents are compared with.")
    documents: Documents = option(..., "Texts, or objects with a `text`.")
    top_n: AtLeastOne | None = option(None, "Return only the best documents.")
    return_documents: bool = option(True, "Repeat each document's text in its result.")
    max_tokens_per_doc: AtLeastOne | None = option(None, "Read only each document's first tokens.")
    truncate: bool = option(
        True, "Cut a query and document that are over the context. If false, refuse them."
    )
    instruction: str | None = option(None, "For Qwen3-Reranker: what counts as relevant.")

    def texts(self) -> list[str]:
        texts = []
        for index, document in enumerate(self.documents):
            if not isinstance(text := document.get("text") if isinstance(document, dict) else document, str):
                raise InvalidRequestError(f"document {index} has no text", "documents")
            texts.append(text)
        return texts


class RankedText(TypedDict):
    text: str


class RankedDocument(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[RankedText]


class Ranking(FromWeights):
    id: str
    results: list[RankedDocument]
    usage: EmbeddingUsage


@routes.post("/v1/rerank", errors=COMPUTES, task="rerank")
@routes.post("/v2/rerank", errors=COMPUTES, task="rerank")
@routes.post("/rerank", errors=COMPUTES, task="rerank")
async def rerank(body: RerankBody, context: RequestContext) -> Ranking:
    """The documents in order of relevance to the query, each with a score from 0 to 1."""
    target, reranker = body.target(context), context.engine.reranker
    texts = await asyncio.to_thread(body.texts)
    with spelled_as(prompt="documents"):
        requests = await asyncio.to_thread(
            reranker.requests,
            body.query,
            texts,
            instruction=body.instruction,
            truncate=body.truncate,
            max_document_tokens=body.max_tokens_per_doc,
            **target,
        )
        completions = await context.complete(requests)
    scores = (await asyncio.to_thread(reranker.scores, completions)).tolist()
    results: list[RankedDocument] = []
    for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]:
        results.append({"index": index, "relevance_score": scores[index]})
        if body.return_documents:
            results[-1]["document"] = {"text": texts[index]}
    tokens = sum(len(request.prompt_ids) for request in requests)
    return {
        "id": f"rerank-{secrets.token_hex(12)}",
        "model": body.model or context.model_name,
        "weights_version": completions[0].weights_version,
        "results": results,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
