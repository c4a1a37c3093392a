"""The time that the engine spends outside the model, on a model so small that little else is left.

python benchmarks/host_time.py [--only decode,sharing,prompts,grammar] [--rounds N] [--setting NAME=VALUE ...]

It uses only `Engine` and its metrics, so with PYTHONPATH it measures another revision too.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from truestep import Engine

WIDTH, VOCAB, STREAMS = 16, 257, 64
COSTLY_GRAMMAR = "start: s\ns: s s | W\nW: /[a-z ]/"
RANDOM = random.Random(0)


def save_model(folder: Path) -> None:
    """One Llama layer with random weights, over bytes."""
    layer = [f"self_attn.{name}_proj" for name in "qkvo"] + [
        f"mlp.{name}_proj" for name in ("gate", "up", "down")
    ]
    shapes = {f"layers.0.{name}": (WIDTH, WIDTH) for name in layer} | {"embed_tokens": (VOCAB, WIDTH)}
    shapes |= dict.fromkeys(
        ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"), (WIDTH,)
    )
    normal = np.random.default_rng(0).standard_normal
    tensors = {f"model.{name}.weight": normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 1 << 17,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": VOCAB - 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))


def ids(count: int) -> list[int]:
    return RANDOM.choices(range(VOCAB - 1), k=count)


def stages(engine: Engine) -> dict[str, float]:
    """The seconds in each stage so far, and the number of steps."""
    (served,) = (part for part in vars(engine).values() if hasattr(part, "registry"))
    registry: CollectorRegistry = served.registry
    names = ("schedule", "forward")
    found = {name: registry.get_sample_value("truestep:stage_seconds_sum", {"stage": name}) for name in names}
    found["steps"] = registry.get_sample_value("truestep:stage_seconds_count", {"stage": "forward"})
    return {name: value or 0 for name, value in found.items()}


def measure(engine: Engine, work: Callable[[], object]) -> dict[str, float]:
    """`host` is the process's CPU time, less the model's. The engine has one compute thread."""
    before, started = stages(engine), time.process_time()
    work()
    spent = {name: value - before[name] for name, value in stages(engine).items()}
    return spent | {"host": time.process_time() - started - spent["forward"]}


def decode(engine: Engine) -> dict[str, float]:
    """Microseconds of host time in a step of 64 streams: the difference between long and short replies."""

    def step_time(prompt: list[int], read: Callable[..., object]) -> float:
        options = {"n": STREAMS, "ignore_eos": True}
        _, short, long = (
            measure(engine, partial(read, prompt, max_tokens=n, **options)) for n in (2, 10, 110)
        )
        return 1e6 * (long["host"] - short["host"]) / (long["steps"] - short["steps"])

    def stream(prompt: list[int], **options: Any) -> None:
        for _ in engine.stream(prompt, **options):
            pass

    return {
        f"µs a step, {name}, context {context}": step_time(ids(context), read)
        for context in (100, 4000)
        for name, read in (("whole", engine.generate), ("streamed", stream))
    }


def sharing(engine: Engine) -> dict[str, float]:
    """Seconds in the scheduler for 64 choices, or 64 responses to score, on a cached prompt."""
    figures = {}
    for length in (32_000, 128_000):
        prompt, responses = ids(length), [ids(4) for _ in range(STREAMS)]
        engine.generate(prompt, max_tokens=1)
        for name, work in {
            "choices": lambda prompt=prompt: engine.generate(prompt, n=STREAMS, max_tokens=1),
            "responses": lambda prompt=prompt, responses=responses: engine.score(prompt, responses),
        }.items():
            figures[f"s for {name} on {length}"] = measure(engine, work)["schedule"]
    return figures


def prompts(engine: Engine) -> dict[str, float]:
    few, many = (
        measure(engine, lambda count=count: engine.generate([ids(100) for _ in range(count)], max_tokens=1))[
            "host"
        ]
        for count in (100, 1000)
    )
    return {"1,000 prompts over 100": many / few}


def grammar(engine: Engine) -> dict[str, float]:
    def seconds() -> float:
        started = time.perf_counter()
        engine.generate(ids(9), max_tokens=2000, ignore_eos=True)
        return time.perf_counter() - started

    alone = seconds()
    bias = {VOCAB - 1: -100}
    with closing(
        engine.stream(ids(9), structured_outputs={"grammar": COSTLY_GRAMMAR}, logit_bias=bias)
    ) as stream:
        for _ in zip(range(200), deltas := iter(stream), strict=False):
            pass
        beside = seconds()
        deltas.close()
    return {"slowing beside a costly grammar": beside / alone}


def main() -> None:
    cases = {case.__name__: case for case in (decode, sharing, prompts, grammar)}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", default=",".join(cases))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--setting", nargs="*", default=[], help="of the engine, such as speculate=off")
    args = parser.parse_args()
    settings: dict[str, Any] = {"threads": 1, "max_num_seqs": 1024} | dict(x.split("=") for x in args.setting)
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder))
        with Engine(folder, **settings) as engine:
            for name in args.only.split(","):
                rounds = [cases[name](engine) for _ in range(args.rounds)]
                for figure in rounds[0]:
                    print(f"{figure:36}{statistics.median(own[figure] for own in rounds):10.3f}")


if __name__ == "__main__":
    main()
