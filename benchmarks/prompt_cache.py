"""What `--prompt-cache-dir` saves after SIGKILL and a restart, and what writing to it costs.

python benchmarks/prompt_cache.py restart|writing [MODEL] [--tokens N] [--rounds N]
"""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx
from serving import serving

from truestep import Engine

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
REPLY_TOKENS, TURN_TOKENS = 32, 50
SECONDS_BEFORE_KILL = 1.0
STREAMS, STREAM_PROMPT, STREAM_REPLY = 8, 200, 32


def random_ids(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(100, 20_000), k=count)


def complete(client: httpx.Client, prompt: list[int], max_tokens: int) -> tuple[float, int, Any]:
    """The seconds that it took, the cached tokens, and the choice with its scores."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "seed": 0, "logprobs": 5, "ignore_eos": True}
    started = time.perf_counter()
    reply = client.post("/v1/completions", json=body | {"return_token_ids": True}).raise_for_status().json()
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return time.perf_counter() - started, cached, reply["choices"][0]


def drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.glob("*.truestep"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(model: str, tokens: int, folder: Path) -> None:
    """Each timed request is the first that its server gets."""
    prompt, flags = random_ids(tokens, 0), ("--prompt-cache-dir", str(folder))
    with serving(model, *flags) as (client, pid):
        cold, _, first_token = complete(client, prompt, 1)
        _, _, reply = complete(client, prompt, REPLY_TOKENS)
        time.sleep(SECONDS_BEFORE_KILL)
        os.kill(pid, signal.SIGKILL)
    size = sum(path.stat().st_size for path in folder.glob("*.truestep"))
    print(f"cold: {cold:.2f} s to the first token of {tokens:,}; {size / 1e6:.0f} MB on disk")

    def report(case: str, seconds: float, cached: int) -> None:
        print(f"{case}: {seconds:.3f} s, {cold / seconds:.1f}x sooner, {cached:,} tokens cached")

    for case in ("after SIGKILL", "the same, with the files out of the page cache"):
        if "page cache" in case:
            drop_from_page_cache(folder)
        with serving(model, *flags) as (client, _):
            seconds, cached, choice = complete(client, prompt, 1)
            if choice != first_token or complete(client, prompt, REPLY_TOKENS)[2] != reply:
                raise SystemExit("the bits differ")
            report(f"{case}, with equal bits", seconds, cached)
    with serving(model, *flags) as (client, _):
        seconds, cached, _ = complete(client, prompt + reply["token_ids"] + random_ids(TURN_TOKENS, 1), 1)
        report(f"the next turn, with {TURN_TOKENS} new tokens", seconds, cached)


def writing(model: str, rounds: int, folder: Path) -> None:
    """One engine with and without the folder, in turn. Every prompt is new, so all must be written."""
    with Engine(model, prompt_cache_dir=folder) as engine:
        served, seeds = engine._served, iter(range(10**6))
        assert served.prompt_cache

        def run(storage: Any) -> float:
            served.core.scheduler.storage = storage
            prompts = [random_ids(STREAM_PROMPT, next(seeds)) for _ in range(STREAMS)]
            started = time.perf_counter()
            engine.generate(prompts, max_tokens=STREAM_REPLY, ignore_eos=True)
            return time.perf_counter() - started

        def written() -> float:
            name = "truestep:prompt_cache_bytes_total"
            return served.registry.get_sample_value(name, {"direction": "written"}) or 0

        run(None)
        ratios, in_time = [], 0.0
        for _ in range(rounds):
            without, before = run(None), written()
            ratios.append(without / run(served.prompt_cache))
            in_time += written() - before
            served.prompt_cache.flush()
        print(f"throughput while writing: {statistics.median(ratios):.1%} of that without the folder")
        print(f"rounds: {min(ratios):.1%} to {max(ratios):.1%}")
        print(f"{in_time / written():.0%} of {written() / 1e6:.0f} MB was written before its round ended")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["restart", "writing"])
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:  # the temporary folder may be in memory
        if arguments.what == "restart":
            restart(arguments.model, arguments.tokens, Path(folder))
        else:
            writing(arguments.model, arguments.rounds, Path(folder))


if __name__ == "__main__":
    main()
