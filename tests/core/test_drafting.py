"""Random histories with the real drafters, on every kind of cache for the target and for the draft model."""

import random

import numpy as np
import pytest

from tests.core.simulation import KINDS, SIZE, UNWRITTEN, Simulation, check_integrity, continuation
from tests.core.test_properties import HISTORIES, arrive
from truestep.backends.batch import StepResult
from truestep.backends.cache import State
from truestep.config import EngineConfig
from truestep.engine.speculation.draft_model import DraftRunner, ModelDrafter, SelfDrafter
from truestep.engine.speculation.ngram import NgramDrafter
from truestep.engine.speculation.policy import Speculator, StepCosts
from truestep.metrics import Metrics
from truestep.scores import Scores


class SteadyCosts(StepCosts):
    def observe(self, sequences, rows, seconds):
        """So that a history does not depend on the clock."""


class RoughCopy:
    """As a `Program`: it guesses well, and leaves values in the target's cache that nothing may read."""

    def __init__(self, sim, rng):
        self.sim, self.rng = sim, rng

    def run(self, step):
        self.rows = step.rows
        DraftRunner(self, self.sim.memory, 10**6).run(step)

    def launch_layers(self, batch):
        pass

    def launch(self, batch):
        guesses = []
        for index, ((seq, rows), table) in enumerate(
            zip(self.rows.items(), batch.segments["table"], strict=True)
        ):
            guesses += continuation(seq, rows.stop)[rows.start + 1 - len(seq.prompt_ids) :][: len(rows)]
            places, offsets = np.divmod(rows, SIZE)
            for group, memory in enumerate(self.sim.memory.groups):
                if isinstance(self.sim.spec.groups[group], State):
                    memory[batch.state_slots[index]] = UNWRITTEN
                else:
                    memory[batch.blocks[group, table + places], offsets] = UNWRITTEN
        scores = Scores.zeros(len(guesses))
        scores.token_ids[:] = spoil(guesses, self.rng)
        return lambda: StepResult(scores=scores, finite=np.ones(len(guesses), bool))


def spoil(tokens, rng):
    return [token if rng.random() < 0.8 else (token + 1) % KINDS for token in tokens]


def simulation(rng, blocks, max_tokens):
    return Simulation(
        blocks,
        rng.choice([1, 3, 8]),
        max_tokens,
        rng.random() < 0.9,
        slots=rng.choice([0, 0, 2, 3, 12]),
        window=rng.choice([0, 1, 4, 7]),
        spare_window_slots=rng.choice([0, 3, 40]),
    )


def model_drafter(draft, rng, costs):
    def run(step):
        draft.scheduler.in_flight.append(step)  # where the simulation looks for the step's sequences
        DraftRunner(draft, draft.memory, 10**6).run(step)
        draft.scheduler.in_flight.pop()
        step.token_ids = spoil(step.token_ids, rng)

    limits = {"max_positions": 1000, "max_rows": draft.max_tokens, "target_vocab_size": KINDS}
    return ModelDrafter(costs, run, draft.cache, copy_slot=draft.memory.copy, size=0.001, **limits)


@pytest.mark.parametrize("drafts_with", ["a model", "its copy"])
@pytest.mark.parametrize("overlaps", [False, True])
def test_drafts_change_no_result_and_leak_no_slot(overlaps, drafts_with, caplog):
    metrics = Metrics()
    for seed in range(2 * HISTORIES):
        rng, known, costs = random.Random(seed), [[0]], SteadyCosts()
        blocks, max_tokens = rng.choice([8, 14, 60]), rng.choice([5, 16, 64])
        sim, draft = simulation(rng, blocks, max_tokens), simulation(rng, blocks, max_tokens)
        sim.overlaps = overlaps
        if drafts_with == "a model":
            drafter = model_drafter(draft, rng, costs)
        else:
            drafter = SelfDrafter(costs, RoughCopy(sim, rng).run, sim.cache, NgramDrafter(costs, True), 0.001)
        config = EngineConfig(model="any", max_num_batched_tokens=max_tokens, max_num_seqs=1)
        sim.speculation = Speculator(config, sim.scheduler, drafter, costs, metrics)
        for _ in range(60):
            if rng.random() < 0.2 and len(sim.live) < 6:
                arrive(sim, rng, known, embeds=False)
            if rng.random() < 0.8 and not overlaps:  # else the draft tokens from the last time stand
                sim.speculation.propose()
            if rng.random() < 0.06 and sim.live:
                rng.choice([sim.remove, sim.pause])(rng.choice(sim.live))
            if rng.random() < 0.3:
                sim.resume()
            if sim.scheduler.busy and rng.random() < 0.85:  # else they sit the step out, as for a grammar
                sim.step(rng.choice([2, 1000]))
            check_integrity(draft.cache)
        sim.drain()
        check_integrity(draft.cache)
        assert not (sim.failed or caplog.records or draft.cache.pool.used), seed
    drafted, accepted = (
        metrics.registry.get_sample_value(f"truestep:spec_decode_num_{kind}_tokens_total")
        for kind in ("draft", "accepted")
    )
    assert drafted > accepted > 0
