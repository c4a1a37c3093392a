"""Servers that join a gateway."""

import asyncio
import base64
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest

from tests.encoders.helpers import photo, working
from tests.fleet.stand_ins import gateway_for, start, text_of, words
from tests.support.server import NAME, eventually, serving
from tests.support.vision import save_tiny_vlm
from truestep.errors import ConfigError
from truestep.fleet import joining
from truestep.fleet.joining import JOIN_PATH, LEAVE_PATH, Membership
from truestep.fleet.settings import JoinSettings
from truestep.tools.cli.main import main

# Never contacted: only replicas are probed, and these join as encoders.
ELSEWHERE = "http://worker.invalid:8100"


@pytest.fixture
def join(stack, monkeypatch):
    monkeypatch.setattr(joining, "LONGEST_INTERVAL", 0.1)
    monkeypatch.setattr("truestep.fleet.gateway.LONGEST_INTERVAL", 0.1)

    def join(gateway_url, url, role="replica", key=None, **options):
        keeping = start(Membership([gateway_url], key, url=url, role=role, model="m", **options).keep())
        stack.callback(keeping.cancel)
        return keeping

    return join


def heartbeat(url, role="replica", instance="1"):
    return {"url": url, "role": role, "instance": instance, "model": "m"}


def test_a_replica_joins_rejoins_a_restarted_gateway_and_leaves(stand_in, gateway, join):
    a = stand_in(key="k")
    with gateway_for(api_key="k") as first:
        assert "no servers" in first.refusal("/v1/completions", 503, model="m")["message"]
        keeping = join(first.url, a.url, key="k")
        eventually(lambda: first.state(a) == "live")
    api = gateway(api_key="k", port=first.port, member_timeout=600)
    eventually(lambda: api.state(a) == "live")
    assert api.served_by() == a.url and api.replicas()[a.url]["joined"]
    keeping.cancel()
    eventually(lambda: not api.replicas())


def test_a_restarted_gateway_hears_from_all_its_members_before_it_routes(stand_in, gateway, monkeypatch):
    monkeypatch.setattr("truestep.fleet.gateway.HEARTBEATS_TO_GATHER", 1.25)
    stale, updated, other = stand_in(), stand_in(), stand_in("other")
    updated.versions[None] = "v1", time.time()
    api = gateway(member_timeout=600)
    api.post(JOIN_PATH, **heartbeat(stale.url))
    eventually(lambda: api.state(stale) == "live")
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(api.served_by, model=name) for name in ("m", "other")]
        time.sleep(0.2)
        for late in (updated, other):
            api.post(JOIN_PATH, **heartbeat(late.url))
        assert [call.result() for call in calls] == [updated.url, other.url]


def test_a_draining_gateway_keeps_its_members_for_its_last_streams(stand_in, gateway, monkeypatch):
    a, b = stand_in(), stand_in()
    a.faults = b.faults = [("pause", 2)]
    api = gateway(member_timeout=600, drain_seconds=60)
    for each in (a, b):
        api.post(JOIN_PATH, **heartbeat(each.url))
    eventually(lambda: api.state(a) == api.state(b) == "live")
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(api.events, "/v1/completions", prompt="Hi", seed=1)
        eventually(lambda: a.paused or b.paused)
        api.server.stop()
        eventually(lambda: api.server.listener.fileno() < 0)
        later = SimpleNamespace(monotonic=lambda: time.monotonic() + 601)
        monkeypatch.setattr("truestep.fleet.registry.time", later)
        time.sleep(0.1)
        (a if a.paused else b).stop()
        assert text_of(stream.result()) == "".join(words(1))


def test_a_quiet_member_expires_and_a_restarted_one_starts_afresh(stand_in, gateway):
    a, listed = stand_in("a"), stand_in("listed")
    api = gateway(listed, member_timeout=0.5)
    eventually(lambda: api.post(JOIN_PATH, **heartbeat(a.url)) and api.state(a) == "live")
    for member in (heartbeat(listed.url), heartbeat(listed.url + "/encoder", "encoder")):
        api.post(JOIN_PATH, **member)
    eventually(lambda: not api.server.fleet.registry.members)
    assert list(api.replicas()) == [listed.url]
    api.refusal("/v1/completions", 503, model="a")  # it may come back, so this is no 404

    api = gateway(member_timeout=600)
    backends = api.server.fleet.registry.peers
    api.post(JOIN_PATH, **heartbeat(a.url))
    before = backends[a.url]
    api.post(JOIN_PATH, **heartbeat(a.url, instance="2"))
    api.post(LEAVE_PATH, **heartbeat(a.url))  # the old process's late goodbye
    assert backends[a.url] is not before


