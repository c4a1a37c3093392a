"""Ten times the requests or tokens take about ten times the work, counted in function calls."""

import cProfile

import numpy as np
import pytest

from tests.core.simulation import LAYERS, sequence
from truestep.backends.batch import StepResult
from truestep.backends.cache import CacheSpec, Full, State, Window
from truestep.core.cache import CacheManager
from truestep.core.scheduler import Scheduler
from truestep.request import Scoring
from truestep.scores import Scores

GROUPS = {"full": [], "window": [Window(LAYERS, 64)], "state": [State(LAYERS)]}


def open_scheduler(kind, max_sequences=8, max_tokens=32):
    spec = CacheSpec([Full(LAYERS), *GROUPS[kind]], 16, np.dtype(np.float32))
    return Scheduler(
        CacheManager(spec, [20_000] * len(spec.groups), max_tokens, True), max_sequences, max_tokens
    )


def add(scheduler, *arguments, **fields):
    scheduler.add(seq := sequence(*arguments, **fields))
    return seq


def drain(scheduler):
    while scheduler.busy:
        step = scheduler.schedule()
        count = len(step.pack(1000).readouts)
        step.unpack(StepResult(scores=Scores.zeros(count), finite=np.ones(count, bool)))
        scheduler.update(step)
        scheduler.remove(
            [s for s in step.rows if (len(s.output_ids) == s.sampling.max_tokens > 0) or s.computed == s.goal]
        )


def calls(scheduler, load, scale):
    with cProfile.Profile() as profile:
        load(scheduler, scale)
        drain(scheduler)
    return sum(entry.callcount for entry in profile.getstats())


def many_requests(scheduler, scale):
    for index in range(40 * scale):
        add(scheduler, [index] * 20)


def many_aborts(scheduler, scale):
    for seq in [add(scheduler, [index]) for index in range(100 * scale)]:
        scheduler.remove([seq])


def choices_of_a_long_prompt(scheduler, scale):
    for _ in range(8):
        add(scheduler, range(500 * scale))


def a_long_reply(scheduler, scale):
    add(scheduler, [1], 60 * scale, sampling={"repetition_penalty": 1.1, "presence_penalty": 0.5})


@pytest.mark.parametrize("kind", GROUPS)
@pytest.mark.parametrize("load", [many_requests, many_aborts, choices_of_a_long_prompt, a_long_reply])
def test_work_grows_with_the_load_and_no_faster(load, kind):
    assert calls(open_scheduler(kind), load, 10) < 15 * calls(open_scheduler(kind), load, 1)


def test_a_thousand_seats_cost_each_prompt_no_more_than_a_hundred():
    def prompts(scheduler, count):
        for index in range(count):
            add(scheduler, [1, *[index] * 40])

    few, many = (calls(open_scheduler("full", 1024, 512), prompts, count) for count in (100, 1000))
    assert many < 15 * few


@pytest.mark.parametrize("scored", [False, True])
def test_those_who_share_a_cached_prompt_do_not_each_walk_it(scored):
    prompt = list(range(32_000))

    def load(scheduler, count):
        for index in range(count):
            if scored:
                add(scheduler, [*prompt, *[index] * 9], 0, scoring=Scoring(start=len(prompt)))
            else:
                add(scheduler, prompt, choice=index)

    scheduler = open_scheduler("full", 64, 8192)
    add(scheduler, prompt)
    drain(scheduler)
    one, many = (calls(scheduler, load, count) for count in (1, 64))
    assert many < 4 * one
