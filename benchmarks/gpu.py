"""The GPU tests, then speed against this GPU's limits and transformers.

python benchmarks/gpu.py [--only PART ...]

Each part is a process of its own, prints results as they come, and is stopped after 8 minutes. Models have
random weights in a real shape, and nothing is timed until its output has matched transformers'. It needs no
network and no build of truestep: only its dependencies, PyTorch, Triton, pytest and 16 GB of temporary disk.
"""

import argparse
import asyncio
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "src"), str(ROOT)]
os.environ |= {"TRITON_INTERPRET": str(int("--smoke" in sys.argv)), "HF_HUB_OFFLINE": "1"}  # before imports

import torch  # noqa: E402
from gpu_host_time import Server, step_counts, under_arrivals  # noqa: E402
from gpu_models import FULL, SMOKE, Plan, Subject, prepare  # noqa: E402

from truestep import Engine  # noqa: E402
from truestep.backends.cuda import backend  # noqa: E402
from truestep.errors import ConfigError  # noqa: E402

PART_SECONDS = 8 * 60
FAMILIES = "test_a_family or test_embeddings"  # each compiles kernels of its own
TESTS = {  # files of tests/cuda, and which of their tests. The other files have no use for a GPU
    "tests": (("generation", "start", "first_start", "ranks", "training"), f"not ({FAMILIES})"),
    "family_tests": (("generation",), FAMILIES),
    "kernel_tests": (("kernels", "products", "readout"), ""),
    "shape_tests": (("real_shapes",), ""),
}


def report(name: str, rate: float, ratio: float, measure: str, target: float | None = None) -> None:
    verdict = "" if target is None else f"; target {target}: {'met' if ratio >= target else 'missed'}"
    print(f"{name:44}{rate:10,.0f} tokens/s  {ratio:.2f} × {measure}{verdict}", flush=True)


def seconds(plan: Plan, work: Callable[[], object], repeats: int = 1) -> float:
    """The median of the rounds, after one to warm up."""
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
    source = torch.rand(plan.copy_bytes // 4, device=plan.device)
    target = torch.empty_like(source)
    a, b = torch.randn(2, plan.matrix_side, plan.matrix_side, device=plan.device).to(plan.dtype)
    bandwidth = 2 * plan.copy_bytes / seconds(plan, lambda: target.copy_(source), 50)
    matrix_rate = 2 * plan.matrix_side**3 / seconds(plan, lambda: a @ b.T, 50)
    print(f"limits: {bandwidth / 1e9:,.0f} GB/s and {matrix_rate / 1e12:,.1f} TFLOP/s", flush=True)
    return bandwidth, matrix_rate


class Timer:
    """Tokens a second of one engine."""

    def __init__(self, plan: Plan, subject: Subject, engine: Engine) -> None:
        self._plan, self._subject, self._engine = plan, subject, engine

    def decoding(self, streams: int, context: int = 0, **options: Any) -> float:
        """After the first token."""
        context, reply = context or self._plan.prompt, self._plan.reply
        long, short = (self._seconds(streams, context, tokens, **options) for tokens in (1 + reply, 1))
        return streams * reply / (long - short)

    def prompts(self, count: int, length: int) -> float:
        return count * length / self._seconds(count, length, 1)

    def streams(self, **options: Any) -> float:
        """With their prompts."""
        plan = self._plan
        return plan.streams * plan.reply / self._seconds(plan.streams, plan.prompt, plan.reply, **options)

    def _seconds(self, count: int, length: int, reply: int, **options: Any) -> float:
        prompts = self._subject.random_prompts(count, length)
        options = {"max_tokens": reply, "temperature": 0, "ignore_eos": True} | options
        return seconds(self._plan, lambda: self._engine.generate(prompts, **options))


@contextmanager
def checked(plan: Plan, subject: Subject, **settings: Any) -> Iterator[Timer]:
    settings = {"max_num_seqs": plan.streams, "enable_prefix_caching": False} | plan.settings | settings
    started = time.perf_counter()
    with Engine(subject.folder, device="cuda", **settings) as engine:
        print(f"started in {time.perf_counter() - started:.0f} s: {engine._served.description}", flush=True)
        subject.check(engine)
        yield Timer(plan, subject, engine)


def benchmark(plan: Plan, folder: Path) -> None:
    """One stream, prompts and many streams; then what --batch-invariant costs."""
    bandwidth, matrix_rate = limits(plan)
    theirs = []

    def time_transformers(model: Any, subject: Subject) -> None:
        ids = torch.tensor(subject.random_prompts(plan.streams, plan.prompt), device=plan.device)
        options = {"max_new_tokens": plan.reply, "min_new_tokens": plan.reply, "do_sample": False}
        generate = lambda: model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)  # noqa: E731
        theirs.append(plan.streams * plan.reply / seconds(replace(plan, rounds=1), generate))

    subject = prepare(plan, plan.dense, folder, use=time_transformers)
    with checked(plan, subject) as timer:
        one = timer.decoding(1)
        report("one stream", one, one * subject.step_bytes() / bandwidth, "the memory bandwidth", 0.8)
        prompts = timer.prompts(plan.long_prompts, plan.long_prompt)
        share = prompts * subject.token_operations(plan.long_prompt) / matrix_rate
        report(f"prompts of {plan.long_prompt}", prompts, share, "the matrix rate", 0.65)
        many = timer.streams()
        report(f"{plan.streams} streams", many, many / theirs[0], "transformers")
    with checked(plan, subject, batch_invariant=True) as timer:
        rate = timer.decoding(1)
        report("--batch-invariant, one stream", rate, rate / one, "without", 0.85)
        rate = timer.prompts(plan.long_prompts, plan.long_prompt)
        report("--batch-invariant, prompts", rate, rate / prompts, "without", 0.85)
        rate = timer.streams()
        report(f"--batch-invariant, {plan.streams} streams", rate, rate / many, "without", 0.85)


