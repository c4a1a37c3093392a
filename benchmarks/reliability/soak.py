"""Mixed traffic to six models under a memory cap, with aborts and updates; then a sample of it again, alone.

python -m benchmarks.reliability.soak [--minutes 20] [--requests 4000]
"""

import argparse
import itertools
import random
import re
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.reliability import soak_models, traffic
from benchmarks.reliability.probes import Report, blocks_left_in_use, megabytes, metric
from benchmarks.reliability.soak_models import ADAPTER, ADAPTERS, GENERATING, UNLOADED, VISION, WEIGHTS
from benchmarks.serving import serving

CLIENTS = 16
# The run is paced by its count of requests, so that a busy machine sees the same mix as an idle one.
REQUESTS_PER_TURN = 50  # after which the weights or the adapter change, and another model is in demand
ALLOWED_GROWTH = 1.03
PROBING_CAP = 4_000_000_000
PATIENT = ("--read-timeout", "600", "--update-timeout", "600")


class Exchange(NamedTuple):
    request: traffic.Request
    answer: traffic.Answer


class Soak:
    def __init__(self, client: httpx.Client, pid: int, seconds: float, requests: int, sample: int) -> None:
        self.answered: Counter[tuple[str, str]] = Counter()  # by model and kind
        self.disturbances: Counter[str] = Counter()
        self.failures: list[str] = []
        self.memory: list[float] = []  # after each request
        self.image_cache: list[float] = []  # its bytes before each update, which may empty it
        self._samples: dict[tuple[str, str], list[Exchange]] = defaultdict(list)
        self._client, self._pid = client, pid
        self._deadline, self._least_requests = time.monotonic() + seconds, requests
        self._sample_size = -(-sample // len(cases()))
        self._sent = 0
        self._lock, self._updating = threading.Lock(), threading.Lock()

    @property
    def sample(self) -> list[Exchange]:
        return [exchange for own in self._samples.values() for exchange in own]

    def send_requests(self, seed: int) -> None:
        rng = random.Random(seed)
        while time.monotonic() < self._deadline or self._sent < self._least_requests:
            with self._lock:
                self._sent += 1
                turn, place = divmod(self._sent, REQUESTS_PER_TURN)
            in_demand = UNLOADED[turn % len(UNLOADED)]
            [model] = rng.choices([VISION, in_demand, rng.choice(UNLOADED)], [35, 60, 5])
            request = traffic.request(model, rng)
            try:
                if place == 0:
                    self._update(turn, rng)
                if rng.random() < 0.15:
                    traffic.abandon(self._client, request, rng)
                    with self._lock:
                        self.disturbances["aborts"] += 1
                else:
                    self._keep(model, Exchange(request, traffic.answer(self._client, request)), rng)
            except httpx.HTTPError as error:
                self.failures.append(f"{request.kind} on {model}: {error!r:.300}")
            self.memory.append(megabytes(self._pid))

    def _update(self, turn: int, rng: random.Random) -> None:
        with self._updating:
            self.image_cache.append(metric(self._client, "encoder_cache_bytes"))
            if turn % 2:
                load_adapter(self._client, rng.choice(ADAPTERS))
            else:
                load_weights(self._client, rng.choice(WEIGHTS))
        with self._lock:
            self.disturbances["adapter reloads" if turn % 2 else "weight updates"] += 1

    def _keep(self, model: str, exchange: Exchange, rng: random.Random) -> None:
        """Each model and kind has a sample, in which all its replies are equally likely to end up."""
        case = model, exchange.request.kind
        with self._lock:
            self.answered[case] += 1
            if len(self._samples[case]) < self._sample_size:
                self._samples[case].append(exchange)
            elif (place := rng.randrange(self.answered[case])) < self._sample_size:
                self._samples[case][place] = exchange


def cases() -> list[tuple[str, str]]:
    return [(model, kind) for model in (VISION, *UNLOADED) for kind in traffic.kinds_for(model)]


def load_weights(client: httpx.Client, name: str) -> None:
    client.post("/update_weights_from_disk", json={"model": VISION, "model_path": name}).raise_for_status()


def load_adapter(client: httpx.Client, name: str) -> None:
    body = {"model": VISION, "lora_name": ADAPTER, "lora_path": name, "load_inplace": True}
    client.post("/v1/load_lora_adapter", json=body).raise_for_status()


def start(models_file: Path, *flags: str) -> AbstractContextManager[tuple[httpx.Client, int]]:
    root = models_file.parent
    folders = ("--update-root", str(root), "--weight-cache-dir", str(root / "packed"))
    flags = (*folders, *PATIENT, "--threads", "1", "--response-store-size", "1MiB", *flags)
    return serving(f"--models-file={models_file}", *flags, log=models_file.with_suffix(".log"))


def tight_cap(models_file: Path) -> int:
    """In bytes. It holds the vision model and any two others, but not all."""
    with start(models_file, f"--max-memory={PROBING_CAP}") as (client, _):
        outside_budget = PROBING_CAP - metric(client, "memory_budget_bytes")
        sizes = sorted(metric(client, "model_memory_bytes", model_name=model) for model in UNLOADED)
        return int(outside_budget + metric(client, "model_memory_bytes", model_name=VISION) + sum(sizes[-2:]))


def check_coverage(client: httpx.Client, soak: Soak, report: Report) -> None:
    """A feature that the run never reached has not been tested."""

    def by_model(what: str, name: str, models: tuple[str, ...], least: int = 1, **labels: str) -> None:
        counts = {model: metric(client, name, model_name=model, **labels) for model in models}
        listed = ", ".join(f"{count:,.0f} {model}" for model, count in counts.items())
        report.check(min(counts.values()) >= least, f"{what}: {listed}")

    kinds = Counter(kind for _, kind in soak.answered.elements())
    missing = [case for case in cases() if not soak.answered[case]]
    report.check(not missing, f"answered: {_listed(kinds)}; never: {missing or 'none'}")
    report.check(len(soak.disturbances) == 3, _listed(soak.disturbances))
    by_model("loads", "model_loads_total", UNLOADED, least=2)
    by_model("prompt tokens from the cache", "prefix_cache_hits_total", GENERATING)
    by_model("bytes of prompts read from disk", "prompt_cache_bytes_total", GENERATING, direction="read")
    by_model("draft tokens", "spec_decode_num_draft_tokens_total", GENERATING)
    by_model("accepted draft tokens", "spec_decode_num_accepted_tokens_total", GENERATING)
    by_model("preemptions", "num_preemptions_total", GENERATING, least=0)
    report.check(metric(client, "num_preemptions_total"), "some sequences were preempted")
    by_model("images encoded", "images_total", (VISION,), source="encoder")
    by_model("images from the cache", "images_total", (VISION,), source="cache")


def check_memory(client: httpx.Client, soak: Soak, report: Report) -> None:
    memory, quarter = soak.memory, len(soak.memory) // 4
    medians = [statistics.median(memory[at * quarter : (at + 1) * quarter]) for at in range(4)]
    listed = ", ".join(f"{median:.0f}" for median in medians)
    report.check(medians[3] <= ALLOWED_GROWTH * medians[1], f"resident memory by quarter: {listed} MB")
    held, limit = max(soak.image_cache), soak_models.IMAGE_CACHE_BYTES
    report.check(0 < held <= limit, f"the image cache held up to {held:,.0f} bytes, of {limit:,}")
    report.check(not (used := blocks_left_in_use(client)), f"{used:.0f} blocks are still in use")


def check_log(log: Path, report: Report) -> None:
    """It also shows the faults of abandoned requests, and of threads that no request waits for."""
    text = log.read_text(errors="replace")
    faults = list(re.finditer(r"^\S+ (ERROR |INFO \S+ [A-Z]+ \S+ 5\d\d )|^Traceback", text, re.MULTILINE))
    first = f":\n{text[faults[0].start() :][:4000]}" if faults else ""
    report.check(not faults, f"{len(faults)} errors in the log of the {log.stem} server{first}")


def differing_alone(client: httpx.Client, sample: list[Exchange]) -> list[Exchange]:
    """A reply that does not name its weights must equal the reply of some that were served."""
    updated = (VISION, ADAPTER)
    fixed = sorted((x for x in sample if x.request.body["model"] not in updated), key=_model_of)
    differing = [x for x in fixed if traffic.answer(client, x.request) != x.answer]
    left = [x for x in sample if x.request.body["model"] in updated]
    for weights, adapter in itertools.product(WEIGHTS, ADAPTERS):
        load_weights(client, weights)
        load_adapter(client, adapter)
        probes = (traffic.Request("", traffic.COMPLETIONS, {"prompt": [1], "model": x}) for x in updated)
        versions = {None, *(traffic.answer(client, probe).version for probe in probes)}
        left = [
            x
            for x in left
            if x.answer.version not in versions or traffic.answer(client, x.request) != x.answer
        ]
    return differing + left


def _model_of(exchange: Exchange) -> str:
    return str(exchange.request.body["model"])


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())


