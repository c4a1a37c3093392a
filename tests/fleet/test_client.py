"""`truestep.Client`. What it shares with the gateway is tested there."""

import asyncio
import json
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from aiohttp import web

from tests.fleet.stand_ins import gateway_for, text_of, words
from tests.support.server import eventually
from truestep import (
    Client,
    ConfigError,
    EngineStoppedError,
    FleetUnavailableError,
    InvalidRequestError,
    OverloadedError,
    UnknownModelError,
)

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def client(stack):
    return lambda *servers, **options: stack.enter_context(Client([s.url for s in servers], **options))


def test_each_call_reaches_its_route_by_name_or_alias(stand_in, client):
    a, b = stand_in("a", key="ka"), stand_in("b", key="kb")
    ours = client(a, b, aliases={"teacher": "b"}, api_key={a.url: "ka", b.url + "/v1": "kb"})
    calls = [
        ("chat", [MESSAGES], "/v1/chat/completions", {"messages": MESSAGES}),
        ("complete", [np.arange(2)], "/v1/completions", {"prompt": [0, 1]}),
        ("embed", [["x"]], "/v1/embeddings", {"input": ["x"]}),
        ("score", ["x", ("y",)], "/v1/logprobs", {"prompt": "x", "responses": ["y"]}),
    ]
    for name, arguments, path, body in calls:
        assert getattr(ours, name)(*arguments, model="a")["by"] == a.url
        assert asyncio.run(getattr(ours, f"a{name}")(*arguments, model="teacher"))["by"] == b.url
        assert (a.path, a.requests[-1]) == (path, body | {"model": "a"})
        assert (b.path, b.requests[-1]) == (path, body | {"model": "b"})


def test_it_finds_the_fastest_and_moves_when_that_slows_or_fails(stand_in, client):
    a, b = stand_in(), stand_in()
    ours = client(a, b)

    def settles_on(server):
        eventually(lambda: all(ours.chat(MESSAGES)["by"] == server.url for _ in range(5)))

    a.delay = 0.1
    settles_on(b)
    a.delay, b.delay = 0, 0.4
    settles_on(a)
    a.stop()
    assert ours.chat(MESSAGES)["by"] == b.url


def test_an_idle_client_sleeps_and_catches_up_with_its_next_call(stand_in, client, monkeypatch):
    monkeypatch.setattr("truestep.fleet.client.SLEEP_AFTER_SECONDS", 0.01)
    a, b = stand_in(), stand_in()
    ours = client(a, b)
    first = ours.chat(MESSAGES)["by"]
    updated = a if first == a.url else b  # the other would be next

    def silent():
        before = updated.probes
        time.sleep(0.7)
        return updated.probes == before

    eventually(silent)
    updated.versions[None] = "v1", time.time()
    assert ours.chat(MESSAGES)["by"] == updated.url


def test_streams_resume_sync_and_async(stand_in, client):
    a, b = stand_in(), stand_in()
    a.faults = b.faults = [("die", 2), None, ("cut", 4)]
    ours = client(a, b)

    async def read():
        return [chunk async for chunk in await ours.acomplete("Hi", seed=4, stream=True)]

    assert (
        text_of(ours.complete("Hi", seed=4, stream=True)) == text_of(asyncio.run(read())) == "".join(words(4))
    )
    assert len(a.requests + b.requests) == 4


def test_a_slow_reader_gets_what_has_arrived_though_the_server_then_hangs(stand_in, client):
    a = stand_in(native=False)
    a.faults.append(("pause", 1))
    ours = client(a, probe_timeout=1.0)
    chunks = ours.complete("Hi", stream=True)
    a.paused = False
    eventually(lambda: not a.running)
    a.frozen = True
    [backend] = ours._background()._shared.result().registry.peers.values()
    eventually(lambda: backend.state == "down")
    assert text_of(chunks) == "".join(words(0))


def test_a_stream_survives_its_gateway(stand_in, client, stack):
    a = stand_in()
    gateways = [stack.enter_context(gateway_for(a)) for _ in range(2)]
    a.faults.append(("pause", 2))
    chunks = client(*gateways).complete("Hi", stream=True)
    read = [next(chunks), next(chunks)]
    [busy] = [each for each in gateways if each.replicas()[a.url]["in_flight"]]
    busy.server.stop()
    eventually(lambda: not a.running)
    a.paused = False
    read += chunks
    assert text_of(read) == "".join(words(a.requests[0]["resume"]["seed"])) and len(a.requests) == 2
    assert "progress" not in json.dumps(read)


def test_leaving_a_stream_or_cancelling_a_call_stops_the_work(stand_in, client):
    a = stand_in()
    ours = client(a)
    a.faults.append(("pause", 1))
    for _ in ours.complete("Hi", stream=True):
        break
    eventually(lambda: not a.running)

    async def cancel():
        call = asyncio.create_task(ours.acomplete("Hi"))
        await asyncio.to_thread(eventually, lambda: a.running)
        call.cancel()

    asyncio.run(cancel())
    eventually(lambda: not a.running)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(ours.complete, "Hi")
        eventually(lambda: a.running)
        ours.close()
        assert isinstance(call.exception(), EngineStoppedError)
    with pytest.raises(EngineStoppedError):
        ours.complete("Hi")


