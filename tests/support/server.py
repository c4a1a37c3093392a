"""Real servers on loopback: in this process, or as the `truestep serve` command."""

import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from truestep.config import EngineConfig
from truestep.engine.lending import Lender
from truestep.engine.served import ServedModel
from truestep.server.app import Server
from truestep.server.listener import reserve, url_of
from truestep.server.settings import ServerSettings

NAME, KEY = "tiny", "sesame"
# A call that outlasts any test, unless it is stopped.
ENDLESS = {"prompt": [[300 + i] for i in range(16)], "n": 128, "max_tokens": 500, "ignore_eos": True}


def parse_strictly(text: str | bytes) -> Any:
    def refuse(constant: str) -> None:
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class Api:
    """Clients for one server, and shorthand for the requests that tests make most."""

    def __init__(self, url: str, key: str | None = None) -> None:
        self.url = url
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)

    def post(self, path: str, **body: Any) -> Any:
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return parse_strictly(reply.content)

    def complete(self, prompt: Any, **body: Any) -> Any:
        return self.post("/v1/completions", prompt=prompt, **body)

    def refusal(self, path: str, status: int = 400, /, **body: Any) -> dict[str, Any]:
        reply = self.http.post(path, json=body)
        assert reply.status_code == status, reply.text
        error = reply.json()["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return dict(error)

    def events(self, path: str, **body: Any) -> list[Any]:
        """Every event of a stream, up to the `[DONE]` that must end it."""
        reply = self.http.post(path, json={**body, "stream": True})
        assert reply.status_code == 200, reply.text
        assert reply.headers["content-type"].startswith("text/event-stream")
        *events, done, rest = reply.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [parse_strictly(event.removeprefix("data: ")) for event in events]

    def tokenize(self, text: str) -> list[int]:
        return list(self.post("/tokenize", prompt=text)["tokens"])

    def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, f"no metric is called {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def close(self) -> None:
        self.http.close()
        self.openai.close()


class Served(Api):
    """A server in this process, whose engine a test can reach."""

    def __init__(self, server: Server, engine: ServedModel) -> None:
        super().__init__(url_of(server.listener), server.settings.api_key)
        self.server = server
        self.engine = engine


@contextmanager
def serving(model: Path | str, **options: Any) -> Iterator[Served]:
    """Serve on a free port. Options are fields of `ServerSettings` or of `EngineConfig`."""
    ours = {entry.name: options.pop(entry.name) for entry in fields(ServerSettings) if entry.name in options}
    usual: dict[str, Any] = {"port": 0, "served_model_name": NAME, "drain_seconds": 0}
    settings = ServerSettings(**usual | ours)
    defaults: dict[str, Any] = {"threads": 1, "kv_cache_tokens": 16384}
    defaults["enable_updates"] = settings.takes_updates
    engine = ServedModel(EngineConfig(model=str(model), **defaults | options))
    server = Server(
        Lender.of_one(engine, settings.served_model_name), settings, reserve(settings.host, settings.port)
    )
    thread = threading.Thread(target=server.serve_until_stopped, daemon=True)
    served = Served(server, engine)
    thread.start()
    try:
        assert server.ready.wait(60)
        yield served
    finally:
        served.close()
        server.stop()
        thread.join(60)
        engine.close()


@contextmanager
def serving_command(
    arguments: Sequence[str], log: Path, name: str = "serve", program: Sequence[str] = ("-m", "truestep")
) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    """Run `truestep serve`, or another server's command, on a free port. Gives its process and address."""
    command = [sys.executable, *program, name, *arguments, "--port", "0"]
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            eventually(lambda: process.poll() is not None or re.search(r"Serving on \S+\n", log.read_text()))
            found = re.search(r"Serving on (\S+)", log.read_text())
            assert found, log.read_text()
            yield process, found[1]
        finally:
            process.kill()
