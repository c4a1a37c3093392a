"""A request, as far as routing has to understand it. Checking it is left to the backend."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from truestep.errors import InvalidRequestError
from truestep.fleet.cards import Card, Json
from truestep.fleet.marks import marks_of

GENERATION_PATHS = ("/v1/completions", "/v1/chat/completions")
OPENAI_PATHS = (*GENERATION_PATHS, "/v1/embeddings")
MODEL_PATHS = (*OPENAI_PATHS, "/v1/logprobs", "/score", "/generate", "/inference/v1/generate")
TOKENIZER_PATHS = ("/tokenize", "/detokenize", "/tokenizer_info")

# Most replies end long before their limit.
USUAL_REPLY_TOKENS = 256
# So that one huge or mistaken request does not keep all others away from its backend.
HEAVIEST_LOAD = 64


class Job:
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
        self.marks, self.prompt_tokens = marks_of(body if self.runs_model else {}, named or "")
        sampling = given if isinstance(given := body.get("sampling_params"), dict) else body
        self.choices = _count(sampling.get("n"), 1) * max(
            map(self._many, ("prompt", "responses", "input_ids"))
        )
        self.load = min(self.choices, HEAVIEST_LOAD) if self.runs_model else 0
        limits = (sampling.get(name) for name in ("max_completion_tokens", "max_tokens", "max_new_tokens"))
        scores_only = path in ("/v1/logprobs", "/score", "/v1/embeddings")
        limit = _count(next((x for x in limits if x is not None), None), USUAL_REPLY_TOKENS)
        self.reply_tokens = 0 if scores_only else min(limit, USUAL_REPLY_TOKENS)

    @property
    def streams(self) -> bool:
        return self.body.get("stream") is True

    @property
    def wants_usage(self) -> bool:
        options = self.body.get("stream_options")
        return isinstance(options, dict) and bool(options.get("include_usage"))

    def payload(self, card: Card, resume: Json | None) -> bytes | None:
        """The body for one backend, which names the model as that does."""
        if self.path == "/tokenizer_info":
            return None
        body = {**self.body, "model": card.name}
        if self.streams and self.path in GENERATION_PATHS:
            body.pop("resume", None)
            if resume is not None:
                body["resume"] = resume
        if self.path == "/generate" and card.parent:
            body["lora_path"] = card.name
        if self.path == "/score" and card.parent:
            raise InvalidRequestError("/score takes a model, not an adapter", "model")
        if self.path in ("/generate", "/score") and card.from_replica:
            del body["model"]  # only a gateway reads it there
        return to_json(body)

    def _many(self, name: str) -> int:
        """The length of a list of texts or id lists; 1 for a single one."""
        value = self.body.get(name)
        return len(value) if isinstance(value, list) and value and not isinstance(value[0], int) else 1


def _count(value: Any, default: int) -> int:
    return max(value, 1) if isinstance(value, int) else default
