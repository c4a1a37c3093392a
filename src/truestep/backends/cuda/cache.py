"""The eager back end's cache, on the device, with a scratch block in each group of keys and values."""

from collections.abc import Sequence

from truestep.backends.cache import CacheSpec, State
from truestep.backends.cuda.device import Gpu
from truestep.backends.eager.cache import EagerCache
from truestep.backends.formats import Bytes
from truestep.errors import ConfigError


class CudaCache(EagerCache):
    def __init__(self, gpu: Gpu, spec: CacheSpec, capacities: Sequence[int]) -> None:
        # Padding rows write to these token slots, and nothing reads them.
        self.scratch_slots: list[int] = []
        padded = list(capacities)
        for index, group in enumerate(spec.groups):
            if not isinstance(group, State):
                self.scratch_slots.append(capacities[index] * spec.block_size if group.layers else 0)
                padded[index] += 1
        if max(self.scratch_slots) >= 2**31:
            raise ConfigError("a GPU's cache holds fewer than 2**31 tokens: set --kv-cache-tokens")
        super().__init__(spec, padded, gpu.device)
        self._gpu = gpu

    def copy(self, group: int, source: int, destination: int) -> None:
        with self._gpu.working():
            super().copy(group, source, destination)

    def read(self, group: int, slots: Sequence[int]) -> Bytes:
        with self._gpu.working():
            return super().read(group, slots)

    def write(self, group: int, slots: Sequence[int], rows: Bytes) -> None:
        with self._gpu.working():
            super().write(group, slots, rows)
