"""Gets sequences their images' embeddings: from the cache, this process's tower, or encoder workers."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial

from truestep.checkpoints.adapter_slots import AdapterSlot
from truestep.core.engine import EngineCore
from truestep.core.sequence import Sequence
from truestep.declarations import parse_size
from truestep.engine.loading import Loader
from truestep.scores import Floats
from truestep.vision.cache import Claim, EmbeddingCache
from truestep.vision.local import LocalEncoder, Pixels, Slices
from truestep.vision.prompts import ImagePrompts
from truestep.vision.protocol import Encoder, Encoding, TowerAdapter


class ImageEmbeddings:
    """Only the engine's thread uses it. Other threads may use `encoder`."""

    def __init__(self, loader: Loader, core: EngineCore, prompts: ImagePrompts) -> None:
        self._loader, self._core = loader, core
        self.encoder = self._open_encoder(prompts)
        capacity = parse_size(loader.config.encoder_cache_size)
        self.cache = EmbeddingCache(capacity, self._encode, core.post, core.metrics.record_image)
        self._claims: dict[Sequence, Claim] = {}
        core.metrics.image_bytes.set_function(lambda: self.cache.size)

    def acquire(
        self,
        seq: Sequence,
        adapter: AdapterSlot | None,
        on_ready: Callable[[], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        images, model, tower = seq.images, self._loader.model, None
        assert images
        if adapter and (digest := adapter.adapter.tower_digest):
            tower = TowerAdapter(adapter.index, digest, adapter.adapter.tower_changes)
        *_, salt = seq.namespace
        encodings = [
            Encoding(
                image=placed.image,
                shape=(len(placed.positions), model.decoder.image_width),
                weights=model.tower_version,
                adapter=tower,
                salt=salt,
            )
            for placed in images.placed
        ]

        def ready(embeddings: list[Floats]) -> None:
            images.embeddings = embeddings
            on_ready()

        self._claims[seq] = Claim(encodings, ready, on_error)
        self.cache.acquire(self._claims[seq])

    def release(self, seq: Sequence) -> None:
        if seq.images and (claim := self._claims.pop(seq, None)):
            seq.images.embeddings = []
            self.cache.release(claim)

    def forget_all(self) -> None:
        self.cache.clear()

    def _encode(self, encoding: Encoding) -> Future[Floats]:
        try:
            future, adapters = self.encoder.submit(encoding), self._core.adapters
        except Exception as error:  # only the calls with this image fail
            failed: Future[Floats] = Future()
            failed.set_exception(error)
            return failed
        if encoding.adapter:  # other calls may wait for this image after the one that brought it has gone
            release = partial(adapters.release, adapters.acquire(adapters.taken[encoding.adapter.slot]))
            future.add_done_callback(lambda _: self._core.post(release))
        return future

    def _open_encoder(self, prompts: ImagePrompts) -> Encoder:
        loader, config = self._loader, self._loader.config
        if config.remote_encoders:
            from truestep.vision.remote import RemoteEncoders  # brings in an HTTP client
            from truestep.vision.wire import Identity

            wanted = Identity.here(loader.model.tower_version, config, loader.backend, prompts)
            return RemoteEncoders(config, wanted, self._core.metrics.registry)

        def encode(images: Iterable[Pixels], slot: int) -> Slices:
            assert loader.model.vision
            return loader.model.vision.encode(list(images), slot)

        return LocalEncoder(prompts.preprocess, encode, self._core.between_steps, config.max_encoder_batch)
