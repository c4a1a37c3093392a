import time
from types import SimpleNamespace

import pytest

from tests.core.simulation import SIZE, Simulation, continuation, sequence
from truestep.core.scheduler import LEAST_PACED_TOKENS, PACED_SECONDS
from truestep.request import Scoring


def run(sim, prompt, **fields):
    seq = sim.add(prompt, **fields)
    sim.drain()
    return seq


def test_the_least_recently_used_prompt_is_evicted_from_its_end():
    sim, length = Simulation(blocks=5), 2 * SIZE
    for token in (10, 11, 10):
        run(sim, [token] * length)
    run(sim, [12] * length)
    assert [sim.cache.match(sequence([token] * length)).matched for token in (10, 11)] == [length, SIZE]


def test_a_hit_ends_at_the_token_and_never_crosses_namespaces():
    sim = Simulation()
    run(sim, range(20))
    assert run(sim, [*range(10), 99, 99]).cached_tokens == 10
    assert run(sim, range(20), namespace="1").cached_tokens == 0


def test_choices_that_arrive_together_compute_their_prompt_once():
    sim = Simulation()
    for choice in range(6):
        sim.add(range(44), choice=choice)
    sim.drain()
    assert sim.rows == 44 + 5  # each draws from the last row


@pytest.mark.parametrize("cached_without_scores", [False, True])
def test_scores_of_a_shared_prompt_are_computed_once(cached_without_scores):
    sim = Simulation()
    if cached_without_scores:
        run(sim, range(44))
    before = sim.rows
    for tail in range(6):
        sim.add([*range(44), *[100 + tail] * 5], max_tokens=0, scoring=Scoring(top_k=2))
    sim.drain()
    assert sim.rows - before == 43 + 6 * 5


@pytest.mark.parametrize(
    ("wanted", "hit"), [({"top_k": 1}, True), ({"top_k": 3}, False), ({"temperature": 2.0}, False)]
)
def test_cached_scores_serve_only_what_they_cover(wanted, hit):
    sim = Simulation()
    run(sim, range(20), scoring=Scoring(top_k=2))
    assert run(sim, range(20), scoring=Scoring(**wanted)).cached_tokens == (19 if hit else 0)


def test_short_prompts_and_a_long_one_do_not_starve_each_other():
    sim = Simulation()
    long = sim.add(range(160))
    for step in range(20):
        short = sim.add([1000 + step] * 8)
        assert sim.step()[long] == 8
        assert short in sim.finished
    assert long in sim.finished


def test_prompts_are_paced_only_beside_a_stream():
    sim = Simulation()
    stream = sim.add(range(16), max_tokens=5)
    assert sim.step(paced_tokens=3) == {stream: 16}
    prompt = sim.add([99] * 40)
    assert sim.step(paced_tokens=3) == {stream: 1, prompt: 3}


@pytest.mark.parametrize(("seconds", "tokens"), [(PACED_SECONDS, 400), (1000, LEAST_PACED_TOKENS)])
def test_the_pace_follows_the_measured_speed(monkeypatch, seconds, tokens):
    scheduler = Simulation().scheduler
    for index in range(30):
        monkeypatch.setattr(time, "perf_counter", lambda end=(index + 1) * seconds: end)
        scheduler._pace(SimpleNamespace(started=index * seconds, size=400))
    assert scheduler.paced_tokens == pytest.approx(tokens, abs=1)


@pytest.mark.parametrize("short_of", [{"blocks": 4}, {"max_sequences": 1}])
def test_an_urgent_sequence_preempts(short_of):
    sim = Simulation(**short_of)
    slow = sim.add([7] * 10, max_tokens=6)
    sim.step()
    urgent = run(sim, [8] * 10, max_tokens=6, priority=-1)
    assert sim.finished == [urgent, slow]
    assert sim.scheduler.preemptions == 1


def test_drafts_are_kept_up_to_the_first_wrong_one():
    sim = Simulation()
    seq = sim.add(range(5), max_tokens=12)
    sim.step()
    right = continuation(seq, 12)
    seq.draft_ids = [*right[1:4], 99, *right[5:8]]
    assert sim.step() == {seq: 8}
    assert seq.output_ids == right[:5]
    sim.drain()


@pytest.mark.parametrize("shared", [2, SIZE, SIZE + 2])
def test_a_nan_left_by_an_aborted_sequence_fails_at_most_one_more(shared):
    sim = Simulation(max_tokens=8)
    aborted = sim.add(range(30))
    sim.step(glitch=True)
    sim.remove(aborted)
    first, second = (run(sim, [*range(shared), 99]) for _ in range(2))
    assert (sim.failed, sim.finished) == ([first], [second])


def test_a_clean_block_does_not_vouch_for_its_poisoned_twin():
    sim = Simulation(max_tokens=8)
    aborted = sim.add(range(30))
    clean = sim.add(range(SIZE))  # too short to wait for the other
    sim.step(glitch=True)
    sim.remove(aborted)
    first, second = (run(sim, [*range(SIZE), 99]) for _ in range(2))
    assert (sim.failed, sim.finished) == ([first], [clean, second])


def test_an_anomaly_keeps_the_blocks_known_to_be_good():
    sim = Simulation()
    run(sim, range(8))
    sim.add(range(20))
    sim.step(glitch=True)
    assert run(sim, range(20)).cached_tokens == 8
