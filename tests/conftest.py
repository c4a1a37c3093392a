import atexit
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from truestep.config import gpu_is_usable

# Triton reads this when it is first imported, which transformers may do.
os.environ.setdefault("TRITON_INTERPRET", "0" if gpu_is_usable() else "1")
# The first cos or exp that MKL spreads over threads may come out inexact, and so spoil a reference.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Our own cache goes to a temporary folder, in the servers that tests start too. Downloads stay put.
_caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(_caches / "huggingface"))
if (_caches / "ms-playwright").is_dir():
    os.environ.setdefault("PLAYWRIGHT_BROWSERS_PATH", str(_caches / "ms-playwright"))
os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="truestep-tests-")
atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A random Llama checkpoint that every test shares: copy it before changing it."""
    from tests.support.models import save_tiny_llama  # imports torch, which many tests do without

    return save_tiny_llama(tmp_path_factory.mktemp("models") / "tiny-llama")
