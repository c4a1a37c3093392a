"""What floods, stalled readers, large requests and SIGTERM do to a server's other users.

python -m benchmarks.reliability.overload [--only NAME ...]
"""

import argparse
import asyncio
import json
import os
import random
import resource
import signal
import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import aiohttp
import httpx

from benchmarks.reliability.probes import Report, blocks_left_in_use, megabytes, metric
from benchmarks.serving import serving

MODEL, EMBEDDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
COMPLETIONS = "/v1/completions"
QUEUE_LIMIT = 1024  # the default of --max-waiting-calls
PATIENCE = 2.0  # seconds: the longest that a bystander may wait


def flood(report: Report) -> None:
    """Ten times the queue limit, each on its own connection."""
    with serving(MODEL, "--no-access-log") as (client, pid), ThreadPoolExecutor(1) as thread:
        done = thread.submit(asyncio.run, _send_at_once(str(client.base_url), 10 * QUEUE_LIMIT))
        waits = list(_latencies(done, lambda: client.get("/health").raise_for_status()))
        replies = done.result()
        statuses = Counter(status for status, _ in replies)
        report.check(
            statuses.keys() == {200, 429} and statuses[200] >= QUEUE_LIMIT, f"statuses: {dict(statuses)}"
        )
        refused = [seconds for status, seconds in replies if status == 429]
        served = max(seconds for status, seconds in replies if status == 200)
        finding = f"the last 429 came after {max(refused):.1f} s, the last answer after {served:.0f} s"
        report.check(max(refused) < served / 2, finding)
        report.check(statistics.median(waits) < PATIENCE, f"/health answered in {_spread(waits)}")
        report.check(not blocks_left_in_use(client), f"peak memory {megabytes(pid, 'VmHWM'):.0f} MB")


async def _send_at_once(url: str, count: int) -> list[tuple[int, float]]:
    async def send(index: int) -> tuple[int, float]:
        body = {"prompt": [100 + index], "max_tokens": 32, "ignore_eos": True}
        async with session.post(COMPLETIONS, json=body) as reply:
            await reply.read()
            return reply.status, time.perf_counter() - started

    connections, patient = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, connector=connections, timeout=patient) as session:
        started = time.perf_counter()
        return await asyncio.gather(*map(send, range(count)))


def stalled_reader(report: Report) -> None:
    """It asks for 16 million scores as a stream, and reads none."""
    body = {"prompt": "A", "n": 64, "max_tokens": 1000, "logprobs": 250, "ignore_eos": True, "stream": True}
    with (
        serving(MODEL) as (client, pid),
        socket.create_connection((client.base_url.host, client.base_url.port)) as idle,
    ):
        before, content = megabytes(pid), json.dumps(body).encode()
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        idle.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
        counts = [0.0]
        while not counts[-1] or counts[-1] != counts[-2]:
            time.sleep(3)
            counts.append(metric(client, "generation_tokens_total"))
        grown = megabytes(pid) - before
        finding = f"work paused after {counts[-1]:,.0f} of 64,000 tokens, with {grown:.0f} MB more in use"
        report.check(counts[-1] < 6400 and not blocks_left_in_use(client), finding)


def long_prompt(report: Report) -> None:
    """8,000 tokens, beside a stream and short requests."""
    with serving(MODEL) as (client, _), ThreadPoolExecutor(2) as threads, ExitStack() as stack:
        body = {"prompt": "A", "max_tokens": 8000, "ignore_eos": True, "stream": True}
        events = filter(None, stack.enter_context(client.stream("POST", COMPLETIONS, json=body)).iter_lines())
        next(events)
        large = threads.submit(_post, client, COMPLETIONS, prompt=list(range(1000, 9000)), max_tokens=1)
        gaps = threads.submit(list, _latencies(large, lambda: next(events), pause=0))
        waits = list(_latencies(large, lambda: _post(client, COMPLETIONS, prompt=_words(8), max_tokens=1)))
        report.check(max(gaps.result()) < PATIENCE, f"the stream's tokens came in {_spread(gaps.result())}")
        report.check(max(waits) < 2 * PATIENCE, f"short requests were answered in {_spread(waits)}")


def many_embeddings(report: Report) -> None:
    """2,000 texts in one call, beside calls of one."""
    with serving(EMBEDDER) as (client, _), ThreadPoolExecutor(1) as thread:
        started = time.perf_counter()
        large = thread.submit(_post, client, "/v1/embeddings", input=[_words(50) for _ in range(2000)])
        waits = list(_latencies(large, lambda: _post(client, "/v1/embeddings", input=_words(8))))
        finding = (
            f"over its {time.perf_counter() - started:.0f} s, single texts were answered in {_spread(waits)}"
        )
        report.check(len(large.result()["data"]) == 2000 and max(waits) < PATIENCE, finding)


def drain(report: Report) -> None:
    """SIGTERM under 16 running requests."""
    with serving(MODEL) as (client, pid), ThreadPoolExecutor(16) as threads:
        body = {"max_tokens": 128, "ignore_eos": True}
        running = [threads.submit(_post, client, COMPLETIONS, prompt=_words(8), **body) for _ in range(16)]
        while metric(client, "num_requests_running") < 16:
            time.sleep(0.01)
        os.kill(pid, signal.SIGTERM)
        whole = sum(future.result()["usage"]["completion_tokens"] == 128 for future in running)
        status = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        assert status
        report.check(
            whole == 16 and not status.si_status, f"{whole} of 16 finished; exit status {status.si_status}"
        )


def _post(client: httpx.Client, path: str, **body: Any) -> Any:
    return client.post(path, json=body).raise_for_status().json()


def _words(count: int) -> str:
    return " ".join(
        random.choices(["the", "river", "runs", "past", "an", "old", "mill", "at", "dawn"], k=count)
    )


def _latencies(until: Future[Any], action: Callable[[], object], pause: float = 0.2) -> Iterator[float]:
    while not until.done():
        started = time.perf_counter()
        action()
        yield time.perf_counter() - started
        time.sleep(pause)
    until.result()


def _spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.3f} s at the median, {max(seconds):.2f} s at worst"


CASES = {case.__name__: case for case in (flood, stalled_reader, long_prompt, many_embeddings, drain)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    names, report = parser.parse_args().only, Report()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for name in names:
        print(f"{name}: {CASES[name].__doc__}")
        CASES[name](report)
    raise SystemExit(report.failed)


if __name__ == "__main__":
    main()
