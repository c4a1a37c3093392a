"""Reads a server's state from outside, and reports checks."""

import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families


def megabytes(pid: int, field: str = "VmRSS") -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def metric(client: httpx.Client, name: str, **labels: str) -> float:
    return sum(
        sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
        if sample.name == f"truestep:{name}" and labels.items() <= sample.labels.items()
    )


def blocks_left_in_use(client: httpx.Client) -> float:
    """Once the server has had time to notice that its clients have gone."""
    deadline = time.monotonic() + 30
    while (used := metric(client, "kv_cache_blocks", state="used")) and time.monotonic() < deadline:
        time.sleep(0.1)
    return used


class Report:
    def __init__(self) -> None:
        self.failed = False

    def check(self, holds: object, finding: str) -> None:
        self.failed |= not holds
        print("ok  " if holds else "FAIL", finding, flush=True)
