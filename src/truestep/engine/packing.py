"""Which of an engine's weights go through the cache on disk, and whether they stay in its file."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from truestep import hardware
from truestep.backends.protocol import Backend
from truestep.checkpoints import weight_cache
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.weight_cache import PackingBackend, Residence, WeightCache
from truestep.checkpoints.weights import Weights
from truestep.config import EngineConfig
from truestep.declarations import parse_size
from truestep.hardware import mebibytes
from truestep.store import Store, default_folder

log = logging.getLogger("truestep")

LEAST_ROOM = 512 << 20  # beside the weights, for a step, the server and a small cache


def open_store(config: EngineConfig) -> Store | None:
    if config.weight_cache == "off":
        return None
    return Store(
        config.weight_cache_dir or f"{default_folder()}/weights", parse_size(config.weight_cache_size)
    )


class Packing:
    """For an engine's first weights. Updates come too often to be worth a file each."""

    def __init__(self, config: EngineConfig, backend: Backend) -> None:
        self._config = config
        self._residence: Residence = "mapped" if config.weight_cache == "mapped" else "copied"
        self._backend = backend
        self._caches: list[WeightCache] = []

    def bytes_in_memory(self, checkpoint: Checkpoint, size: int) -> int:
        """What to budget for weights of this size. It is less if experts are to be read as they are used."""
        config, store = self._config, checkpoint.store
        # Only a shortage of memory evicts mapped pages, so --max-memory could not be kept.
        if (
            not store
            or not isinstance(self._backend, PackingBackend)
            or config.enable_updates
            or config.max_memory
        ):
            return size
        allowed = int(hardware.available_memory() * config.max_memory_utilization)
        if size + LEAST_ROOM <= allowed:
            return size
        shared = sum(tensor.nbytes for name, tensor in checkpoint.tensors.items() if ".experts." not in name)
        held = max(size * shared // checkpoint.weight_bytes, allowed - max(allowed // 4, LEAST_ROOM))
        if held >= min(size, allowed):  # what every token needs must fit
            return size
        self._residence = "paged"
        log.warning(
            "The weights take %s, and the memory allows %s: experts are read from %s as they are needed, "
            "which is slower",
            mebibytes(size),
            mebibytes(allowed),
            store.folder,
        )
        return held

    @contextmanager
    def weights(
        self, checkpoint: Checkpoint, part: str, size: int, progress: Callable[[int], None]
    ) -> Iterator[Weights]:
        """Build one model from them inside the block. `part` says which, of those in the checkpoint."""
        store, backend = checkpoint.store, self._backend
        worthwhile = size >= weight_cache.SMALLEST or self._residence == "paged"
        if not (store and worthwhile and isinstance(backend, PackingBackend)):
            yield Weights(checkpoint, backend, progress)
            return
        cache = WeightCache(store, checkpoint, backend, part, self._residence)
        self._caches.append(cache)
        weights = Weights(checkpoint, self._backend, progress, cache=cache)
        with cache.loading(size):
            yield weights

    def start_saving(self) -> None:
        for cache in self._caches:
            cache.start_saving()

    def wait(self) -> None:
        """A file that is being written holds on to its weights."""
        for cache in self._caches:
            cache.wait()
