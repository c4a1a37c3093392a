"""`truestep serve`."""

import gc
import logging
import os
import sys
from inspect import Signature, signature
from typing import Annotated, Any

import typer

from truestep.cli.flags import parameters, values_for
from truestep.config import EngineConfig, Limits
from truestep.errors import ConfigError
from truestep.server.listener import reserve
from truestep.server.settings import ServerSettings

log = logging.getLogger(__name__)


def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, folder or GGUF file.")],
    **flags: Any,
) -> None:
    """Serve a model over an OpenAI-compatible HTTP API."""
    run(*read_flags(model, flags))


serve.__signature__ = Signature(  # type: ignore[attr-defined]
    [
        signature(serve).parameters["model"],
        *parameters(ServerSettings),
        *parameters(EngineConfig, without=["enable_updates"]),
        *parameters(Limits),
    ]
)


def read_flags(model: str, flags: dict[str, Any]) -> tuple[EngineConfig, ServerSettings]:
    # Other users of a machine can read a command line, but not an environment.
    from_environment: dict[str, Any] = {"api_key": os.environ.get("TRUESTEP_API_KEY")}
    settings = ServerSettings(**from_environment | values_for(ServerSettings, flags))
    shared_key: dict[str, Any] = {"encoder_api_key": settings.api_key}
    config = EngineConfig(
        model=model,
        enable_updates=settings.update_root is not None,
        limits=Limits(**values_for(Limits, flags)),
        **shared_key | values_for(EngineConfig, flags),
    )
    if (name := settings.served_model_name or model) in config.lora_modules:
        raise ConfigError(f"--lora-modules names an adapter {name!r}, which is the served model's name")
    return config, settings


def run(config: EngineConfig, settings: ServerSettings) -> None:
    with reserve(settings.host, settings.port) as listener:
        prepare_process(config)
        # These bring in numpy and transformers, which read the environment as they load.
        from truestep.engine.core import EngineCore
        from truestep.server.runner import Server

        engine = EngineCore(config, show_progress=True)
        try:
            log.info("%s", engine.description)
            server = Server(engine, settings, listener)
            # What start-up made lives for good: no later collection need stall a step to scan it.
            gc.freeze()
            server.serve_until_stopped()
        finally:
            engine.close()
            gc.unfreeze()  # or the native objects are reported as leaks at exit


def prepare_process(config: EngineConfig) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    for name, level in (("truestep", logging.INFO), ("uvicorn", logging.WARNING)):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(level)
    # Other thread pools would fight the engine's for its cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if config.backend == "native":
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("MKL_NUM_THREADS", "1")
        # transformers imports torch wherever it is installed: seconds, and hundreds of megabytes.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
