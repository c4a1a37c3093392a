"""Replacing the weights from memory against from disk, in turn, in an `Engine` and over HTTP.

python benchmarks/updates.py [MODEL]

"Load" reads a folder that is already in the page cache. "Save and load" is what a trainer pays to go by disk.
A last round counts the one-token requests that are answered during each update.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import transformers
from serving import serving

import truestep

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROUNDS = 5


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def answered_during(update: Callable[[], object], ask: Callable[[], object]) -> tuple[int, float]:
    """How many requests were answered, one after another, and the seconds that the slowest took."""
    with ThreadPoolExecutor(1) as pool:
        updating, waits = pool.submit(update), []
        while not updating.done():
            waits.append(timed(ask))
        updating.result()
    return len(waits) - 1, max(waits)  # the last one ended after the update


def compare(name: str, target: Any, ask: Callable[[], object], model: Any, folder: str) -> None:
    save, load = partial(model.save_pretrained, folder), partial(target.update_weights, folder)
    send = partial(target.update_weights, model.state_dict())
    rounds = [(timed(save), timed(load), timed(send)) for _ in range(1 + ROUNDS)][1:]
    saving, loading, sending = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name}: save {saving:.2f} s, load {loading:.2f} s, from memory {sending:.2f} s")
    for baseline, ratios in {
        "load": [loaded / sent for _, loaded, sent in rounds],
        "save and load": [(saved + loaded) / sent for saved, loaded, sent in rounds],
    }.items():
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  {statistics.median(ratios):.2f}× the speed of {baseline} ({spread})")
    for source, update in (("disk", load), ("memory", send)):
        count, slowest = answered_during(update, ask)
        print(f"  {count} requests answered during an update from {source}; the slowest took {slowest:.2f} s")


def main(name: str = MODEL) -> None:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # as a trainer's are: not mapped from the file
    with tempfile.TemporaryDirectory() as folder:
        with truestep.Engine(name, enable_updates=True, kv_cache_tokens=4096) as engine:
            compare("Engine", engine, partial(engine.generate, [5], max_tokens=1), model, folder)
        flags = ("--weight-transfer", "stream", "--update-root", folder, "--kv-cache-tokens", "4096")
        with serving(name, *flags) as (server, _), truestep.Client(str(server.base_url)) as client:
            compare("HTTP", client, partial(client.complete, [5], max_tokens=1), model, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
