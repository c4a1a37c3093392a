from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A random Llama checkpoint that every test shares: copy it before changing it."""
    from tests.support.models import save_tiny_llama  # imports torch, which many tests do without

    return save_tiny_llama(tmp_path_factory.mktemp("models") / "tiny-llama")
