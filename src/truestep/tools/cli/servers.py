"""The commands that listen on a port: `serve`, `encoder` and `gateway`.

Each takes its port before it imports anything heavy, so that a busy one fails at once. numpy and
transformers also read the environment as they load, and so must come after `prepare_process`.
"""

import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from truestep.config import EngineConfig, Limits
from truestep.errors import ConfigError
from truestep.fleet.settings import GatewaySettings, JoinSettings
from truestep.hardware import available_memory, mebibytes, resident_memory
from truestep.net.addresses import is_loopback
from truestep.server.listener import reserve, url_of
from truestep.server.settings import EncoderSettings, HttpSettings, ServerSettings
from truestep.tools.cli.flags import flags_of, from_flags, with_flags
from truestep.version import version

if TYPE_CHECKING:
    from truestep.engine.served import ServedModel
    from truestep.fleet.registry import Role
    from truestep.server.draining import DrainingServer

log = logging.getLogger(__name__)

# The settings that mean something without a decoder.
ENCODER_FLAGS = {
    *("host", "port", "api_key", "drain_seconds", "max_adapter_size", "spare_adapters"),
    *("access_log", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"),
    *("register", "advertise_url", "register_api_key"),
    *("device", "dtype", "attention_backend", "batch_invariant", "tensor_parallel_size"),
    *("revision", "backend", "isa", "threads", "max_memory_utilization", "debug_anomalies"),
    *("quantization", "quantization_ignore", "encoder_cache_size", "max_encoder_batch"),
    *("max_waiting_calls", "max_lora_rank", "max_image_pixels", "max_image_patches", "max_image_bytes"),
}


@with_flags(*flags_of(ServerSettings, JoinSettings, EngineConfig, Limits))
def serve(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub name, folder or GGUF file.")], **flags: Any
) -> None:
    """Serve a model over an OpenAI-compatible HTTP API."""
    run_server(*read_flags(model, flags), from_flags(JoinSettings, flags))


def read_flags(model: str, flags: Mapping[str, Any]) -> tuple[EngineConfig, ServerSettings]:
    settings = from_flags(ServerSettings, flags)
    config = from_flags(
        EngineConfig,
        flags,
        model=model,
        enable_updates=settings.update_root is not None,
        discover_encoders=bool(flags.get("discover_encoders")),
        encoder_api_key=settings.api_key,
        limits=from_flags(Limits, flags),
    )
    if (name := settings.served_model_name or model) in config.lora_modules:
        raise ConfigError(f"--lora-modules names an adapter {name!r}, which is the served model's name")
    return config, settings


def run_server(config: EngineConfig, settings: ServerSettings, joining: JoinSettings) -> None:
    with reserve(settings.host, settings.port) as listener:
        url = joining.advertised(url_of(listener, settings.scheme))
        with loaded(config, settings) as engine:
            from truestep.engine.lending import Lender
            from truestep.server.app import Server

            server = Server(Lender.of_one(engine, settings.served_model_name), settings, listener)
            set_encoders = engine.set_encoders if joining.discover_encoders else None
            _join(server, joining, url, "replica", settings.served_model_name or config.model, set_encoders)
            gc.freeze()  # what start-up made lives for good, so no collection need stall a step to scan it
            server.serve_until_stopped()


@contextmanager
def loaded(config: EngineConfig, settings: ServerSettings) -> Iterator["ServedModel"]:
    prepare_process(config)
    from truestep.engine.served import ServedModel

    try:
        with closing(ServedModel(config, show_progress=True)) as engine:
            _log_summary(engine.description, settings)
            yield engine
    finally:
        gc.unfreeze()  # or the native objects are reported as leaks at exit


@with_flags(*flags_of(EncoderSettings, JoinSettings, EngineConfig, Limits, only=ENCODER_FLAGS))
def encoder(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub name or a checkpoint folder.")], **flags: Any
) -> None:
    """Serve a model's vision tower to servers that have --encoder-url, or --discover-encoders."""
    settings, joining = from_flags(EncoderSettings, flags), from_flags(JoinSettings, flags)
    config = from_flags(EngineConfig, flags, model=model, limits=from_flags(Limits, flags))
    with reserve(settings.host, settings.port) as listener:
        url = joining.advertised(url_of(listener, settings.scheme))
        prepare_process(config)
        from truestep.server.draining import DrainingServer
        from truestep.server.encoder_app import create_encoder_app
        from truestep.vision.worker import EncoderWorker

        with closing(EncoderWorker(config, settings.spare_adapters)) as worker:
            _log_summary(f"encoding with {worker.description}", settings)
            server = DrainingServer(create_encoder_app(worker, settings), worker.close, settings, listener)
            _join(server, joining, url, "encoder", config.model)
            server.serve_until_stopped()


@with_flags(*flags_of(GatewaySettings))
def gateway(**flags: Any) -> None:
    """One address for a fleet of servers, with routing and failover."""
    settings = from_flags(GatewaySettings, flags)
    config = settings.fleet_config()
    with reserve(settings.host, settings.port) as listener:
        _start_logging()
        from truestep.fleet.gateway import GatewayServer
        from truestep.server.reference import reference_route
        from truestep.tools.cli.gateway_reference import gateway_operations

        joins = "servers may join" if settings.accepts_joins else "no server may join without --api-key"
        _log_summary(f"a gateway; backends listed: {len(config.keys)}; {joins}", settings)
        server = GatewayServer(config, settings, listener, [reference_route(gateway_operations, settings)])
        gc.freeze()  # so that no collection stalls the streams to scan what start-up made
        server.serve_until_stopped()


def prepare_process(config: EngineConfig) -> None:
    _start_logging()
    # Other thread pools would fight the engine's for its cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if config.backend == "native":
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("MKL_NUM_THREADS", "1")
    if config.backend == "native" or config.tensor_parallel_size > 1:  # then only the workers compute
        # transformers imports torch wherever it is installed: seconds, and hundreds of megabytes.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def _start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    for name, level in (("truestep", logging.INFO), ("uvicorn", logging.WARNING)):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(level)


def _join(
    server: "DrainingServer",
    joining: JoinSettings,
    url: str,
    role: "Role",
    model: str,
    set_encoders: Callable[[Sequence[str]], None] | None = None,
) -> None:
    """Make the server a member of its gateways for as long as it accepts requests."""
    if joining.register:
        from truestep.fleet.joining import Membership  # brings in an HTTP client

        key = joining.register_api_key or server.settings.api_key
        member = Membership(joining.gateways, key, url=url, role=role, model=model, set_encoders=set_encoders)
        server.alongside = member.keep


def _log_summary(description: str, settings: HttpSettings) -> None:
    log.info("truestep %s: %s", version(), description)
    log.info("Memory: %s in use, %s available", mebibytes(resident_memory()), mebibytes(available_memory()))
    if settings.api_key is None and settings.ssl_cert_reqs != 2 and not is_loopback(settings.host):
        log.warning("Whoever can reach %s can use this server: set --api-key", settings.host)
