import functools
from contextlib import ExitStack

import pytest

from truestep import Engine
from truestep.text.tokenizer import Tokenizer

SETTINGS = {"threads": 1, "kv_cache_tokens": 4096}
# Reading the tokenizer takes longer than all else in starting a tiny model.
load_tokenizer = functools.cache(Tokenizer.load)


@pytest.fixture
def start(tiny_model, monkeypatch):
    """Starts engines that are closed after the test."""
    monkeypatch.setattr(Tokenizer, "load", lambda folder, store=None: load_tokenizer(folder))
    with ExitStack() as stack:
        yield lambda model=tiny_model, **settings: stack.enter_context(Engine(model, **SETTINGS | settings))


@pytest.fixture
def engine(start):
    return start()
