"""The host's time for a GPU's step, under real traffic, without a GPU.

python benchmarks/gpu_host_time.py [--baseline CHECKOUT] [--rounds N]

`truestep serve` runs Llama-3-8B's shape on the tests' null GPU, whose steps take as long as an H100's. This
process keeps 64 streams open over HTTP, each of 128 tokens in and 128 out. The figure is the server's CPU
time in all its threads, since they share one interpreter lock. CUDA's own calls are not in it.
"""

import argparse
import asyncio
import json
import os
import random
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import chain, repeat
from pathlib import Path
from typing import TypeVar
from unittest.mock import Mock

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))

Reading = TypeVar("Reading")

STREAMS, PROMPT, REPLY = 64, 128, 128
STEP_SECONDS = 0.0076  # an estimate for 64 streams on an H100
STEP_THREADS = ("truestep-engine", "truestep-executor")  # 0.1.0 has both
REPLIES_EACH = 3  # in a round, after the one that spreads the streams out


def alias_old_modules() -> None:
    """Gives the modules of 0.1.0 the names under which the null GPU patches them."""
    for name in ("", ".cuda", ".cuda.backend", ".cuda.device", ".cuda.weights"):
        sys.modules[f"truestep.backends{name}"] = import_module(f"truestep.ops{name}")
    sys.modules["truestep.backends.cuda.kernels.codes"] = import_module("truestep.ops.cuda.kernels.linear")
    sys.modules["truestep.engine.gpu_check"] = Mock()  # it had no such check


def serve(model: str) -> None:
    """In the server's process. Each line on its input is answered with its clocks."""
    if not find_spec("truestep.backends"):
        alias_old_modules()
    from tests.null_gpu import null_gpu

    def report() -> None:
        for _ in sys.stdin:
            threads = [thread.ident or 0 for thread in threading.enumerate() if thread.name in STEP_THREADS]
            engine = sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in threads)
            print(json.dumps({"all": time.process_time(), "engine": engine}), flush=True)
        os._exit(0)

    threading.Thread(target=report, daemon=True).start()
    sys.argv[1:] = ["serve", model, "--device", "cuda", "--port", "0", "--kv-cache-tokens", "32768"]
    with null_gpu(tracked=False, step_seconds=STEP_SECONDS):
        runpy.run_module("truestep", run_name="__main__")


def step_counts(port: int) -> dict[str, float]:
    """The steps of each mode so far, the tokens, and the time."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics") as reply:
        metrics = reply.read().decode()
    found = dict(re.findall(r'truestep:steps_total\{.*?mode="(\w+)".*?\} (\S+)', metrics))
    found["tokens"] = re.findall(r"\ntruestep:generation_tokens_total\S* (\S+)", metrics)[0]
    found["deliver"] = re.findall(r'truestep:stage_seconds_sum\{.*?stage="deliver".*?\} (\S+)', metrics)[0]
    return {name: float(count) for name, count in found.items()} | {"wall": time.perf_counter()}


class Server:
    """A script that runs `truestep serve` on a free port."""

    def __init__(self, arguments: list[str], checkout: Path, log: Path) -> None:
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                [sys.executable, *arguments],
                env=os.environ | {"PYTHONPATH": str(checkout / "src")},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        self._log = log

    def wait_for_port(self) -> int:
        while not (found := re.search(r"Serving on \S+:(\d+)", self._log.read_text())):
            if self._process.poll() is not None:
                sys.exit(self._log.read_text())
            time.sleep(0.2)
        return int(found[1])

    def counters(self, port: int) -> Counter[str]:
        assert self._process.stdin and self._process.stdout
        found = step_counts(port)
        print(file=self._process.stdin, flush=True)
        return Counter(found | json.loads(self._process.stdout.readline()))

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


async def stream(
    port: int, prompt_length: int, lengths: Iterator[int], on_reply: "asyncio.Queue[None]"
) -> None:
    """As little work as a client can do, since it shares the server's machine."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
    with closing(writer):
        for length in lengths:
            prompt = random.choices(range(3, 300), k=prompt_length)
            body = json.dumps(
                {"prompt": prompt, "max_tokens": length, "stream": True, "ignore_eos": True}
            ).encode()
            head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            writer.write(head + b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
            assert b" 200 " in await reader.readline()
            assert (await reader.readuntil(b"\r\n0\r\n\r\n")).count(b"data: ") == length + 1
            on_reply.put_nowait(None)


async def under_arrivals(
    port: int, streams: int, prompt: int, reply: int, replies_each: int, read: Callable[[], Reading]
) -> list[Reading]:
    """Two readings: once shorter first replies have spread the streams out, and after some more of each."""
    ended: asyncio.Queue[None] = asyncio.Queue()
    readings = []
    async with asyncio.TaskGroup() as group:
        lengths = [chain([1 + index * reply // streams], repeat(reply)) for index in range(streams)]
        tasks = [group.create_task(stream(port, prompt, own, ended)) for own in lengths]
        for count in (streams, replies_each * streams):
            for _ in range(count):
                await ended.get()
            readings.append(await asyncio.to_thread(read))
        for task in tasks:
            task.cancel()
    return readings


def measure(server: Server, port: int, replies_each: int) -> dict[str, float]:
    read = partial(server.counters, port)
    readings = asyncio.run(under_arrivals(port, STREAMS, PROMPT, REPLY, replies_each, read))
    spent = readings[1] - readings[0]
    steps = spent["graph"] + spent["eager"]
    return {
        "host ms a step, all threads": 1e3 * spent["all"] / steps,
        "of which the step's thread": 1e3 * spent["engine"] / steps,
        "of which delivering (wall time)": 1e3 * spent["deliver"] / steps,
        "tokens a step": spent["tokens"] / steps,
        "% of steps in graphs": 100 * spent["graph"] / steps,
        "% of the time that the GPU is busy": 100 * STEP_SECONDS * steps / spent["wall"],
    }


@contextmanager
def servers(checkouts: dict[str, Path], layers: int) -> Iterator[dict[str, Server]]:
    sys.path.insert(0, str(ROOT / "src"))
    from tests.null_gpu import LLAMA_3_8B, save_hollow

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model = save_hollow(Path(folder) / "model", LLAMA_3_8B, num_hidden_layers=layers)
        os.environ |= {"OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "0"}
        running = {}
        for name, checkout in checkouts.items():
            server = Server([__file__, "--serve", str(model)], checkout, Path(folder) / name)
            running[name] = stack.enter_context(closing(server))
        yield running


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--baseline", type=Path, help="another checkout, to measure in turn with this one")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--smoke", action="store_true", help="two layers, and one short round")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args.serve)
        return
    checkouts = {"this": ROOT} | ({"baseline": args.baseline} if args.baseline else {})
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in checkouts}
    with servers(checkouts, 2 if args.smoke else 32) as running:
        ports = {name: server.wait_for_port() for name, server in running.items()}
        for _ in range(1 if args.smoke else args.rounds):
            for name, server in running.items():
                rounds[name].append(measure(server, ports[name], 1 if args.smoke else REPLIES_EACH))
    print(" " * 36 + "".join(f"{name:>10}" for name in rounds) + ("     ratio" if args.baseline else ""))
    for figure in rounds["this"][0]:
        values = [statistics.median(each[figure] for each in own) for own in rounds.values()]
        ratios = [values[0] / value for value in values[1:]]
        print(f"{figure:36}" + "".join(f"{value:10.2f}" for value in values + ratios))


if __name__ == "__main__":
    main()
