"""Masks in the engine. The grammars themselves are tested with the prompts and the routes."""

import asyncio
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.helpers import VOCAB, assert_idle, ids, request, submit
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
