from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.server import Served, serving


@pytest.fixture(scope="session")
def api(tiny_model: Path) -> Iterator[Served]:
    # A float32 cache, so that comparisons with transformers can be close.
    with serving(tiny_model, kv_cache_dtype="float32") as served:
        yield served
