"""truestep: fast inference that gives the same bits every time. Only these names are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from truestep.errors import (
    CheckpointError,
    ConfigError,
    EncoderUnavailableError,
    EngineStoppedError,
    FleetUnavailableError,
    InvalidRequestError,
    NumericalError,
    OverloadedError,
    TruestepError,
    UnknownModelError,
)

if TYPE_CHECKING:
    from truestep.engine.api import Engine, Stream
    from truestep.fleet.client import Client
    from truestep.fleet.trl import patch_trl
    from truestep.request import Choice, Completion, Delta, SamplingParams
    from truestep.scores import Scores
    from truestep.text.tokenizer import tokenizer_fingerprint

__all__ = [
    "CheckpointError",
    "Choice",
    "Client",
    "Completion",
    "ConfigError",
    "Delta",
    "EncoderUnavailableError",
    "Engine",
    "EngineStoppedError",
    "FleetUnavailableError",
    "InvalidRequestError",
    "NumericalError",
    "OverloadedError",
    "SamplingParams",
    "Scores",
    "Stream",
    "TruestepError",
    "UnknownModelError",
    "patch_trl",
    "tokenizer_fingerprint",
]

# Imported on first use: the command line must set up its process before numpy and transformers load.
_HOMES = {
    "Engine": "engine.api",
    "Stream": "engine.api",
    "tokenizer_fingerprint": "text.tokenizer",
    "Client": "fleet.client",
    "patch_trl": "fleet.trl",
    "Scores": "scores",
    **dict.fromkeys(("Choice", "Completion", "Delta", "SamplingParams"), "request"),
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'truestep' has no attribute {name!r}")
    return getattr(import_module(f"truestep.{_HOMES[name]}"), name)
