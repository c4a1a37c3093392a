"""A query and its documents to requests, and their results to relevance scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from decimal import Context, Decimal
from itertools import groupby
from typing import Any

import numpy as np

from truestep.checkpoints.sentence import Recipe
from truestep.config import Limits
from truestep.engine.embedding import NO_SAMPLING, padded_positions
from truestep.errors import CheckpointError, ConfigError, InvalidRequestError
from truestep.images import ROPE_AXES
from truestep.request import Completion, Pooling, Request, Scoring
from truestep.scores import Floats
from truestep.text.tokenizer import Tokenizer

# The prompt that Qwen3-Reranker was trained on.
JUDGE_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
JUDGE_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
JUDGE_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"

_EXACT = Context(prec=20)  # the `exp` of libm and numpy varies by processor


class Reranker(ABC):
    """Each document is one request, with the query before it. `requests` blocks while it tokenises."""

    def __init__(self, tokenizer: Tokenizer, max_model_len: int, frame_tokens: int, limits: Limits) -> None:
        self._tokenizer = tokenizer
        self._max_tokens = max_model_len
        self._room = max_model_len - frame_tokens  # for a query and a document
        self._limits = limits
        if self._room < 2:
            raise ConfigError(f"reranking needs a --max-model-len of at least {frame_tokens + 2}")

    def requests(
        self,
        query: str,
        documents: Sequence[str],
        *,
        instruction: str | None = None,
        truncate: bool = False,
        max_document_tokens: int | None = None,
        **shared: Any,
    ) -> list[Request]:
        """`shared` are fields of `Request`, such as the adapter."""
        self._check(query, documents, instruction, truncate)
        query_ids, document_ids = self._encode(query, documents, instruction)
        requests = []
        for index, whole in enumerate(document_ids):
            ids = whole[:max_document_tokens]
            if len(query_ids) + len(ids) > self._room and not truncate:
                raise InvalidRequestError(
                    f"the query and document {index} are longer than the limit of {self._max_tokens} tokens: "
                    "shorten them, or ask for truncation (truncate)",
                    "documents",
                )
            kept = _fair_shares(len(query_ids), len(ids), self._room)
            requests.append(self._request(self._cut(query_ids, kept[0]), self._cut(ids, kept[1]), shared))
        return requests

    def scores(self, completions: Sequence[Completion]) -> Floats:
        """The probability that each document is relevant."""
        return np.array([_sigmoid(self._logit(completion)) for completion in completions], np.float32)

    @abstractmethod
    def _encode(
        self, query: str, documents: Sequence[str], instruction: str | None
    ) -> tuple[list[int], list[list[int]]]: ...

    @abstractmethod
    def _request(self, query: list[int], document: list[int], shared: dict[str, Any]) -> Request: ...

    @abstractmethod
    def _logit(self, completion: Completion) -> float: ...

    def _cut(self, ids: list[int], length: int) -> list[int]:
        return ids[:length]

    def _check(self, query: str, documents: Sequence[str], instruction: str | None, truncate: bool) -> None:
        if not isinstance(query, str) or not query:
            raise InvalidRequestError("query must be a text, and not empty", "query")
        if not isinstance(instruction, str | None):
            raise InvalidRequestError("instruction must be a text", "instruction")
        if not isinstance(truncate, bool):
            raise InvalidRequestError("truncate must be true or false", "truncate")
        if not isinstance(documents, list | tuple) or not documents:
            raise InvalidRequestError("documents must be a list of one or more texts", "documents")
        if len(documents) > (most := self._limits.max_embedding_inputs):
            raise InvalidRequestError(
                f"the call has {len(documents)} documents, but the limit is {most} (--max-embedding-inputs)",
                "documents",
            )
        for index, document in enumerate(documents):
            if not isinstance(document, str):
                raise InvalidRequestError(f"document {index} must be a text", "documents")


class CrossEncoder(Reranker):
    """An encoder with a classifier: its first row's one output is the logit."""

    def __init__(
        self, recipe: Recipe, config: Any, tokenizer: Tokenizer, length: int, limits: Limits
    ) -> None:
        pair = tokenizer.encode_pair("a", "a")
        # Runs of special tokens, and of each text: (which text, or None; their type; their ids).
        self._layout = [
            (text, kind, [token for _, _, token in run])
            for (text, kind), run in groupby(pair, key=lambda token: token[:2])
        ]
        if [text for text, _, _ in self._layout if text is not None] != [0, 1]:
            raise CheckpointError("the tokenizer has no template for a pair of texts")
        if max(kind for _, kind, _ in self._layout) >= min(config.type_vocab_size, 2):
            raise CheckpointError("the tokenizer gives a pair more token types than type_vocab_size allows")
        self._padding, self._type_stride = recipe.position_padding, config.max_position_embeddings
        frame_tokens = sum(text is None for text, _, _ in pair)
        super().__init__(
            tokenizer.lowercasing() if recipe.lower_case else tokenizer, length, frame_tokens, limits
        )

    def _encode(
        self, query: str, documents: Sequence[str], instruction: str | None
    ) -> tuple[list[int], list[list[int]]]:
        if instruction is not None:
            raise InvalidRequestError("a cross-encoder takes no instruction", "instruction")
        (query_ids,) = self._tokenizer.encode_batch([query], self._room, "query", add_special_tokens=False)
        return query_ids, self._tokenizer.encode_batch(
            documents, self._room, "documents", add_special_tokens=False
        )

    def _cut(self, ids: list[int], length: int) -> list[int]:
        return ids[len(ids) - length :] if self._tokenizer.truncation_side == "left" else ids[:length]

    def _request(self, query: list[int], document: list[int], shared: dict[str, Any]) -> Request:
        ids: list[int] = []
        types: list[int] = []
        for text, kind, special in self._layout:
            run = special if text is None else (query, document)[text]
            ids += run
            types += [kind] * len(run)
        # The model's table of positions has a run of rows for each token type.
        rows = padded_positions(ids, self._padding) + np.array(types, np.int32) * self._type_stride
        return Request(
            prompt_ids=ids,
            sampling=NO_SAMPLING,
            reranks=True,
            pooling=Pooling(modes=("cls",)),
            rope_positions=rows.repeat(ROPE_AXES).reshape(-1, ROPE_AXES),
            **shared,
        )

    def _logit(self, completion: Completion) -> float:
        assert completion.pooled is not None
        return float(completion.pooled[0])


