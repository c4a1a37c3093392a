"""Picks the back end, and the types that it works in."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import cast

from truestep import hardware
from truestep.backends.protocol import Backend
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.quantized import QuantizedTensor
from truestep.checkpoints.rounding import Rounding
from truestep.config import EngineConfig, FloatType
from truestep.errors import ConfigError


def thread_count(config: EngineConfig) -> int:
    return config.threads or hardware.usable_cpus()


def rounding_for(config: EngineConfig, strict: bool = True) -> Rounding | None:
    return Rounding.of(config, thread_count(config), strict)


def with_types(config: EngineConfig, checkpoint: Checkpoint) -> EngineConfig:
    """The same settings, with what `auto` means for `dtype` and `kv_cache_dtype`."""
    dtype = config.dtype
    if dtype == "auto":
        dtype = _stored_type(checkpoint) if config.gpus else "float32"
    cache_type = config.kv_cache_dtype
    if cache_type == "auto":
        cache_type = dtype if config.gpus else "float16"
    return replace(config, dtype=dtype, kv_cache_dtype=cache_type)


def _stored_type(checkpoint: Checkpoint) -> FloatType:
    """That of most of the matrices that are not quantised."""
    sizes: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        if len(tensor.shape) > 1 and not isinstance(tensor, QuantizedTensor):
            sizes[tensor.dtype.name] += tensor.loaded_bytes
    floats = [name for name, _ in sizes.most_common() if "float" in name]
    return cast(FloatType, floats[0]) if floats else "bfloat16"


def open_backend(
    config: EngineConfig, on_death: Callable[[BaseException], None] = lambda error: None
) -> Backend:
    """For a GPU, the settings come from `with_types`. `on_death` hears of a worker process that ends."""
    if config.tensor_parallel_size == 1:
        return open_rank(config, 0)
    if config.backend == "native":
        raise ConfigError(
            "--tensor-parallel-size needs GPUs, or --backend eager on CPUs: "
            "the native back end already uses every core (see --threads)"
        )
    for module in ("torch", "setproctitle"):
        if not PathFinder.find_spec(module):  # this process may have hidden torch from itself
            raise ConfigError(f"--tensor-parallel-size needs {module}: install truestep's `torch` extra")
    from truestep.backends.parallel.backend import ParallelBackend

    return ParallelBackend(config, on_death)


def open_rank(config: EngineConfig, rank: int) -> Backend:
    """One process's back end."""
    threads = max(1, thread_count(config) // config.tensor_parallel_size)
    if config.backend == "native":
        from truestep.backends.native.backend import NativeBackend

        return NativeBackend(threads, config.isa, config.debug_anomalies, hardware.domains(threads))
    if config.backend == "cuda":
        for module in ("torch", "triton"):
            if not find_spec(module):
                raise ConfigError(
                    f"a GPU needs {module}: install truestep's `cuda` extra, or use --device cpu"
                )
        from truestep.backends.cuda.backend import CudaBackend

        return CudaBackend(config, threads, config.gpus[rank])
    try:
        from truestep.backends.eager.backend import EagerBackend
    except ModuleNotFoundError as error:
        raise ConfigError("--backend eager needs PyTorch: install truestep's `torch` extra") from error
    return EagerBackend(threads, config.debug_anomalies)
