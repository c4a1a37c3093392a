"""What to send, and sending one round of it to one server."""

import asyncio
import json
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from time import perf_counter
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from pydantic_core import from_json, to_json

from truestep.errors import ConfigError, excerpt
from truestep.net.addresses import authorization, base_url
from truestep.net.replies import EventReader, Json, PeerError

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession

# Most vocabularies keep their special and byte tokens below this id.
FIRST_ORDINARY_ID = 300

# Servers' defaults differ, so every filter is spelled out.
SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 1.0, "min_p": 0.0, "ignore_eos": True}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Requests of one shape. A prompt is `shared_tokens` common to all, then `input_tokens` of its own."""

    name: str
    requests: int = 1
    concurrency: int | None = None  # None is no limit
    rate: float | None = None  # arrivals a second; None sends each request as early as it may go
    shared_tokens: int = 0
    input_tokens: int
    output_tokens: int
    primed: bool = False  # send the shared tokens once, before the clock starts
    counts: Literal["input", "output", "scored"] = "output"
    stream: bool = False

    @property
    def counted_tokens(self) -> int:
        return self.requests * (self.output_tokens if self.counts == "output" else self.input_tokens)


PRESETS = {
    workload.name: workload
    for workload in (
        Workload(name="prefill", input_tokens=512, output_tokens=1, counts="input"),
        Workload(name="decode", input_tokens=4, output_tokens=96),
        Workload(name="deep", shared_tokens=2048, primed=True, input_tokens=1, output_tokens=64),
        Workload(name="batch", requests=16, input_tokens=32, output_tokens=64),
        Workload(name="rollouts", requests=8, shared_tokens=384, input_tokens=0, output_tokens=48),
        Workload(
            name="teacher", requests=8, shared_tokens=384, input_tokens=64, output_tokens=1, counts="scored"
        ),
    )
}


@dataclass(frozen=True)
class Traffic:
    """One round's draw of a workload, which every server gets."""

    shared: list[int]
    prompts: list[list[int]]
    arrivals: list[float]  # seconds after the start


def draw_traffic(workload: Workload, rng: random.Random, max_token_id: int) -> Traffic:
    """Random ids, so that only a prefix shared on purpose gains from a cache."""
    ids = range(min(FIRST_ORDINARY_ID, max_token_id // 2), max_token_id + 1)
    shared = rng.choices(ids, k=workload.shared_tokens)
    prompts = [shared + rng.choices(ids, k=workload.input_tokens) for _ in range(workload.requests)]
    gaps = [rng.expovariate(workload.rate) if workload.rate else 0.0 for _ in prompts[1:]]
    return Traffic(shared, prompts, list(accumulate(gaps, initial=0.0)))


@dataclass(frozen=True)
class Timing:
    """When a request was due, when it ended, and when each chunk of a stream came."""

    start: float
    end: float
    chunks: list[float]


@dataclass
class BenchClient:
    """One server's completions route. Whatever goes wrong is a `PeerError`."""

    name: str
    url: str  # without /v1
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 600.0
    model: str = ""
    _http: "ClientSession" = field(init=False, repr=False)

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        from truestep.net.http import open_session  # too slow to import for every command

        # A connection for each request: some servers give each open one a thread of a small pool.
        async with open_session(
            authorization(self.api_key), reuse=False, sock_connect=self.timeout, sock_read=self.timeout
        ) as self._http:
            yield

    async def first_model(self) -> str:
        async with self._request("/v1/models") as reply:
            models = from_json(await reply.read())["data"]
            generators = [entry for entry in models if entry.get("task", "generate") == "generate"]
            return str((generators or models)[0]["id"])

    async def complete(
        self,
        prompt: list[int],
        tokens: int,
        *,
        stream: bool = False,
        score: bool = False,
        due: float | None = None,
    ) -> Timing:
        """Generate exactly `tokens` tokens, or raise."""
        body: Json = {"model": self.model, "prompt": prompt, "max_tokens": tokens, **SAMPLING}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if score:
            body["prompt_logprobs"] = 1
        start = perf_counter() if due is None else due
        chunks: list[float] = []
        generated, scored = None, 0
        async with self._request("/v1/completions", to_json(body)) as reply:
            async for event in EventReader().read(reply.content.iter_any()) if stream else _whole(reply):
                if error := event.get("error"):
                    raise PeerError(f"it sent an error: {excerpt(json.dumps(error))}")
                if usage := event.get("usage"):
                    generated = usage["completion_tokens"]
                for choice in event.get("choices") or ():
                    scored += len(choice.get("prompt_logprobs") or ())
                    # Some servers close with an empty chunk, which is no token.
                    if stream and (choice.get("text") or not choice.get("finish_reason") or not chunks):
                        chunks.append(perf_counter())
        if generated is None:
            raise PeerError("the reply ended without a count of its tokens")
        if generated != tokens:
            raise PeerError(f"asked for {tokens} tokens, got {generated}")
        if score and scored != len(prompt):
            raise PeerError(f"asked for the scores of {len(prompt)} prompt tokens, got {scored}")
        return Timing(start, perf_counter(), chunks)

    @asynccontextmanager
    async def _request(self, path: str, body: bytes | None = None) -> AsyncIterator["ClientResponse"]:
        from truestep.net.http import request

        try:
            async with request(self._http, self.url + path, body) as reply:
                if reply.status != 200:
                    text = (await reply.content.read(4096)).decode(errors="replace")
                    raise PeerError(f"HTTP {reply.status}: {excerpt(text)}")
                yield reply
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise PeerError(f"the reply is not in OpenAI's format: {type(error).__name__} {error}") from None


async def _whole(reply: "ClientResponse") -> AsyncIterator[Json]:
    yield from_json(await reply.read())


def parse_server(spec: str) -> tuple[str, str]:
    """The name and base URL in `NAME=URL` or `URL`."""
    name, _, address = ("", "", spec) if spec.startswith(("http://", "https://")) else spec.partition("=")
    try:
        url = base_url(address, "a server")
    except ConfigError:
        raise ConfigError("a server is URL or NAME=URL, such as ours=http://127.0.0.1:8000") from None
    return name or urlsplit(url).netloc, url


@dataclass(frozen=True)
class Round:
    throughput: float  # counted tokens a second, from the first request to the last reply
    timings: list[Timing]


async def run_round(client: BenchClient, workload: Workload, traffic: Traffic) -> Round:
    """After a failure nothing more is sent. It is raised once the server is idle, to spare the next one."""
    slots = asyncio.Semaphore(workload.concurrency or workload.requests)
    timings: list[Timing] = []
    errors: list[PeerError] = []
    stream, score = workload.stream, workload.counts == "scored"

    async def send(prompt: list[int], due: float | None) -> None:
        try:
            timings.append(
                await client.complete(prompt, workload.output_tokens, stream=stream, score=score, due=due)
            )
        except PeerError as error:
            errors.append(error)
        finally:
            slots.release()

    async with client.connected():
        if workload.primed:
            await client.complete(traffic.shared, 1)
        start = perf_counter()
        async with asyncio.TaskGroup() as requests:
            for prompt, arrival in zip(traffic.prompts, traffic.arrivals, strict=True):
                await slots.acquire()
                await asyncio.sleep(start + arrival - perf_counter())
                if errors:
                    break
                # At a set rate, latency runs from when a request was due, so our own lag cannot hide a stall.
                requests.create_task(send(prompt, start + arrival if workload.rate else None))
    if errors:
        raise errors[0]
    return Round(workload.counted_tokens / (max(timing.end for timing in timings) - start), timings)
