"""Model families, found by the `model_type` of their config."""

from collections.abc import Callable
from typing import Any

from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models import llama
from truestep.models.decoder import Decoder

FAMILIES: dict[str, Callable[[Any, Weights], Decoder]] = {"llama": llama.load}


def check_supported(config: Any) -> None:
    if config.model_type not in FAMILIES:
        architecture = ", ".join(config.architectures or ["of this model"])
        raise CheckpointError(
            f"the architecture {architecture} (model_type {config.model_type!r}) is not supported; "
            f"supported: {', '.join(FAMILIES)}"
        )


def load_model(config: Any, weights: Weights) -> Decoder:
    """Build the model, and check that it used every tensor."""
    check_supported(config)
    model = FAMILIES[config.model_type](config, weights)
    weights.finish()
    return model
