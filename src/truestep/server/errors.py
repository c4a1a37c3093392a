"""Every failure, as a status and OpenAI's error object."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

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

# Routes whose clients read `{"error": "<text>"}` instead.
PLAIN_ERROR_PATHS = frozenset({"/score"})


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    code: str
    param: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        # A message may quote a file name that is not valid Unicode.
        message = self.message.encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, plain: bool = False) -> JSONResponse:
        body = self.body()
        return JSONResponse({"error": body["error"]["message"]} if plain else body, self.status, self.headers)


def error_reply(error: Exception, path: str) -> JSONResponse:
    return explain(error).response(plain=path in PLAIN_ERROR_PATHS)


def explain(error: Exception) -> Failure:
    """What to tell the client. An error that nobody raised on purpose goes to the log instead."""
    match error:
        case UnknownModelError():
            return Failure(404, str(error), "model_not_found", error.param)
        case InvalidRequestError():
            return Failure(400, str(error), "invalid_request", error.param)
        case RequestValidationError():
            return _invalid_field(error.errors()[0])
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


def _invalid_field(problem: dict[str, Any]) -> Failure:
    path = list(problem["loc"][1:])  # the first step is "body"
    message = problem["msg"]
    if isinstance(cause := problem.get("ctx", {}).get("error"), InvalidRequestError):
        message = str(cause)
        path += [cause.param] if cause.param else []
    if not path:
        if cause is None:
            message = "the body must be a JSON object, sent with Content-Type: application/json"
        return Failure(400, message, "invalid_request")
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    return Failure(400, f"{param}: {message}", "invalid_request", param)