class Judge(Reranker):
    """A decoder, asked in Qwen3-Reranker's words. The logit is that of "yes" less that of "no"."""

    def __init__(self, tokenizer: Tokenizer, length: int, limits: Limits) -> None:
        answers = [tokenizer.encode(word, add_special_tokens=False) for word in ("yes", "no")]
        if [len(ids) for ids in answers] != [1, 1] or not tokenizer.stands_alone("<|im_start|>"):
            raise ConfigError(
                "--task rerank takes a cross-encoder, or a decoder like Qwen3-Reranker, "
                "with one token each for yes, no and <|im_start|>"
            )
        self._answers = np.array(answers, np.int32).T
        self._opening = tokenizer.encode(JUDGE_OPENING, add_special_tokens=False)
        self._closing = tokenizer.encode(JUDGE_CLOSING, add_special_tokens=False)
        self._label = tokenizer.encode("<Document>:", add_special_tokens=False)
        frame_tokens = len(self._opening) + len(self._label) + len(self._closing) + 1  # and the answer
        # Without control tokens, a document cannot end the turn and answer.
        super().__init__(tokenizer.without_control_tokens(), length, frame_tokens, limits)

    def _encode(
        self, query: str, documents: Sequence[str], instruction: str | None
    ) -> tuple[list[int], list[list[int]]]:
        """The prompt is cut after a line and before a space, where Qwen's tokenizer cuts it too."""
        question = f"<Instruct>: {instruction or JUDGE_INSTRUCTION}\n<Query>: {query}\n"
        (query_ids,) = self._tokenizer.encode_batch([question], self._room, "query", add_special_tokens=False)
        spaced = [f" {document}" for document in documents]
        return query_ids, self._tokenizer.encode_batch(
            spaced, self._room, "documents", add_special_tokens=False
        )

    def _request(self, query: list[int], document: list[int], shared: dict[str, Any]) -> Request:
        prompt = [*self._opening, *query, *self._label, *document, *self._closing]
        return Request(
            prompt_ids=[*prompt, int(self._answers[0, 0])],
            sampling=NO_SAMPLING,
            reranks=True,
            scoring=Scoring(start=len(prompt), candidates=self._answers),
            **shared,
        )

    def _logit(self, completion: Completion) -> float:
        assert completion.prompt_scores is not None
        yes, no = completion.prompt_scores.candidate_logprobs[0].tolist()
        return float(yes - no)


def _fair_shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The tokens that two texts keep. The longer is cut first, as by transformers' `longest_first`."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def _sigmoid(logit: float) -> float:
    return 1 / (1 + float(_EXACT.exp(Decimal(min(-logit, 700.0)))))
