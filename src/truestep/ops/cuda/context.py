"""What a back end shares with its programs and their steps."""

from dataclasses import dataclass

import torch

from truestep.ops.cuda.adapters import CudaAdapters
from truestep.ops.cuda.device import Gpu


@dataclass(frozen=True, kw_only=True)
class Context:
    gpu: Gpu
    dtype: torch.dtype
    adapters: CudaAdapters
    fixed: bool  # no sum's order depends on the batch
    sdpa: bool
    debug: bool
    graph_sizes: tuple[int, ...]
