"""A vision tower on its own, encoding for the servers that call it, with the adapters that they upload."""

import asyncio
import logging
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from truestep import hardware
from truestep.backends.protocol import LowRank
from truestep.backends.selection import open_backend
from truestep.checkpoints.checkpoint import with_types
from truestep.checkpoints.quantization import OnlineQuantization
from truestep.checkpoints.weights import Site, Weights
from truestep.config import EngineConfig
from truestep.declarations import parse_size
from truestep.errors import (
    CheckpointError,
    EngineStoppedError,
    InvalidRequestError,
    OverloadedError,
    TruestepError,
)
from truestep.images import Image
from truestep.models import bytes_to_load, has_tower, load_parts, tower_version
from truestep.models.opening import open_checkpoint
from truestep.text.tokenizer import Tokenizer
from truestep.vision import wire
from truestep.vision.local import LocalEncoder
from truestep.vision.prompts import ImagePrompts
from truestep.vision.protocol import Encoding, TowerAdapter
from truestep.vision.tower import VisionEncoder

log = logging.getLogger(__name__)

T = TypeVar("T")

# A decoded image can take hundreds of megabytes, so few are open at once.
READERS = 2


class OtherIdentityError(TruestepError):
    """This worker would not give the bits that the caller's own tower would."""


@dataclass
class _SharedEncoding:
    """One encoding, for all who ask for it while it runs."""

    task: asyncio.Task[bytes]
    callers: int = 0


