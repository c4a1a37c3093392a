"""The eager back end's cache, on the device, with a scratch block."""

from truestep.backends.cuda.device import Gpu
from truestep.backends.eager.cache import EagerCache
from truestep.backends.protocol import CacheSpec
from truestep.errors import ConfigError


class CudaCache(EagerCache):
    def __init__(self, gpu: Gpu, spec: CacheSpec, blocks: int, states: int) -> None:
        # Padding rows write here, as do rows whose own slot is filled already. Nothing reads it.
        self.scratch_slot = blocks * spec.block_size
        if spec.layers and self.scratch_slot >= 2**31:
            raise ConfigError("a GPU's cache holds fewer than 2**31 tokens: set --kv-cache-tokens")
        super().__init__(spec, blocks + 1, states, gpu.device)
        self._gpu = gpu

    def copy_block(self, source: int, destination: int) -> None:
        with self._gpu.working():
            super().copy_block(source, destination)

    def copy_state(self, source: int, destination: int) -> None:
        with self._gpu.working():
            super().copy_state(source, destination)
