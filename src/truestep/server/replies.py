"""Writing JSON piece by piece, so that a huge reply holds up nothing else; and the parts that dialects share.

A reply's type is a `TypedDict`, which both mypy and the OpenAPI document read.
"""

import asyncio
import base64
import io
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, Generic, NamedTuple, NotRequired, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from typing_extensions import TypedDict

from truestep.engine.chat import Usage
from truestep.scores import Floats, Scores

T = TypeVar("T")
Spell = Callable[[int], str]

# Other tasks get a turn after this many bytes: a few milliseconds of rendering.
PIECE_BYTES = 64 * 1024
# OpenAI's floor for scores. JSON cannot hold minus infinity.
FLOOR = -9999.0
# Stands for a lazy array while its parent is encoded. No client can know it, so no text contains it.
_HOLE = uuid.uuid4().hex
_HOLE_JSON = to_json(_HOLE)


def doc(help: str) -> Any:
    """For `Annotated`: what the OpenAPI document says of a reply's field."""
    return Field(description=help)


class Lazy(Generic[T]):
    """A JSON array whose items are made as they are written, and never all held at once."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[T]:
        return iter(self._items)


def _encode(value: Any) -> Iterator[bytes]:
    arrays: list[Lazy[Any]] = []

    def leave_hole(array: Lazy[Any]) -> str:
        arrays.append(array)
        return _HOLE

    head, *tails = to_json(value, fallback=leave_hole, inf_nan_mode="null").split(_HOLE_JSON)
    yield head
    for array, tail in zip(arrays, tails, strict=True):
        yield b"["
        for index, item in enumerate(array):
            if index:
                yield b","
            yield from _encode(item)
        yield b"]" + tail


def json_pieces(value: object) -> Iterator[bytes]:
    """Every piece but the last has at least `PIECE_BYTES`."""
    pending = bytearray()
    for part in _encode(value):
        pending += part
        if len(pending) >= PIECE_BYTES:
            yield bytes(pending)
            pending.clear()
    yield bytes(pending)


class JsonReply(Response):
    """One JSON value, which may hold `Lazy` arrays."""

    media_type = "application/json"

    def __init__(self, value: object) -> None:
        self.init_headers({"Cache-Control": "no-store"})
        self._value = value

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for index, piece in enumerate(json_pieces(self._value)):
            more = len(piece) >= PIECE_BYTES
            if index == 0:
                if not more:
                    self.headers["Content-Length"] = str(len(piece))
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": piece, "more_body": more})
            if more:
                await asyncio.sleep(0)  # `send` suspends only for a client that reads slowly


def packed(array: NDArray[Any]) -> str:
    """For `encoding_format: base64`."""
    return base64.b64encode(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()).decode()


RoutedExperts = Annotated[
    str, doc("A `.npy` file in base64: `[tokens - 1, layers, experts for each token]`.")
]


def routed_experts(routes: NDArray[Any]) -> str:
    """As vLLM writes them."""
    file = io.BytesIO()
    np.save(file, routes.astype(np.uint16), allow_pickle=False)
    return base64.b64encode(file.getbuffer()).decode()


class FromWeights(TypedDict):
    model: str
    weights_version: Annotated[str, doc("The weights that computed the whole reply.")]


class PromptDetails(TypedDict):
    cached_tokens: Annotated[int, doc("Prompt tokens that came from the prefix cache.")]


class TokenUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


def token_usage(usage: Usage) -> TokenUsage:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


class Row(NamedTuple):
    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]  # best first


def floored(logprobs: Floats) -> Floats:
    return np.fmax(logprobs, np.float32(FLOOR))


def rows(scores: Scores | None, top_k: int | None = None, candidates: Sequence[int] = ()) -> Iterator[Row]:
    """`candidates` names the columns of `candidate_logprobs`, which join the top tokens."""
    if scores is None:
        return
    chosen = zip(
        scores.token_ids.tolist(), floored(scores.token_logprobs).tolist(), scores.ranks.tolist(), strict=True
    )
    for at, (token, logprob, rank) in enumerate(chosen):
        ids, logprobs = scores.top_ids[at, :top_k], floored(scores.top_logprobs[at, :top_k])
        top = list(zip(ids.tolist(), logprobs.tolist(), strict=True))
        if candidates:
            asked = zip(candidates, floored(scores.candidate_logprobs[at]).tolist(), strict=True)
            top = sorted(dict([*top, *asked]).items(), key=lambda entry: -entry[1])
        yield Row(token, logprob, rank, top)


class Alternative(TypedDict):
    token: str
    logprob: float
    bytes: NotRequired[Annotated[list[int], doc("In a chat reply.")]]
    token_id: NotRequired[Annotated[int, doc("On vLLM's token route.")]]


class ScoredToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(TypedDict):
    content: Iterable[ScoredToken]


def scored_tokens(scored: Iterable[Row], entry: Callable[[int, float], Alternative]) -> Iterator[ScoredToken]:
    for row in scored:
        yield {**entry(row.token, row.logprob), "top_logprobs": [entry(*other) for other in row.top]}


class RankedToken(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = Annotated[
    Iterable[dict[str, RankedToken] | None],
    doc("Null for the first token; then a map from ids, with the actual token first."),
]


def prompt_logprobs(scores: Scores | None, top_k: int, spell: Spell) -> PromptLogprobs:
    def entries() -> Iterator[dict[str, RankedToken] | None]:
        yield None
        for row in rows(scores, top_k):
            # The actual token comes first: prime-rl reads only that entry.
            ranked = {row.token: (row.logprob, row.rank)}
            for rank, (token, logprob) in enumerate(row.top, 1):
                ranked.setdefault(token, (logprob, rank))
            yield {
                str(token): {"logprob": logprob, "rank": rank, "decoded_token": spell(token)}
                for token, (logprob, rank) in ranked.items()
            }

    return Lazy(entries())
