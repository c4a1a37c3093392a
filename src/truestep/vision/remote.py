"""Sends each image to an encoder worker, and to another if that one fails."""

import asyncio
import hashlib
import logging
import math
import ssl
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

import httpx
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from truestep.addresses import base_url
from truestep.background import Background
from truestep.config import EngineConfig
from truestep.errors import ConfigError, EncoderUnavailableError, EngineStoppedError, InvalidRequestError
from truestep.scores import Floats
from truestep.vision.link import Link, WorkerError
from truestep.vision.protocol import Encoding
from truestep.vision.wire import LATENCY_BUCKETS, Identity

log = logging.getLogger(__name__)

# An image leaves its favourite worker once that has this many times the mean load.
LOAD_BOUND = 1.25
OUTCOMES = ("encoded", "failed", "refused", "cancelled")


class RemoteEncoders:
    """Its methods are for any thread. The requests run on an event loop of its own."""

    def __init__(self, config: EngineConfig, wanted: Identity, registry: CollectorRegistry) -> None:
        self._configured = [base_url(url, "--encoder-url") for url in config.encoder_url]
        self._timeout = config.encoder_timeout
        self._http = httpx.AsyncClient(
            headers=_authorization(config.encoder_api_key),
            timeout=None,
            limits=httpx.Limits(max_connections=None),  # or a probe could wait behind the images
            trust_env=False,  # no proxies
            verify=ssl.create_default_context(),  # which reads SSL_CERT_FILE, as the gateway's does
        )
        self._changed = asyncio.Event()  # a worker's load or state
        self._turn = asyncio.Lock()  # images get a worker in the order they came
        self._listing = asyncio.Lock()  # lists take effect in the order they came
        self._wanted = wanted
        self._links: list[Link] = []  # replaced, never edited, because other threads read it
        # Those too, and dropped ones that still hold images.
        self._watched: dict[Link, asyncio.Task[None]] = {}
        self._metrics = _Metrics(registry)
        self._background = Background("encoder", self._running())
        try:
            self._background.submit(lambda _: self._replace_links(self._configured, strict=True)).result()
        except BaseException:
            self.close()
            raise

    @property
    def states(self) -> list[dict[str, Any]]:
        problems = {link: link.problem(link.wanted.weights) for link in self._links}
        return [
            {"url": link.url, "live": problem is None, "in_flight": link.load, "problem": problem}
            for link, problem in problems.items()
        ]

    def check_available(self) -> None:
        """Weights are left to `submit`: ours, and then the worker's, may have changed since a probe."""
        if all(link.problem(None) for link in self._links):
            raise self._unavailable({}, None)

    def expect(self, weights: str) -> None:
        """Tell it of updated weights, so that `states` is right before the next image comes."""
        with suppress(EngineStoppedError):
            self._background.submit(lambda _: self._expect(weights))

    def submit(self, encoding: Encoding) -> Future[Floats]:
        return self._background.submit(lambda _: self._encode(encoding))

    def set_workers(self, urls: Sequence[str]) -> None:
        """Use these workers beside those of --encoder-url. Returns once the new ones have been probed.

        A worker that is dropped gets no more images, but finishes those that it holds.
        """
        try:
            wanted = [*self._configured, *(base_url(url, "a list of encoders") for url in urls)]
        except ConfigError as error:
            raise InvalidRequestError(str(error)) from None
        self._background.submit(lambda _: self._replace_links(wanted)).result()

    def close(self) -> None:
        self._background.close()

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        async with self._http:
            yield
            for watch in self._watched.values():
                watch.cancel()
            await asyncio.gather(*self._watched.values(), return_exceptions=True)

    async def _replace_links(self, urls: Sequence[str], strict: bool = False) -> None:
        async with self._listing:
            known = {link.url: link for link in self._watched}
            links = [
                known.get(url) or Link(url, self._http, self._wanted, self._changed.set)
                for url in dict.fromkeys(urls)
            ]
            new = [link for link in links if link not in self._links]
            # The old list serves meanwhile, so that no image finds every worker unprobed.
            await asyncio.gather(*(link.probe() for link in new))
            for link in new:
                link.expect(self._wanted.weights)
                if problem := link.problem(link.wanted.weights):
                    if strict and link.misconfigured:
                        raise ConfigError(f"--encoder-url {link.url} is refused: {problem}")
                    log.warning("The encoder at %s will be used once it is up: %s", link.url, problem)
                if link not in self._watched:
                    self._watched[link] = asyncio.create_task(link.watch())
                    self._metrics.follow(link)
            self._links = links
            self._forget_dropped()
            self._changed.set()

    def _forget_dropped(self) -> None:
        for link in [link for link in self._watched if link not in self._links and not link.load]:
            self._watched.pop(link).cancel()
            self._metrics.forget(link)

    async def _expect(self, weights: str) -> None:
        self._wanted = replace(self._wanted, weights=weights)
        for link in self._links:
            link.expect(weights)

    async def _encode(self, encoding: Encoding) -> Floats:
        failures: dict[Link, str] = {}
        await self._follow_weights(encoding.weights)
        while link := await self._choose(encoding, failures):
            try:
                return await self._attempt(link, encoding)
            except WorkerError as error:
                failures[link] = str(error)
        raise self._unavailable(failures, encoding.weights)

    async def _follow_weights(self, weights: str) -> None:
        """After an update, the workers may have been restarted with the new weights, unseen."""
        await self._expect(weights)
        if all(link.problem(weights) for link in self._links):
            await asyncio.gather(*(link.probe() for link in self._links if not link.problem(None)))

    async def _choose(self, encoding: Encoding, failures: dict[Link, str]) -> Link | None:
        """Waits while every worker that could take the image is full."""
        async with self._turn:
            while live := [x for x in self._links if x not in failures and not x.problem(encoding.weights)]:
                live.sort(key=lambda link: _affinity(link.url, encoding.image.key))
                if free := [link for link in live if link.load < link.capacity]:
                    bound = math.ceil(LOAD_BOUND * (sum(link.load for link in live) + 1) / len(live))
                    return next((link for link in free if link.load < bound), free[0])
                self._changed.clear()
                await self._changed.wait()
        return None

    async def _attempt(self, link: Link, encoding: Encoding) -> Floats:
        started, outcome = time.perf_counter(), "failed"
        try:
            embeddings = await link.encode(encoding, self._timeout)
            outcome = "encoded"
            self._metrics.seconds.labels(link.url).observe(time.perf_counter() - started)
            return embeddings
        except (InvalidRequestError, asyncio.CancelledError) as error:
            outcome = "refused" if isinstance(error, InvalidRequestError) else "cancelled"
            raise
        finally:
            self._metrics.requests.labels(link.url, outcome).inc()
            self._forget_dropped()

    def _unavailable(self, failures: dict[Link, str], weights: str | None) -> EncoderUnavailableError:
        problems = {link: link.problem(weights) for link in self._links} | failures
        causes = "; ".join(f"{link.url}: {problem}" for link, problem in problems.items())
        return EncoderUnavailableError(f"no encoder worker can take the image. {causes or 'None has joined'}")


