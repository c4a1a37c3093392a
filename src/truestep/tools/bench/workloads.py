"""What to send, and which tokens count towards throughput."""

import random
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

# Most vocabularies keep their special and byte tokens below this id.
FIRST_ORDINARY_ID = 300


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Requests of one shape. A prompt is `shared_tokens` common to all, then `input_tokens` of its own."""

    name: str
    requests: int = 1
    concurrency: int | None = None  # None is no limit
    rate: float | None = None  # arrivals a second; None sends each request as early as it may go
    shared_tokens: int = 0
    input_tokens: int
    output_tokens: int
    primed: bool = False  # send the shared tokens once, before the clock starts
    counts: Literal["input", "output", "scored"] = "output"
    stream: bool = False

    @property
    def counted_tokens(self) -> int:
        return self.requests * (self.output_tokens if self.counts == "output" else self.input_tokens)


PRESETS = {
    workload.name: workload
    for workload in (
        Workload(name="prefill", input_tokens=512, output_tokens=1, counts="input"),
        Workload(name="decode", input_tokens=4, output_tokens=96),
        Workload(name="deep", shared_tokens=2048, primed=True, input_tokens=1, output_tokens=64),
        Workload(name="batch", requests=16, input_tokens=32, output_tokens=64),
        Workload(name="rollouts", requests=8, shared_tokens=384, input_tokens=0, output_tokens=48),
        Workload(
            name="teacher", requests=8, shared_tokens=384, input_tokens=64, output_tokens=1, counts="scored"
        ),
    )
}


@dataclass(frozen=True)
class Traffic:
    """One round's draw of a workload, which every server gets."""

    shared: list[int]
    prompts: list[list[int]]
    arrivals: list[float]  # seconds after the start


def draw_traffic(workload: Workload, rng: random.Random, max_token_id: int) -> Traffic:
    """Random ids, so that only a prefix shared on purpose gains from a cache."""
    ids = range(min(FIRST_ORDINARY_ID, max_token_id // 2), max_token_id + 1)
    shared = rng.choices(ids, k=workload.shared_tokens)
    prompts = [shared + rng.choices(ids, k=workload.input_tokens) for _ in range(workload.requests)]
    gaps = [rng.expovariate(workload.rate) if workload.rate else 0.0 for _ in prompts[1:]]
    return Traffic(shared, prompts, list(accumulate(gaps, initial=0.0)))
