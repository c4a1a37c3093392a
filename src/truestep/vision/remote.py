"""Sends each image to an encoder worker, and to another if that one fails."""

import asyncio
import hashlib
import logging
import math
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from aiohttp import ClientSession
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from truestep.config import EngineConfig
from truestep.errors import ConfigError, EncoderUnavailableError, EngineStoppedError, InvalidRequestError
from truestep.net.addresses import base_url, check_key
from truestep.net.background import Background
from truestep.net.http import open_session
from truestep.net.peers import Attempt, Peer, PeerPool
from truestep.net.replies import HttpReply, PeerError
from truestep.scores import Floats
from truestep.vision import wire
from truestep.vision.protocol import Encoding, TowerAdapter

log = logging.getLogger(__name__)

PROBE_TIMEOUT = 2.0
# An image leaves its favourite worker once that has this many times the mean load.
LOAD_BOUND = 1.25
# Other adapters can push ours out of a worker between its upload and its use.
MOST_UPLOADS = 3
OUTCOMES = ("encoded", "failed", "refused", "cancelled")


class RemoteWorker(Peer):
    """One encoder worker, as a server sees it."""

    def __init__(self, http: ClientSession, url: str, key: str | None, wanted: wire.Identity) -> None:
        super().__init__(http, url, key, PROBE_TIMEOUT)
        self.wanted = self._identity = wanted
        self.misconfigured = False  # it answers, but not as the worker that we want
        self.capacity = 0
        self._uploading = asyncio.Lock()
        self._last_upload = ("", 0.0)  # an adapter's digest, and when it arrived

    def __str__(self) -> str:
        return f"The encoder at {self.url}"

    @property
    def load(self) -> int:
        return len(self.attempts)

    @property
    def probed_when_idle(self) -> bool:
        """Only one with other weights: every image checks the rest, by stating the identity that it wants."""
        return self._identity != self.wanted

    def unfit_for(self, weights: str | None) -> str | None:
        """Why it cannot encode for these weights; with None, for any."""
        wanted = replace(self.wanted, weights=weights or self._identity.weights)
        return self.problem or self._identity.difference(wanted)

    async def check(self) -> None:
        reply = await self.get("/identity")
        # Any answer but "busy" or "failed" counts against the worker, until its greeting has matched.
        answered = self.misconfigured = reply.status < 500 and reply.status != 429
        if reply.status == 401:
            raise PeerError("it refuses our key (--encoder-api-key)")
        if reply.status == 503:  # its tower has died, so it will never finish the images that it holds
            self.interrupt(str(reply))
        if not answered:
            raise PeerError(str(reply))
        try:
            greeting = wire.from_json(wire.Greeting, reply.body)
        except InvalidRequestError:
            raise PeerError("it is not a truestep encoder") from None
        if self.usable and greeting.identity not in (self._identity, self.wanted):
            log.warning("%s is set aside: %s", self, greeting.identity.difference(self.wanted))
        self._identity, self.misconfigured = greeting.identity, greeting.identity != self.wanted
        # One batch runs while the next arrives. The rest wait here, for whichever worker is free.
        self.capacity = 2 * max(greeting.max_batch, 1)

    async def encode(self, encoding: Encoding, timeout: float) -> Floats:
        """The image counts as load from the call on, before anything is awaited."""
        try:
            with Attempt(self, 2 * timeout) as attempt:
                async with asyncio.timeout(timeout):
                    reply = await self._post_image(attempt, encoding)
        except TimeoutError:
            raise PeerError(f"it took over {timeout:g} s (--encoder-timeout)") from None
        try:
            return wire.unpack_embeddings(reply.body, encoding.shape)
        except InvalidRequestError as error:
            raise PeerError(f"its reply is wrong: {error}") from None

    async def _post_image(self, attempt: Attempt, encoding: Encoding) -> HttpReply:
        headers = {
            "Content-Type": "application/octet-stream",
            wire.IDENTITY_HEADER: wire.to_json(replace(self.wanted, weights=encoding.weights)),
            wire.JOB_HEADER: wire.to_json(wire.ImageJob.of(encoding)),
        }
        for uploads_left in reversed(range(MOST_UPLOADS + 1)):
            asked = time.monotonic()
            reply = await self._call(attempt, "POST", "/encode", encoding.image.data, headers)
            if not (reply.status == wire.UNKNOWN_ADAPTER and encoding.adapter and uploads_left):
                break
            await self._upload(attempt, encoding.adapter, headers, asked)
        await self._raise_for_status(reply)
        return reply

    async def _upload(
        self, attempt: Attempt, adapter: TowerAdapter, headers: Mapping[str, str], asked: float
    ) -> None:
        async with self._uploading:
            digest, arrived = self._last_upload
            if digest == adapter.digest and arrived > asked:
                return  # another image sent it while this one was being refused
            body = await asyncio.to_thread(wire.pack_adapter, adapter.changes)
            reply = await self._call(attempt, "PUT", f"/adapters/{adapter.digest}", body, headers)
            await self._raise_for_status(reply)
            self._last_upload = (adapter.digest, time.monotonic())

    async def _call(
        self, attempt: Attempt, method: str, path: str, body: bytes, headers: Mapping[str, str]
    ) -> HttpReply:
        try:
            await attempt.send(path, body, headers, method)
            return await attempt.whole_reply()
        except PeerError as error:
            self.set_aside("down", str(error))
            raise

    async def _raise_for_status(self, reply: HttpReply) -> None:
        if reply.status in (200, 204):
            return
        if reply.status in (400, 413):
            raise InvalidRequestError(f"the encoder refused the request: {reply.error['message']:.500}")
        # A 429 or a 500 may concern one image only. The others say that the worker is not what it was.
        if reply.status not in (429, 500, wire.UNKNOWN_ADAPTER):
            await self.probe()
        raise PeerError(str(reply))


