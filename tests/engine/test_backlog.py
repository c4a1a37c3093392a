"""A reader that stops costs a bounded backlog, and loses nothing."""

import gc
import weakref

import pytest

from tests.engine.helpers import assert_idle, ids, metric, submit
from tests.support.families import save_family
from tests.support.server import eventually
from tests.support.vision import random_image
from truestep import SamplingParams
from truestep.request import Request

OPTIONS = {"max_tokens": 60, "n": 3, "presence_penalty": 0.5}


@pytest.fixture
def stalled(start, monkeypatch):
    """An engine, and a call on it that has paused."""
    monkeypatch.setattr("truestep.core.output.BACKLOG", 16)
    engine = start(enable_updates=True, speculate="off")
    call = submit(engine, ids(9), **OPTIONS)
    call._streaming = True
    eventually(
        lambda: metric(engine, "generation_tokens_total") and not metric(engine, "num_requests_running")
    )
    assert metric(engine, "generation_tokens_total") < 16 + OPTIONS["n"]
    return engine, call


def tokens_of(call):
    deltas = list(call)
    return [[id for delta in deltas if delta.index == index for id in delta.token_ids] for index in range(3)]


def test_the_work_goes_on_when_the_reader_does(stalled):
    engine, call = stalled
    (whole,) = submit(engine, ids(9), **OPTIONS).result()
    assert tokens_of(call) == [choice.token_ids for choice in whole.choices]
    assert_idle(engine)


def test_a_paused_call_can_be_aborted(stalled):
    engine, call = stalled
    call.abort()
    assert_idle(engine)


def test_a_paused_call_holds_up_no_update_and_keeps_no_weights(stalled, tiny_model):
    engine, call = stalled
    old = weakref.ref(engine._served.loader.model)
    assert engine.update_weights(tiny_model, "next") == "next"
    eventually(lambda: gc.collect() >= 0 and old() is None)
    assert list(map(len, tokens_of(call))) == [60] * 3


def test_a_paused_call_leaves_the_room_for_images_to_others(start, monkeypatch, tmp_path):
    monkeypatch.setattr("truestep.core.output.BACKLOG", 16)
    core = start(save_family(tmp_path, "qwen3_5"), encoder_cache_size="6KiB")._served  # for one image

    def ask(seed):
        prompt = core.prompter.plain("<|image_pad|>", [random_image(32, 32, seed)])
        sampling = SamplingParams(**OPTIONS, seed=0, ignore_eos=True)
        return core.submit([Request.from_prompt(prompt, sampling=sampling)])

    (whole,) = ask(0).result()
    stalled = ask(0)
    stalled._streaming = True
    other = ask(1)
    eventually(lambda: other.done)
    assert not stalled.done
    assert tokens_of(stalled) == [choice.token_ids for choice in whole.choices]
