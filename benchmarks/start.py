"""Time from launch to the first token of a chat reply, in turn with a peer's server.

    python benchmarks/start.py MODEL --peer 'llama-server -m MODEL --host 127.0.0.1 --port {port}' [-- FLAGS]

Each starts once before the rounds, which fills the page cache, and truestep's cache in a temporary folder.
"""

import argparse
import http.client
import json
import os
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHAT = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 1, "temperature": 0}


def answers(port: int, path: str, body: dict | None = None) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        headers = {"content-type": "application/json"}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        reply = connection.getresponse()
        reply.read()
        return reply.status == 200
    except OSError:
        return False
    finally:
        connection.close()


def launch(command: list[str], environment: dict[str, str]) -> tuple[float, float, float]:
    """Seconds until /health answers and until the first token, and the CPU seconds spent by then."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [word.replace("{port}", str(port)) for word in command]
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            while not answers(port, "/health"):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{shlex.join(command)} ended:\n{log.read().decode()[-2000:]}")
                time.sleep(0.01)
            healthy = time.perf_counter()
            if not answers(port, "/v1/chat/completions", CHAT):
                sys.exit(f"{shlex.join(command)} did not answer a chat")
            token = time.perf_counter()
            ticks = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        finally:
            server.terminate()
            server.wait()
    return healthy - start, token - start, sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="for truestep serve, after --")
    parser.add_argument("--peer", required=True, help="its command, with {port}")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_intermixed_args()
    ours = [sys.executable, "-m", "truestep", "serve", args.model, "--port", "{port}", *args.flags]
    commands = {"truestep": ours, "peer": shlex.split(args.peer)}
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache}
        environment.setdefault("HF_HOME", str(Path("~/.cache/huggingface").expanduser()))
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        first = {name: launch(command, environment) for name, command in commands.items()}
        os.sync()
        rounds = [
            {name: launch(command, environment) for name, command in commands.items()}
            for _ in range(args.rounds)
        ]
    print(f"{'seconds':24}{'/health':>9}{'token':>9}{'CPU':>9}")
    for name in commands:
        medians = [statistics.median(each[name][column] for each in rounds) for column in range(3)]
        for label, figures in (("first start", first[name]), ("later starts", medians)):
            print(f"{name + ', ' + label:24}" + "".join(f"{figure:9.2f}" for figure in figures))
    ratios = [each["truestep"][1] / each["peer"][1] for each in rounds]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"Time to the first token, as a ratio to the peer's: {statistics.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    main()
