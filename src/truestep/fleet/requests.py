"""A request, as far as routing has to understand it. Checking it is left to the replica."""

from array import array
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from zlib import crc32

from pydantic_core import to_json

from truestep.errors import InvalidRequestError
from truestep.fleet.replica import ModelInfo
from truestep.net.replies import Json

GENERATION_PATHS = ("/v1/completions", "/v1/chat/completions")
RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank")
OPENAI_PATHS = (*GENERATION_PATHS, "/v1/embeddings")
MODEL_PATHS = (*OPENAI_PATHS, *RERANK_PATHS, "/v1/logprobs", "/score", "/generate", "/inference/v1/generate")
TOKENIZER_PATHS = ("/tokenize", "/detokenize", "/tokenizer_info")

# Most replies end long before their limit.
USUAL_REPLY_TOKENS = 256
# So that one huge or mistaken request does not keep all others away from its replica.
HEAVIEST_LOAD = 64

BYTES_PER_TOKEN = 4  # about right for text, and exact for ids
IMAGE_TOKENS = 256
# Prefixes are hashed every 16 tokens at first, then ever more sparsely: 120 hashes cover 100,000 tokens.
SHORTEST_STRIDE = 16 * BYTES_PER_TOKEN
STRIDES_PER_DOUBLING = 16

_PROMPT_FIELDS = ("tools", "messages", "prompt", "token_ids", "input_ids", "text", "question")
_IMAGE_FIELDS = ("image_paths", "image_data")


class RoutedRequest:
    def __init__(
        self, path: str, body: Json, model: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        """`model` applies if the body names none."""
        self.path = path
        self.body = body
        self.headers = headers or {}
        adapter = body.get("lora_path") if path == "/generate" else None
        named = next((name for name in (adapter, body.get("model"), model) if name is not None), None)
        if not isinstance(named, str | None):
            raise InvalidRequestError("model must be a string", "model")
        self.model = named
        self.runs_model = path in MODEL_PATHS
        self.hashes, self.prompt_tokens = prefix_hashes(body if self.runs_model else {}, named or "")
        sampling = given if isinstance(given := body.get("sampling_params"), dict) else body
        self.choices = _count(sampling.get("n"), 1) * max(
            map(self._many, ("prompt", "responses", "input_ids", "input", "text"))
        )
        self.load = min(self.choices, HEAVIEST_LOAD) if self.runs_model else 0
        limits = (sampling.get(name) for name in ("max_completion_tokens", "max_tokens", "max_new_tokens"))
        scores_only = path in ("/v1/logprobs", "/score", "/v1/embeddings", *RERANK_PATHS)
        limit = _count(next((x for x in limits if x is not None), None), USUAL_REPLY_TOKENS)
        self.reply_tokens = 0 if scores_only else min(limit, USUAL_REPLY_TOKENS)

    @property
    def streams(self) -> bool:
        return self.body.get("stream") is True

    @property
    def wants_usage(self) -> bool:
        options = self.body.get("stream_options")
        return isinstance(options, dict) and bool(options.get("include_usage"))

    def payload(self, info: ModelInfo, resume: Json | None) -> bytes | None:
        """The body for one replica, which names the model as that does."""
        if self.path == "/tokenizer_info":
            return None
        body = {**self.body, "model": info.name}
        if self.streams and self.path in GENERATION_PATHS:
            body.pop("resume", None)
            if resume is not None:
                body["resume"] = resume
        if self.path == "/generate" and info.parent:
            body["lora_path"] = info.name
        if self.path == "/score" and info.parent:
            raise InvalidRequestError("/score takes a model, not an adapter", "model")
        if self.path in ("/generate", "/score") and info.is_direct:
            del body["model"]  # only a gateway reads it there
        return to_json(body)

    def _many(self, name: str) -> int:
        """The length of a list of texts or id lists; 1 for a single one."""
        value = self.body.get(name)
        return len(value) if isinstance(value, list) and value and not isinstance(value[0], int) else 1


def _count(value: Any, default: int) -> int:
    return max(value, 1) if isinstance(value, int) else default


class PrefixHash(NamedTuple):
    key: int
    tokens: int  # what a replica that holds it is spared, beyond the shorter prefixes


def prefix_hashes(body: Json, model: str) -> tuple[list[PrefixHash], int]:
    """The hashes of a request's first prompt, and about how many tokens that has."""
    running = crc32(to_json([model, body.get("cache_salt")]))
    images = [image for name in _IMAGE_FIELDS for image in _listed(body.get(name))]
    pieces = [*images, *(piece for name in _PROMPT_FIELDS for piece in _pieces(body.get(name)))]
    # An image's embeddings are cached on their own, so it has a hash wherever in the prompt it stands.
    hashes = [
        PrefixHash(piece, IMAGE_TOKENS) for piece in dict.fromkeys(p for p in pieces if isinstance(p, int))
    ]
    text = b"".join(p.to_bytes(BYTES_PER_TOKEN) * IMAGE_TOKENS if isinstance(p, int) else p for p in pieces)
    start = 0
    while (end := start + max(SHORTEST_STRIDE, start // STRIDES_PER_DOUBLING)) <= len(text):
        running = crc32(text[start:end], running)
        hashes.append(PrefixHash(end << 32 | running, (end - start) // BYTES_PER_TOKEN))
        start = end
    return hashes, len(text) // BYTES_PER_TOKEN


def _listed(images: Any) -> list[int]:
    many = images.values() if isinstance(images, dict) else images if isinstance(images, list) else [images]
    return [crc32(to_json(image)) for image in many if image]


def _pieces(value: Any) -> Iterator[bytes | int]:
    """Text and ids as bytes, and each image as its hash. The replica judges whether they are valid."""
    match value:
        case str():
            yield value.encode()
        case [int(), *_]:
            try:
                yield array("I", value).tobytes()
            except (TypeError, OverflowError):
                return
        case [dict(), *_]:
            for item in value:
                yield from _pieces(item)
        case [first, *_]:
            yield from _pieces(first)
        case {"type": "image_url" | "image" | "input_image"}:
            yield crc32(to_json(value))
        case {"content": content}:
            yield from _pieces(content)
        case {"text": text}:
            yield from _pieces(text)
        case dict():
            yield to_json(value)