def test_joining_needs_the_key_or_a_gateway_on_loopback(stand_in, gateway, join, caplog):
    a, listed = stand_in(key="its own"), stand_in()
    open_to_all = gateway(listed, host="0.0.0.0")
    assert "--api-key" in open_to_all.refusal(JOIN_PATH, 403, **heartbeat(a.url))["message"]
    api = gateway(host="0.0.0.0", api_key="k")
    with caplog.at_level(logging.WARNING, "truestep"):
        stranger = join(api.url, a.url, key="wrong")
        eventually(lambda: "--register-api-key" in caplog.text)
        assert not api.replicas() and not stranger.done()
        join(api.url, a.url, key="k")
        eventually(lambda: "cannot use us: it refuses our API key" in caplog.text)
    for bad in (
        heartbeat("file:///x"),
        heartbeat(a.url, "king"),
        heartbeat("http://0.0.0.0:1", "encoder"),
        {},
    ):
        api.refusal(JOIN_PATH, **bad)


def test_loopback_addresses_mean_nothing_to_other_machines(gateway):
    api = gateway(api_key="k")
    api.post(JOIN_PATH, **heartbeat("http://localhost:1", "encoder"))

    async def from_afar(url):
        transport = httpx.ASGITransport(api.server.config.app, client=("192.0.2.7", 1))
        async with httpx.AsyncClient(transport=transport, headers=api.http.headers) as http:
            return (await http.post(api.url + JOIN_PATH, json=heartbeat(url, "encoder"))).json()

    def ask(url):
        return asyncio.run_coroutine_threadsafe(from_afar(url), api.server._loop).result()

    assert "--advertise-url" in ask("http://127.0.0.1:2")["error"]["message"]
    assert ask(ELSEWHERE)["encoders"] == [ELSEWHERE]


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "127.1", "LocalHost", "a.localhost.", "0.0.0.0", "0", "[::]", "[::1]"]
)
def test_a_local_address_is_refused_for_a_remote_gateway(host):
    remote, url = ["http://127.0.0.1:1", "http://gateway.invalid"], f"http://{host}:8000"
    with pytest.raises(ConfigError, match="--advertise-url"):
        JoinSettings(register=remote).advertised(url)
    with pytest.raises(ConfigError, match="--advertise-url"):
        JoinSettings(register=remote, advertise_url=url).advertised(ELSEWHERE)
    assert JoinSettings(register=remote, advertise_url=ELSEWHERE).advertised(url) == ELSEWHERE


def test_a_wildcard_is_loopback_to_a_local_gateway():
    settings = JoinSettings(register=["http://localhost:1"])
    assert settings.advertised("http://0.0.0.0:80") == "http://127.0.0.1:80"
    assert settings.advertised("https://[::]:80") == "https://[::1]:80"


@pytest.mark.parametrize("command", ["serve", "encoder"])
@pytest.mark.parametrize(
    "flags", ["--register http://gateway.invalid", f"--advertise-url {ELSEWHERE}", "--register x"]
)
def test_a_bad_address_fails_before_the_model_loads(capsys, monkeypatch, command, flags):
    monkeypatch.setattr("truestep.tools.cli.servers.prepare_process", lambda _: pytest.fail("it went on"))
    assert main([command, "m", "--port", "0", *flags.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "--advertise-url" in line or "--register" in line


def test_a_replica_finds_encoders_and_keeps_them_while_the_gateway_is_away(tmp_path, stack, gateway, join):
    vlm = save_tiny_vlm(tmp_path, "idefics3")
    worker = stack.enter_context(working(vlm))
    replica = stack.enter_context(serving(vlm, discover_encoders=True))
    image = {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(photo(0)).decode()},
    }
    ask = {"model": NAME, "messages": [{"role": "user", "content": [image]}], "max_tokens": 2, "seed": 0}
    path = "/v1/chat/completions"

    with gateway_for(member_timeout=600) as first:
        join(first.url, replica.url, set_encoders=replica.engine.set_encoders)
        eventually(lambda: first.state(replica) == "live")
        assert "encoder" in first.refusal(path, 503, **ask)["message"] and first.state(replica) == "live"
        first.post(JOIN_PATH, **heartbeat(worker.url, "encoder"))
        eventually(lambda: replica.engine.encoders)
        assert first.post(path, **ask)["choices"] == replica.post(path, **ask)["choices"]
        assert first.metric("truestep:encoder_images_total", backend=worker.url) == 1

    # The worker is slower to rejoin than the replica.
    with gateway_for(member_timeout=600, port=first.port) as second:
        eventually(lambda: second.state(replica) == "live")
        time.sleep(0.2)
        assert [encoder["url"] for encoder in replica.engine.encoders] == [worker.url]
    gateway(member_timeout=0.2, port=first.port)
    eventually(lambda: not replica.engine.encoders)