class RemoteEncoders(PeerPool[RemoteWorker]):
    """An `Encoder`, whose methods are for any thread. The requests run on an event loop of its own."""

    def __init__(self, config: EngineConfig, wanted: wire.Identity, registry: CollectorRegistry) -> None:
        super().__init__()
        self._configured = [base_url(url, "--encoder-url") for url in config.encoder_url]
        self._key = config.encoder_api_key and config.encoder_api_key.strip()
        check_key("--encoder-api-key", self._key)
        self._timeout = config.encoder_timeout
        self._wanted = wanted
        self._changed = asyncio.Event()  # a worker's load or state
        self._choosing = asyncio.Lock()  # images get a worker in the order they came
        self._listing = asyncio.Lock()  # lists of workers take effect in the order they came
        self._metrics = _WorkerMetrics(registry)
        self._background = Background("encoder", self._connected())
        try:
            self._background.submit(lambda http: self._replace(http, self._configured, strict=True)).result()
        except BaseException:
            self.close()
            raise

    @property
    def states(self) -> list[dict[str, Any]]:
        problems = {worker: worker.unfit_for(worker.wanted.weights) for worker in self._workers}
        return [
            {"url": worker.url, "live": problem is None, "in_flight": worker.load, "problem": problem}
            for worker, problem in problems.items()
        ]

    def check_available(self) -> None:
        """Weights are left to `submit`: ours, and then the worker's, may have changed since a probe."""
        if all(worker.unfit_for(None) for worker in self._workers):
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
        self._background.submit(lambda http: self._replace(http, wanted)).result()

    def close(self) -> None:
        self._background.close()

    async def probe_one(self, peer: RemoteWorker) -> None:
        await peer.probe()
        self._changed.set()

    @property
    def _workers(self) -> list[RemoteWorker]:
        """A copy, since other threads read it while the event loop changes the pool."""
        return list(self.peers.values())

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[ClientSession]:
        async with open_session() as http, self.watching():
            yield http

    async def _replace(self, http: ClientSession, urls: Sequence[str], strict: bool = False) -> None:
        async with self._listing:
            new_urls = [url for url in dict.fromkeys(urls) if url not in self.peers]
            new = [RemoteWorker(http, url, self._key, self._wanted) for url in new_urls]
            # The old list serves meanwhile, so that no image finds every worker unprobed.
            await self.probe(new)
            await self.probe(worker for worker in new if not worker.usable)  # one miss may be our own stall
            for worker in new:
                worker.wanted = self._wanted
                if worker.misconfigured and (problem := worker.unfit_for(self._wanted.weights)):
                    if strict:
                        raise ConfigError(f"--encoder-url {worker.url} is refused: {problem}")
                    log.warning("%s cannot be used: %s", worker, problem)
                self.add(worker)
                self._metrics.follow(worker)
            for url in self.peers.keys() - set(urls):
                self._metrics.forget(self.peers.pop(url))
            self._changed.set()

    async def _expect(self, weights: str) -> None:
        self._wanted = replace(self._wanted, weights=weights)
        for worker in self._workers:
            worker.wanted = self._wanted

    async def _encode(self, encoding: Encoding) -> Floats:
        await self._expect(encoding.weights)
        # After an update, the workers may have been restarted with the new weights, unseen.
        if all(worker.unfit_for(encoding.weights) for worker in self._workers):
            await self.probe(worker for worker in self._workers if not worker.unfit_for(None))
        failures: dict[RemoteWorker, str] = {}
        while worker := await self._choose(encoding, failures):
            try:
                return await self._attempt(worker, encoding)
            except PeerError as error:
                failures[worker] = str(error)
        raise self._unavailable(failures, encoding.weights)

    async def _choose(self, encoding: Encoding, failures: Mapping[RemoteWorker, str]) -> RemoteWorker | None:
        """Waits while every worker that could take the image is full."""
        async with self._choosing:
            while fit := [
                w for w in self._workers if w not in failures and not w.unfit_for(encoding.weights)
            ]:
                fit.sort(key=lambda worker: _affinity(worker.url, encoding.image.key))
                if free := [worker for worker in fit if worker.load < worker.capacity]:
                    bound = math.ceil(LOAD_BOUND * (sum(worker.load for worker in fit) + 1) / len(fit))
                    return next((worker for worker in free if worker.load < bound), free[0])
                self._changed.clear()
                await self._changed.wait()
        return None

    async def _attempt(self, worker: RemoteWorker, encoding: Encoding) -> Floats:
        started, outcome = time.perf_counter(), "failed"
        try:
            embeddings = await worker.encode(encoding, self._timeout)
            outcome = "encoded"
            return embeddings
        except (InvalidRequestError, asyncio.CancelledError) as error:
            outcome = "refused" if isinstance(error, InvalidRequestError) else "cancelled"
            raise
        finally:
            self._changed.set()
            if worker.url in self.peers:  # a dropped worker's metrics have gone
                self._metrics.record(worker, outcome, time.perf_counter() - started)

    def _unavailable(self, failures: dict[RemoteWorker, str], weights: str | None) -> EncoderUnavailableError:
        problems = {worker: worker.unfit_for(weights) for worker in self._workers} | failures
        causes = "; ".join(f"{worker.url}: {problem}" for worker, problem in problems.items())
        return EncoderUnavailableError(f"no encoder worker can take the image. {causes or 'None has joined'}")


