"""A recurrent model shares as much as its checkpoints allow."""

import random

from tests.scheduling.simulation import KINDS, SIZE, Simulation
from truestep.request import Scoring

PROMPT = random.Random(0).choices(range(KINDS), k=43)
LAST_BOUNDARY = 40


def recurrent(**options) -> Simulation:
    return Simulation(**{"blocks": 200, "max_tokens": 64, "slots": 16, "stride": 1000} | options)


def test_choices_compute_their_prompt_once():
    sim = recurrent()
    choices = [sim.add(PROMPT, choice=choice) for choice in range(4)]
    sim.drain()
    assert [seq.reused for seq in choices] == [0, *[LAST_BOUNDARY] * 3]


def test_prompts_that_arrive_together_share_up_to_where_they_part():
    sim = recurrent()
    prompts = [sim.add([*PROMPT[:22], kind, *PROMPT]) for kind in range(KINDS)]
    sim.drain()
    assert [seq.reused for seq in prompts] == [0, 20, 20]


def test_a_later_prompt_leaves_a_checkpoint_where_it_parted():
    sim, reused = recurrent(), []
    for kind in range(KINDS):
        seq = sim.add([*PROMPT[:22], kind, *PROMPT])
        sim.drain()
        reused.append(seq.reused)
    assert reused == [0, 0, 20]


def test_responses_are_scored_from_the_end_of_their_prompt():
    sim = recurrent()
    responses = [sim.add(PROMPT + [kind] * 9, 0, scoring=Scoring(start=len(PROMPT))) for kind in range(KINDS)]
    sim.drain()
    assert [seq.reused for seq in responses] == [0, LAST_BOUNDARY, LAST_BOUNDARY]


def test_a_preempted_sequence_resumes_from_a_regular_checkpoint():
    sim = recurrent(max_sequences=1, stride=2 * SIZE)
    slow = sim.add([1], max_tokens=30)
    while len(slow.output_ids) < 20:
        sim.step()
    sim.add([2], priority=-1)
    sim.step()
    assert sim.scheduler.preemptions == 1
    assert sim.step() == {slow: slow.length - 1 - 16}
    sim.drain()


def test_slots_limit_the_running_sequences():
    sim = recurrent(slots=2)
    for kind in range(KINDS):
        sim.add([kind] * 9, max_tokens=5)
    sim.step()
    assert len(sim.scheduler.running) == 2
    sim.drain()
    assert len(sim.finished) == KINDS
