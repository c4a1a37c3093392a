"""Windows free their slots, states roll back, and both share as much as their cached slots allow."""

import random

import numpy as np
import pytest

from tests.core.simulation import KINDS, SIZE, Simulation, continuation, sequence
from truestep.request import Scoring

PROMPT = random.Random(0).choices(range(KINDS), k=43)
LAST_BOUNDARY = 40


def recurrent(**options) -> Simulation:
    return Simulation(**{"blocks": 200, "max_tokens": 64, "slots": 16, "stride": 1000} | options)


def test_choices_compute_their_prompt_once():
    sim = recurrent()
    choices = [sim.add(PROMPT, choice=choice) for choice in range(4)]
    sim.drain()
    assert [seq.cached_tokens for seq in choices] == [0, *[LAST_BOUNDARY] * 3]


def test_prompts_that_arrive_together_share_up_to_where_they_part():
    sim = recurrent()
    prompts = [sim.add([*PROMPT[:22], kind, *PROMPT]) for kind in range(KINDS)]
    sim.drain()
    assert [seq.cached_tokens for seq in prompts] == [0, 20, 20]


def test_a_later_prompt_leaves_a_snapshot_where_it_parted():
    sim, reused = recurrent(), []
    for kind in range(KINDS):
        seq = sim.add([*PROMPT[:22], kind, *PROMPT])
        sim.drain()
        reused.append(seq.cached_tokens)
    assert reused == [0, 0, 20]


def test_responses_are_scored_from_the_end_of_their_prompt():
    sim = recurrent()
    responses = [sim.add(PROMPT + [kind] * 9, 0, scoring=Scoring(start=len(PROMPT))) for kind in range(KINDS)]
    sim.drain()
    assert [seq.cached_tokens for seq in responses] == [0, LAST_BOUNDARY, LAST_BOUNDARY]


def test_a_preempted_sequence_resumes_from_its_last_whole_block():
    sim = recurrent(max_sequences=1)
    slow = sim.add([1], max_tokens=30)
    while len(slow.output_ids) < 22:
        sim.step()
    sim.add([2], priority=-1)
    sim.step()
    assert sim.scheduler.preemptions == 1
    assert sim.step() == {slow: slow.length - 1 - 20}
    sim.drain()


def test_slots_limit_the_running_sequences():
    sim = recurrent(slots=2)
    for kind in range(KINDS):
        sim.add([kind] * 9, max_tokens=5)
    sim.step()
    assert len(sim.scheduler.running) == 2
    sim.drain()
    assert len(sim.finished) == KINDS


def run(sim, prompt, **fields):
    seq = sim.add(prompt, **fields)
    sim.drain()
    return seq


@pytest.mark.parametrize("length", range(32, 32 + SIZE + 1))
@pytest.mark.parametrize("keeps_reply", [False, True])
def test_a_second_turn_computes_at_most_two_blocks_again(length, keeps_reply):
    sim = recurrent()
    first = run(sim, PROMPT[:length], max_tokens=30)
    shared = first.prompt_ids + first.output_ids if keeps_reply else first.prompt_ids[:-3]
    assert run(sim, [*shared, 7, 7]).cached_tokens >= len(shared) - 2 * SIZE


def test_a_state_rolls_back_after_a_wrong_draft_token():
    sim = recurrent(prefix_caching=False)
    seq = sim.add(range(5), max_tokens=12)
    sim.step()
    right = continuation(seq, 12)
    sim.propose(seq, right[1:4])
    assert sim.step() == {seq: 4} and seq.output_ids == right[:5]
    sim.propose(seq, [right[5], 99])
    assert sim.step() == {seq: 3} and seq.output_ids == right[:7]
    assert sim.step() == {seq: 3} and seq.output_ids == right[:8]  # the two good rows are computed again
    sim.drain()


def test_a_window_holds_few_slots_and_keeps_those_that_later_prompts_start_from():
    sim, prompt = Simulation(blocks=400, window=8, spare_window_slots=6), list(range(600))
    assert sim.cache.groups[0].slots.capacity == 15
    first = run(sim, prompt, max_tokens=100)
    assert sim.scheduler.preemptions == 0
    assert run(sim, [*prompt[:-3], 7]).cached_tokens == 597
    assert run(sim, [*prompt, *first.output_ids, 7]).cached_tokens == 699
    first_fork, second_fork = (run(sim, [*prompt[:302], token]).cached_tokens for token in (7, 8))
    assert 0 < first_fork < second_fork == 302


def test_choices_share_a_prompt_that_is_longer_than_the_window():
    sim = Simulation(window=8, spare_window_slots=12)
    for choice in range(4):
        sim.add(PROMPT, choice=choice)
    sim.drain()
    assert sim.rows == len(PROMPT) + 3


@pytest.mark.parametrize(
    ("groups", "length"), [({}, 40), ({"window": 6}, 40), ({"window": 6, "slots": 4}, 36)]
)
def test_what_one_cache_reads_another_can_write(groups, length):
    source, target = (Simulation(spare_window_slots=8, **groups) for _ in range(2))
    run(source, PROMPT)
    run(target, [7] * 30)
    hit = source.cache.match(sequence([*PROMPT[:LAST_BOUNDARY], KINDS]))
    assert hit.start == length
    wanted = [range(len(hit.path)), *(group.needed_at(length) for group in source.cache.groups)]
    small = Simulation(blocks=4, **groups)
    for group, indices in enumerate(wanted):
        blocks = hit.path[indices.start : indices.stop]
        data = np.stack(list(source.cache.read(group, blocks, source.memory).values()))
        for _ in ("new", "already there"):
            assert target.cache.write(sequence(PROMPT), group, indices.start, data, target.memory)
        assert not small.cache.write(sequence(PROMPT), group, indices.start, data, small.memory)
    assert run(target, PROMPT, max_tokens=9).cached_tokens == length
    source.cache.forget_all()
    assert source.cache.read(0, hit.path, source.memory) == {}
