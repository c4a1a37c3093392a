"""Encoder workers on loopback, and images with the embeddings that a local tower gives them."""

import io
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import httpx
from prometheus_client import CollectorRegistry

from tests.support.server import eventually
from tests.support.vision import random_image
from truestep.backends.batch import NO_ADAPTER
from truestep.backends.protocol import LowRank
from truestep.backends.selection import open_backend
from truestep.checkpoints.adapters import load_adapter
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.weights import Weights
from truestep.config import EngineConfig, Limits
from truestep.models import load_parts, tower_version
from truestep.scores import Floats
from truestep.server.draining import DrainingServer
from truestep.server.encoder_app import create_encoder_app
from truestep.server.listener import reserve, url_of
from truestep.server.settings import EncoderSettings
from truestep.text.tokenizer import Tokenizer
from truestep.vision.prompts import ImagePrompts
from truestep.vision.protocol import Encoding, TowerAdapter
from truestep.vision.remote import RemoteEncoders
from truestep.vision.tower import VisionEncoder
from truestep.vision.wire import Identity
from truestep.vision.worker import EncoderWorker

PATIENCE = 120
# Loading one takes longer than most of these tests.
_tokenizer = cache(Tokenizer.load)


def photo(seed: int) -> bytes:
    file = io.BytesIO()
    random_image(40 + seed % 30, 50, seed).save(file, "PNG")
    return file.getvalue()


class Jobs:
    def __init__(self, model: Path, lora: Path) -> None:
        checkpoint = Checkpoint.open(str(model))
        self.backend = open_backend(EngineConfig(model=str(model), threads=1))
        weights = Weights(checkpoint, self.backend)
        tower = load_parts(checkpoint.config, weights).tower
        assert tower is not None
        self.weights = tower_version(checkpoint)
        self._vision = VisionEncoder(tower, self.backend)
        self._images = ImagePrompts.load(model, checkpoint.config, _tokenizer(model), {}, Limits())
        self._changes = load_adapter(str(lora), weights.sites, 256).tower_changes

    def adapter(self, scale: int = 1) -> TowerAdapter:
        changes = {name: LowRank(x.down, x.up * scale) for name, x in self._changes.items()}
        return TowerAdapter(0, f"times-{scale}", changes)

    def make(self, seed: int, adapter: TowerAdapter | None = None, **options: Any) -> Encoding:
        image = self._images.open(photo(seed), options)
        shape = (self._images.token_count(image), self._vision.width)
        return Encoding(image=image, shape=shape, weights=self.weights, adapter=adapter)

    def local(self, encoding: Encoding) -> Floats:
        if encoding.adapter:
            self.backend.set_adapter(0, encoding.adapter.changes)
        pixels = self._images.preprocess(encoding.image)
        slices = self._vision.encode([pixels], 0 if encoding.adapter else NO_ADAPTER)
        try:
            while True:
                next(slices)
        except StopIteration as end:
            return end.value[0]

    def check(self, encoding: Encoding, future: Any) -> None:
        assert future.result(PATIENCE).tobytes() == self.local(encoding).tobytes()

    def run(self, remote: RemoteEncoders, *encodings: Encoding) -> None:
        for encoding, future in [(encoding, remote.submit(encoding)) for encoding in encodings]:
            self.check(encoding, future)

    def connect(
        self, *urls: str, registry: CollectorRegistry | None = None, **options: Any
    ) -> closing[RemoteEncoders]:
        config = EngineConfig(model="unused", encoder_url=urls, **options)
        wanted = Identity.here(self.weights, config, self.backend, self._images)
        return closing(RemoteEncoders(config, wanted, registry or CollectorRegistry()))


class Worker:
    """A worker in this process, which a test can reach."""

    def __init__(self, core: EncoderWorker, server: DrainingServer) -> None:
        self.core, self.server = core, server
        self.url, self.port = url_of(server.listener), server.listener.getsockname()[1]
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        self.thread = threading.Thread(target=server.serve_until_stopped, daemon=True)

    def metric(self, name: str) -> float | None:
        return self.core.registry.get_sample_value(f"truestep:encoder_{name}")

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Its tower does nothing meanwhile, as if one slice took that long."""
        release = threading.Event()
        self.core._compute.submit(release.wait)
        try:
            yield
        finally:
            release.set()


@contextmanager
def working(model: Path, **options: Any) -> Iterator[Worker]:
    """Options are fields of `EncoderSettings` or of `EngineConfig`."""
    ours = {entry.name: options.pop(entry.name) for entry in fields(EncoderSettings) if entry.name in options}
    settings = EncoderSettings(**{"port": 0, "drain_seconds": 0} | ours)
    with mock.patch.object(Tokenizer, "load", _tokenizer):
        core = EncoderWorker(EngineConfig(model=str(model), threads=1, **options), settings.spare_adapters)
    listener = reserve(settings.host, settings.port)
    worker = Worker(core, DrainingServer(create_encoder_app(core, settings), core.close, settings, listener))
    worker.thread.start()
    try:
        assert worker.server.ready.wait(PATIENCE)
        yield worker
    finally:
        worker.http.close()
        worker.server.stop()
        worker.thread.join(PATIENCE)
        core.close()


class Command:
    """`truestep encoder` in a process of its own."""

    def __init__(self, model: Path, log: Path, *flags: str) -> None:
        self.log = log
        command = [sys.executable, "-m", "truestep", "encoder", str(model), "--port", "0", "--threads", "1"]
        with log.open("wb") as output:
            self.process = subprocess.Popen([*command, *flags], stdout=output, stderr=output)

    @property
    def url(self) -> str:
        """Waits until it serves."""

        def address() -> re.Match[str] | None:
            return re.search(r"Serving on (\S+)\n", self.log.read_text())

        eventually(lambda: self.process.poll() is not None or address())
        found = address()
        assert found, self.log.read_text()
        return found[1]

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
