"""`truestep serve`."""

import gc
import logging
import os
import sys
from inspect import Signature, signature
from typing import Annotated, Any

import typer

from truestep.config import EngineConfig, Limits
from truestep.errors import ConfigError
from truestep.fleet.settings import JoinSettings
from truestep.server.listener import reserve, url_of
from truestep.server.settings import ServerSettings
from truestep.tools.cli.flags import parameters, values_for
from truestep.tools.cli.joining import join
from truestep.tools.cli.summary import log_summary


def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, folder or GGUF file.")],
    **flags: Any,
) -> None:
    """Serve a model over an OpenAI-compatible HTTP API."""
    run(*read_flags(model, flags), JoinSettings(**values_for(JoinSettings, flags)))


serve.__signature__ = Signature(  # type: ignore[attr-defined]
    [
        signature(serve).parameters["model"],
        *parameters(ServerSettings),
        *parameters(JoinSettings),
        *parameters(EngineConfig, without=["enable_updates"]),
        *parameters(Limits),
    ]
)


def read_flags(model: str, flags: dict[str, Any]) -> tuple[EngineConfig, ServerSettings]:
    settings = ServerSettings(**values_for(ServerSettings, flags))
    shared_key: dict[str, Any] = {"encoder_api_key": settings.api_key}
    config = EngineConfig(
        model=model,
        enable_updates=settings.update_root is not None,
        discover_encoders=bool(flags.get("discover_encoders")),
        limits=Limits(**values_for(Limits, flags)),
        **shared_key | values_for(EngineConfig, flags),
    )
    if (name := settings.served_model_name or model) in config.lora_modules:
        raise ConfigError(f"--lora-modules names an adapter {name!r}, which is the served model's name")
    return config, settings


def run(config: EngineConfig, settings: ServerSettings, joining: JoinSettings) -> None:
    with reserve(settings.host, settings.port) as listener:
        url = joining.advertised(url_of(listener, settings.scheme))
        prepare_process(config)
        # These bring in numpy and transformers, which read the environment as they load.
        from truestep.engine.served import ServedModel
        from truestep.server.app import Server

        engine = ServedModel(config, show_progress=True)
        try:
            log_summary(engine.description, settings)
            server = Server(engine, settings, listener)
            set_encoders = engine.set_encoders if joining.discover_encoders else None
            join(server, joining, url, "replica", settings.served_model_name or config.model, set_encoders)
            # What start-up made lives for good: no later collection need stall a step to scan it.
            gc.freeze()
            server.serve_until_stopped()
        finally:
            engine.close()
            gc.unfreeze()  # or the native objects are reported as leaks at exit


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    for name, level in (("truestep", logging.INFO), ("uvicorn", logging.WARNING)):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(level)


def prepare_process(config: EngineConfig) -> None:
    start_logging()
    # Other thread pools would fight the engine's for its cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if config.backend == "native":
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("MKL_NUM_THREADS", "1")
    if config.backend == "native" or config.tensor_parallel_size > 1:  # then only the workers compute
        # transformers imports torch wherever it is installed: seconds, and hundreds of megabytes.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
