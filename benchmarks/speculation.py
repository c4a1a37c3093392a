"""Speculation against none, in turn and in one run: python benchmarks/speculation.py [--only CASE ...]"""

import argparse
import random
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from truestep import Engine

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))

CODE = '''def summarise(orders, tax_rate):
    """Return the number of orders, their total and the largest one."""
    total = 0
    largest = None
    for order in orders:
        if order.cancelled:
            continue
        price = order.quantity * order.unit_price
        if order.discount:
            price -= price * order.discount
        total += price
        if largest is None or price > largest:
            largest = price
    tax = total * tax_rate
    print(f"{len(orders)} orders came to {total + tax:.2f}")
    return {"count": len(orders), "total": total + tax, "largest": largest}'''
NOTICE = """The library on Mill Street will close for repairs on Monday. Builders will replace the roof over \
the reading room, which has leaked since the storms last winter. While the library is closed, books can be \
returned to the box outside the post office, and no fines will be charged. The story hour for children will \
move to the school hall, and will still start at ten on Monday. Members who have reserved a book will get a \
message when it is ready to collect. We expect the work to take six weeks, and we will open again on the \
first Monday in June. Thank you for your patience, and please ask our staff if you have any questions."""
# The instruction comes last: given it first, this model copies the text unchanged, which is too easy.
EDITS = [
    f'Text:\n{NOTICE}\n\nRewrite the whole text, changing "library" to "museum" and "Monday" to "Friday".',
    f"```python\n{CODE}\n```\n\n"
    'Rewrite the whole function, changing "order" to "item" and "total" to "cost".',
]
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Give me three tips for a first job interview.",
    "Write a short email asking my landlord to fix the heating.",
]
CLASSES = [
    f"Write a Python class named {name} with a list of {items}, and methods to add, remove and count them."
    for name, items in (("Library", "books"), ("Garage", "cars"), ("Zoo", "animals"), ("Team", "players"))
]
NOISE = [random.Random(seed).choices(range(100, 49_000), k=24) for seed in range(4)]


@dataclass(frozen=True)
class Case:
    model: str
    speculate: str | None  # None is the default
    prompts: list[str] | list[list[int]]  # chat messages, or ids; each is timed on its own
    max_tokens: int
    options: dict[str, Any] = field(default_factory=lambda: {"temperature": 0})
    remembers: bool = False  # the round's earlier replies. Its first prompt has none, and is not counted


SAMPLED = {"temperature": 1, "ignore_eos": True}
CASES = {
    "edit": Case(MEDIUM, None, EDITS, 200),
    "shared": Case(MEDIUM, None, CLASSES, 96, remembers=True),
    "default-random": Case(MEDIUM, None, NOISE, 96, SAMPLED, remembers=True),
    "default-16": Case(MEDIUM, None, NOISE[:3], 32, SAMPLED | {"n": 16}, remembers=True),
    "self": Case(LARGE, "self", QUESTIONS, 48),
    "self-sampled": Case(LARGE, "self", QUESTIONS, 48, {"temperature": 0.7}),
    "chat": Case(LARGE, SMALL, QUESTIONS, 48),
    "draft-random": Case(LARGE, SMALL, NOISE[:3], 40, SAMPLED),
    "draft-16": Case(LARGE, SMALL, QUESTIONS[:1], 24, SAMPLED | {"n": 16}),
}


def counters(engine: Engine) -> Counter[str]:
    names = {
        "steps": ("stage_seconds_count", {"stage": "forward"}),
        "forward": ("stage_seconds_sum", {"stage": "forward"}),
        "guessing": ("stage_seconds_sum", {"stage": "draft"}),
        "drafted": ("spec_decode_num_draft_tokens_total", {}),
        "accepted": ("spec_decode_num_accepted_tokens_total", {}),
    }
    read = engine._served.registry.get_sample_value
    return Counter({key: read(f"truestep:{name}", labels) or 0 for key, (name, labels) in names.items()})


def timed(engine: Engine, case: Case, prompt: Any, seed: int) -> tuple[list[list[int]], float, float]:
    """The replies, the seconds in all, and the seconds after the first token."""
    options = {"max_tokens": case.max_tokens, "seed": seed, **case.options}
    replies: list[list[int]] = [[] for _ in range(options.get("n", 1))]
    started, first = time.perf_counter(), 0.0
    if isinstance(prompt, str):
        stream = engine.stream_chat([{"role": "user", "content": prompt}], **options)
    else:
        stream = engine.stream(prompt, **options)
    for delta in stream:
        first = first or time.perf_counter()
        replies[delta.index] += delta.token_ids
    ended = time.perf_counter()
    return replies, ended - started, ended - first


def compare(name: str, case: Case, plain: Engine, guessing: Engine, rounds: int) -> None:
    without, used = Counter[str](), Counter[str]()
    whole, decoding = [], []
    for turn, prompt in enumerate(case.prompts * rounds):
        first = prompt is case.prompts[0]
        if first or not case.remembers:
            plain._served.reset_prefix_cache()
            guessing._served.reset_prefix_cache()
        before = counters(plain), counters(guessing)
        order = (plain, guessing) if len(whole) % 2 else (guessing, plain)  # the machine's speed drifts
        runs = {engine: timed(engine, case, prompt, turn) for engine in order}
        assert runs[plain][0] == runs[guessing][0], f"{name}: speculation changed the output"
        if not (first and case.remembers):
            whole.append(runs[plain][1] / runs[guessing][1])
            decoding.append(runs[plain][2] / runs[guessing][2])
            without += counters(plain) - before[0]
            used += counters(guessing) - before[1]
    print(
        f"{name:14} decoding {statistics.median(decoding):.2f}x ({min(decoding):.2f}-{max(decoding):.2f})  "
        f"with the prompt {statistics.median(whole):.2f}x  "
        f"steps {without['steps']:.0f} -> {used['steps']:.0f}  "
        f"accepted {used['accepted']:.0f} of {used['drafted']:.0f}  "
        f"guessing took {used['guessing'] / used['forward']:.1%} of the steps' time",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--rounds", type=int, default=1, help="times to run each prompt")
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--num-speculative-tokens", type=int)
    args = parser.parse_args()
    settings = {"quantization": args.quantization, "kv_cache_tokens": 2048}
    cases = {name: CASES[name] for name in args.only}
    for model in dict.fromkeys(case.model for case in cases.values()):
        own = {name: case for name, case in cases.items() if case.model == model}
        with Engine(model, speculate="off", **settings) as plain:
            for speculate in dict.fromkeys(case.speculate for case in own.values()):
                if speculate == "self" and args.quantization != "none":
                    print("self is left out: it needs 16-bit weights")
                    continue
                most = args.num_speculative_tokens
                with Engine(model, speculate=speculate, num_speculative_tokens=most, **settings) as guessing:
                    for engine in (plain, guessing):
                        engine.generate("Warming up", max_tokens=4, temperature=0)
                    for name, case in own.items():
                        if case.speculate == speculate:
                            compare(name, case, plain, guessing, args.rounds)


if __name__ == "__main__":
    main()
