from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.server import Served, serving
from tests.support.vision import save_tiny_vlm


@pytest.fixture(scope="session")
def api(tiny_model: Path) -> Iterator[Served]:
    with serving(tiny_model) as served:
        yield served


@pytest.fixture(scope="session")
def vlm(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return save_tiny_vlm(tmp_path_factory.mktemp("models") / "tiny-vlm", "smolvlm")


@pytest.fixture(scope="session")
def seeing(vlm: Path) -> Iterator[Served]:
    """A vision model with the default policy: no files and no URLs."""
    with serving(vlm) as served:
        yield served