class EncoderWorker:
    """Used from one event loop, which stays free to answer probes. Any thread may close it."""

    def __init__(self, config: EngineConfig, spare_adapters: int = 4) -> None:
        self.config = config
        checkpoint = open_checkpoint(
            config.model, config.revision, quantization=OnlineQuantization.of(config)
        )
        if not has_tower(checkpoint.config):
            raise CheckpointError(
                f"{config.model} (model_type {checkpoint.config.model_type!r}) has no vision tower to serve"
            )
        keys = checkpoint.tokenizer_keys
        tokenizer = Tokenizer.from_gguf(keys, checkpoint.name) if keys else Tokenizer.load(checkpoint.folder)
        self._images = ImagePrompts.load(checkpoint.folder, checkpoint.config, tokenizer, {}, config.limits)
        tower_bytes = bytes_to_load(checkpoint, decoder=False)
        if not config.gpus:
            hardware.room_after_weights(config, hardware.available_memory(), tower_bytes)
        self._death: BaseException | None = None
        with ExitStack() as stack:
            self._backend = backend = open_backend(with_types(config, checkpoint), self._on_death)
            stack.callback(backend.close)
            weights = Weights(checkpoint, backend)
            tower = load_parts(checkpoint.config, weights, decoder=False).tower
            assert tower is not None
            vision = VisionEncoder(tower, backend)
            vision.warm_up(config.limits.max_image_patches)
            self.identity = wire.Identity.here(tower_version(checkpoint), config, backend, self._images)
            self._compute = stack.enter_context(ThreadPoolExecutor(1, "truestep-executor"))
            self._readers = stack.enter_context(ThreadPoolExecutor(READERS, "truestep-reader"))
            self._local = LocalEncoder(
                self._images.preprocess, vision.encode, self._compute.submit, config.max_encoder_batch
            )
            stack.callback(self._local.close)
            self._parts = stack.pop_all()
        self.description = (
            f"the tower of {config.model} ({hardware.mebibytes(tower_bytes)}) on {backend.description}; "
            f"weights {self.identity.weights}"
        )
        self._width, self._sites = vision.width, weights.sites
        self._adapters = UploadedAdapters(self._free_slot, spare_adapters)
        self._running: dict[wire.CacheKey, _SharedEncoding] = {}
        self._cache = _ReplyCache(parse_size(config.encoder_cache_size))
        self._closing = threading.Lock()
        self._closed = False
        self._calls = 0
        self._register_metrics()

    @property
    def alive(self) -> bool:
        return not (self._closed or self._death) and self._local.alive

    def require_alive(self) -> None:
        if not self.alive:
            raise EngineStoppedError(str(self._death or "the encoder has stopped"))

    @contextmanager
    def admit(self, wanted: wire.Identity) -> Iterator[None]:
        """A place in the queue, for a caller that wants this worker's bits."""
        self.require_alive()
        if difference := self.identity.difference(wanted):
            raise OtherIdentityError(difference)
        if self._calls >= self.config.limits.max_waiting_calls:
            raise OverloadedError(f"{self._calls} requests are waiting already (--max-waiting-calls)")
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    async def encode(self, data: bytes, job: wire.ImageJob) -> bytes:
        """The embeddings, as safetensors. The work is dropped once all who wait for it are cancelled."""
        key = job.cache_key
        if (reply := self._cache.get(key)) is not None:
            self._cache_hits.inc()
            return reply
        if key not in self._running:
            self._running[key] = _SharedEncoding(asyncio.create_task(self._encode(data, job)))
        shared = self._running[key]
        shared.callers += 1
        try:
            return await asyncio.shield(shared.task)
        finally:
            shared.callers -= 1
            if not shared.callers:
                self._running.pop(key).task.cancel()

    async def add_adapter(self, digest: str, data: bytes) -> None:
        changes = await self._on(self._readers, lambda: wire.unpack_adapter(data))
        max_rank = self.config.limits.max_lora_rank
        await self._on(self._readers, lambda: check_changes(changes, self._sites, max_rank))
        with self._adapters.adding(digest) as slot:
            await self._on(self._compute, lambda: self._backend.set_adapter(slot, changes))
        self._uploads.inc()

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._parts.close()

    def _on_death(self, error: BaseException) -> None:
        log.error("The encoder has stopped: %s", error)
        self._death = error

    async def _encode(self, data: bytes, job: wire.ImageJob) -> bytes:
        started = time.perf_counter()
        with nullcontext() if job.adapter is None else self._adapters.using(job.adapter) as adapter:
            image = await self._on(self._readers, lambda: self._open(data, job))
            shape = (self._images.token_count(image), self._width)
            encoding = Encoding(image=image, shape=shape, weights=self.identity.weights, adapter=adapter)
            reply = wire.pack_embeddings(await asyncio.wrap_future(self._local.submit(encoding)))
        self._cache.put(job.cache_key, reply)
        self._encoded.inc()
        self._seconds.observe(time.perf_counter() - started)
        return reply

    def _open(self, data: bytes, job: wire.ImageJob) -> Image:
        image = self._images.open(data, job.options)
        if image.key != job.key:
            raise OtherIdentityError("it decodes the image to other pixels: is its Pillow another build?")
        return image

    def _on(self, threads: ThreadPoolExecutor, job: Callable[[], T]) -> asyncio.Future[T]:
        try:
            return asyncio.wrap_future(threads.submit(job))
        except RuntimeError:  # the threads are shut down
            raise EngineStoppedError("the encoder has stopped") from None

    def _free_slot(self, slot: int) -> None:
        with suppress(EngineStoppedError):
            self._on(self._compute, lambda: self._backend.set_adapter(slot, {}))

    def _register_metrics(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, help: str) -> Counter:
            return Counter(f"truestep:encoder_{name}", help, registry=registry)

        def gauge(name: str, help: str, read: Callable[[], int]) -> None:
            Gauge(f"truestep:encoder_{name}", help, registry=registry).set_function(read)

        self._encoded = counter("images", "Images that went through the tower.")
        self._cache_hits = counter("cache_hits", "Images answered from the cache.")
        self._uploads = counter("adapter_uploads", "Adapters received.")
        gauge("requests", "Requests that are waiting or running.", lambda: self._calls)
        gauge("cache_bytes", "Memory that cached embeddings take.", lambda: self._cache.size)
        gauge("adapters", "Adapters held.", lambda: len(self._adapters))
        self._seconds = Histogram(
            "truestep:encoder_latency_seconds",
            "From an image's arrival to its embeddings.",
            registry=registry,
            buckets=wire.LATENCY_BUCKETS,
        )


