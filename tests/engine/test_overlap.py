"""The step loop with two steps in flight, as on a GPU, gives the bits that it gives with one."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.helpers import assert_idle, metric, paused, request
from tests.support.families import save_family
from truestep.backends.batch import pending_token
from truestep.backends.native.backend import NativeBackend
from truestep.backends.native.program import NativeProgram
from truestep.core.sampling import GrammarMasks
from truestep.engine.speculation.policy import DraftPlan, StepCosts

DIGITS = {"structured_outputs": {"regex": "([0-9][a-c]){40}"}, "ignore_eos": False}
PENALTIES = {"presence_penalty": 1.5, "repetition_penalty": 1.3, "logit_bias": {200: 9.0, 201: 9.0}}


@pytest.fixture
def overlapping(start, monkeypatch):
    """Starts an engine whose programs fill in pending tokens. It notes how many each step had."""
    pending, sampled, run = [], {}, NativeProgram.run

    def fill_and_run(program, batch):
        tokens = [x if x >= 0 else sampled[program][pending_token(x)] for x in batch.token_ids]
        pending.append(int((batch.token_ids < 0).sum()))
        result = run(program, replace(batch, token_ids=np.array(tokens, np.int32)))
        sampled[program] = result.scores.token_ids
        return result

    def start_overlapping(*model, **settings):
        monkeypatch.setattr(NativeBackend, "overlaps", True)
        monkeypatch.setattr(NativeProgram, "run", fill_and_run)
        return start(*model, **settings), pending

    monkeypatch.setattr(
        "truestep.core.sampling.MASK_SECONDS", 60
    )  # no grammar is slow, whatever the clock says
    monkeypatch.setattr("truestep.core.engine.MASK_SECONDS", 60)
    return start_overlapping


def together(engine, *options):
    with paused(engine):
        calls = [
            engine._served.submit([request([5, 6 + at], max_tokens=24, **x)]) for at, x in enumerate(options)
        ]
    return [call.result()[0].choices for call in calls]


def test_a_grammar_and_penalties_run_ahead_too(start, overlapping):
    options = [{}, DIGITS, PENALTIES, PENALTIES | {"bad_words": ["a b"], "min_tokens": 5}]
    expected = together(start(speculate="off"), *options)
    engine, pending = overlapping()
    assert together(engine, *options) == expected
    assert sum(pending) == 4 * 23
    assert_idle(engine)


def test_a_late_mask_undoes_only_its_own_row(start, overlapping, monkeypatch):
    expected, ready, late = together(start(speculate="off"), {}, DIGITS), GrammarMasks.ready, {3, 4, 9}

    def late_once(masks, output_ids, draft_ids):
        is_late = len(output_ids) in late
        late.discard(len(output_ids))
        return 0 if is_late else ready(masks, output_ids, draft_ids)

    monkeypatch.setattr(GrammarMasks, "ready", late_once)
    engine, pending = overlapping()
    assert together(engine, {}, DIGITS) == expected
    assert not late and all(pending[2:24])
    assert_idle(engine)


def test_with_recurrent_state_a_grammar_waits_alone(start, overlapping, tmp_path):
    hybrid = save_family(tmp_path, "qwen3_5_text")
    expected = together(start(hybrid, speculate="off"), {}, DIGITS, PENALTIES)
    engine, pending = overlapping(hybrid)
    assert together(engine, {}, DIGITS, PENALTIES) == expected
    assert sum(pending) == 2 * 23


def test_steps_overlap_beside_the_few_sequences_that_draft(start, overlapping, monkeypatch):
    monkeypatch.setattr(StepCosts, "plan", lambda self, chances, *_: DraftPlan(list(map(len, chances)), 1))
    options = [{"logit_bias": {7: 100.0}}, *({"seed": seed, "temperature": 9} for seed in range(11))]
    expected = together(start(speculate="off"), *options)
    engine, pending = overlapping(speculate="ngram")
    assert together(engine, *options) == expected
    assert metric(engine, "spec_decode_num_accepted_tokens_total") > 0
    assert sum(map(bool, pending)) >= 0.7 * len(pending)
    assert_idle(engine)
