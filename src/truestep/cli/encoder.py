"""`truestep encoder`."""

import logging
import os
from inspect import Signature, signature
from typing import Annotated, Any

import typer

from truestep.cli.flags import parameters, values_for
from truestep.cli.serve import prepare_process
from truestep.config import EngineConfig, Limits
from truestep.server.encoder_settings import EncoderSettings
from truestep.server.listener import reserve

log = logging.getLogger(__name__)

# The settings that mean something without a decoder.
FLAGS = {
    *("host", "port", "api_key", "drain_seconds", "max_adapter_size", "spare_adapters"),
    *("revision", "backend", "isa", "threads", "max_memory_utilization", "debug_anomalies"),
    *("quantization", "quantization_ignore", "encoder_cache_size", "max_encoder_batch"),
    *("max_waiting_calls", "max_lora_rank", "max_image_pixels", "max_image_patches", "max_image_bytes"),
}


def encoder(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a checkpoint folder.")],
    **flags: Any,
) -> None:
    """Serve a model's vision tower to servers started with --encoder-url."""
    from_environment: dict[str, Any] = {"api_key": os.environ.get("TRUESTEP_API_KEY")}
    settings = EncoderSettings(**from_environment | values_for(EncoderSettings, flags))
    limits = Limits(**values_for(Limits, flags))
    run(EngineConfig(model=model, limits=limits, **values_for(EngineConfig, flags)), settings)


encoder.__signature__ = Signature(  # type: ignore[attr-defined]
    [
        signature(encoder).parameters["model"],
        *(
            x
            for owner in (EncoderSettings, EngineConfig, Limits)
            for x in parameters(owner)
            if x.name in FLAGS
        ),
    ]
)


def run(config: EngineConfig, settings: EncoderSettings) -> None:
    with reserve(settings.host, settings.port) as listener:
        prepare_process(config)
        # These bring in numpy and transformers, which read the environment as they load.
        from truestep.engine.encoding.worker import EncoderWorker
        from truestep.server.encoder_app import create_encoder_app
        from truestep.server.runner import DrainingServer

        worker = EncoderWorker(config, settings.spare_adapters)
        try:
            log.info("Encoding with %s", worker.description)
            app = create_encoder_app(worker, settings)
            DrainingServer(app, worker.close, settings, listener).serve_until_stopped()
        finally:
            worker.close()
