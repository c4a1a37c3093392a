"""The GPU tests, then speed against this GPU's limits and transformers: python benchmarks/gpu.py

It needs no network and no build of truestep: only its dependencies, PyTorch, Triton and pytest. The model has
random weights in Llama-3-8B's shape, and takes 16 GB of the temporary folder.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "src"), str(ROOT)]


@dataclass(frozen=True)
class Plan:
    shape: dict[str, int]
    device: str = "cuda"
    dtype: str = "bfloat16"
    copy_bytes: int = 2 << 30
    matrix_side: int = 8192
    long_prompt: int = 2048
    long_prompts: int = 8
    prompt: int = 128
    reply: int = 128
    streams: int = 64
    rounds: int = 5


LLAMA_3_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
TINY = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
SMOKE = Plan(TINY, "cpu", "float32", 1 << 20, 64, 6, 1, 2, 3, 2, 1)


def seconds(plan: Plan, work: Callable[[], object], repeats: int = 1) -> float:
    """The median of the rounds, after one to warm up."""
    import torch

    times = []
    for _ in range(1 + plan.rounds):
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        if plan.device == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - started) / repeats)
    return statistics.median(times[1:])


def limits(plan: Plan) -> tuple[float, float]:
    """Bytes read and written, and operations of a matrix product, in a second. Zeros would flatter both."""
    import torch

    source = torch.rand(plan.copy_bytes // 4, device=plan.device)
    target = torch.empty_like(source)
    a, b = torch.randn(2, plan.matrix_side, plan.matrix_side, device=plan.device).to(
        getattr(torch, plan.dtype)
    )
    bandwidth = 2 * plan.copy_bytes / seconds(plan, lambda: target.copy_(source), 50)
    return bandwidth, 2 * plan.matrix_side**3 / seconds(plan, lambda: a @ b.T, 50)


def random_prompts(plan: Plan, count: int, length: int) -> list[list[int]]:
    import numpy as np

    prompts: list[list[int]] = (
        np.random.default_rng(0).integers(3, plan.shape["vocab_size"], (count, length)).tolist()
    )
    return prompts


def save_and_time_transformers(plan: Plan, folder: str) -> float:
    """Its tokens a second over all the streams."""
    import torch
    import transformers

    from tests.cuda.support import save_tokenizer

    with torch.device(plan.device):
        config = transformers.LlamaConfig(**plan.shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, plan.dtype)).eval()
    model.save_pretrained(folder)
    save_tokenizer(folder, plan.shape["vocab_size"])
    ids = torch.tensor(random_prompts(plan, plan.streams, plan.prompt), device=plan.device)
    options = {
        "max_new_tokens": plan.reply,
        "min_new_tokens": plan.reply,
        "do_sample": False,
        "pad_token_id": 0,
    }
    elapsed = seconds(plan, lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options))
    return plan.streams * plan.reply / elapsed


def time_truestep(plan: Plan, folder: str, settings: dict[str, Any]) -> tuple[float, float, float]:
    """Tokens a second: of one stream after its first, of prompts, and of all the streams."""
    from truestep import Engine

    with Engine(
        folder, device="cuda", max_num_seqs=plan.streams, enable_prefix_caching=False, **settings
    ) as engine:
        print(engine._served.description)

        def generating(count: int, length: int, reply: int) -> float:
            prompts = random_prompts(plan, count, length)
            return seconds(
                plan, lambda: engine.generate(prompts, max_tokens=reply, temperature=0, ignore_eos=True)
            )

        decoding = generating(1, plan.prompt, 1 + plan.reply) - generating(1, plan.prompt, 1)
        prompting = generating(plan.long_prompts, plan.long_prompt, 1)
        streaming = generating(plan.streams, plan.prompt, plan.reply)
    return (
        plan.reply / decoding,
        plan.long_prompts * plan.long_prompt / prompting,
        plan.streams * plan.reply / streaming,
    )


def costs(plan: Plan) -> tuple[float, float]:
    """The bytes of weights that a decoding step reads, and the operations for a token of a long prompt."""
    shape, width, layers = plan.shape, plan.shape["hidden_size"], plan.shape["num_hidden_layers"]
    qkv = width * (width + 2 * width * shape["num_key_value_heads"] // shape["num_attention_heads"])
    rest = width * (width + 3 * shape["intermediate_size"])
    weights = layers * (qkv + rest) + width * shape["vocab_size"]
    # Only a prompt's last row goes beyond the last layer's attention, so the others are not credited with it.
    operations = 2 * (layers * (qkv + width * plan.long_prompt) + (layers - 1) * rest)
    return weights * (4 if plan.dtype == "float32" else 2), operations


def free_memory() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def benchmark(plan: Plan, settings: dict[str, Any]) -> None:
    bandwidth, matrix_rate = limits(plan)
    with tempfile.TemporaryDirectory() as folder:
        theirs = save_and_time_transformers(plan, folder)
        free_memory()
        one, prompts, many = time_truestep(plan, folder, settings)
    step_bytes, token_operations = costs(plan)
    print(f"limits: {bandwidth / 1e9:,.0f} GB/s and {matrix_rate / 1e12:,.1f} TFLOP/s")
    print(f"transformers, {plan.streams} streams: {theirs:,.0f} tokens/s")
    for name, rate, ratio, measure, target in [
        ("one stream", one, one * step_bytes / bandwidth, "the memory bandwidth", 0.75),
        ("prompts", prompts, prompts * token_operations / matrix_rate, "the matrix rate", 0.6),
        (f"{plan.streams} streams", many, many / theirs, "transformers", 3),
    ]:
        verdict = "met" if ratio >= target else "missed"
        print(f"{name:11}{rate:10,.0f} tokens/s  {ratio:.2f} × {measure}; target {target}: {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tests", "benchmark"])
    parser.add_argument(
        "--smoke", action="store_true", help="check this script on a CPU; its figures mean nothing"
    )
    parser.add_argument("--batch-invariant", action="store_true")
    parser.add_argument("--enforce-eager", action="store_true")
    options = parser.parse_args()
    os.environ |= {"TRITON_INTERPRET": str(int(options.smoke)), "HF_HUB_OFFLINE": "1"}
    settings = {"batch_invariant": options.batch_invariant, "enforce_eager": options.enforce_eager}

    from truestep.backends.cuda import backend
    from truestep.errors import ConfigError

    if options.smoke:
        from tests.cuda.stand_in import StandIn, prepare_interpreter

        prepare_interpreter()
        backend.Gpu = StandIn
        settings |= {"max_num_batched_tokens": 8, "kv_cache_tokens": 256}
    try:
        backend.Gpu(0).close()
    except ConfigError as error:
        sys.exit(str(error))
    status = 0
    if options.only != "benchmark":
        tests = "tests/cuda/test_start.py" if options.smoke else "tests/cuda"
        paths = {"PYTHONPATH": os.pathsep.join(sys.path[:2])}
        status = subprocess.call(
            [sys.executable, "-m", "pytest", "-q", tests], cwd=ROOT, env=os.environ | paths
        )
    if options.only != "tests":
        benchmark(SMOKE if options.smoke else Plan(LLAMA_3_8B), settings)
    sys.exit(status)


if __name__ == "__main__":
    main()
