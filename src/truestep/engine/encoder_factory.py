"""Chooses where a server's images are encoded."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry

from truestep.config import EngineConfig
from truestep.execution.executor import Executor
from truestep.execution.runner import Runner
from truestep.vision.local import LocalEncoder, Pixels, Slices
from truestep.vision.prompts import ImagePrompts
from truestep.vision.protocol import Encoder


def open_encoder(
    config: EngineConfig,
    runner: Runner,
    executor: Executor,
    prompts: ImagePrompts,
    registry: CollectorRegistry,
) -> Encoder:
    if config.remote_encoders:
        from truestep.vision.remote import RemoteEncoders  # brings in an HTTP client
        from truestep.vision.wire import Identity

        wanted = Identity.here(runner.model.tower_version, config, runner.backend, prompts)
        return RemoteEncoders(config, wanted, registry)

    def encode(images: Sequence[Pixels], slot: int) -> Slices:
        assert runner.model.vision
        return runner.model.vision.encode(images, slot)

    return LocalEncoder(prompts.preprocess, encode, executor.between_steps, config.max_encoder_batch)