class _WorkerMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        prefix, labels = "truestep:encoder_worker", ["worker"]
        self._requests = Counter(
            f"{prefix}_requests", "Images sent, by outcome.", [*labels, "outcome"], registry=registry
        )
        self._seconds = Histogram(
            f"{prefix}_latency_seconds",
            "From sending an image to having its embeddings.",
            labels,
            registry=registry,
            buckets=wire.LATENCY_BUCKETS,
        )
        self._live = Gauge(f"{prefix}_live", "1 if the worker is in use.", labels, registry=registry)
        self._load = Gauge(f"{prefix}_in_flight", "Images that the worker holds.", labels, registry=registry)

    def follow(self, worker: RemoteWorker) -> None:
        self._live.labels(worker.url).set_function(lambda: not worker.unfit_for(worker.wanted.weights))
        self._load.labels(worker.url).set_function(lambda: worker.load)
        self._seconds.labels(worker.url)
        for outcome in OUTCOMES:
            self._requests.labels(worker.url, outcome)

    def record(self, worker: RemoteWorker, outcome: str, seconds: float) -> None:
        self._requests.labels(worker.url, outcome).inc()
        if outcome == "encoded":
            self._seconds.labels(worker.url).observe(seconds)

    def forget(self, worker: RemoteWorker) -> None:
        for metric in (self._live, self._load, self._seconds):
            metric.remove(worker.url)
        for outcome in OUTCOMES:
            self._requests.remove(worker.url, outcome)


def _affinity(url: str, key: str) -> bytes:
    """Rendezvous hashing: every replica ranks the workers alike, and a lost one moves only its own images."""
    return hashlib.sha256(f"{url} {key}".encode()).digest()
