"""5,000 idle or half-sent connections, against a server, an encoder and a gateway with 1,024 descriptors.

python -m benchmarks.reliability.connections [--connections 5000]
"""

import argparse
import itertools
import json
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.reliability.probes import Report, megabytes
from tests.support.server import serving_command
from tests.support.vision import save_tiny_vlm
from truestep.vision.wire import IDENTITY_HEADER

DESCRIPTORS = 1024
READ_TIMEOUT = 10
# The hard limit too, or the server would raise its own.
LIMITED = (
    f"import resource, runpy; resource.setrlimit(resource.RLIMIT_NOFILE, ({DESCRIPTORS}, {DESCRIPTORS}));"
    "runpy.run_module('truestep', run_name='__main__')"
)


class Target(NamedTuple):
    process: subprocess.Popen[bytes]
    url: str
    log: Path
    half_a_body: bytes

    def connect(self, sent: bytes) -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=60)
        try:
            connection.sendall(sent)
        except OSError:
            connection.close()
            raise
        return connection


@contextmanager
def started(name: str, folder: Path, *arguments: str) -> Iterator[Target]:
    flags = [*arguments, f"--read-timeout={READ_TIMEOUT}", "--drain-seconds=600"]
    log = folder / f"{name}.log"
    with serving_command(flags, log, name, ("-c", LIMITED)) as (process, url):
        head = "POST /v1/completions HTTP/1.1\r\n"
        if name == "encoder":
            identity = httpx.get(f"{url}/identity", trust_env=False).json()["identity"]
            head = f"POST /encode HTTP/1.1\r\n{IDENTITY_HEADER}: {json.dumps(identity)}\r\n"
        yield Target(process, url, log, f"{head}Host: x\r\nContent-Length: 9999\r\n\r\nhalf".encode())


def flood(report: Report, target: Target, count: int, good: Callable[[httpx.Client], httpx.Response]) -> None:
    """Good requests, each on a new connection, go on until the server has closed all the others."""
    kinds = itertools.cycle([b"", b"POST /v1/completions HTTP/1.1\r\nHo", target.half_a_body])

    def hold_connections() -> int:
        with ExitStack() as stack:
            held = [stack.enter_context(target.connect(next(kinds))) for _ in range(count)]
            return _still_open(held, 3 * READ_TIMEOUT)

    waits, failures = [], []
    options = {"timeout": 6 * READ_TIMEOUT, "trust_env": False, "headers": {"Connection": "close"}}
    with httpx.Client(base_url=target.url, **options) as client, ThreadPoolExecutor(1) as thread:
        good(client).raise_for_status()
        left_open = thread.submit(hold_connections)
        while not left_open.done():
            began = time.monotonic()
            try:
                good(client).raise_for_status()
            except httpx.HTTPError as error:
                failures.append(repr(error))
            waits.append(time.monotonic() - began)
            time.sleep(0.02)
    finding = f"{len(waits)} good requests: {len(failures)} failed, and the slowest took {max(waits):.2f} s"
    report.check(not failures and max(waits) < READ_TIMEOUT, " ".join([finding, *failures[:3]]))
    peak = megabytes(target.process.pid, "VmHWM")
    report.check(
        not left_open.result(), f"{left_open.result()} of {count} stayed open; peak memory {peak:.0f} MB"
    )
    log = target.log.read_text()
    report.check("ulimit -n" in log and "Traceback" not in log, "the log names the cause, with no traceback")


def _still_open(connections: list[socket.socket], seconds: float) -> int:
    """Those that have been neither answered nor closed within this time."""
    waiting, poll = len(connections), select.poll()
    for connection in connections:
        poll.register(connection, select.POLLIN)
    deadline = time.monotonic() + seconds
    while waiting and time.monotonic() < deadline:
        for descriptor, _ in poll.poll(100):
            poll.unregister(descriptor)
            waiting -= 1
    return waiting


def refuse_and_stop(report: Report, target: Target) -> None:
    refused = True
    with suppress(ConnectionError), target.connect(b"GET /health HTTP/1.1\r\nX: " + b"x" * (40 << 20)):
        refused = False
    report.check(refused, "a header of 40 MB is refused")
    with target.connect(target.half_a_body):
        for _ in range(2):
            time.sleep(0.5)
            target.process.send_signal(signal.SIGTERM)
        began = time.monotonic()
        status, seconds = target.process.wait(60), time.monotonic() - began
    report.check(status == 0 and seconds < READ_TIMEOUT / 2, f"a second SIGTERM ends it in {seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connections", type=int, default=5000)
    count, report = parser.parse_args().connections, Report()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def complete(client: httpx.Client) -> httpx.Response:
        return client.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2})

    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        model = [str(save_tiny_vlm(folder / "model", "qwen3_vl")), "--threads=1"]
        server = stack.enter_context(started("serve", folder, *model, "--kv-cache-tokens=1024"))
        encoder = stack.enter_context(started("encoder", folder, *model))
        gateway = stack.enter_context(started("gateway", folder, f"--backend={server.url}"))
        for role, target, good in (
            ("gateway", gateway, complete),
            ("server", server, complete),
            ("encoder", encoder, lambda client: client.get("/identity")),
        ):
            print(f"{role}:")
            flood(report, target, count, good)
            refuse_and_stop(report, target)
    sys.exit(report.failed)


if __name__ == "__main__":
    main()
