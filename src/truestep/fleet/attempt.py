"""One request to one backend."""

import asyncio
import errno
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import aiohttp
from pydantic_core import from_json

from truestep.fleet.backend import Backend

T = TypeVar("T")


class BackendError(Exception):
    """This backend did not serve the request. Another may."""


class UnreachableError(BackendError):
    """It never got the request."""


class DeclinedError(BackendError):
    """It works, but cannot take this request now."""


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


def excerpt(text: str) -> str:
    """A backend's words, fit for one line of a log."""
    return " ".join("".join(c if c.isprintable() else " " for c in text[:300]).split())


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
        self._deadline: asyncio.Timeout | None = None
        self._interruption: str | None = None

    def __enter__(self) -> Self:
        self.started = self.backend.load.read()
        self.backend.load.add(self._choices)
        self.backend.load.prompt_tokens_sent += self._prompt
        self.backend.interrupts.add(self._interrupt)
        return self

    def __exit__(self, *_: object) -> None:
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

        async def exchange() -> aiohttp.ClientResponse:
            try:
                return await request()
            except aiohttp.ClientConnectorError:
                raise
            except aiohttp.ClientConnectionError:
                return await request()  # a server may close an idle connection just as we reuse it

        self._response = response = await self._wait(exchange)
        return response.status == 200 and response.content_type == "text/event-stream"

    async def whole(self) -> Reply:
        response = self._response
        assert response
        reply = Reply(response.status, response.content_type, await self._wait(response.read))
        # With neither header, a reply ends where the connection does, even if its server died.
        framed = "Content-Length" in response.headers or "Transfer-Encoding" in response.headers
        if reply.status == 200 and not framed:
            try:
                from_json(reply.body)
            except ValueError:
                raise BackendError("its reply was cut short") from None
        return reply

    async def piece(self) -> bytes:
        """What has arrived of a stream; nothing, once it has ended."""
        assert self._response
        return await self._wait(self._response.content.readany)

    async def _wait(self, step: Callable[[], Awaitable[T]]) -> T:
        if self._interruption:
            raise BackendError(self._interruption)
        try:
            async with asyncio.timeout(self._timeout) as self._deadline:
                result = await step()
        except aiohttp.ClientConnectorError as error:
            if is_refusal(error):
                self.backend.restarted()
            raise UnreachableError(describe(error)) from None
        except aiohttp.ClientError as error:
            raise BackendError(describe(error)) from None
        except TimeoutError:
            raise BackendError(self._interruption or f"it sent nothing for {self._timeout:g} s") from None
        finally:
            self._deadline = None
        self.backend.heard_at = time.monotonic()
        return result

    def _interrupt(self, cause: str) -> None:
        self._interruption = cause
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)
