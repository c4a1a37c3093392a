import shutil
from pathlib import Path

import pytest

from tests.models.harness import WIDE
from tests.support.models import save_tiny_llama
from truestep.checkpoints import tensors


@pytest.fixture
def folder(tiny_model: Path, tmp_path: Path) -> Path:
    """A checkpoint that the test may change."""
    return shutil.copytree(tiny_model, tmp_path / "root" / "model")


@pytest.fixture
def sharded(tmp_path: Path) -> Path:
    return save_tiny_llama(tmp_path / "sharded", vocab_size=100, max_shard_size="100KB")


@pytest.fixture(scope="session")
def wide(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return save_tiny_llama(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.fixture
def odd_spans(monkeypatch: pytest.MonkeyPatch) -> None:
    """Reads that end inside a head, and inside a packed word."""
    monkeypatch.setattr(tensors, "GROUP_BYTES", 2 * 256 * 75)
