from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.scripted import save_with_template, scripted
from tests.support.server import KEY, Served, serving


@pytest.fixture(scope="session")
def api(tiny_model: Path) -> Iterator[Served]:
    # A float32 cache, so that comparisons with transformers can be close.
    with serving(tiny_model, kv_cache_dtype="float32") as served:
        yield served


@pytest.fixture(scope="session")
def tool_server(tiny_model: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Served]:
    with serving(save_with_template(tiny_model, tmp_path_factory.mktemp("agent")), api_key=KEY) as served:
        yield served


@pytest.fixture
def agent(tool_server: Served) -> Iterator[Served]:
    """Its model calls `weather`, then answers. `prompts` has what it was asked."""
    with scripted(tool_server.engine) as tool_server.prompts:
        yield tool_server
