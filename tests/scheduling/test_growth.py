"""Ten times the requests or tokens take about ten times the work, counted in function calls."""

import cProfile

import pytest
from truestep.scheduling.block_pool import BlockPool
from truestep.scheduling.sequence import Sequence
from truestep.scheduling.states import RecurrentStates, States

from truestep.backends.batch import ChunkResult
from truestep.core.scheduler import Scheduler
from truestep.request import SamplingParams
from truestep.scores import Scores


def add(scheduler, prompt, max_tokens=1, **sampling):
    seq = Sequence(
        prompt_ids=list(prompt), sampling=SamplingParams(max_tokens=max_tokens, **sampling), seed=0
    )
    scheduler.add(seq)
    return seq


def drain(scheduler):
    while scheduler.running or scheduler.waiting:
        sequences, step = scheduler.schedule(32)
        for seq, chunk in zip(sequences, step.chunks, strict=True):
            drawn = Scores.zeros(len(chunk.draws))
            drawn.token_ids[:] = seq.length % 100
            scheduler.update(seq, len(chunk.token_ids), ChunkResult(drawn[:0], drawn, None))
        scheduler.remove({seq for seq in sequences if len(seq.output_ids) == seq.sampling.max_tokens})


def many_requests(scheduler, scale):
    for index in range(40 * scale):
        add(scheduler, [index] * 20)


def many_aborts(scheduler, scale):
    for seq in [add(scheduler, [index]) for index in range(100 * scale)]:
        scheduler.remove({seq})


def choices_of_a_long_prompt(scheduler, scale):
    for _ in range(8):
        add(scheduler, range(500 * scale))


def a_long_reply(scheduler, scale):
    add(scheduler, [1], 60 * scale, repetition_penalty=1.1, presence_penalty=0.5)


def calls(load, scale, recurrent):
    states = RecurrentStates(32, 16, 256) if recurrent else States()
    scheduler = Scheduler(BlockPool(1000, 16), 8, 32, True, states)
    with cProfile.Profile() as profile:
        load(scheduler, scale)
        drain(scheduler)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("load", [many_requests, many_aborts, choices_of_a_long_prompt, a_long_reply])
def test_work_grows_with_the_load_and_no_faster(load, recurrent):
    assert calls(load, 10, recurrent) < 15 * calls(load, 1, recurrent)
