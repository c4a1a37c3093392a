"""What a back end shares with its programs and their steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from truestep.backends.cuda.adapters import CudaAdapters
from truestep.backends.cuda.device import Gpu
from truestep.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Context:
    gpu: Gpu
    dtype: torch.dtype
    adapters: CudaAdapters
    fixed: bool  # no sum's order depends on the batch
    sdpa: bool
    debug: bool
    graph_sizes: tuple[int, ...]

    @contextmanager
    def allocating(self, what: str) -> Iterator[None]:
        with self.gpu.working():
            try:
                yield
            except torch.OutOfMemoryError:
                raise ConfigError(
                    f"{self.gpu.device} ({self.gpu.name}) has no memory left for {what}: see --quantization, "
                    "--max-memory-utilization, --max-num-batched-tokens and --tensor-parallel-size"
                ) from None
