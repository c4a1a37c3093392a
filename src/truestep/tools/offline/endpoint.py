"""What answers requests, whether it is a server across a network or an engine in this process."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic_core import from_json

from truestep.errors import ConfigError, TruestepError
from truestep.terminal import excerpt


class UnavailableError(TruestepError):
    """No answer came, through no fault of the request: it may get one later."""


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    chunks: AsyncIterator[bytes]

    async def json(self) -> Any:
        """The whole body: its text, if it is not JSON."""
        return _parsed(b"".join([chunk async for chunk in self.chunks]))

    async def events(self) -> AsyncIterator[dict[str, Any]]:
        """The server-sent events of a stream, which is whole only if it ends in `[DONE]`."""
        pending = b""
        async for chunk in self.chunks:
            *lines, pending = (pending + chunk).split(b"\n")
            for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                if data == b"[DONE]":
                    return
                if not isinstance(event := _parsed(data), dict):
                    raise UnavailableError(f"the reply is not in OpenAI's format: {excerpt(str(event))}")
                yield event
        raise UnavailableError("the reply broke off")


def _parsed(data: bytes) -> Any:
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError:
        return data.decode(errors="replace")


class Endpoint(Protocol):
    name: str

    def request(self, path: str, body: bytes | None = None) -> AbstractAsyncContextManager[Reply]:
        """POST the body, or GET without one. Leaving the context early stops the work."""

    async def disconnect(self) -> None:
        """Let go of what belongs to this event loop. The next request connects again."""


def error_of(status: int, body: Any) -> tuple[str, str]:
    """The code and message of a refusal, in OpenAI's format or any other."""
    error = body.get("error", body) if isinstance(body, dict) else body
    if not isinstance(error, dict):
        error = {"message": excerpt(str(error))}
    return str(error.get("code") or f"http_{status}"), str(error.get("message") or f"HTTP {status}")


def check_key(endpoint: Endpoint, status: int) -> None:
    if status == 401:
        raise ConfigError(f"{endpoint.name} wants its key: give it in TRUESTEP_API_KEY or --api-key")


async def served_models(endpoint: Endpoint, wanted: str | None) -> list[str]:
    """The names that an endpoint answers to. Asking first finds a wrong URL, key or name at once."""
    async with endpoint.request("/v1/models") as reply:
        body = await reply.json()
    check_key(endpoint, reply.status)
    if reply.status == 429 or reply.status >= 500:
        raise UnavailableError(error_of(reply.status, body)[1])
    try:
        names = [str(card["id"]) for card in body["data"]]
    except (LookupError, TypeError):
        raise ConfigError(f"{endpoint.name} lists no models at /v1/models (HTTP {reply.status})") from None
    if not names:
        raise UnavailableError("it serves no model yet")
    if wanted is not None and wanted not in names:
        raise ConfigError(f"{endpoint.name} serves {excerpt(', '.join(names))}, not {wanted}")
    return names
