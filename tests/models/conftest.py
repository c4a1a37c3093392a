from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from tests.models.harness import VOCAB
from tests.support.models import save_tiny_llama
from truestep.backends.protocol import Backend


@pytest.fixture(params=["eager", "native"])
def make_backend(request: pytest.FixtureRequest) -> Iterator[Callable[..., Backend]]:
    made: list[Backend] = []

    def make(**options: Any) -> Backend:
        if request.param == "eager":
            from truestep.backends.eager.backend import EagerBackend

            made.append(EagerBackend(threads=1, **options))
        else:
            from truestep.backends.native.backend import NativeBackend

            made.append(NativeBackend(threads=2, **options))
        return made[-1]

    yield make
    for backend in made:
        backend.close()


@pytest.fixture
def backend(make_backend: Callable[..., Backend]) -> Backend:
    return make_backend()


@pytest.fixture(scope="session")
def small_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return save_tiny_llama(tmp_path_factory.mktemp("small"), vocab_size=VOCAB)
