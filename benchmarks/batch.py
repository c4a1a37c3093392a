"""The throughput or the memory of `truestep batch`: python benchmarks/batch.py speed|memory"""

import argparse
import asyncio
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from aiohttp import web
from serving import serving

import truestep  # its engine loads on first use: a child process starts with our peak memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 16
SAMPLING = {"max_tokens": 16, "ignore_eos": True, "temperature": 0}
CACHE_TOKENS = 16384  # three engines are open at once


def write_batch(folder: Path, prompts: Iterable[Any]) -> list[str]:
    """The command that runs a new file of these prompts."""
    source, output = folder / "in.jsonl", folder / "out.jsonl"
    with source.open("w") as file:
        for index, prompt in enumerate(prompts):
            line = {"custom_id": f"{index}", "url": "/v1/completions", "body": {"prompt": prompt, **SAMPLING}}
            print(json.dumps(line), file=file)
    output.unlink(missing_ok=True)
    return [sys.executable, "-m", "truestep", "batch", str(source), "-o", str(output)]


def reported_rate(command: list[str]) -> float:
    """From the first request to the last row: starting Python and loading the model are left out."""
    report = subprocess.run(command, capture_output=True, text=True).stderr
    found = re.search(r"\(100%\), 0 failed, .* ([\d,]+) tokens/s, took", report)
    assert found, report
    return float(found[1].replace(",", ""))


def speed(folder: Path, model: str, lines: int, rounds: int) -> None:
    def prompts() -> list[list[int]]:
        return [random.choices(range(100, 30_000), k=PROMPT_TOKENS) for _ in range(lines)]

    settings = ("--kv-cache-tokens", str(CACHE_TOKENS), "--speculate", "off")
    rates = defaultdict(list)
    with (
        truestep.Engine(model, kv_cache_tokens=CACHE_TOKENS, speculate="off") as engine,
        serving(model, *settings) as (client, _),
    ):
        engine.generate(prompts()[:8], **SAMPLING)
        client.post("/v1/completions", json={"prompt": prompts()[:8], **SAMPLING}).raise_for_status()
        for _ in range(rounds):
            start = time.perf_counter()
            engine.generate(prompts(), **SAMPLING)
            tokens = lines * (PROMPT_TOKENS + SAMPLING["max_tokens"])
            rates["Engine.generate"].append(tokens / (time.perf_counter() - start))
            for flags in (("--url", str(client.base_url)), ("--model", model, *settings)):
                rates[f"batch {flags[0]}"].append(reported_rate([*write_batch(folder, prompts()), *flags]))
    for name, own in rates.items():
        share = statistics.median(a / b for a, b in zip(own, rates["Engine.generate"], strict=True))
        print(f"{name:16} {statistics.median(own):6,.0f} tokens/s  {share:.1%}")


async def memory(folder: Path, lines: int) -> None:
    """Against a stand-in that answers at once, so that the lines take minutes and not a day."""

    async def answer(request: web.Request) -> web.Response:
        await request.read()
        return web.json_response({"data": [{"id": "m"}], "choices": [{"text": "word " * 16}]})

    runner = web.ServerRunner(web.Server(answer, access_log=None))  # type: ignore[arg-type]
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    for count in (lines // 25, lines):
        command = write_batch(folder, (f"{random.random()} {'word ' * 40}" for _ in range(count)))
        for run in ("first run", "resuming"):
            start = time.perf_counter()
            process = subprocess.Popen([*command, "--url", url], stderr=subprocess.DEVNULL)
            _, process.returncode, usage = await asyncio.to_thread(os.wait4, process.pid, 0)
            assert process.returncode == 0
            seconds = time.perf_counter() - start
            print(f"{count:9,} lines, {run:9}: peak {usage.ru_maxrss * 1024 / 1e6:.0f} MB, {seconds:.0f} s")
    await runner.cleanup()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--lines", type=int, help="Default: 192 for speed, 500,000 for memory.")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what == "speed":
            speed(Path(folder), arguments.model, arguments.lines or 192, arguments.rounds)
        else:
            asyncio.run(memory(Path(folder), arguments.lines or 500_000))


if __name__ == "__main__":
    main()
