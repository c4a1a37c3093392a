"""`truestep encoder`."""

from inspect import Signature, signature
from typing import Annotated, Any

import typer

from truestep.config import EngineConfig, Limits
from truestep.fleet.settings import JoinSettings
from truestep.server.encoder_settings import EncoderSettings
from truestep.server.listener import reserve, url_of
from truestep.tools.cli.flags import parameters, values_for
from truestep.tools.cli.joining import join
from truestep.tools.cli.serve import prepare_process
from truestep.tools.cli.summary import log_summary

# The settings that mean something without a decoder.
FLAGS = {
    *("host", "port", "api_key", "drain_seconds", "max_adapter_size", "spare_adapters"),
    *("access_log", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"),
    *("register", "advertise_url", "register_api_key"),
    *("device", "dtype", "attention_backend", "batch_invariant", "tensor_parallel_size"),
    *("revision", "backend", "isa", "threads", "max_memory_utilization", "debug_anomalies"),
    *("quantization", "quantization_ignore", "encoder_cache_size", "max_encoder_batch"),
    *("max_waiting_calls", "max_lora_rank", "max_image_pixels", "max_image_patches", "max_image_bytes"),
}


def encoder(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a checkpoint folder.")],
    **flags: Any,
) -> None:
    """Serve a model's vision tower to servers that have --encoder-url, or --discover-encoders."""
    settings = EncoderSettings(**values_for(EncoderSettings, flags))
    limits = Limits(**values_for(Limits, flags))
    config = EngineConfig(model=model, limits=limits, **values_for(EngineConfig, flags))
    run(config, settings, JoinSettings(**values_for(JoinSettings, flags)))


encoder.__signature__ = Signature(  # type: ignore[attr-defined]
    [
        signature(encoder).parameters["model"],
        *(
            x
            for owner in (EncoderSettings, JoinSettings, EngineConfig, Limits)
            for x in parameters(owner)
            if x.name in FLAGS
        ),
    ]
)


def run(config: EngineConfig, settings: EncoderSettings, joining: JoinSettings) -> None:
    with reserve(settings.host, settings.port) as listener:
        url = joining.advertised(url_of(listener, settings.scheme))
        prepare_process(config)
        # These bring in numpy and transformers, which read the environment as they load.
        from truestep.server.draining import DrainingServer
        from truestep.server.encoder_app import create_encoder_app
        from truestep.vision.worker import EncoderWorker

        worker = EncoderWorker(config, settings.spare_adapters)
        try:
            log_summary(f"encoding with {worker.description}", settings)
            server = DrainingServer(create_encoder_app(worker, settings), worker.close, settings, listener)
            join(server, joining, url, "encoder", config.model)
            server.serve_until_stopped()
        finally:
            worker.close()
