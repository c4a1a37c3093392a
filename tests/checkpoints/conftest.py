import shutil
from pathlib import Path

import pytest

from tests.support.models import save_tiny_llama


@pytest.fixture
def folder(tiny_model: Path, tmp_path: Path) -> Path:
    """A checkpoint that the test may change."""
    return shutil.copytree(tiny_model, tmp_path / "root" / "model")


@pytest.fixture
def sharded(tmp_path: Path) -> Path:
    return save_tiny_llama(tmp_path / "sharded", vocab_size=100, max_shard_size="100KB")
