"""Speed by where the weights lie: packed into huge pages, moved there from the cache's file, or left in it.

    python benchmarks/weight_pages.py MODEL

The three engines take turns. Ratios are to the first, which is what `--weight-cache off` gives.
"""

import argparse
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack

from truestep import Engine

MODES = {"off": "packed into huge pages", "auto": "moved to huge pages", "mapped": "left in the file"}


def rates(engine: Engine, prompt_tokens: int, tokens: int) -> tuple[float, float]:
    """Tokens a second, for a prompt and for decoding one stream."""
    start = time.perf_counter()
    engine.generate(list(range(100, 100 + prompt_tokens)), max_tokens=1)
    middle = time.perf_counter()
    engine.generate([100], max_tokens=tokens, ignore_eos=True, seed=1)
    return prompt_tokens / (middle - start), tokens / (time.perf_counter() - middle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        settings = {"device": "cpu", "kv_cache_tokens": 2048, "enable_prefix_caching": False}
        settings |= {"speculate": "off", "weight_cache_dir": folder}
        Engine(args.model, **settings).close()  # writes the file
        engines = {x: stack.enter_context(Engine(args.model, weight_cache=x, **settings)) for x in MODES}
        for thread in threading.enumerate():
            if thread.name == "huge pages":
                thread.join()
        rounds = [
            {mode: rates(engine, args.prompt_tokens, args.tokens) for mode, engine in engines.items()}
            for _ in range(args.rounds + 1)
        ][1:]
    print(f"{'--weight-cache':32}{'prompt tokens/s':>18}{'decoded tokens/s':>20}")
    for mode, meaning in MODES.items():
        line = f"{mode + ': ' + meaning:32}"
        for column in range(2):
            rate = statistics.median(each[mode][column] for each in rounds)
            ratio = statistics.median(each[mode][column] / each["off"][column] for each in rounds)
            line += f"{rate:11.1f} ({ratio:.2f}×)"
        print(line)


if __name__ == "__main__":
    main()
