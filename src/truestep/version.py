"""The versions of the package and of its arithmetic."""

import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path

# It changes when any result does, and only then: a number, and a digest of the hashes in tests/golden.
# `python -m tests.golden.record` writes it.
ARITHMETIC_VERSION = "1-6f57d25f"


def version() -> str:
    """The package's, which only pyproject.toml states."""
    try:
        return metadata.version("truestep")
    except metadata.PackageNotFoundError:  # run from its sources
        return "unknown"


def source_hash(*packages: str) -> str:
    """Of subpackages such as `backends/cuda`. It versions the arithmetic that no golden hash pins."""
    digest = hashlib.sha256()
    for package in packages:
        for file in sorted((Path(__file__).parent / package).rglob("*.py")):
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:8]


def library(name: str) -> str:
    return f"{name} {metadata.version(name)}"


@cache
def derivation() -> str:
    """All that turns a checkpoint's files into a config, a tokenizer and packed weights, for their caches."""
    sources = source_hash("backends", "checkpoints", "models", "text")
    return f"sources {sources}, {library('transformers')}, {library('tokenizers')}"


def arithmetic(image_processor: str | None) -> str:
    """What decides the bits beside the weights and the back end, for fingerprints and encoder identities.

    transformers fills in a config's defaults, sets up the tokenizer and prepares images.
    """
    parts = [f"arithmetic {ARITHMETIC_VERSION}", library("transformers")]
    if image_processor:
        parts += [library("Pillow"), f"image processor {image_processor}"]
    return " + ".join(parts)
