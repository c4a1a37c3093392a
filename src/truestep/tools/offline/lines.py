"""One line of a batch file, in OpenAI's format: `{custom_id, method, url, body}`."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from truestep.textfiles import NOT_UNICODE, is_damaged

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/logprobs")
ID_PREFIX = "batch_req_"


class Problem(NamedTuple):
    code: str
    message: str


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    # The id of its row: a hash of what it asks, so that a row finds its line however the file is saved.
    id: str
    custom_id: str | int | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    size: int = 0
    problem: Problem | None = None

    def as_duplicate_of(self, first: int) -> "Line":
        # Its row gets no custom_id, so that looking one up never finds this error in place of the answer.
        message = f"custom_id {self.custom_id!r:.100} is already used by line {first}"
        return Line(
            self.number, _id(f"{self.id} {first}".encode()), problem=Problem("duplicate_custom_id", message)
        )


def is_blank(text: str) -> bool:
    return not text.strip().removesuffix("\x1a")  # DOS's end-of-file mark


def parse_line(number: int, text: str) -> Line:
    def refused(code: str, message: str, custom_id: str | int | None = None) -> Line:
        return Line(number, _id(text.encode(errors="replace")), custom_id, problem=Problem(code, message))

    text = text.strip()
    if is_damaged(text):
        return refused("invalid_encoding", f"this line {NOT_UNICODE}")
    if text.startswith("["):
        return refused(
            "invalid_json", "a batch has one object a line, not an array: `jq -c '.[]'` converts it"
        )
    try:
        request = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        return refused("invalid_json", f"not valid JSON: {error}".replace("at line 1 column", "at column"))
    if not isinstance(request, dict):
        return refused("invalid_json", "each line must be one JSON object, with custom_id, url and body")
    custom_id, url, body = request.get("custom_id"), request.get("url"), request.get("body")
    if type(custom_id) not in (str, int) or custom_id == "":
        return refused("invalid_custom_id", "custom_id must be a string that names this line")
    if str(request.get("method") or "POST").upper() != "POST":
        return refused("invalid_method", "method must be POST", custom_id)
    if url not in ROUTES:
        return refused("invalid_url", f"url must be one of {', '.join(ROUTES)}", custom_id)
    if not isinstance(body, dict):
        return refused("invalid_body", "body must be a JSON object", custom_id)
    if body.get("stream"):
        return refused("invalid_body", "a batch cannot stream: remove `stream`", custom_id)
    return Line(number, _id(to_json([custom_id, url, body])), custom_id, url, body, len(text))


def _id(content: bytes) -> str:
    return ID_PREFIX + hashlib.blake2b(content, digest_size=12).hexdigest()
