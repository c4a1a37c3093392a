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
from truestep.roster import RosterEntry, RosterSettings, read_roster
from truestep.server.listener import reserve, url_of
from truestep.server.settings import EncoderSettings, HttpSettings, ServerSettings
from truestep.tools.cli.flags import flag_values, flags_of, from_flags, with_flags
from truestep.version import version

if TYPE_CHECKING:
    from truestep.engine.lending import Lender
    from truestep.fleet.registry import Role
    from truestep.server.draining import DrainingServer

log = logging.getLogger(__name__)

# The settings that mean something without a decoder.
ENCODER_FLAGS = {
    *("host", "port", "api_key", "drain_seconds", "max_adapter_size", "spare_adapters"),
    *("access_log", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"),
    *("register", "advertise_url", "register_api_key", "read_timeout", "allowed_origins"),
    *("device", "dtype", "attention_backend", "batch_invariant", "tensor_parallel_size"),
    *("revision", "backend", "isa", "threads", "max_memory_utilization", "debug_anomalies"),
    *("quantization", "quantization_ignore", "encoder_cache_size", "max_encoder_batch"),
    *("max_waiting_calls", "max_lora_rank", "max_image_pixels", "max_image_patches", "max_image_bytes"),
}


@with_flags(*flags_of(ServerSettings, JoinSettings, RosterSettings, EngineConfig, Limits))
def serve(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="A hub name, folder or GGUF file.", show_default=False)
    ] = None,
    more_models: Annotated[
        list[str] | None,
        Argument(metavar="MODEL", help="More models. With several, each loads when first used."),
    ] = None,
    **flags: Any,
) -> None:
    """Serve models over OpenAI's, Anthropic's and Ollama's HTTP APIs."""
    models = [] if model is None else [model, *(more_models or ())]
    run_server(*read_flags(models, flags), from_flags(JoinSettings, flags))


def read_flags(models: Sequence[str], flags: Mapping[str, Any]) -> tuple[list[RosterEntry], ServerSettings]:
    settings = from_flags(ServerSettings, flags)
    shared = {
        "enable_updates": settings.takes_updates,
        "discover_encoders": bool(flags.get("discover_encoders")),
        "encoder_api_key": settings.api_key,
        **flag_values(EngineConfig, flags),
        **flag_values(Limits, flags),
    }
    roster = read_roster(models, from_flags(RosterSettings, flags), shared, settings.served_model_name)
    return roster, settings


def run_server(roster: Sequence[RosterEntry], settings: ServerSettings, joining: JoinSettings) -> None:
    if joining.discover_encoders and roster[0].keep_alive is not None:
        raise ConfigError("--discover-encoders needs a model that stays loaded: leave out --keep-alive")
    with reserve(settings.host, settings.port) as listener:
        url = joining.advertised(url_of(listener, settings.scheme))
        with loaded(roster, settings) as lender:
            from truestep.server.app import Server

            server, first = Server(lender, settings, listener), lender.models[0]
            set_encoders = first.engine.set_encoders if joining.discover_encoders and first.engine else None
            _join(server, joining, url, "replica", first.name, set_encoders)
            gc.freeze()  # what start-up made lives for good, so no collection need stall a step to scan it
            server.serve_until_stopped()


@contextmanager
def loaded(roster: Sequence[RosterEntry], settings: ServerSettings) -> Iterator["Lender"]:
    """A lone model is loaded now, and stays. Several are only checked, and load when they are first used."""
    prepare_process(*(entry.config for entry in roster), uses_torch=settings.weight_transfer == "gloo")
    from truestep.engine.lending import Lender
    from truestep.engine.served import ServedModel

    first = roster[0]
    if len(roster) == 1 and first.keep_alive is None:
        engine = ServedModel(first.config, show_progress=True)
        lender, description = Lender.of_one(engine, first.name, first.aliases), engine.description
    else:
        from truestep.engine.survey import open_models

        lender, description = open_models(roster), ", ".join(entry.name for entry in roster)
    try:
        with closing(lender):
            _log_summary(description, settings)
            yield lender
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


def prepare_process(*configs: EngineConfig, uses_torch: bool = False) -> None:
    _start_logging()
    # Other thread pools would fight the engine's for its cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if all(config.backend == "native" for config in configs):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("MKL_NUM_THREADS", "1")
    if uses_torch:
        return
    # With tensor parallelism, only the workers compute, unless they have GPUs to be checked against.
    if all(each.backend == "native" or (each.tensor_parallel_size > 1 and not each.gpus) for each in configs):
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
