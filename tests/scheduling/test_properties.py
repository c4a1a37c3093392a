"""Random histories. The simulation itself asserts that every read, write, token and score is right."""

import os
import random

import numpy as np
import pytest

from tests.scheduling.simulation import KINDS, SIZE, Simulation, continuation
from truestep.request import Scoring

HISTORIES = int(os.environ.get("TRUESTEP_TEST_HISTORIES", 40))


def arrive(sim: Simulation, rng: random.Random, known: list[list[int]]):
    room = min(sim.pool.capacity * SIZE, 40)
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
    for choice in range(rng.choice([1, 1, 3])):
        seq = sim.add(
            prompt,
            max_tokens,
            seed=rng.randrange(2),
            choice=choice,
            scoring=scoring,
            priority=rng.choice([0, 0, 0, -1, 1]),
            namespace=rng.choice("0001"),
        )
        seq.output_ids = continuation(seq, rng.choice([0, 0, max_tokens // 2]))
    known.append(prompt + continuation(seq, max_tokens))


def draft(sim: Simulation, rng: random.Random):
    for seq in sim.scheduler.running:
        if seq.decoding:
            right = continuation(seq, seq.sampling.max_tokens - 1)[len(seq.output_ids) :][: rng.randint(0, 6)]
            seq.draft_ids = [token if rng.random() < 0.8 else (token + 1) % KINDS for token in right]


@pytest.mark.parametrize("glitches", [False, True])
@pytest.mark.parametrize("blocks", [3, 8, 14, 60])
def test_every_history_gives_each_sequence_its_solo_result(blocks, glitches):
    for seed in range(HISTORIES):
        rng, known = random.Random(seed), [[0]]
        sim = Simulation(blocks, rng.choice([1, 3, 8]), rng.choice([1, 5, 16, 64]), rng.random() < 0.9)
        for _ in range(60):
            if rng.random() < 0.3 and len(sim.live) < 10:
                arrive(sim, rng, known)
            if rng.random() < 0.08 and sim.live:
                sim.remove(*rng.sample(sim.live, min(len(sim.live), rng.randint(1, 3))))
            if rng.random() < 0.02:
                sim.pool.forget_all()
            if rng.random() < 0.3:
                draft(sim, rng)
            sim.check()
            if sim.live:
                sim.step(rng.choice([2, 1000]), glitch=glitches and rng.random() < 0.1)
        sim.drain()
        assert glitches or not sim.failed, seed
        sim.pool.forget_all()
        assert sim.pool.free == blocks, seed
