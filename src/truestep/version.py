"""The version, which only pyproject.toml states."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("truestep")
    except metadata.PackageNotFoundError:  # run from its sources
        return "unknown"
