"""Mixed traffic on a small cache, with aborts and updates; then a sample of it again, one request at a time.

python -m benchmarks.reliability.soak [--minutes 20]
"""

import argparse
import itertools
import random
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.reliability import traffic
from benchmarks.reliability.probes import Report, blocks_left_in_use, megabytes, metric
from benchmarks.serving import serving
from tests.support.vision import save_tiny_vlm, save_vlm_lora

CLIENTS = 16
SAMPLE = 600
UPDATE_SECONDS = 5
ALLOWED_GROWTH = 1.03
WEIGHTS, ADAPTERS = ("weights-0", "weights-1"), ("adapter-0", "adapter-1")
CROWDED = ("--kv-cache-tokens", "1024", "--encoder-cache-size", "256KiB", "--speculate", "ngram")
PLAIN = ("--kv-cache-tokens", "8192", "--no-enable-prefix-caching", "--speculate", "off")


class Exchange(NamedTuple):
    path: str
    body: traffic.Body
    version: str
    answer: Any


class Soak:
    def __init__(self, client: httpx.Client, seconds: float) -> None:
        self.counts: Counter[str] = Counter()
        self.failures: list[str] = []
        self.sample: list[Exchange] = []
        self._client = client
        self._deadline = time.monotonic() + seconds
        self._answered = 0
        self._lock = threading.Lock()

    @property
    def running(self) -> bool:
        return time.monotonic() < self._deadline

    def send_requests(self, seed: int) -> None:
        rng = random.Random(seed)
        while self.running:
            kind, path, body = traffic.request(rng)
            try:
                if rng.random() < 0.15:
                    kind = "aborts"
                    traffic.abandon(self._client, path, body, rng)
                else:
                    self._keep(Exchange(path, body, *traffic.answer(self._client, path, body)), rng)
            except httpx.HTTPError as error:
                self.failures.append(f"{kind}: {error!r}")
            with self._lock:
                self.counts[kind] += 1

    def send_updates(self) -> None:
        rng = random.Random(0)
        while self.running:
            time.sleep(UPDATE_SECONDS)
            if rng.random() < 0.5:
                load_weights(self._client, rng.choice(WEIGHTS))
                self.counts["weight updates"] += 1
            else:
                load_adapter(self._client, rng.choice(ADAPTERS))
                self.counts["adapter reloads"] += 1

    def _keep(self, exchange: Exchange, rng: random.Random) -> None:
        """Every reply of the run is equally likely to end up in the sample."""
        with self._lock:
            self._answered += 1
            if len(self.sample) < SAMPLE:
                self.sample.append(exchange)
            elif (place := rng.randrange(self._answered)) < SAMPLE:
                self.sample[place] = exchange


def load_weights(client: httpx.Client, name: str) -> None:
    client.post("/update_weights_from_disk", json={"model_path": name}).raise_for_status()


def load_adapter(client: httpx.Client, name: str) -> None:
    body = {"lora_name": traffic.ADAPTER, "lora_path": name, "load_inplace": True}
    client.post("/v1/load_lora_adapter", json=body).raise_for_status()


def count_equal_alone(client: httpx.Client, sample: list[Exchange]) -> int:
    equal = set()
    for weights, adapter in itertools.product(WEIGHTS, ADAPTERS):
        load_weights(client, weights)
        load_adapter(client, adapter)
        probes = ({"prompt": [1], "model": model} for model in (None, traffic.ADAPTER))
        versions = {traffic.answer(client, traffic.COMPLETIONS, body)[0] for body in probes}
        for index, (path, body, version, answer) in enumerate(sample):
            if version in versions and index not in equal and traffic.answer(client, path, body)[1] == answer:
                equal.add(index)
    return len(equal)


def run(root: Path, seconds: float, report: Report) -> None:
    shared = (str(root / WEIGHTS[0]), "--update-root", str(root), "--max-model-len", "512", "--threads", "1")
    with serving(*shared, *CROWDED) as (client, pid), ThreadPoolExecutor(CLIENTS + 1) as threads:
        load_adapter(client, ADAPTERS[0])
        soak, memory = Soak(client, seconds), []
        work = [
            threads.submit(soak.send_updates),
            *(threads.submit(soak.send_requests, s) for s in range(CLIENTS)),
        ]
        while soak.running:
            memory.append(megabytes(pid))
            time.sleep(1)
        for future in work:
            future.result()
        print(", ".join(f"{count:,} {kind}" for kind, count in soak.counts.most_common()))
        print(f"{metric(client, 'num_preemptions_total'):,.0f} preemptions")
        report.check(not soak.failures, f"{len(soak.failures)} requests failed {soak.failures[:3] or ''}")
        report.check(not (used := blocks_left_in_use(client)), f"{used:.0f} blocks are still in use")
    quarter = len(memory) // 4
    early, late = statistics.median(memory[quarter : 2 * quarter]), statistics.median(memory[-quarter:])
    finding = f"resident memory: {early:.0f} MB in the second quarter, {late:.0f} MB in the last"
    report.check(late <= ALLOWED_GROWTH * early, finding)
    with serving(*shared, *PLAIN) as (client, _):
        equal = count_equal_alone(client, soak.sample)
    report.check(equal == len(soak.sample), f"{equal} of {len(soak.sample)} replies equal their solo runs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes, report = parser.parse_args().minutes, Report()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for seed, (weights, adapter) in enumerate(zip(WEIGHTS, ADAPTERS, strict=True)):
            save_vlm_lora(save_tiny_vlm(root / weights, "qwen3_vl", seed), root / adapter, seed)
        run(root, 60 * minutes, report)
    raise SystemExit(report.failed)


if __name__ == "__main__":
    main()
