"""The versions of the package and of its arithmetic."""

import hashlib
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
