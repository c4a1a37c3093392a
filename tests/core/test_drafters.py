"""The drafters and their policy, under costs that the tests choose."""

import random
from math import log

import numpy as np
import pytest

from tests.core.simulation import LAYERS, check_integrity
from truestep.backends.batch import StepResult
from truestep.backends.cache import CacheSpec, Full
from truestep.core.cache import CacheManager
from truestep.core.sequence import Sequence
from truestep.engine.speculation.draft_model import ModelDrafter, SelfDrafter
from truestep.engine.speculation.ngram import NgramDrafter
from truestep.engine.speculation.policy import PROBE_EVERY, StepCosts
from truestep.request import SamplingParams
from truestep.scores import Scores


def open_cache():
    return CacheManager(CacheSpec([Full(LAYERS)], 16, np.dtype(np.float32)), [4096], 512, True)


def answer(step, token_at, confidence):
    """Give a step the result of a model that samples `token_at(position)`."""
    batch = step.pack(10**6)
    positions = batch.rope_positions[batch.readout_rows, 0] + 1
    scores = Scores.zeros(len(positions))
    scores.token_ids[:], scores.token_logprobs[:] = list(map(token_at, positions)), log(confidence)
    step.unpack(StepResult(scores=scores, finite=np.ones(len(positions), bool)))


def ngrams(sharing=True):
    return NgramDrafter(StepCosts(), sharing)


def sequence(prompt, max_tokens=10_000, salt=None):
    sampling = SamplingParams(max_tokens=max_tokens, seed=0)
    seq = Sequence(prompt_ids=list(prompt), sampling=sampling, namespace=("v1", None, salt))
    seq.computed = seq.length - 1
    return seq


def speedup(drafter, sequences, truth, other_cost=lambda: 0):
    """Generates `truth(position)` to the end, at the costs that the policy expects."""
    costs, cost, plain = StepCosts(), 0, 0
    while live := [seq for seq in sequences if len(seq.output_ids) < seq.sampling.max_tokens]:
        budgets = {seq: min(8, seq.sampling.max_tokens - len(seq.output_ids) - 1) for seq in live}
        drafts = drafter.propose(budgets, len(live))
        cost += costs(len(live) + sum(map(len, drafts)))
        for seq, draft in zip(live, drafts, strict=True):
            assert len(draft) <= budgets[seq]
            seq.draft_ids = draft
            gained = seq.accept([truth(seq.length + ahead) for ahead in range(len(draft) + 1)])
            seq.computed, seq.in_flight = seq.length - 1, 0
            plain += len(gained) * costs(len(sequences)) / len(sequences)
    for seq in sequences:
        drafter.release(seq)
    return plain / (cost + other_cost())


class FakeDraft:
    """Costs a tenth of the target, and predicts that each token is its position, where `knows` says so."""

    def __init__(self, knows=lambda position: True, confidence=0.9, max_positions=10_000):
        self.knows, self.confidence, self.steps = knows, confidence, []
        limits = {"max_positions": max_positions, "max_rows": 512, "target_vocab_size": 10**6}
        self.copies = []
        self.drafter = ModelDrafter(
            StepCosts(),
            self.run,
            open_cache(),
            copy_slot=lambda *slots: self.copies.append(slots),
            size=0.1,
            **limits,
        )

    def run(self, step):
        self.steps.append(step)
        answer(step, lambda position: position * self.knows(position), self.confidence)

    @property
    def rows(self):
        return [step.size for step in self.steps]

    def speedup(self, *sequences):
        before = len(self.steps)
        ratio = speedup(self.drafter, sequences, int, lambda: 0.1 * sum(map(StepCosts(), self.rows[before:])))
        assert self.drafter.cache.pool.used == 0
        check_integrity(self.drafter.cache)
        return ratio


class FakeCopy:
    """Costs 0.3 of the target, and a quarter more for each further row. It draws `guess(position)`."""

    def __init__(self, guess):
        self.guess, self.rows, self.cache = guess, [], open_cache()
        self.drafter = SelfDrafter(StepCosts(), self.run, self.cache, ngrams(), 0.3)

    def run(self, step):
        self.rows.append(step.size)
        answer(step, self.guess, 0.5)

    def speedup(self, truth, *sequences):
        for seq in sequences:
            self.cache.admit(seq, self.cache.match(seq))
        return speedup(self.drafter, sequences, truth, lambda: sum(0.3 * (3 + n) / 4 for n in self.rows))


def test_a_stronger_match_earns_a_longer_draft():
    lengths = []
    for matched in (0, 1, 4, 12):
        seq = sequence([*range(40), 99, *range(matched)])
        lengths += map(len, ngrams().propose({seq: 8}, 1))
    assert lengths[0] == 0 and lengths == sorted(set(lengths))


def test_ngram_speeds_up_a_copy_with_edits():
    def edited(position):
        return position % 200 if position % 25 else 1000 + position

    assert speedup(ngrams(), [sequence(range(200), 200)], edited) > 2.5


@pytest.mark.parametrize("streams", [1, 16])
@pytest.mark.parametrize("kinds", [8, 50])
def test_ngram_costs_little_when_matches_mislead(streams, kinds):
    text = np.random.default_rng(0).integers(0, kinds, 300).tolist()
    sequences = [sequence(text[:100], 200) for _ in range(streams)]
    assert speedup(ngrams(), sequences, text.__getitem__) > 0.97


def test_misleading_replies_cost_little():
    drafter, texts = ngrams(), np.random.default_rng(0).integers(0, 50, (20, 100)).tolist()
    assert all(speedup(drafter, [sequence(text[:30], 70)], text.__getitem__) > 0.97 for text in texts)


