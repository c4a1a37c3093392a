"""Masks in the engine. The grammars themselves are tested with the prompts and the routes."""

import asyncio
import re
import threading
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.helpers import VOCAB, assert_idle, ids, request, submit
from tests.support.server import eventually
from truestep import InvalidRequestError

PATTERN = r"(ab){12}[0-9]{3}"
OPTIONS = {"structured_outputs": {"regex": PATTERN}, "max_tokens": 40, "seed": 3, "n": 2, "logprobs": 1}


def test_a_pattern_holds_and_speculation_changes_nothing(start, tiny_model):
    plain = asyncio.run(start(speculate="off").agenerate(ids(9), **OPTIONS))
    assert all(re.fullmatch(PATTERN, one.text) and one.finish_reason == "stop" for one in plain.choices)
    for speculate in ("ngram", "self", str(tiny_model)):
        assert start(speculate=speculate).generate(ids(9), **OPTIONS).choices == plain.choices


@pytest.mark.parametrize("option", [{"min_tokens": 2}, {"ignore_eos": True}])
def test_options_that_decide_the_end_are_refused(engine, option):
    with pytest.raises(InvalidRequestError, match="the grammar decides the end"):
        engine.generate(ids(3), **OPTIONS, **option)


def test_a_grammar_that_fails_ends_only_its_call(engine):
    class Failing:
        def mask(self, output_ids):
            return np.full(VOCAB // 32, 1, np.uint32) if len(output_ids) < 3 else None

    beside = submit(engine, ids(5), max_tokens=20)
    failing = engine._served.submit(
        [replace(request(ids(4), max_tokens=9, ignore_eos=False, seed=1), grammar=Failing)]
    )
    with pytest.raises(InvalidRequestError, match="cannot go on after 3 tokens"):
        failing.result()
    assert len(beside.result()[0].token_ids) == 20
    assert_idle(engine)


def constrained(engine, grammar, prompt):
    own = request(prompt, max_tokens=9, ignore_eos=False)
    return engine._served.submit([replace(own, grammar=grammar)])


@pytest.mark.parametrize("raises", [False, True])
def test_a_first_mask_that_fails_while_its_sequence_waits_ends_the_call(engine, raises):
    class Failing:
        def mask(self, output_ids):
            if raises:
                raise InvalidRequestError("the grammar is too complex")

    core = engine._served.core
    core.scheduler._max_sequences = 0  # as if others had all the seats
    failing = constrained(engine, Failing, ids(1))  # its only row is the one that samples
    eventually(lambda: failing.sequences and not next(iter(failing.sequences)).grammar.busy)
    core.between_steps(lambda: None).result()
    core.post(lambda: setattr(core.scheduler, "_max_sequences", 1))
    eventually(lambda: failing.done)
    with pytest.raises(InvalidRequestError, match="too complex" if raises else "after 0 tokens"):
        next(iter(failing))


def test_no_token_is_sampled_past_a_dead_end_that_a_draft_reaches(start, monkeypatch):
    class Failing:
        def mask(self, output_ids):
            only_token_7 = np.array([1 << 7] + [0] * (VOCAB // 32 - 1), np.uint32)
            return only_token_7 if len(output_ids) < 3 else None

    engine, tokens = start(speculate="ngram"), []
    drafter = engine._served.core.speculation.drafter
    monkeypatch.setattr(drafter, "propose", lambda budgets, rows: [[7] * most for most in budgets.values()])
    with pytest.raises(InvalidRequestError, match="after 3 tokens"):
        for delta in constrained(engine, Failing, ids(4)):
            tokens += delta.token_ids
    assert tokens == [7] * 3


def test_slow_first_masks_of_aborted_sequences_hold_up_no_running_one(start):
    engine, release, started = start(max_num_seqs=1), threading.Event(), []

    class Slow:
        def mask(self, output_ids):
            started.append(self)
            release.wait()

    core = engine._served.core
    core.scheduler._max_sequences = 0  # as if others had all the seats
    try:
        calls = [constrained(engine, Slow, ids(4)) for _ in range(3)]
        eventually(lambda: started)
        for call in calls:
            core.abort(call)
        core.post(lambda: setattr(core.scheduler, "_max_sequences", 1))
        quick = submit(engine, ids(4), max_tokens=3, ignore_eos=False, structured_outputs={"regex": PATTERN})
        eventually(lambda: quick.done)
    finally:
        release.set()
    assert len(quick.result()[0].token_ids) == 3
    engine.close()
    assert len(started) == 1
