"""A server and its workers together. The workers that fail here are real processes."""

import base64
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import pytest

from tests.encoders.helpers import PATIENCE, Command, Worker, photo
from tests.support.server import NAME, Served, eventually, serving
from truestep.tools.cli.main import main

Start = Callable[[int], list[Command]]

KEY = "sesame"
REQUESTS = "truestep:encoder_worker_requests_total"
IN_FLIGHT = "truestep:encoder_worker_in_flight"


def ask(server: Served, seed: int, model: str = NAME) -> httpx.Response:
    url = "data:image/png;base64," + base64.b64encode(photo(seed)).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 2, "seed": 0, "logprobs": True}
    return server.http.post("/v1/chat/completions", json=body | {"model": model})


def answer(server: Served, seed: int, model: str = NAME) -> Any:
    reply = ask(server, seed, model)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


def live(server: Served) -> list[bool]:
    return [state["live"] for state in server.http.get("/health").json()["encoders"]]


@pytest.fixture(scope="module")
def local(vlm: Path, lora: Path) -> Iterator[Served]:
    with serving(vlm, lora_modules={"tuned": str(lora)}) as server:
        yield server


@pytest.fixture(scope="module")
def start(vlm: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Start]:
    """Gives running workers. Starting one takes seconds, so a test gets those that others left alive."""
    running: list[Command] = []

    def start(count: int) -> list[Command]:
        running[:] = [command for command in running if command.process.poll() is None]
        while len(running) < count:
            log = tmp_path_factory.mktemp("encoder") / "log"
            running.append(Command(vlm, log, "--api-key", KEY, "--encoder-cache-size", "0"))
        return running[:count]

    yield start
    for command in running:
        command.kill()


def test_a_server_with_workers_has_no_tower_and_gives_the_same_bits(
    vlm: Path, lora: Path, local: Served, worker: Worker
) -> None:
    with serving(vlm, encoder_url=[worker.url], lora_modules={"tuned": str(lora)}) as server:
        assert server.engine.loader.model.vision is None
        for model in (NAME, "tuned", NAME, "tuned"):
            assert answer(server, 0, model) == answer(local, 0, model)
        assert answer(server, 0) != answer(server, 0, "tuned")
    assert (worker.metric("images_total"), worker.metric("adapter_uploads_total")) == (2, 1)


def test_no_request_fails_when_one_of_two_is_killed(vlm: Path, local: Served, start: Start) -> None:
    victim, survivor = start(2)
    with (
        serving(vlm, encoder_url=[victim.url, survivor.url], encoder_api_key=KEY) as server,
        ThreadPoolExecutor(8) as clients,
    ):
        earlier = clients.map(lambda seed: answer(server, seed), range(24))
        eventually(lambda: server.metric(REQUESTS, worker=victim.url, outcome="encoded"))
        victim.process.send_signal(signal.SIGSTOP)  # so that it is sure to die holding an image
        later = clients.map(lambda seed: answer(server, seed), range(24, 48))
        eventually(lambda: server.metric(IN_FLIGHT, worker=victim.url))
        victim.kill()
        assert [*earlier, *later] == [answer(local, seed) for seed in range(48)]
        assert server.metric(REQUESTS, worker=victim.url, outcome="failed")
        assert live(server) == [False, True]


def test_a_frozen_worker_is_left_and_then_taken_back(vlm: Path, local: Served, start: Start) -> None:
    frozen, other = start(2)
    with (
        serving(vlm, encoder_url=[frozen.url, other.url], encoder_api_key=KEY) as server,
        ThreadPoolExecutor(24) as clients,
    ):
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            answers = list(clients.map(lambda seed: answer(server, seed), range(24)))
            assert live(server) == [False, True]
        finally:
            frozen.process.send_signal(signal.SIGCONT)
        assert answers == [answer(local, seed) for seed in range(24)]
        eventually(lambda: all(live(server)))
        list(clients.map(lambda seed: answer(server, seed), range(24, 48)))
        assert server.metric(REQUESTS, worker=frozen.url, outcome="encoded")


def test_fifty_photos_and_then_the_last_worker_dies(vlm: Path, start: Start) -> None:
    [last] = start(1)
    with (
        serving(vlm, encoder_url=[last.url], encoder_api_key=KEY) as server,
        ThreadPoolExecutor(50) as clients,
    ):
        last.process.send_signal(signal.SIGSTOP)
        replies = clients.map(lambda seed: ask(server, seed), range(50))
        eventually(lambda: server.metric(IN_FLIGHT) == 16 or not any(live(server)))
        server.complete("While they wait", max_tokens=2)
        last.kill()
        for reply in [*replies, ask(server, 50)]:
            assert reply.status_code == 503
            assert last.url in reply.json()["error"]["message"]
        server.complete("And afterwards", max_tokens=2)
        assert server.http.get("/health").status_code == 200
        eventually(lambda: not server.metric("truestep:encoder_cache_bytes"))
        assert not server.metric("truestep:kv_cache_blocks", state="used")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_command_loads_no_torch_and_stops_cleanly(vlm: Path, start: Start) -> None:
    [command] = start(1)
    with serving(vlm, encoder_url=[command.url], encoder_api_key=KEY) as server:
        answer(server, 0)
    assert "libtorch" not in Path(f"/proc/{command.process.pid}/maps").read_text()
    command.process.terminate()
    assert command.process.wait(PATIENCE) == 0
    assert command.log.read_text().splitlines()[-1].endswith("30 s to finish")


@pytest.mark.parametrize(
    "flags",
    [("--kv-cache-tokens", "16"), ("--encoder-url", "x"), ("--spare-adapters", "0"), ("--api-key", "")],
)
def test_the_command_refuses_a_wrong_flag(flags: tuple[str, str], capsys: pytest.CaptureFixture[str]) -> None:
    assert main(["encoder", "unused", *flags])
    assert flags[0] in capsys.readouterr().err
