"""Picks the back end."""

from collections.abc import Callable
from importlib.machinery import PathFinder
from importlib.util import find_spec

from truestep import hardware
from truestep.backends.cores import Cores
from truestep.backends.protocol import Backend
from truestep.config import EngineConfig
from truestep.errors import ConfigError


def open_backend(
    config: EngineConfig,
    on_death: Callable[[BaseException], None] = lambda error: None,
    cores: Cores | None = None,
) -> Backend:
    """For a GPU, the settings come from `with_types`. `on_death` hears of a worker process that ends."""
    if config.tensor_parallel_size == 1:
        return open_rank(config, 0, cores)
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


def open_reference() -> Backend:
    """The eager back end, for one step of a model that need not fit in the host's memory."""
    from truestep.backends.eager.streaming import StreamingBackend

    return StreamingBackend()


def open_rank(config: EngineConfig, rank: int, cores: Cores | None = None) -> Backend:
    """One process's back end."""
    threads = max(1, hardware.thread_count(config) // config.tensor_parallel_size)
    if config.backend == "native":
        from truestep.backends.native.backend import NativeBackend

        domains, bfloat16 = hardware.domains(threads), config.dtype == "bfloat16"
        return NativeBackend(threads, config.isa, config.debug_anomalies, domains, bfloat16, cores)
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
