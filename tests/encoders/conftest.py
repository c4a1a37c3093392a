from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.encoders.helpers import Jobs, Worker, working
from tests.support.vision import save_tiny_vlm, save_vlm_lora


@pytest.fixture(scope="session")
def vlm(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return save_tiny_vlm(tmp_path_factory.mktemp("vlm"), "idefics3")


@pytest.fixture(scope="session")
def other_vlm(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return save_tiny_vlm(tmp_path_factory.mktemp("other-vlm"), "idefics3", seed=1)


@pytest.fixture(scope="session")
def lora(vlm: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    return save_vlm_lora(vlm, tmp_path_factory.mktemp("lora"))


@pytest.fixture(scope="session")
def jobs(vlm: Path, lora: Path) -> Iterator[Jobs]:
    jobs = Jobs(vlm, lora)
    yield jobs
    jobs.backend.close()


@pytest.fixture
def worker(vlm: Path) -> Iterator[Worker]:
    with working(vlm) as worker:
        yield worker


@pytest.fixture
def spare(vlm: Path) -> Iterator[Worker]:
    with working(vlm) as worker:
        yield worker