class _ReplyCache:
    """The latest replies, up to a size."""

    def __init__(self, capacity: int) -> None:
        self.size = 0
        self._capacity = capacity
        self._replies: OrderedDict[wire.CacheKey, bytes] = OrderedDict()

    def get(self, key: wire.CacheKey) -> bytes | None:
        if key in self._replies:
            self._replies.move_to_end(key)
        return self._replies.get(key)

    def put(self, key: wire.CacheKey, reply: bytes) -> None:
        if len(reply) <= self._capacity and key not in self._replies:
            self._replies[key] = reply
            self.size += len(reply)
            while self.size > self._capacity:
                self.size -= len(self._replies.popitem(last=False)[1])


class UnknownAdapterError(TruestepError):
    """The caller should upload the adapter, and ask again."""


def check_changes(changes: Mapping[str, LowRank], sites: Mapping[str, Site], max_rank: int) -> None:
    """The kernels trust an adapter's shapes, so nothing unchecked may reach them."""
    matrices = {site.matrix: site for site in sites.values() if site.in_tower}
    modules = [site.matrix for site in sites.values()]
    for name, change in changes.items():
        if name not in matrices:
            raise InvalidRequestError(f"the adapter changes {name!r:.200}, which the tower does not have")
        rank, site = len(change.down), matrices[name]
        found = (change.down.shape, change.up.shape)
        if found != ((rank, site.inputs), (site.matrix_outputs, rank)) or not rank:
            raise InvalidRequestError(
                f"the adapter's {name} has shapes {found}, "
                f"not (rank, {site.inputs}) and ({site.matrix_outputs}, rank)"
            )
        # The ranks of a fused matrix's modules add up.
        if (each := math.ceil(rank / modules.count(name))) > max_rank:
            raise InvalidRequestError(f"{name} has rank {each}, but --max-lora-rank is {max_rank}")
        if not (np.isfinite(change.down).all() and np.isfinite(change.up).all()):
            raise InvalidRequestError(f"the adapter's {name} holds NaN or Inf")


@dataclass
class _UploadedAdapter:
    slot: int
    users: int = 0


class UploadedAdapters:
    """Keeps those in use, and the `spare` others that were used last. For one thread."""

    def __init__(self, free: Callable[[int], object], spare: int) -> None:
        self._free, self._spare = free, spare
        self._entries: OrderedDict[str, _UploadedAdapter] = OrderedDict()
        self._taken: set[int] = set()

    def __len__(self) -> int:
        return len(self._entries)

    @contextmanager
    def adding(self, digest: str) -> Iterator[int]:
        """A free slot, which the digest names once the caller has filled it."""
        slot = next(slot for slot in count() if slot not in self._taken)
        self._taken.add(slot)
        try:
            yield slot
            self._entries.setdefault(digest, _UploadedAdapter(slot))  # another upload may have come first
            self._entries.move_to_end(digest)
        finally:
            if digest not in self._entries or self._entries[digest].slot != slot:
                self._release(slot)
            self._trim()

    @contextmanager
    def using(self, digest: str) -> Iterator[TowerAdapter]:
        entry = self._entries.get(digest)
        if entry is None:
            raise UnknownAdapterError(f"the adapter {digest:.64} is not here")
        entry.users += 1
        try:
            yield TowerAdapter(entry.slot, digest, {})  # the back end has its own copy of the changes
        finally:
            entry.users -= 1
            self._entries.move_to_end(digest)
            self._trim()

    def _trim(self) -> None:
        idle = [digest for digest, entry in self._entries.items() if not entry.users]
        for digest in idle[: -self._spare]:
            self._release(self._entries.pop(digest).slot)

    def _release(self, slot: int) -> None:
        self._free(slot)
        self._taken.remove(slot)
