"""One server's completions route.

The client often shares its cores with the server, so it is the standard library's: threads that sleep in
a blocking read cost far less for each streamed token than an asynchronous HTTP stack.
"""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit

from truestep.addresses import base_url
from truestep.errors import ConfigError, TruestepError
from truestep.terminal import excerpt

# Servers' defaults differ, so every filter is spelled out.
SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 1.0, "min_p": 0.0, "ignore_eos": True}


class ReplyError(TruestepError):
    """A server failed, or did less than it was asked to."""


@dataclass(frozen=True)
class Timing:
    """When a request was due, when it ended, and when each chunk of a stream came."""

    start: float
    end: float
    chunks: list[float]


@dataclass(frozen=True)
class Client:
    name: str
    url: str  # without /v1
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 600.0
    model: str = ""

    def first_model(self) -> str:
        with self._request("/v1/models") as reply:
            return str(json.load(reply)["data"][0]["id"])

    def complete(
        self,
        prompt: list[int],
        tokens: int,
        *,
        stream: bool = False,
        score: bool = False,
        due: float | None = None,
    ) -> Timing:
        """Generate exactly `tokens` tokens, or raise `ReplyError`."""
        body: dict[str, Any] = {"model": self.model, "prompt": prompt, "max_tokens": tokens, **SAMPLING}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if score:
            body["prompt_logprobs"] = 1
        start = perf_counter() if due is None else due
        chunks: list[float] = []
        generated, scored = None, 0
        with self._request("/v1/completions", body) as reply:
            for event in _events(reply) if stream else [json.load(reply)]:
                if error := event.get("error"):
                    raise ReplyError(f"it sent an error: {excerpt(json.dumps(error))}")
                if usage := event.get("usage"):
                    generated = usage["completion_tokens"]
                for choice in event.get("choices") or ():
                    scored += len(choice.get("prompt_logprobs") or ())
                    # Some servers close with an empty chunk, which is no token.
                    if stream and (choice.get("text") or not choice.get("finish_reason") or not chunks):
                        chunks.append(perf_counter())
        if generated is None:
            raise ReplyError("the reply ended without a count of its tokens")
        if generated != tokens:
            raise ReplyError(f"asked for {tokens} tokens, got {generated}")
        if score and scored != len(prompt):
            raise ReplyError(f"asked for the scores of {len(prompt)} prompt tokens, got {scored}")
        return Timing(start, perf_counter(), chunks)

    @contextmanager
    def _request(self, path: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        """Whatever goes wrong, here or as the caller reads the reply, becomes a `ReplyError`."""
        url = urlsplit(self.url)
        connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with closing(connect(url.netloc, timeout=self.timeout)) as connection:
                connection.request(method, url.path + path, data, headers)
                with connection.getresponse() as reply:
                    if reply.status != 200:
                        text = reply.read(4096).decode(errors="replace")
                        raise ReplyError(f"HTTP {reply.status}: {excerpt(text)}")
                    yield reply
        except TimeoutError:
            raise ReplyError(f"it sent nothing for {self.timeout:g} s") from None
        except (OSError, HTTPException) as error:
            raise ReplyError(f"the connection failed: {excerpt(str(error))}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ReplyError(f"the reply is not in OpenAI's format: {type(error).__name__} {error}") from None


def parse_server(spec: str) -> tuple[str, str]:
    """The name and base URL in `NAME=URL` or `URL`."""
    name, _, address = ("", "", spec) if spec.startswith(("http://", "https://")) else spec.partition("=")
    try:
        url = base_url(address, "a server")
    except ConfigError:
        raise ConfigError("a server is URL or NAME=URL, such as ours=http://127.0.0.1:8000") from None
    return name or urlsplit(url).netloc, url


def _events(reply: HTTPResponse) -> Iterator[Any]:
    for line in reply:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            yield json.loads(data)
