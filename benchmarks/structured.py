"""JSON decoding against plain decoding, in turn and in one run: python benchmarks/structured.py"""

import argparse
import asyncio
import statistics
import time
from typing import Any

from truestep import Engine

MESSAGES = [{"role": "user", "content": "List five novels as JSON, each with a title, year and summary."}]
NOVEL = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "year": {"type": "integer"}, "summary": {"type": "string"}},
    "required": ["title", "year", "summary"],
    "additionalProperties": False,
}
GRAMMARS = {
    "json_object": {"json_object": True},
    "json_schema": {"json": {"type": "array", "items": NOVEL, "minItems": 5}},
}


async def timed(engine: Engine, streams: list[dict[str, Any]]) -> tuple[list[int], float]:
    """The replies' lengths, and the seconds that they took. The prompt is cached."""
    started = time.perf_counter()
    replies = await asyncio.gather(*(engine.achat(MESSAGES, temperature=0.7, **own) for own in streams))
    return [len(reply.token_ids) for reply in replies], time.perf_counter() - started


async def compare(engine: Engine, name: str, streams: int, rounds: int, max_tokens: int) -> None:
    ratios, rates = [], []
    for turn in range(rounds):
        shared = {"structured_outputs": GRAMMARS[name], "max_tokens": max_tokens}
        seeds = range(turn * streams, (turn + 1) * streams)
        lengths, seconds = await timed(engine, [{"seed": seed, **shared} for seed in seeds])
        # Equally long replies make equally large batches.
        _, plain_seconds = await timed(engine, [{"max_tokens": n, "ignore_eos": True} for n in lengths])
        ratios.append(plain_seconds / seconds)
        rates.append(sum(lengths) / seconds)
    print(
        f"{name:12} {streams:2} streams  {statistics.median(rates):7.1f} tokens/s  "
        f"{statistics.median(ratios):.0%} of plain decoding ({min(ratios):.0%}-{max(ratios):.0%})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()
    with Engine(args.model, speculate="off", kv_cache_tokens=4096) as engine:
        for name, grammar in GRAMMARS.items():
            engine.chat(MESSAGES, structured_outputs=grammar, max_tokens=2)
            for streams in args.streams:
                asyncio.run(compare(engine, name, streams, args.rounds, args.max_tokens))


if __name__ == "__main__":
    main()
