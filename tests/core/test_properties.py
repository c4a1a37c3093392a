"""Random histories. The simulation itself asserts that every read, write, token and score is right."""

import os
import random

import numpy as np
import pytest

from tests.core.simulation import KINDS, SIZE, Simulation, continuation
from truestep.request import Pooling, Scoring

HISTORIES = int(os.environ.get("TRUESTEP_TEST_HISTORIES", 6))


def arrive(sim: Simulation, rng: random.Random, known: list[list[int]], embeds: bool):
    room = min(sim.cache.pool.capacity * SIZE, 40)
    stem = rng.choice(known)
    prompt = stem[: rng.choice([len(stem), rng.randint(0, len(stem))])]
    prompt = (prompt + rng.choices(range(KINDS), k=rng.choice([0, 1, 3, 9])))[:room] or [0]
    scoring = None
    if rng.random() < 0.5:
        start = rng.choice([1, rng.randint(1, len(prompt))])
        scoring = Scoring(
            start=start,
            top_k=rng.choice([0, 1, 3]),
            temperature=rng.choice([1.0, 1.0, 1.0, 2.0]),
            candidates=np.zeros((len(prompt) - start, 1), np.int32) if rng.random() < 0.1 else None,
        )
    max_tokens = min(rng.choice([0, 1, 5, 14]), room - len(prompt))
    if embeds:
        modes = rng.sample(["cls", "max", "mean", "weightedmean", "lasttoken"], rng.choice([1, 2]))
        sim.add(prompt, 0, pooling=Pooling(modes=modes, skip=rng.choice([0, 2])))
        return
    for choice in range(rng.choice([1, 1, 3])):
        seq = sim.add(
            prompt,
            max_tokens,
            seed=rng.randrange(2),
            choice=choice,
            scoring=scoring,
            stop_ids=frozenset([0] * (rng.random() < 0.2)),
            priority=rng.choice([0, 0, 0, -1, 1]),
            namespace=rng.choice("0001"),
        )
        seq.output_ids = continuation(seq, rng.choice([0, 0, max_tokens // 2]))
    known.append(prompt + continuation(seq, max_tokens))


def draft(sim: Simulation, rng: random.Random):
    for seq in sim.scheduler.running:
        if seq.decoding:
            right = continuation(seq, seq.sampling.max_tokens - 1)[len(seq.output_ids) :][: rng.randint(0, 6)]
            sim.propose(seq, [token if rng.random() < 0.8 else (token + 1) % KINDS for token in right])


@pytest.mark.parametrize("model", ["attention", "window", "recurrent", "all three", "encoder"])
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("glitches", [False, True])
@pytest.mark.parametrize("blocks", [3, 8, 14, 60])
def test_every_history_gives_each_sequence_its_solo_result(blocks, glitches, overlaps, model):
    steps_ahead = 0
    for seed in range(HISTORIES):
        rng, known = random.Random(seed), [[0]]
        sim = Simulation(
            blocks,
            rng.choice([1, 3, 8]),
            rng.choice([1, 5, 16, 64]),
            rng.random() < 0.9 and model != "encoder",
            slots=rng.choice([1, 3, 12]) * (model in ("recurrent", "all three")),
            window=rng.choice([1, 4, 7]) * (model in ("window", "all three")),
            spare_window_slots=rng.choice([0, 3, 40]),
            overlaps=overlaps,
            whole_prompts=model == "encoder",
        )
        embeds = model == "encoder" or rng.random() < 0.15
        for _ in range(60):
            if rng.random() < 0.3 and len(sim.live) < 10:
                arrive(sim, rng, known, embeds)
            if rng.random() < 0.08 and sim.live:
                sim.remove(*rng.sample(sim.live, min(len(sim.live), rng.randint(1, 3))))
            if rng.random() < 0.06 and sim.live:
                sim.pause(*rng.sample(sim.live, min(len(sim.live), 2)))
            if rng.random() < 0.3:
                sim.resume()
            if rng.random() < 0.02:
                sim.cache.forget_all()
            if rng.random() < 0.3 and not overlaps:
                draft(sim, rng)
            sim.check()
            if sim.scheduler.busy:
                sim.step(rng.choice([2, 1000]), glitch=glitches and rng.random() < 0.1)
        sim.drain()
        assert glitches or not sim.failed, seed
        sim.cache.forget_all()
        assert sim.cache.pool.free == blocks, seed
        steps_ahead += sim.steps_ahead
    assert bool(steps_ahead) == overlaps or blocks == 3
