from contextlib import closing

import pytest

from truestep.backends.native.backend import NativeBackend


@pytest.fixture
def backend():
    with closing(NativeBackend(2)) as backend:
        yield backend
