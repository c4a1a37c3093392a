"""What a server sends back: a whole reply, an error or server-sent events. This loads no HTTP library."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from truestep.errors import TruestepError, excerpt

Json = dict[str, Any]


class PeerError(TruestepError):
    """A server did not serve a request, through no fault of the request. Another server may."""


class OutOfDescriptorsError(PeerError):
    """We cannot open a connection, which says nothing about the server."""


class UnreachableError(PeerError):
    """The server takes no connections."""


class RefusedError(UnreachableError):
    """The server's machine is there, but nothing listens on the port."""


class UntrustedError(UnreachableError):
    """The server's certificate cannot be verified."""


class DiedError(UnreachableError):
    """The server has taken no connection since it was sent this request."""


@dataclass(frozen=True, slots=True)
class HttpReply:
    status: int
    content_type: str
    body: bytes
    headers: Mapping[str, str] = field(default_factory=dict)

    def json(self) -> Any:
        """The body's value, or its text if it is not JSON."""
        try:
            return from_json(self.body, allow_inf_nan=False)
        except ValueError:
            return self.body.decode(errors="replace")

    @property
    def error(self) -> Json:
        return error_in(self.json())

    def __str__(self) -> str:
        return f"it answered {self.status}: {excerpt(self.error['message'])}".removesuffix(": ")


def error_in(value: Any) -> Json:
    """OpenAI's error object, from any of the shapes that servers use."""
    error = value.get("error", value) if isinstance(value, dict) else value
    if not isinstance(error, dict):
        return {"message": excerpt(str(error))}
    return {**error, "message": str(error.get("message") or error.get("detail") or error)}


class EventReader:
    """Parses server-sent events whose data are JSON objects, however the stream is cut into pieces."""

    def __init__(self) -> None:
        self.done = False  # `[DONE]` has come
        self._pending = bytearray()

    def feed(self, piece: bytes) -> Iterator[Json]:
        """The events that this piece completes. An empty piece is the stream's end."""
        self._pending += piece
        if piece and b"\n" not in piece:
            return
        *events, rest = bytes(self._pending).replace(b"\r\n", b"\n").split(b"\n\n")
        self._pending = bytearray(rest)
        for event in events if piece else [rest]:
            if self.done or not (data := _data_of(event)):
                continue
            if data == b"[DONE]":
                self.done = True
                continue
            try:
                value = from_json(data)
            except ValueError:
                value = None
            if not isinstance(value, dict):
                raise PeerError("the reply is not in OpenAI's format" if piece else "the reply broke off")
            yield value

    async def read(self, pieces: AsyncIterable[bytes]) -> AsyncIterator[Json]:
        """Every event of a stream."""
        async for piece in pieces:
            for event in self.feed(piece):
                yield event
            if self.done:
                return
        for event in self.feed(b""):
            yield event


def _data_of(event: bytes) -> bytes:
    if event.startswith(b"data:") and b"\n" not in event:
        return event[5:].strip()
    if event.startswith(b"error:"):  # older versions of llama.cpp
        return b'{"error":' + event[6:] + b"}"
    return b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")]).strip()
