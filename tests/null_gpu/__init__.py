"""A GPU that computes nothing, beneath the real back end and the real `device.py`.

Triton's own dispatch picks each kernel's variant, but compiles and launches are only recorded. So models of a
real size start in seconds, and what is left to count or time is the host's work.
"""

from tests.null_gpu.checkpoints import LLAMA_3_8B, QWEN3_30B_A3B, save_hollow
from tests.null_gpu.gpu import NullGpu, null_gpu

__all__ = ["LLAMA_3_8B", "QWEN3_30B_A3B", "NullGpu", "null_gpu", "save_hollow"]
