"""These tests run on a GPU if there is one, and on a stand-in if not. They need no network."""

import pytest

from tests.cuda.interpreter import teach_interpreter
from tests.cuda.stand_in import StandIn, prepare_interpreter
from tests.cuda.support import ON_GPU, save_llama


@pytest.fixture(scope="module", autouse=True)
def gpu_or_stand_in():
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            prepare_interpreter()
            teach_interpreter()
            patch.setattr("truestep.backends.cuda.backend.Gpu", StandIn)
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("cuda-llama"))
