"""Time to healthy, resident memory and idle CPU of `truestep serve`, on Linux."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from serving import serving

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LOAD = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained({MODEL!r}), AutoModelForCausalLM.from_pretrained({MODEL!r})
print(flush=True)
"""


def megabytes(pid: int, field: str) -> float:
    line = next(
        line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith(field)
    )
    return int(line.split()[1]) * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def launch_times() -> tuple[float, float]:
    start = time.perf_counter()
    with serving(MODEL):
        ours = time.perf_counter() - start
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", LOAD], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as peer:
        assert peer.stdout and peer.stdout.readline()
        return ours, time.perf_counter() - start


def main() -> None:
    ours, theirs = map(statistics.median, zip(*(launch_times() for _ in range(3)), strict=True))
    print(f"launch: truestep healthy in {ours:.1f} s, transformers loaded in {theirs:.1f} s")
    with serving(MODEL) as (client, pid):
        print(f"resident when healthy: {megabytes(pid, 'VmRSS'):.0f} MB")
        for prompt, peak in ((1000, "1,000 prompt tokens"), (8000, "then scoring 8,000 tokens, top 256")):
            ids = list(range(prompt, 2 * prompt))
            body = {"prompt": ids[:1], "responses": [ids[1:]], "encoding_format": "base64"}
            client.post(
                "/v1/logprobs", json=body | {"top_logprobs": 256 * (prompt > 1000)}
            ).raise_for_status()
            print(f"peak after {peak}: {megabytes(pid, 'VmHWM'):.0f} MB")
        before = cpu_seconds(pid)
        time.sleep(5)
        print(f"CPU in 5 idle seconds: {cpu_seconds(pid) - before:.2f} s")


if __name__ == "__main__":
    main()
