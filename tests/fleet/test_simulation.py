"""Random histories of updates and faults, against the gateway's real logic."""

import pytest

from tests.fleet.simulation import simulate


@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, 10_000), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_no_history_serves_stale_weights_mixes_versions_or_fails_to_converge(seeds):
    faults, counts = simulate(seeds)
    assert not faults
    happened = ("freezes", "kills", "gateway restarts", "late", "doubled", "resumed", "missed_update")
    assert all(counts[event] > len(seeds) / 20 for event in happened), counts


def test_an_unload_that_was_left_open_settles_a_load_that_comes_late():
    assert not simulate([9228])[0]


def test_the_first_release_s_rule_serves_stale_weights():
    """There, the newest update was the one that a replica had applied last, by its own clock."""
    found = (
        fault for seed in range(200) for fault in simulate([seed], replicas_keep_order=False)[0].get(seed, ())
    )
    assert any("served a request after" in fault for fault in found)
