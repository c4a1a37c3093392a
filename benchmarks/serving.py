"""Starts `truestep serve` on loopback, for the benchmarks beside this file."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx


@contextmanager
def serving(model: str, *flags: str, log: Path = Path(os.devnull)) -> Iterator[tuple[httpx.Client, int]]:
    """A client of the healthy server, and the server's process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "truestep", "serve", model, "--port", str(port), *flags]
    with (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
        log.open("wb") as errors,
        subprocess.Popen(command, stderr=errors) as server,
    ):
        try:
            while not _healthy(client):
                if server.poll() is not None:
                    raise SystemExit(f"the server exited; run it to see why: {' '.join(command)}")
                time.sleep(0.05)
            yield client, server.pid
        finally:
            server.terminate()


def _healthy(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False
