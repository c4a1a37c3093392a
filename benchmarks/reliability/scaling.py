"""Whether ten times the input costs at most ten times as much, and whether refusals are cheap.

python -m benchmarks.reliability.scaling [--only NAME ...]

It counts the server's CPU time and memory, so other load matters little. The models are tiny and attend
within a window, which leaves everything but the model to be measured. Making them needs the dev extra.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.reliability.probes import Report, megabytes
from benchmarks.reliability.scaling_cases import EXCESS, GROWTH, IMAGE_GROWTH, PARSING, Call
from benchmarks.serving import serving
from tests.support.embedders import edit_json
from tests.support.models import save_tiny_llama
from tests.support.tools import real_template
from tests.support.vision import save_tiny_vlm

CONTEXT = 32_768
MOST_GROWTH = 20  # for ten times the input; a quadratic cost gives 100
NOISE_SECONDS, NOISE_MEGABYTES = 0.1, 100
REFUSAL_SECONDS, REFUSAL_MEGABYTES, STALL_SECONDS = 5.0, 600, 1.0  # for a body of 30 MB


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # at the peak, above what was in use before
    stall: float  # the most CPU time that passed while /health waited
    statuses: set[int]


class Meter:
    def __init__(self, client: httpx.Client, pid: int) -> None:
        self.client, self.pid = client, pid

    def cost(self, calls: list[Call], watch: bool = False) -> Cost:
        bodies = [(path, json.dumps(body, separators=(",", ":"))) for path, body in calls]
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")  # resets the peak
        memory, started, stall = megabytes(self.pid), self._cpu_seconds(), 0.0
        with ThreadPoolExecutor(100) as threads:
            replies = [threads.submit(self._post, *body) for body in bodies]
            while watch and not replies[-1].done():
                asked = self._cpu_seconds()
                self.client.get("/health")
                stall = max(stall, self._cpu_seconds() - asked)
                time.sleep(0.03)
        statuses = {reply.result() for reply in replies}
        return Cost(self._cpu_seconds() - started, megabytes(self.pid, "VmHWM") - memory, stall, statuses)

    def _post(self, path: str, body: str) -> int:
        return self.client.post(path, content=body, headers={"Content-Type": "application/json"}).status_code

    def _cpu_seconds(self) -> float:
        return time.clock_gettime(~self.pid << 3 | 2)  # what clock_getcpuclockid gives


def growth(report: Report, meter: Meter, name: str, size: int, make: Callable[[int], list[Call]]) -> None:
    meter.cost(make(1))  # the first of a kind may load a library
    small, large = meter.cost(make(size)), meter.cost(make(10 * size))
    report.check(
        small.statuses == large.statuses == {200}
        and large.seconds < MOST_GROWTH * small.seconds + NOISE_SECONDS
        and large.megabytes < MOST_GROWTH * max(small.megabytes, 0) + NOISE_MEGABYTES,
        f"{name}, {size:,} → {10 * size:,}: {small.seconds:.3f} → {large.seconds:.3f} s, "
        f"{small.megabytes:.0f} → {large.megabytes:.0f} MB, status {_listed(large.statuses)}",
    )


def refusal(report: Report, meter: Meter, name: str, call: Call) -> None:
    cost = meter.cost([call], watch=True)
    report.check(
        cost.statuses <= {400, 413}
        and cost.seconds < REFUSAL_SECONDS
        and cost.megabytes < REFUSAL_MEGABYTES
        and cost.stall < STALL_SECONDS,
        f"{name}: {_listed(cost.statuses)} for {cost.seconds:.2f} s and {cost.megabytes:.0f} MB; "
        f"others waited at most {cost.stall:.2f} s",
    )


def parsing(report: Report, name: str, size: int, parse: Callable[[int], object]) -> None:
    def seconds(count: int) -> float:
        started = time.process_time()
        parse(count)
        return time.process_time() - started

    small, large = seconds(size), seconds(10 * size)
    finding = f"{name}, {size:,} → {10 * size:,}: {small:.3f} → {large:.3f} s"
    report.check(large < MOST_GROWTH * small + NOISE_SECONDS, finding)


def _listed(statuses: set[int]) -> str:
    return ", ".join(map(str, sorted(statuses)))


def _text_model(folder: Path) -> str:
    sizes: dict[str, Any] = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 16}
    save_tiny_llama(folder, max_position_embeddings=CONTEXT, **sizes)
    edit_json(folder / "config.json", model_type="mistral", sliding_window=32)
    (folder / "chat_template.jinja").write_text(real_template("llama3_1"))
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*GROWTH, *EXCESS, *IMAGE_GROWTH, *PARSING]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME")
    wanted, report = parser.parse_args().only, Report()
    random.seed(0)

    def chosen(cases: dict[str, Any]) -> list[tuple[str, Any]]:
        return [(name, case) for name, case in cases.items() if name in wanted]

    flags = ("--threads", "1", "--kv-cache-tokens", str(2 * CONTEXT))
    with tempfile.TemporaryDirectory() as folder:
        if chosen(GROWTH | EXCESS):
            with serving(_text_model(Path(folder, "text")), *flags) as server:
                for name, case in chosen(GROWTH):
                    growth(report, Meter(*server), name, *case)
                for name, make in chosen(EXCESS):
                    refusal(report, Meter(*server), name, make())
        if chosen(IMAGE_GROWTH):
            with serving(str(save_tiny_vlm(Path(folder, "vision"), "qwen3_vl")), *flags) as server:
                for name, case in chosen(IMAGE_GROWTH):
                    growth(report, Meter(*server), name, *case)
    for name, case in chosen(PARSING):
        parsing(report, name, *case)
    raise SystemExit(report.failed)


if __name__ == "__main__":
    main()
