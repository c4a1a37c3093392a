from pathlib import Path

import pytest

from tests.support.embedders import save_tiny_embedder


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """An XLM-RoBERTa in the newest file format. Copy it before changing it."""
    return save_tiny_embedder(tmp_path_factory.mktemp("models") / "embedder", "xlm-roberta", ["mean"])