def test_when_all_fail_one_error_has_each_cause_and_the_status_file_says_so(stand_in, client, tmp_path):
    servers = dead, stuck, *failing = [stand_in() for _ in range(6)]
    dead.stop()
    stuck.paused = True
    for server in failing:
        server.faults += [500] * 9
    (real := tmp_path / "real.json").write_text('{"step": 7, "is_running": true, "name": "é"}', "utf-8-sig")
    real.chmod(0o640)
    (status := tmp_path / "status.json").symlink_to(real)
    with real.open("rb") as earlier_reader, pytest.raises(FleetUnavailableError) as raised:
        try:
            client(*servers, status_file=status, retries=1, timeout=1.0).chat(MESSAGES)
        finally:
            assert json.load(earlier_reader)["is_running"]  # replaced, not rewritten
    causes = pickle.loads(pickle.dumps(raised.value)).causes
    assert causes.keys() == {server.url for server in servers} and all(
        url in str(raised.value) for url in causes
    )
    assert "cannot connect" in causes[dead.url] and "sent nothing" in causes[stuck.url]
    assert [len(server.requests) for server in failing] == [1] * 4
    assert json.loads(status.read_text()) == {"step": 7, "is_running": False, "name": "é"}
    assert status.is_symlink() and real.stat().st_mode & 0o777 == 0o640 and len(list(tmp_path.iterdir())) == 2


def test_a_missing_status_file_is_made_and_a_damaged_one_kept(stand_in, client, tmp_path):
    dead = stand_in()
    dead.stop()
    (tmp_path / "damaged").write_text('{"step": ')
    for name in ("new/status", "damaged"):
        with pytest.raises(FleetUnavailableError) as raised:
            asyncio.run(client(dead, status_file=tmp_path / name).aembed("x"))
    assert json.loads((tmp_path / "new/status").read_text()) == {"is_running": False}
    assert (tmp_path / "damaged").read_text() == '{"step": ' and "not be updated" in raised.value.__notes__[0]


def test_other_errors_leave_the_status_file_alone(stand_in, client, tmp_path):
    a = stand_in(native=False)
    ours = client(a, status_file=tmp_path / "status", retries=1)
    a.faults += [400, 429, 429, ("die", 1)]
    with pytest.raises(InvalidRequestError, match="told to say 400"):
        ours.chat(MESSAGES)
    with pytest.raises(OverloadedError):
        ours.chat(MESSAGES)
    with pytest.raises(FleetUnavailableError, match="broke off"):
        list(ours.chat(MESSAGES, stream=True))
    with pytest.raises(UnknownModelError):
        ours.chat(MESSAGES, model="nobody")
    with pytest.raises(InvalidRequestError, match="JSON"):
        ours.complete(object())
    first, unlike = stand_in(), stand_in(fingerprint="int8")
    first.faults.append(("pause", 1))
    chunks = client(first, unlike, status_file=tmp_path / "status").complete("Hi", stream=True)
    first.stop()
    with pytest.raises(FleetUnavailableError, match="same bits"):
        list(chunks)
    assert not list(tmp_path.iterdir())


def test_an_adapter_that_has_just_gone_is_unknown_and_no_failure(stand_in, client, tmp_path, monkeypatch):
    monkeypatch.setattr("truestep.net.peers.PROBE_INTERVAL", 600)
    a = stand_in()
    a.versions["tuned"] = "t1", None
    ours = client(a, status_file=tmp_path / "status", retries=0)
    ours.chat(MESSAGES, model="tuned")
    del a.versions["tuned"]
    a.faults.append(web.json_response({"error": {"code": "model_not_found"}}, status=404))
    with pytest.raises(UnknownModelError):
        ours.chat(MESSAGES, model="tuned")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_can_use_it_and_a_dropped_one_ends(stand_in):
    a = stand_in()
    before = set(threading.enumerate())
    ours = Client(a.url)
    ours.chat(MESSAGES)
    [thread] = [t for t in set(threading.enumerate()) - before if t.name == "truestep-client"]
    if not (child := os.fork()):
        try:
            ours.chat(MESSAGES)
            ours.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    ours.chat(MESSAGES)
    assert len(a.requests) == 3
    del ours
    eventually(lambda: not thread.is_alive())


@pytest.mark.parametrize(
    "options",
    [
        *({"urls": []}, {"urls": ["localhost:1"]}, {"retries": -1}, {"timeout": 0}, {"status_file": "."}),
        *({"aliases": {"a": 1}}, {"api_key": "a\nb"}, {"api_key": {"http://other": "k"}}),
    ],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ConfigError):
        Client(**{"urls": ["http://127.0.0.1:1"]} | options)