class _Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        prefix, labels = "truestep:encoder_worker", ["worker"]
        self.requests = Counter(
            f"{prefix}_requests", "Images sent, by outcome.", [*labels, "outcome"], registry=registry
        )
        self.seconds = Histogram(
            f"{prefix}_latency_seconds",
            "From sending an image to having its embeddings.",
            labels,
            registry=registry,
            buckets=LATENCY_BUCKETS,
        )
        self._live = Gauge(f"{prefix}_live", "1 if the worker is in use.", labels, registry=registry)
        self._load = Gauge(f"{prefix}_in_flight", "Images that the worker holds.", labels, registry=registry)

    def follow(self, link: Link) -> None:
        self._live.labels(link.url).set_function(lambda: not link.problem(link.wanted.weights))
        self._load.labels(link.url).set_function(lambda: link.load)
        self.seconds.labels(link.url)
        for outcome in OUTCOMES:
            self.requests.labels(link.url, outcome)

    def forget(self, link: Link) -> None:
        for metric in (self._live, self._load, self.seconds):
            metric.remove(link.url)
        for outcome in OUTCOMES:
            self.requests.remove(link.url, outcome)


def _affinity(url: str, key: str) -> bytes:
    """Rendezvous hashing: every replica ranks the workers alike, and a lost one moves only its own images."""
    return hashlib.sha256(f"{url} {key}".encode()).digest()


def _authorization(key: str | None) -> dict[bytes, bytes]:
    if key is None:
        return {}
    if not key.strip() or not key.isprintable():
        raise ConfigError("--encoder-api-key is empty, or holds a control character")
    return {b"authorization": f"Bearer {key.strip()}".encode()}
