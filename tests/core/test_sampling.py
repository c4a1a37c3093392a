import random

import numpy as np

from truestep.core.sampling import Adjuster
from truestep.request import SamplingParams

PROMPT, STOPS, BIASES = [1, 1, 2], {3, 4}, {4: 1.5, 5: -2.0}
PENALTIES = {"repetition_penalty": 1.25, "presence_penalty": 0.5, "frequency_penalty": 0.25}


def expected(token, output):
    offset = BIASES.get(token, 0) - 0.25 * output.count(token) - 0.5 * (token in output)
    return 1.25 if token in PROMPT + output else 1, -np.inf if token in STOPS and len(output) < 9 else offset


def test_running_counts_survive_drafts():
    rng, output = random.Random(0), []
    adjuster = Adjuster(SamplingParams(min_tokens=9, logit_bias=BIASES, **PENALTIES), PROMPT, STOPS)
    for _ in range(100):
        output += rng.choices(range(40), k=rng.randint(0, 2))
        drafts = rng.choices(range(40), k=rng.randint(0, 3))
        records = adjuster.after(output, drafts).tolist()
        given = {token: (penalty, offset) for token, penalty, offset in records}
        assert len(given) == len(records)
        assert all(given.get(token, (1, 0)) == expected(token, output + drafts) for token in range(40))
