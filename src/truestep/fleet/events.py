"""Reading server-sent events, however they are cut into pieces."""

from collections.abc import Iterator

from pydantic_core import from_json

from truestep.fleet.attempt import BackendError
from truestep.fleet.cards import Json


class EventReader:
    def __init__(self) -> None:
        self.done = False  # `[DONE]` has come
        self._pending = bytearray()

    def chunks(self, piece: bytes) -> Iterator[Json]:
        """The events that this piece completes. An empty piece is the stream's end."""
        self._pending += piece
        if piece and b"\n" not in piece:
            return
        *events, rest = bytes(self._pending).replace(b"\r\n", b"\n").split(b"\n\n")
        self._pending = bytearray(rest)
        for event in events if piece else [rest]:
            if self.done or not (data := _data(event)):
                continue
            if data == b"[DONE]":
                self.done = True
                continue
            try:
                chunk = from_json(data)
            except ValueError:
                chunk = None
            if not isinstance(chunk, dict):
                raise BackendError("it sent an event that is not a JSON object" if piece else "it broke off")
            yield chunk


def _data(event: bytes) -> bytes:
    if event.startswith(b"data:") and b"\n" not in event:
        return event[5:].strip()
    if event.startswith(b"error:"):  # older versions of llama.cpp
        return b'{"error":' + event[6:] + b"}"
    return b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")]).strip()
