"""Picks the back end."""

from truestep.config import EngineConfig
from truestep.errors import ConfigError
from truestep.execution import host
from truestep.ops.protocol import Backend


def open_backend(config: EngineConfig) -> Backend:
    threads = config.threads or host.usable_cpus()
    if config.backend == "native":
        from truestep.ops.native.backend import NativeBackend

        return NativeBackend(threads, config.isa, config.debug_anomalies)
    try:
        from truestep.ops.eager.backend import EagerBackend
    except ModuleNotFoundError as error:
        raise ConfigError("--backend eager needs PyTorch: install truestep's `torch` extra") from error
    return EagerBackend(threads, config.debug_anomalies)
