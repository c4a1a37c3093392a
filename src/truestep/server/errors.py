"""Every failure, as a status and as the error object that the route's clients read.

A gateway shares this module, so it imports nothing of the engine.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from typing_extensions import TypedDict

from truestep.errors import (
    CheckpointError,
    ConfigError,
    EncoderUnavailableError,
    EngineStoppedError,
    FleetUnavailableError,
    InvalidRequestError,
    NumericalError,
    OverloadedError,
    UnknownModelError,
)

log = logging.getLogger(__name__)

STATUSES = {
    400: "A bad field, malformed JSON, a limit, more tokens than the context holds, or a bad checkpoint.",
    401: "The key is missing or wrong.",
    403: "The server was not started to allow this: see `--update-root`, or for joining, `--api-key`.",
    404: "No such model or adapter is served.",
    409: "The stream in `resume` began under another `system_fingerprint`.",
    413: "The body is over `--max-body-size`.",
    429: "Too many calls are waiting: see `Retry-After`.",
    500: "The model gave NaN or Inf, or the server failed and its log says why.",
    503: "The engine has stopped, or no replica or encoder worker can take the work.",
}
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class OpenAiError(TypedDict):
    error: ErrorDetails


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

    def plain_body(self) -> PlainError:
        return {"error": self.body()["error"]["message"]}

    def response(self, path: str = "") -> JSONResponse:
        return JSONResponse(dialect_of(path).write_error(self), self.status, self.headers)


@dataclass(frozen=True)
class Dialect:
    """What must be known of a route's clients even where the route never runs: their errors and framing."""

    error: Any  # the type that `write_error` returns
    write_error: Callable[[Failure], Mapping[str, Any]]
    stream_type: str = "text/event-stream"
    error_event: bytes = b"data: %s\n\n"


_OPENAI = Dialect(OpenAiError, Failure.body)
# By the start of the path.
_DIALECTS = {"/score": Dialect(PlainError, Failure.plain_body)}


def dialect_of(path: str) -> Dialect:
    return next((dialect for start, dialect in _DIALECTS.items() if path.startswith(start)), _OPENAI)


def error_reply(error: Exception, path: str) -> JSONResponse:
    return explain(error).response(path)


def stream_error(error: Exception, path: str) -> bytes:
    """The event for a failure within a stream. Clients take a stream that just ends for a finished one."""
    dialect = dialect_of(path)
    return dialect.error_event % to_json(dialect.write_error(explain(error)))


def explain(error: Exception) -> Failure:
    """What to tell the client. An error that nobody raised on purpose goes to the log instead."""
    match error:
        case UnknownModelError():
            return Failure(404, str(error), "model_not_found", error.param)
        case InvalidRequestError():
            return Failure(400, str(error), "invalid_request", error.param)
        case CheckpointError() | ConfigError():
            return Failure(400, str(error), "invalid_checkpoint")
        case OverloadedError():
            return Failure(429, str(error), "overloaded", headers={"Retry-After": "1"})
        case NumericalError():
            return Failure(500, str(error), "numerical_error")
        case EngineStoppedError():
            return Failure(503, str(error), "engine_stopped")
        case EncoderUnavailableError():
            return Failure(503, str(error), "encoder_unavailable", headers={"Retry-After": "1"})
        case FleetUnavailableError():
            return Failure(503, str(error), "fleet_unavailable", headers={"Retry-After": "1"})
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
        raise InvalidRequestError(re.sub(f"^{error.param}", ours, str(error)), ours) from None
