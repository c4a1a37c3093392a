"""A request, as far as routing has to understand it. Checking it is left to the replica."""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from urllib.parse import urlencode
from zlib import crc32

from pydantic_core import to_json

from truestep.errors import InvalidRequestError
from truestep.fleet.replica import ModelInfo
from truestep.net.replies import Json

# Most replies end long before their limit.
USUAL_REPLY_TOKENS = 256
# So that one huge or mistaken request does not keep all others away from its replica.
HEAVIEST_LOAD = 64

BYTES_PER_TOKEN = 4  # about right for text, and exact for ids
IMAGE_TOKENS = 256
# Prefixes are hashed every 16 tokens at first, then ever more sparsely: 120 hashes cover 100,000 tokens.
SHORTEST_STRIDE = 16 * BYTES_PER_TOKEN
STRIDES_PER_DOUBLING = 16

_IMAGE_FIELDS = ("image_paths", "image_data", "images")
_BATCH_FIELDS = ("prompt", "responses", "input_ids", "input", "text", "documents")
_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_tokens", "num_predict")
# Claude Code opens its system prompt with this line, which differs in each request. Replicas drop it.
_BILLING_NOTE = "x-anthropic-billing-header:"


@dataclass(frozen=True)
class RelayedRoute:
    task: str | None = None  # of the models that can serve it; None if it runs no model
    prompt: tuple[str, ...] = ()  # the fields that its prompt is made of, in order
    generates: bool = False
    stream: Literal["chunks", "envelopes"] | None = None  # how a replica reports a stream's progress
    # Which servers have it: all that follow OpenAI, all truestep's, or those that list their model's task.
    needs: Literal["openai", "truestep", "task"] = "truestep"
    method: Literal["GET", "POST"] = "POST"


ROUTES = {
    "/v1/completions": RelayedRoute("generate", ("prompt",), True, "chunks", "openai"),
    "/v1/chat/completions": RelayedRoute("generate", ("tools", "messages"), True, "chunks", "openai"),
    "/v1/embeddings": RelayedRoute("embed", needs="openai"),
    "/v1/responses": RelayedRoute("generate", ("tools", "instructions", "input"), True, "envelopes", "task"),
    "/v1/messages": RelayedRoute("generate", ("tools", "system", "messages"), True, "envelopes", "task"),
    "/v1/messages/count_tokens": RelayedRoute(needs="task"),
    "/api/chat": RelayedRoute("generate", ("tools", "messages"), True, "envelopes", "task"),
    "/api/generate": RelayedRoute("generate", ("system", "prompt"), True, "envelopes", "task"),
    "/api/embed": RelayedRoute("embed", needs="task"),
    "/api/embeddings": RelayedRoute("embed", needs="task"),
    "/api/show": RelayedRoute(needs="task"),
    **dict.fromkeys(
        ("/v1/rerank", "/v2/rerank", "/rerank"), RelayedRoute("rerank", ("query",), needs="task")
    ),
    "/v1/logprobs": RelayedRoute("generate", ("tools", "messages", "prompt")),
    "/score": RelayedRoute("generate", ("question",)),
    "/generate": RelayedRoute("generate", ("input_ids", "text"), True),
    "/inference/v1/generate": RelayedRoute("generate", ("token_ids",), True),
    "/tokenize": RelayedRoute(),
    "/detokenize": RelayedRoute(),
    **dict.fromkeys(
        ("/tokenizer_info", "/server_info", "/is_paused", "/is_sleeping", "/version"),
        RelayedRoute(method="GET"),
    ),
}


