"""Ollama's lists of models, made from the entries of `/v1/models`, so that a gateway can make them too."""

import hashlib
import math
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from typing_extensions import TypedDict

# Clients decide by it which of Ollama's features to use. Ours are those of this release.
_OLLAMA_VERSION = "0.12.6"
_NEVER = 2**33


class OllamaDetails(TypedDict):
    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class OllamaModel(TypedDict):
    name: str
    model: str
    modified_at: str
    expires_at: str
    size: int
    size_vram: int
    digest: str
    context_length: int | None
    details: OllamaDetails


class OllamaModels(TypedDict):
    models: list[OllamaModel]


class OllamaVersion(TypedDict):
    version: str


def served_name(name: str) -> str:
    """Ollama's clients add a tag to a name that has none."""
    return name.removesuffix(":latest")


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def ollama_model(card: Mapping[str, Any], size: int = 0, seconds_left: float = math.inf) -> OllamaModel:
    """Kinds are left empty: clients only show them, but fail where they are missing."""
    return {
        "name": card["id"],
        "model": card["id"],
        "modified_at": timestamp(card.get("created") or 0),
        "expires_at": timestamp(min(time.time() + seconds_left, _NEVER)),
        "size": size,
        "size_vram": 0,
        "digest": hashlib.sha256(f"{card['id']} {card.get('weights_version')}".encode()).hexdigest(),
        "context_length": card.get("max_model_len"),
        "details": {
            "parent_model": card.get("parent") or "",
            "format": "",
            "family": "",
            "families": [],
            "parameter_size": "",
            "quantization_level": "",
        },
    }


def ollama_tags(cards: Iterable[Mapping[str, Any]]) -> OllamaModels:
    return {"models": [ollama_model(card) for card in cards]}


def ollama_version() -> OllamaVersion:
    return {"version": _OLLAMA_VERSION}