def arrivals(plan: Plan, folder: Path) -> None:
    """Streams over HTTP, each followed by a new request. nvidia-smi says how often a kernel was running."""
    subject = prepare(plan, plan.dense, folder)
    with checked(plan, subject):
        pass
    arguments = [__file__, "--serve", str(subject.folder), *sys.argv[1:]]
    with closing(Server(arguments, ROOT, folder / "server.log")) as server, busy_shares(plan) as samples:
        port = server.wait_for_port()

        def read() -> Counter[str]:
            return Counter(step_counts(port) | {"samples": len(samples())})

        first, last = asyncio.run(
            under_arrivals(port, plan.streams, plan.prompt, plan.reply, 2 * plan.rounds, read)
        )
        busy = samples()[first["samples"] : last["samples"]]
    spent = last - first
    name = f"arrivals ({spent['graph'] / (spent['graph'] + spent['eager']):.0%} of steps in graphs)"
    report(name, spent["tokens"] / spent["wall"], statistics.fmean(busy or [0]), "the GPU's time busy", 0.9)


@contextmanager
def busy_shares(plan: Plan) -> Iterator[Callable[[], list[float]]]:
    if plan.device != "cuda":
        yield list
        return
    gpu = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    command = [
        "nvidia-smi",
        "-i",
        gpu,
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        "-lms",
        "100",
    ]
    with tempfile.NamedTemporaryFile("w") as file, subprocess.Popen(command, stdout=file) as monitor:
        try:
            yield lambda: [int(line) / 100 for line in Path(file.name).read_text().split() if line.isdigit()]
        finally:
            monitor.kill()


def sampling(plan: Plan, folder: Path) -> None:
    with checked(plan, prepare(plan, plan.dense, folder)) as timer:
        for streams in (1, plan.streams):
            greedy = timer.decoding(streams)
            for name, options in {
                "temperature": {},
                "top-p": {"top_p": 0.95},
                "top-k and top-p": {"top_k": 50, "top_p": 0.95},
                "penalties": {"presence_penalty": 0.5, "repetition_penalty": 1.1},
                "5 top log-probabilities": {"logprobs": 5},
            }.items():
                rate = timer.decoding(streams, temperature=1, seed=0, **options)
                report(f"{name}, {streams} at once", rate, rate / greedy, "greedy")


def long_contexts(plan: Plan, folder: Path) -> None:
    bandwidth, matrix_rate = limits(plan)
    subject = prepare(plan, plan.dense, folder)
    with checked(replace(plan, rounds=1), subject) as timer:
        for length in plan.contexts:
            rate = timer.prompts(1, length)
            share = rate * subject.token_operations(length) / matrix_rate
            report(f"a prompt of {length}", rate, share, "the matrix rate")
            for streams in (1, 4):
                rate = timer.decoding(streams, length)
                share = rate / streams * subject.step_bytes(cached=streams * length) / bandwidth
                report(f"{streams} at once after {length}", rate, share, "the memory bandwidth")


