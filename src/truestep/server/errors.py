"""Every failure, as a status and as the error object that the route's clients read.

A gateway shares this module, so it imports nothing of the engine.
"""

import difflib
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Literal

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from typing_extensions import TypedDict

from truestep.errors import (
    AsleepError,
    CheckpointError,
    ConfigError,
    ContextLengthError,
    EncoderUnavailableError,
    EngineStoppedError,
    FleetUnavailableError,
    InvalidRequestError,
    ModelUnavailableError,
    NumericalError,
    OverloadedError,
    UnknownModelError,
    UnknownResponseError,
)
from truestep.net.ledger import MISSED_UPDATE, MissedUpdateError, StaleUpdateError

log = logging.getLogger(__name__)

# Every error reply has its `code` here too, since not every dialect's body has room for it.
CODE_HEADER = "truestep-error-code"

STATUSES = {
    400: "A bad field, malformed JSON, a limit, more tokens than the context holds, or a bad checkpoint.",
    401: "The key is missing or wrong.",
    403: "The server was not started to allow this: see the flag that the message names.",
    404: "No such model or adapter is served, or no such response is stored.",
    409: "The stream in `resume` began under another `system_fingerprint`, or a numbered update is late.",
    413: "The body is over `--max-body-size`.",
    429: "Too many calls are waiting: see `Retry-After`.",
    500: "The model gave NaN or Inf, or the server failed and its log says why.",
    503: "The engine has stopped, the model cannot load, or no replica or encoder worker can take the work.",
}
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = _KINDS | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class OpenAiError(TypedDict):
    error: ErrorDetails


class AnthropicDetails(TypedDict):
    type: str
    message: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicDetails


class PlainError(TypedDict):
    error: str


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    code: str
    param: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def body(self) -> OpenAiError:
        kind = _KINDS.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        # A message may quote a file name that is not valid Unicode.
        message = self.message.encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, path: str = "") -> JSONResponse:
        headers = {**self.headers, CODE_HEADER: self.code}
        return JSONResponse(dialect_of(path).write_error(self), self.status, headers)


def _plain_error(failure: Failure) -> PlainError:
    return {"error": failure.body()["error"]["message"]}


def _anthropic_error(failure: Failure) -> AnthropicError:
    kind = _ANTHROPIC_KINDS.get(
        failure.status, "api_error" if failure.status >= 500 else "invalid_request_error"
    )
    message = failure.body()["error"]["message"]
    # Anthropic's errors have no code, so clients read the words.
    if failure.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def _responses_event(failure: Failure) -> Mapping[str, Any]:
    """The specification has the details at the top, but OpenAI's client raises only for an `error` object."""
    body = failure.body()
    return {**body["error"], **body, "type": "error"}


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """What is needed of a dialect before its route runs, or in a gateway: its errors, framing and key."""

    error: Any = OpenAiError  # the type that `write_error` returns
    write_error: Callable[[Failure], Mapping[str, Any]] = Failure.body
    write_error_event: Callable[[Failure], Mapping[str, Any]] | None = None  # if a stream's differs
    error_frame: bytes = b"data: %s\n\n"
    stream_type: str = "text/event-stream"
    key_header: str = "Authorization: Bearer KEY"  # what a 401 asks for; every route takes either
    labels_json: bool = True  # its clients send a Content-Type


_NAMED_ERROR = b"event: error\ndata: %s\n\n"
_OPENAI = Dialect()
# By the start of the path.
_DIALECTS = {
    "/v1/responses": Dialect(write_error_event=_responses_event, error_frame=_NAMED_ERROR),
    "/v1/messages": Dialect(
        error=AnthropicError,
        write_error=_anthropic_error,
        error_frame=_NAMED_ERROR,
        key_header="x-api-key: KEY",
    ),
    "/api/": Dialect(
        error=PlainError,
        write_error=_plain_error,
        error_frame=b"%s\n",
        stream_type="application/x-ndjson",
        labels_json=False,
    ),
    "/score": Dialect(error=PlainError, write_error=_plain_error),
}


def dialect_of(path: str) -> Dialect:
    return next((dialect for start, dialect in _DIALECTS.items() if path.startswith(start)), _OPENAI)


def error_reply(error: Exception, path: str) -> JSONResponse:
    return explain(error).response(path)


def stream_error(error: Exception, path: str) -> bytes:
    """The event for a failure within a stream. Clients take a stream that just ends for a finished one."""
    return error_event(explain(error), path)


def error_event(failure: Failure, path: str) -> bytes:
    dialect = dialect_of(path)
    return dialect.error_frame % to_json((dialect.write_error_event or dialect.write_error)(failure))


def wrong_path(path: str, known: Collection[str]) -> HTTPException:
    """A 404 that suggests a route. Most come from a base URL with a `/v1` too many or too few."""
    by_bare_path = {each.removeprefix("/v1"): each for each in known}
    similar = difflib.get_close_matches(re.sub("^(/+v1)*/+", "/", path[:200]), by_bare_path, 1, 0.8)
    advice = f"did you mean {by_bare_path[similar[0]]}?" if similar else "/docs lists the routes"
    return HTTPException(404, f"there is no route {path[:200]!r}: {advice}")


def explain(error: Exception) -> Failure:
    """What to tell the client. An error that nobody raised on purpose goes to the log instead."""
    match error:
        case UnknownModelError():
            return Failure(404, str(error), "model_not_found", error.param)
        case UnknownResponseError():
            return Failure(404, str(error), "previous_response_not_found", error.param)
        case ContextLengthError():
            return Failure(400, str(error), "context_length_exceeded", error.param)
        case InvalidRequestError():
            return Failure(400, str(error), "invalid_request", error.param)
        case CheckpointError() | ConfigError():
            return Failure(400, str(error), "invalid_checkpoint")
        case OverloadedError():
            return Failure(429, str(error), "overloaded", headers={"Retry-After": "1"})
        case NumericalError():
            return Failure(500, str(error), "numerical_error")
        case AsleepError():
            return Failure(503, str(error), "model_asleep")
        case EngineStoppedError():
            return Failure(503, str(error), "engine_stopped")
        case ModelUnavailableError():
            return Failure(503, str(error), "model_unavailable")
        case EncoderUnavailableError():
            return Failure(503, str(error), "encoder_unavailable", headers={"Retry-After": "1"})
        case FleetUnavailableError():
            return Failure(503, str(error), "fleet_unavailable", headers={"Retry-After": "1"})
        case StaleUpdateError():
            return Failure(409, str(error), "stale_update")
        case MissedUpdateError():
            return Failure(503, str(error), MISSED_UPDATE, headers={"Retry-After": "1"})
        case HTTPException():
            # Python's name for 413 depends on its version.
            code = (
                "content_too_large"
                if error.status_code == 413
                else HTTPStatus(error.status_code).name.lower()
            )
            return Failure(error.status_code, error.detail, code, headers=dict(error.headers or {}))
    log.error("A request failed", exc_info=error)
    return Failure(500, "the server failed; its log has the cause", "internal_error")


@contextmanager
def spelled_as(**names: str) -> Iterator[None]:
    """Make the engine's refusals name fields as this dialect does."""
    try:
        yield
    except InvalidRequestError as error:
        if error.param is None or error.param not in names:
            raise
        ours = names[error.param]
        raise type(error)(re.sub(f"^{error.param}", ours, str(error)), ours) from None
