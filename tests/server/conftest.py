from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.server import Served, serving


@pytest.fixture(scope="session")
def api(tiny_model: Path) -> Iterator[Served]:
    with serving(tiny_model) as served:
        yield served
