"""Finding NVIDIA GPUs without importing PyTorch, which serving on a CPU never does."""

import ctypes
import re
from importlib.util import find_spec
from pathlib import Path

from truestep.errors import ConfigError


def parse_gpus(device: object, count: int) -> tuple[int, ...]:
    """The index of each of `count` ranks' GPUs, from a `--device` other than `cpu`."""
    if device in ("auto", "cuda"):
        return tuple(range(count))
    if not (isinstance(device, str) and re.fullmatch(r"cuda:[0-9]{1,4}(,[0-9]{1,4})*", device)):
        raise ConfigError(f"--device must be auto, cpu, cuda or like cuda:0,1, not {device!r}")
    indices = tuple(map(int, device.removeprefix("cuda:").split(",")))
    if len(set(indices)) < len(indices):
        raise ConfigError(f"--device {device} names a GPU twice")
    if len(indices) != count:
        raise ConfigError(f"--device {device} needs --tensor-parallel-size {len(indices)}, not {count}")
    return indices


def gpu_is_usable() -> bool:
    """Whether the `cuda` extra is installed, and the driver shows a GPU."""
    torch = find_spec("torch")
    if not (torch and torch.origin and (Path(torch.origin).parent / "lib/libtorch_cuda.so").exists()):
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0 and find_spec("triton") is not None
