"""One request's trouble, a costly grammar or a stuck update, holds up nobody else."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.helpers import VOCAB, assert_idle, ids, paused, request, submit
from tests.support.server import eventually
from truestep import OverloadedError
from truestep.core.output import Output
from truestep.core.sampling import Adjuster
from truestep.core.step import Runner
from truestep.engine.readouts import PromptScores


class Gate:
    """A grammar that allows everything, once it is opened."""

    def __init__(self):
        self.open = threading.Event()

    def mask(self, output_ids):
        assert self.open.wait(60)
        return np.full(VOCAB // 32, 2**32 - 1, np.uint32)


def gated(engine, gate, **sampling):
    return engine._served.submit(
        [replace(request(ids(9), ignore_eos=False, **sampling), grammar=lambda: gate)]
    )


def test_a_stuck_grammar_holds_up_only_its_own_sequence(engine):
    stuck = gated(engine, gate := Gate(), max_tokens=5)
    (plain,) = submit(engine, ids(9), max_tokens=5).result()
    assert not stuck.done
    gate.open.set()
    assert stuck.result()[0].choices == plain.choices


@pytest.mark.parametrize(
    ("owner", "method", "sampling"),
    [
        (Adjuster, "after", {"presence_penalty": 0.5}),
        (Adjuster, "__init__", {"presence_penalty": 0.5}),
        (PromptScores, "__init__", {"prompt_logprobs": 1}),
        (PromptScores, "add", {"prompt_logprobs": 1}),
        (Gate, "mask", {}),
        (Output, "_push", {"stop": ["x"]}),
    ],
)
def test_an_exception_in_one_requests_work_fails_it_alone(engine, monkeypatch, owner, method, sampling):
    (expected,), original = submit(engine, ids(30), max_tokens=9).result(), getattr(owner, method)

    def fail(self, *arguments):
        return original(self, *arguments) if owner is Output and not self._stops else 1 / 0

    monkeypatch.setattr(owner, method, fail)
    with paused(engine):
        bad = gated(engine, Gate()) if owner is Gate else submit(engine, ids(9), n=2, **sampling)
        good = submit(engine, ids(30), max_tokens=9)
    with pytest.raises(ZeroDivisionError):
        bad.result()
    assert good.result()[0].choices == expected.choices
    assert_idle(engine)


def test_an_update_whose_trial_step_fails_changes_nothing(start, tiny_model, monkeypatch):
    engine = start(enable_updates=True)
    before = submit(engine, ids(9), max_tokens=4).result()[0]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Runner, "launch", lambda *_: 1 / 0)
        engine.update_weights(tiny_model, "next")
    after = submit(engine, ids(9), max_tokens=4).result()[0]
    assert (after.choices, after.weights_version) == (before.choices, before.weights_version)
    assert_idle(engine)


@pytest.mark.parametrize("leaves", [False, True])
def test_an_update_behind_a_long_call_ends_at_its_deadline_or_with_its_caller(start, tiny_model, leaves):
    engine, left = start(enable_updates=True, update_timeout=600 if leaves else 0.05), Future()
    updates, version = engine._served.updates, engine._served.weights_version
    long = gated(engine, gate := Gate(), max_tokens=2)
    with ThreadPoolExecutor(1) as thread:
        update = thread.submit(updates.update_weights, str(tiny_model), "next", left=left)
        if leaves:
            eventually(lambda: updates.pending and updates.pending["calls_ahead"] == 1)
        held = submit(engine, ids(5), max_tokens=2)
        if leaves:
            left.set_result(None)
        with pytest.raises(OverloadedError, match="--update-timeout"):
            update.result()
    assert held.result()[0].weights_version == version and updates.pending is None
    gate.open.set()
    assert long.result()[0].weights_version == version


def test_calls_that_wait_for_an_update_are_bounded_and_get_the_new_weights(start, tiny_model):
    engine = start(enable_updates=True, max_waiting_calls=2)
    long = gated(engine, gate := Gate(), max_tokens=2)
    with ThreadPoolExecutor(1) as thread:
        update = thread.submit(engine.update_weights, tiny_model, "next")
        try:
            eventually(lambda: engine._served.updates.pending)
            held = [submit(engine, ids(5), max_tokens=2) for _ in range(2)]
            with pytest.raises(OverloadedError, match="--max-waiting-calls"):
                submit(engine, ids(5), max_tokens=2)
        finally:
            gate.open.set()
    assert long.result()[0].weights_version != update.result() == "next"
    assert [call.result()[0].weights_version for call in held] == ["next", "next"]
    assert_idle(engine)