def int4(plan: Plan, folder: Path) -> None:
    """With a quarter of the layers, since the CPU unpacks them for the GPU and for its first check."""
    shape = plan.dense | {"num_hidden_layers": max(plan.dense["num_hidden_layers"] // 4, 1)}

    def rates(timer: Timer) -> dict[str, float]:
        prompts = timer.prompts(plan.long_prompts, plan.long_prompt)
        return {
            "one stream": timer.decoding(1),
            "prompts": prompts,
            f"{plan.streams} streams": timer.streams(),
        }

    with checked(plan, prepare(plan, shape, folder)) as timer:
        wide = rates(timer)
    with checked(plan, prepare(plan, shape, folder, int4=True)) as timer:
        for name, rate in rates(timer).items():
            report(f"int4, {name}", rate, rate / wide[name], "16 bits")


def experts(plan: Plan, folder: Path) -> None:
    bandwidth, matrix_rate = limits(plan)
    subject = prepare(plan, plan.mixture, folder)
    with checked(plan, subject) as timer:
        one = timer.decoding(1)
        report("experts, one stream", one, one * subject.step_bytes() / bandwidth, "the memory bandwidth")
        rate = timer.prompts(plan.long_prompts, plan.long_prompt)
        share = rate * subject.token_operations(plan.long_prompt) / matrix_rate
        report("experts, prompts", rate, share, "the matrix rate")
        rate = timer.streams()
        report(f"experts, {plan.streams} streams", rate, rate / one, "one stream")


def lora(plan: Plan, folder: Path) -> None:
    subject = prepare(plan, plan.dense, folder, lora_rank=16)
    with checked(plan, subject, lora_modules={"lora": str(subject.adapter)}) as timer:
        for streams in (1, plan.streams):
            plain, rate = timer.decoding(streams), timer.decoding(streams, adapter="lora")
            report(f"LoRA of rank 16, {streams} at once", rate, rate / plain, "without")


BENCHMARKS = {
    each.__name__: each for each in (benchmark, arrivals, sampling, long_contexts, int4, experts, lora)
}


def run_part(name: str, smoke: bool, passed_on: list[str]) -> bool:
    print(f"== {name}", flush=True)
    command = [__file__, "--part", name, *passed_on]
    if name in TESTS:
        stems, chosen = TESTS[name]
        files = [f"tests/cuda/test_{stem}.py" for stem in stems]
        command = ["-m", "pytest", "-v", "-k", chosen, *files, *(["--collect-only", "-qqq"] if smoke else [])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)])}
    try:
        return not subprocess.call(
            [sys.executable, *command], cwd=ROOT, env=environment, timeout=PART_SECONDS
        )
    except subprocess.TimeoutExpired:
        print(
            f"{name} was stopped after {PART_SECONDS} s. Compiled kernels are kept, so try it again",
            flush=True,
        )
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=[*TESTS, *BENCHMARKS], default=[*TESTS, *BENCHMARKS])
    parser.add_argument(
        "--smoke", action="store_true", help="check this script on a CPU; its figures mean nothing"
    )
    parser.add_argument("--batch-invariant", action="store_true")
    parser.add_argument("--enforce-eager", action="store_true")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    switches = [name for name in ("batch_invariant", "enforce_eager") if getattr(options, name)]
    plan = SMOKE if options.smoke else FULL
    plan = replace(plan, settings=plan.settings | dict.fromkeys(switches, True))
    flags = [f"--{name.replace('_', '-')}" for name in switches]
    if options.smoke:
        from tests.cuda.interpreter import teach_interpreter
        from tests.cuda.stand_in import StandIn, prepare_interpreter

        prepare_interpreter()
        teach_interpreter()
        backend.Gpu = StandIn
    if options.serve:
        flags += [
            f"--{name.replace('_', '-')}={value}"
            for name, value in plan.settings.items()
            if name not in switches
        ]
        sys.argv[1:] = ["serve", options.serve, "--device", "cuda", "--port", "0", *flags]
        runpy.run_module("truestep", run_name="__main__")
    elif options.part:
        with tempfile.TemporaryDirectory() as folder:
            BENCHMARKS[options.part](plan, Path(folder))
    else:
        try:
            backend.Gpu(0).close()
        except ConfigError as error:
            sys.exit(str(error))
        passed_on = [*flags, "--smoke"] if options.smoke else flags
        if failed := [name for name in options.only if not run_part(name, options.smoke, passed_on)]:
            sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
