"""Whose fault an error is. Only the backend's are worth taking to another."""

import re
from typing import Any

from truestep.fleet.attempt import BackendError, BusyError, DeclinedError, MissingModelError, Reply
from truestep.terminal import excerpt

# Errors of a backend that is fit for other requests.
_DECLINED = ("model_not_found", "encoder_unavailable", "fleet_unavailable")
# llama.cpp answers 500 to some bad requests.
_LLAMA_CPP_REFUSAL = re.compile(
    r"Failed to parse (messages|tools)|\[json\.exception|\w+ input is not supported"
)


def judge_reply(reply: Reply, resuming: bool) -> None:
    """Raise, unless this reply is the caller's to have. After part of a stream, none is."""
    if reply.status == 200 and not resuming:
        return
    status, error = reply.status, reply.error
    if status == 429:
        raise BusyError(str(reply))
    if error.get("code") == "model_not_found":
        raise MissingModelError(str(reply))
    if (resuming and status < 500) or status == 408 or error.get("code") in _DECLINED:
        raise DeclinedError(str(reply))
    is_refusal = (400 <= status < 500 and status != 401) or status == 501  # a wrong key is ours
    if resuming or not (is_refusal or _would_recur(error)):
        raise BackendError(str(reply))


def judge_event(error: dict[str, Any]) -> None:
    """The same, for an error inside a stream."""
    problem = f"it sent an error: {excerpt(error['message'])}"
    if error.get("code") in (*_DECLINED, "conflict"):
        raise DeclinedError(problem)
    if not (error.get("code") == 400 or error.get("type") == "invalid_request_error" or _would_recur(error)):
        raise BackendError(problem)


def _would_recur(error: dict[str, Any]) -> bool:
    code = error.get("code")
    return code == "numerical_error" or (code == 500 and bool(_LLAMA_CPP_REFUSAL.match(error["message"])))
