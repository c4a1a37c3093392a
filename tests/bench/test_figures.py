"""The arithmetic, on made-up clocks."""

import asyncio
import random
from statistics import mean, stdev

import pytest

from truestep.errors import ConfigError
from truestep.tools.bench.compare import Figures, median_ratio, summarise
from truestep.tools.bench.load import (
    PRESETS,
    BenchClient,
    Round,
    Timing,
    Workload,
    draw_traffic,
    parse_server,
    run_round,
)


def test_the_tokens_that_each_preset_counts():
    counted = {name: workload.counted_tokens for name, workload in PRESETS.items()}
    assert counted == {
        "prefill": 512,
        "decode": 96,
        "deep": 64,
        "batch": 1024,
        "rollouts": 384,
        "teacher": 512,
    }


def test_the_ratio_is_against_each_rounds_best():
    def ratio(*servers: list[float]) -> float | None:
        return median_ratio([Figures(server="", rounds=rounds) for rounds in servers])

    assert ratio([10, 40, 90], [5, 1, 10], [1, 10, 2], []) == 4
    assert ratio([10]) is ratio([10], []) is ratio([], [10]) is None


def test_percentiles_pool_the_rounds():
    rounds = [Round(speed, [Timing(5, 9, [5 + wait, 8, 8.5])]) for speed, wait in ((7, 0), (1, 1), (2, 2))]
    figures = summarise("a", rounds)
    assert figures.tokens_per_second == 2
    assert figures.first_token_ms == pytest.approx({"p50": 1000, "p90": 1800, "p99": 1980})
    assert figures.between_tokens_ms == pytest.approx({"p50": 750, "p90": 2500, "p99": 2950})
    assert figures.request_ms == {"p50": 4000, "p90": 4000, "p99": 4000}


def test_arrivals_are_poisson():
    workload = Workload(name="", requests=5000, rate=4, input_tokens=1, output_tokens=1)
    arrivals = draw_traffic(workload, random.Random(0), 10).arrivals
    gaps = [arrivals[i + 1] - arrivals[i] for i in range(4999)]
    assert (mean(gaps), stdev(gaps)) == pytest.approx((0.25, 0.25), rel=0.1)


def test_an_empty_closing_chunk_is_no_token(stand_in):
    workload = Workload(name="", input_tokens=1, output_tokens=5, stream=True)
    traffic = draw_traffic(workload, random.Random(0), 10)
    [timing] = asyncio.run(run_round(BenchClient("a", stand_in().url), workload, traffic)).timings
    assert len(timing.chunks) == 5


def test_server_specs():
    assert parse_server("a b=https://[::1]:8/x=y/v1/") == ("a b", "https://[::1]:8/x=y")
    assert parse_server("http://localhost") == ("localhost", "http://localhost")
    for spec in ("a=", "ftp://localhost", "http://me:secret@localhost", "http://localhost:70000"):
        with pytest.raises(ConfigError):
            parse_server(spec)
