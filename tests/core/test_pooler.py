import numpy as np
import pytest

from truestep.engine.readouts import Pooler
from truestep.request import Pooling

ROWS = np.random.default_rng(0).normal(size=(37, 24)).astype(np.float32)
WEIGHTS = np.arange(1, 38)
EXPECTED = {
    "cls": ROWS[3],
    "lasttoken": ROWS[-1],
    "max": ROWS[3:].max(0),
    "mean": ROWS[3:].mean(0),
    "mean_sqrt_len_tokens": ROWS[3:].sum(0) / np.sqrt(34),
    "weightedmean": np.average(ROWS[3:], 0, WEIGHTS[3:]),
}


def pooled(modes, chunk):
    pooler = Pooler(Pooling(modes=modes, skip=3), len(ROWS))
    while pooler.wanted:
        pooler.fold(ROWS[pooler.wanted[:chunk]])
    return pooler.pooled


@pytest.mark.parametrize("modes", [*([mode] for mode in EXPECTED), list(EXPECTED)])
def test_modes_give_the_same_bits_wherever_chunks_are_cut(modes):
    whole = pooled(modes, 100)
    np.testing.assert_allclose(whole, np.concatenate([EXPECTED[mode] for mode in modes]), atol=1e-5)
    assert all(np.array_equal(pooled(modes, chunk), whole) for chunk in (1, 5, 16))
