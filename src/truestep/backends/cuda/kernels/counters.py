"""How a kernel splits a sum among programs without a second launch: the last to finish adds up the parts.

It adds them in a fixed order, so the result does not depend on which program was last.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

COUNTERS = 1 << 13


def new_counters(device: torch.device) -> Tensor:
    """Each kernel leaves them at zero, so all the kernels of one stream can share them."""
    return torch.zeros(COUNTERS, dtype=torch.int32, device=device)


@triton.jit
def arrives_last(counter, programs):
    """True in one of the programs. It then sees what all have stored, if it reads with `load_shared`."""
    tl.debug_barrier()  # one thread counts for all of its program's
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def load_shared(at, live, other):
    """Bypasses the processor's own cache, which does not see other processors' stores."""
    return tl.load(at, live, other, cache_modifier=".cg")