@pytest.mark.parametrize(
    ("sharing", "salt", "reset", "helped"),
    [
        (True, "a", False, True),
        (True, "b", False, False),
        (True, "a", True, False),
        (False, "a", False, False),
    ],
)
def test_a_reply_helps_later_ones_with_its_salt(sharing, salt, reset, helped):
    drafter = ngrams(sharing)
    assert speedup(drafter, [sequence(range(20), 100, "a")], int) == pytest.approx(1)
    if reset:
        drafter.forget_all()
    gain = speedup(drafter, [sequence(range(500, 520), 100, salt)], int)
    assert gain > 4 if helped else gain == pytest.approx(1)


def test_the_copy_pays_after_any_prompt_and_never_reads_it():
    copy = FakeCopy(lambda position: position * (position % 10 > 0))
    assert copy.speedup(int, sequence(range(5000), 100)) > 1.6
    assert set(copy.rows) == {1}


def test_a_poor_copy_costs_little_and_rests_under_load():
    assert FakeCopy(lambda position: 0).speedup(int, sequence(range(30), 1000)) > 0.9
    copy = FakeCopy(int)
    assert copy.speedup(int, *(sequence(range(30), 50) for _ in range(16))) == pytest.approx(1)
    assert not copy.rows


def test_ngrams_replace_the_copy_on_a_repeat_and_shorten_its_work_on_phrases():
    def repeat(position):
        return position % 200

    copy = FakeCopy(repeat)
    assert copy.speedup(repeat, sequence(range(200), 200)) > 4
    assert len(copy.rows) < 10

    def phrases(position):
        return position % 12 if position % 12 < 6 else position

    plain, hinted = FakeCopy(int), FakeCopy(phrases)
    assert hinted.speedup(phrases, sequence([0], 300)) > 1.1 * plain.speedup(int, sequence([0], 300))
    assert max(hinted.rows) > 1


def test_load_shortens_drafts():
    chances = [0.8, 0.64, 0.5, 0.4, 0.3]
    one, four, many = (max(StepCosts().plan([chances] * n, n).lengths) for n in (1, 4, 16))
    assert one > four > many == 0


@pytest.mark.parametrize(("knee", "lengths"), [(1, range(1)), (4, range(2, 5)), (16, range(7, 9))])
def test_costs_are_learned_while_the_machine_drifts(knee, lengths):
    costs, rng, chances = StepCosts(), random.Random(0), [0.9**n for n in range(1, 9)]
    for step in range(20 * PROBE_EVERY):
        rows = 1 + costs.plan([chances[: rng.randrange(9)]], 1).lengths[0]
        costs.observe(1, rows, max(1, rows / knee) * (1 + step / 500) * rng.uniform(0.95, 1.05))
    assert costs.plan([chances], 1).lengths[0] in lengths


def test_a_good_draft_pays_and_stops_early_when_unsure():
    sure, unsure = FakeDraft(confidence=0.99), FakeDraft(confidence=0.1)
    assert sure.speedup(sequence(range(30), 100)) > 2
    for draft in (sure, unsure):
        draft.steps.clear()
        draft.drafter.propose({sequence(range(10)): 8}, 1)
    assert len(sure.steps) > 4 and len(unsure.steps) <= 2


def test_sequences_draft_together():
    draft = FakeDraft()
    draft.speedup(sequence(range(10), 40), sequence(range(5, 20), 40))
    assert len(draft.steps[0].rows) == len(draft.steps[1].rows) == 2


def test_a_bad_draft_costs_little_and_comes_back_when_it_improves():
    draft = FakeDraft(knows=lambda position: position > 300)
    assert all(draft.speedup(sequence(range(30), 200)) > 0.95 for _ in range(3))
    assert draft.speedup(sequence(range(290), 300)) > 1.5


def test_the_draft_rests_under_load_and_for_short_replies_to_long_prompts():
    draft = FakeDraft()
    assert draft.speedup(*(sequence(range(30), 50) for _ in range(16))) == pytest.approx(1)
    draft.speedup(sequence(range(1000), 30))
    assert not draft.steps
    assert draft.speedup(sequence(range(1000), 400)) > 1.5
    assert max(draft.rows) < 150


def test_the_draft_reuses_its_cache_until_it_is_reset():
    draft, first_rows = FakeDraft(), []
    for reset in (False, False, True):
        if reset:
            draft.drafter.forget_all()
        draft.steps.clear()
        draft.speedup(sequence(range(70), 30))
        first_rows.append(draft.rows[0])
    assert first_rows == [70, 1, 70]


def test_the_draft_stays_within_its_context():
    draft = FakeDraft(max_positions=40)
    draft.speedup(sequence(range(20), 60))
    assert max(rows.stop for step in draft.steps for rows in step.rows.values()) == 40


def test_a_resting_draft_model_leaves_no_copies_queued():
    draft = FakeDraft()
    draft.speedup(sequence(range(40)))
    draft.drafter.propose({sequence([*range(21), 99]): 0}, 1)  # its hit ends inside a block
    assert len(draft.copies) == 1
    assert draft.drafter.cache.take_copies({}) == ([], [])


def test_no_drafts_are_looked_for_in_full_or_quick_steps():
    assert [StepCosts().saturated(rows) for rows in (16, 64)] == [False, True]
    for seconds, saturated in ((1, False), (1e-3, True)):
        memory_bound = StepCosts({1: 0.015})
        memory_bound.observe(64, 64, seconds)
        assert memory_bound.saturated(64) == saturated