class RoutedRequest:
    def __init__(
        self, path: str, body: Json, model: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        """`model` applies if the body names none."""
        self.path = path
        self.route = route = ROUTES[path]
        self.body = body
        self.headers = headers or {}
        # Of the replica that answered last.
        self.reply_headers: Mapping[str, str] = {}
        self.served_name: str | None = None
        adapter = body.get("lora_path") if path == "/generate" else None
        named = next((name for name in (adapter, body.get("model"), model) if name is not None), None)
        if not isinstance(named, str | None):
            raise InvalidRequestError("model must be a string", "model")
        self.model = named
        self.hashes, self.prompt_tokens = prefix_hashes(body, route.prompt, named or "")
        sampling = body.get("sampling_params", body.get("options"))
        if not isinstance(sampling, dict):
            sampling = body
        self.choices = 1
        if route.stream != "envelopes":  # those routes have one choice, and their `input` is one conversation
            self.choices = _count(sampling.get("n"), 1) * max(_length(body.get(x)) for x in _BATCH_FIELDS)
        self.load = min(self.choices, HEAVIEST_LOAD) if route.task else 0
        limit = next((sampling[name] for name in _LIMIT_FIELDS if sampling.get(name) is not None), None)
        self.reply_tokens = (
            min(_count(limit, USUAL_REPLY_TOKENS), USUAL_REPLY_TOKENS) if route.generates else 0
        )

    @property
    def streams(self) -> bool:
        given = self.body.get("stream")
        return self.path.startswith("/api/") if given is None else given is True  # Ollama streams by default

    def suits(self, info: ModelInfo) -> bool:
        """Whether that server is known to have the route. Others may lack it, or mean something else."""
        return {"openai": True, "truestep": info.native, "task": info.task is not None}[self.route.needs]

    def path_for(self, info: ModelInfo) -> str:
        """Some routes have no `model` in their body. A replica with several reads it from the query."""
        if info.native and (self.path in ("/generate", "/score") or self.route.method == "GET"):
            return f"{self.path}?{urlencode({'model': info.name})}"
        return self.path

    def payload(self, info: ModelInfo, resume: Json | None) -> bytes | None:
        """The body for one replica, which names the model as that does."""
        if self.route.method == "GET":
            return None
        body = {**self.body, "model": info.name}
        if self.streams and self.route.stream:
            body.pop("resume", None)
            if resume is not None:
                body["resume"] = resume
        variables = body.get("chat_template_kwargs") or {}
        if "enable_thinking" in body and info.task is None and isinstance(variables, dict):
            # The first release, vLLM and llama.cpp read it among the template's variables.
            body["chat_template_kwargs"] = {"enable_thinking": body["enable_thinking"], **variables}
            if info.native:
                del body["enable_thinking"]
        if not info.native and body.pop("includes_history", None):
            body.pop("previous_response_id", None)
        if self.path == "/generate" and info.parent:
            body["lora_path"] = info.name
        if self.path == "/score" and info.parent:
            raise InvalidRequestError("/score takes a model, not an adapter", "model")
        if self.path in ("/generate", "/score") and info.is_direct:
            del body["model"]  # only a gateway reads it there
        return to_json(body)


def _length(value: Any) -> int:
    """Of a list of texts or id lists; 1 for a single one."""
    return len(value) if isinstance(value, list) and value and not isinstance(value[0], int) else 1


def _count(value: Any, default: int) -> int:
    return max(value, 1) if isinstance(value, int) and value >= 0 else default


class PrefixHash(NamedTuple):
    key: int
    tokens: int  # what a replica that holds it is spared, beyond the shorter prefixes


def prefix_hashes(body: Json, fields: tuple[str, ...], model: str) -> tuple[list[PrefixHash], int]:
    """Names the starts of a request's first prompt, with no tokenizer. Also returns about how long it is."""
    if not fields:
        return [], 0
    running = crc32(to_json([model, body.get("cache_salt")]))
    pieces: list[bytes | int] = [image for name in _IMAGE_FIELDS for image in _image_hashes(body.get(name))]
    pieces += [piece for name in fields for piece in _pieces(body.get(name))]
    # An image's embeddings are cached on their own, so it has a hash wherever in the prompt it stands.
    images = dict.fromkeys(piece for piece in pieces if isinstance(piece, int))
    hashes = [PrefixHash(image, IMAGE_TOKENS) for image in images]
    text = b"".join(p.to_bytes(BYTES_PER_TOKEN) * IMAGE_TOKENS if isinstance(p, int) else p for p in pieces)
    start = 0
    while (end := start + max(SHORTEST_STRIDE, start // STRIDES_PER_DOUBLING)) <= len(text):
        running = crc32(text[start:end], running)
        hashes.append(PrefixHash(end << 32 | running, (end - start) // BYTES_PER_TOKEN))
        start = end
    return hashes, len(text) // BYTES_PER_TOKEN


def _image_hashes(images: Any) -> list[int]:
    if isinstance(images, dict):
        images = list(images.values())
    return [crc32(to_json(image)) for image in (images if isinstance(images, list) else [images]) if image]


def _pieces(value: Any) -> Iterator[bytes | int]:
    """Text and ids as bytes, and each image as its hash. The replica judges whether they are valid."""
    match value:
        case str() if not value.startswith(_BILLING_NOTE):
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
        case {"cache_control": _, **rest}:  # Anthropic's clients move this mark in every turn
            yield from _pieces(rest)
        case {"type": "image_url" | "image" | "input_image"}:
            yield crc32(to_json(value))
        case {"content": content}:
            yield from _image_hashes(value.get("images"))
            yield from _pieces(content)
        case {"text": text}:
            yield from _pieces(text)
        case dict():
            yield to_json(value)