def run(root: Path, given: argparse.Namespace, report: Report) -> None:
    crowded, plain = soak_models.crowded_file(root), soak_models.plain_file(root)
    cap = tight_cap(crowded)
    with start(crowded, f"--max-memory={cap}") as (client, pid), ThreadPoolExecutor(CLIENTS) as threads:
        load_adapter(client, ADAPTERS[0])
        soak = Soak(client, pid, 60 * given.minutes, given.requests, given.sample)
        list(threads.map(soak.send_requests, range(CLIENTS)))
        report.check(not soak.failures, f"{len(soak.failures)} requests failed {soak.failures[:5] or ''}")
        check_coverage(client, soak, report)
        check_memory(client, soak, report)
        peak = megabytes(pid, "VmHWM")
        report.check(peak <= cap / 1e6, f"resident memory peaked at {peak:.0f} MB, of {cap / 1e6:.0f} MB")
    check_log(crowded.with_suffix(".log"), report)
    with start(plain) as (client, _):
        differing = differing_alone(client, soak.sample)
    total = len(soak.sample)
    report.check(not differing, f"{total - len(differing)} of {total} replies equal their solo runs")
    for exchange in differing[:5]:
        print(f"     {exchange.request.kind} on {_model_of(exchange)}: {exchange!r:.1500}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--requests", type=int, default=4000, help="on a busy machine, go on until so many")
    parser.add_argument("--sample", type=int, default=600, help="replies to compare with their solo runs")
    parser.add_argument("--folder", type=Path, help="keep the models and the servers' logs here")
    given, report = parser.parse_args(), Report()
    with tempfile.TemporaryDirectory() as temporary:
        root = (given.folder or Path(temporary)).resolve()
        if not (root / soak_models.RERANKER).exists():
            soak_models.save_models(root)
        run(root, given, report)
    raise SystemExit(report.failed)


if __name__ == "__main__":
    main()
