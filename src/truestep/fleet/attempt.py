"""One request to one backend."""

import asyncio
import errno
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import aiohttp
from aiohttp.http import HttpProcessingError
from pydantic_core import from_json

from truestep.fleet.backend import Backend
from truestep.terminal import excerpt


class BackendError(Exception):
    """This backend did not serve the request. Another may."""


class UnreachableError(BackendError):
    """It takes no connections."""


class DiedError(UnreachableError):
    """It has taken none since it was sent this request."""


class DeclinedError(BackendError):
    """It works, but cannot take this request now."""


class MissingModelError(DeclinedError):
    """It no longer has the model that it listed."""


class BusyError(DeclinedError):
    """It has too many requests."""


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    content_type: str
    body: bytes

    @property
    def error(self) -> dict[str, Any]:
        try:
            return error_in(from_json(self.body))
        except ValueError:
            return error_in(self.body[:1000].decode(errors="replace"))

    def __str__(self) -> str:
        return f"it answered {self.status}: {excerpt(self.error['message'])}".removesuffix(": ")


def error_in(value: Any) -> dict[str, Any]:
    """OpenAI's error object, from the shapes that servers use."""
    error = value.get("error", value) if isinstance(value, dict) else value
    if not isinstance(error, dict):
        return {"message": str(error)}
    return {**error, "message": str(error.get("message") or error.get("detail") or error)}


def describe(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError):
        plain = type(error) is aiohttp.ClientConnectorError and error.errno in errno.errorcode
        return f"cannot connect: {os.strerror(error.errno or 0) if plain else excerpt(str(error))}"
    if isinstance(error, aiohttp.ClientResponseError):
        return "its reply is not HTTP"
    return "the connection broke"


def is_refusal(error: Exception) -> bool:
    """The machine is there, but nothing listens on the port."""
    return isinstance(error, aiohttp.ClientConnectorError) and error.errno == errno.ECONNREFUSED


class Attempt:
    """Counts as the backend's load while it is open. Whatever goes wrong is a `BackendError`."""

    def __init__(
        self, http: aiohttp.ClientSession, backend: Backend, timeout: float, choices: int = 0, prompt: int = 0
    ) -> None:
        self.backend = backend
        self._http = http
        self._timeout = timeout
        self._choices = choices
        self._prompt = prompt  # tokens that the backend has still to compute
        self._response: aiohttp.ClientResponse | None = None
        self._arrived = False  # the backend may have seen the request
        self._sending: asyncio.Timeout | None = None
        self._waiting_since: float | None = None  # None while it is we who keep the backend waiting
        self._interruption: str | None = None

    def __enter__(self) -> Self:
        self.started = self.backend.load.read()
        self.backend.load.add(self._choices)
        self.backend.load.prompt_tokens_sent += self._prompt
        self.backend.interrupts.add(self._interrupt)
        self._watch_silence()
        return self

    def __exit__(self, *_: object) -> None:
        self._alarm.cancel()
        self.prompt_is_done()
        self.backend.load.add(-self._choices)
        self.backend.interrupts.discard(self._interrupt)
        if self._response:
            self._response.release()  # closes an unfinished one, which stops the backend's work

    def prompt_is_done(self) -> None:
        self.backend.load.prompt_tokens_done += self._prompt
        self._prompt = 0

    async def send(self, path: str, body: bytes | None, headers: Mapping[str, str]) -> bool:
        """A POST, or a GET if there is no body. Returns whether the reply is a stream."""
        request = partial(
            self._http.request,
            "GET" if body is None else "POST",
            self.backend.url + path,
            data=body,
            headers={"Content-Type": "application/json", **headers, **self.backend.headers},
            allow_redirects=False,
        )

        self._waiting_since = time.monotonic()
        try:
            async with asyncio.timeout(None) as self._sending:
                try:
                    response = await request()
                except aiohttp.ClientConnectorError:
                    raise
                except aiohttp.ClientConnectionError:
                    # A server may close an idle connection just as we reuse it. Or this request killed it.
                    self._arrived = True
                    response = await request()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._failure(error) from None
        finally:
            self._sending = None
        self._response = response
        self._heard()
        if self._interruption:
            raise BackendError(self._interruption)
        return response.status == 200 and response.content_type == "text/event-stream"

    async def whole(self) -> Reply:
        response = self._response
        assert response
        pieces = []
        while piece := await self.piece():
            pieces.append(piece)
        reply = Reply(response.status, response.content_type, b"".join(pieces))
        # With neither header, a reply ends where the connection does, even if its server died.
        framed = "Content-Length" in response.headers or "Transfer-Encoding" in response.headers
        if reply.status == 200 and not framed:
            try:
                from_json(reply.body)
            except ValueError:
                raise BackendError("its reply was cut short") from None
        return reply

    async def piece(self) -> bytes:
        """What has arrived of the reply; nothing, once it has ended."""
        assert self._response
        self._waiting_since = time.monotonic()
        try:
            piece = await self._response.content.readany()
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            raise self._failure(error) from None
        self._heard()
        return piece

    def _heard(self) -> None:
        self._waiting_since, self.backend.heard_at = None, time.monotonic()

    def _failure(self, error: Exception) -> BackendError:
        if is_refusal(error):
            self.backend.restarted()
        if self._interruption:
            return BackendError(self._interruption)
        if isinstance(error, aiohttp.ClientConnectorError):
            return (DiedError if self._arrived else UnreachableError)(describe(error))
        return BackendError(describe(error))

    def _watch_silence(self) -> None:
        """One timer for the whole request: one for each piece would cost more than relaying it."""
        silent = 0 if self._waiting_since is None else time.monotonic() - self._waiting_since
        if silent >= self._timeout:
            self._interrupt(f"it sent nothing for {self._timeout:g} s")
        else:
            self._alarm = asyncio.get_running_loop().call_later(self._timeout - silent, self._watch_silence)

    def _interrupt(self, cause: str) -> None:
        self._interruption = cause
        if self._sending and not self._sending.expired():
            self._sending.reschedule(0)
        # A reply that has all arrived is good, whatever becomes of its server while a slow caller reads.
        elif self._response and not self._response.content.is_eof():
            self._response.content.set_exception(BackendError(cause))
