"""What a client of the gateway gets when backends fail."""

import errno
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from aiohttp import web

from tests.fleet.stand_ins import TOKENS, event, text_of, words
from tests.support.server import eventually

PATH = "/v1/completions"
BREAKS = ["die", "cut", "end", "garble", "engine_stopped"]


def sharing_faults(*backends):
    """Whichever is asked first gets the first fault."""
    for backend in backends:
        backend.faults = backends[0].faults
    return backends[0].faults


def test_a_native_stream_survives_a_death_at_any_point(stand_in, gateway):
    a, b = stand_in(), stand_in()
    api, faults = gateway(a, b), sharing_faults(a, b)
    for how in BREAKS:
        # Before any output, between choices, mid-way, before the usage, and before [DONE].
        for after in (0, 1, 7, 2 * TOKENS, 2 * TOKENS + 1):
            faults.append((how, after))
            chunks = api.events(PATH, prompt="Hi", n=2, seed=5, stream_options={"include_usage": True})
            assert [text_of(chunks, index) for index in (0, 1)] == [
                "".join(words(5, index)) for index in (0, 1)
            ]
            assert len(chunks) == 2 * TOKENS + 1 and "usage" in chunks[-1]
            assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
            assert "progress" not in json.dumps(chunks) and not faults


def test_an_unseeded_stream_keeps_its_seed_through_many_deaths(stand_in, gateway):
    a, b = stand_in(), stand_in()
    api = gateway(a, b, retries=1)
    sharing_faults(a, b).extend([("die", 1)] * 4)
    first, second = (text_of(api.events(PATH, prompt="Hi")) for _ in range(2))
    seeds = {body["resume"]["seed"] for body in a.requests + b.requests}
    assert {first, second} == {"".join(words(seed)) for seed in seeds} and len(seeds) == 2
    assert api.metric("truestep:gateway_resumed_streams_total") == 4


def test_only_the_same_fingerprint_finishes_a_stream(stand_in, gateway):
    a, b, other = stand_in(), stand_in(fingerprint="int8"), stand_in(native=False)
    b.healthy = other.healthy = False
    api = gateway(a, b, other)
    a.faults.append(("pause", 2))
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(api.events, PATH, prompt="Hi", seed=1)
        eventually(lambda: a.paused)
        b.healthy = other.healthy = True
        eventually(lambda: api.state(b) == api.state(other) == "live")
        a.stop()
        *chunks, last = stream.result()
    assert text_of(chunks) == "".join(words(1)[:2]) and not b.requests + other.requests
    assert last["error"]["code"] == "fleet_unavailable" and "same bits" in last["error"]["message"]


@pytest.mark.parametrize("kind", [{"native": False}, {"fingerprint": None}])
def test_other_streams_are_retried_before_the_first_byte_and_fail_loudly_after(stand_in, gateway, kind):
    a, b = stand_in(**kind), stand_in(**kind)
    api, faults = gateway(a, b), sharing_faults(a, b)
    for how in BREAKS:
        faults.append((how, 0))
        assert text_of(api.events(PATH, prompt="Hi")) == "".join(words(0))
        faults.append((how, 3))
        *chunks, last = api.events(PATH, prompt="Hi")
        assert text_of(chunks) == "".join(words(0)[:3]) and "broke off" in last["error"]["message"]
    faults.append(("die", 3))
    with pytest.raises(openai.APIError, match="broke off"):
        list(api.openai.chat.completions.create(model="m", messages=[], stream=True))
    assert not any("resume" in body or "seed" in body for body in a.requests + b.requests)


def test_a_whole_reply_is_retried_whatever_fails(stand_in, gateway):
    a, b = stand_in(), stand_in()
    api, faults = gateway(a, b), sharing_faults(a, b)
    redirect = web.Response(status=307, headers={"Location": b.url + PATH})
    for fault in (500, 502, 503, 429, 408, 401, ("die", 0), redirect):
        before = len(a.requests), len(b.requests)
        faults.append(fault)
        assert api.complete("Hi")["choices"][0]["text"] == "".join(words(0))
        assert (len(a.requests), len(b.requests)) == (before[0] + 1, before[1] + 1)


def test_a_bad_request_is_never_retried_and_blames_nobody(stand_in, gateway):
    a, b = stand_in(), stand_in()
    api, faults = gateway(a, b), sharing_faults(a, b)
    statuses = (400, 403, 404, 409, 413, 422, 501)
    for status in statuses:
        for stream in (False, True):
            faults.append(status)
            reply = api.http.post(PATH, json={"prompt": "Hi", "stream": stream})
            assert (reply.status_code, reply.json()["error"]["message"]) == (status, f"told to say {status}")
    faults.append(web.json_response({"error": {"message": "NaN", "code": "numerical_error"}}, status=500))
    assert api.http.post(PATH, json={"prompt": "Hi"}).status_code == 500
    faults.append(("numerical_error", 2))
    assert api.events(PATH, prompt="Hi")[-1]["error"]["code"] == "numerical_error"
    assert len(a.requests + b.requests) == 2 * len(statuses) + 2
    assert api.metric("truestep:gateway_attempts_total", outcome="failed") == 0


def test_retries_are_bounded_and_the_error_has_each_cause(stand_in, gateway, caplog):
    failing, dead = stand_in(), stand_in()
    api = gateway(failing, dead, retries=2)
    dead.stop()
    failing.faults += [500] * 9
    message = api.refusal(PATH, 503, prompt="Hi", stream=True)["message"]
    assert f"{failing.url}: it answered 500" in message and f"{dead.url}: cannot connect" in message
    assert len(failing.requests) == 3
    assert "told to say" in message and "told to say" not in caplog.text  # it might quote a prompt
    failing.faults[:] = [429] * 9
    assert api.refusal(PATH, 429, prompt="Hi")["code"] == "overloaded"
    assert api.http.post("/score", json={}).json()["error"].startswith("no server")


def test_a_request_that_kills_its_servers_does_not_get_the_whole_fleet(stand_in, gateway, monkeypatch):
    monkeypatch.setattr("truestep.net.http.KEEP_ALIVE_SECONDS", 0)  # the dead keep no connections
    backends = [stand_in() for _ in range(4)]
    api = gateway(*backends, retries=1)
    sharing_faults(*backends).extend(["crash"] * 4)
    api.refusal(PATH, 503, prompt="Hi")
    assert sorted(len(backend.requests) for backend in backends) == [0, 0, 1, 1]


def test_a_stream_resumes_past_replicas_that_are_busy_or_die_at_once(stand_in, gateway):
    a, b = stand_in(), stand_in()
    api, faults = gateway(a, b), sharing_faults(a, b)
    faults += [("cut", 2), 429, ("die", 0), ("die", 2), 503, 409]
    assert text_of(api.events(PATH, prompt="Hi", seed=2)) == "".join(words(2)) and not faults


def test_a_draining_backend_keeps_its_stream_and_gets_no_more(stand_in, gateway):
    a, b = stand_in(), stand_in()
    b.healthy = False
    api = gateway(a, b)
    a.faults.append(("pause", 2))
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(api.events, PATH, prompt="Hi", seed=1)
        eventually(lambda: a.paused)
        a.drain()
        b.healthy = True
        eventually(lambda: (api.state(a), api.state(b)) == ("down", "live"))
        assert api.served_by() == b.url
        a.paused = False
        assert text_of(stream.result()) == "".join(words(1)) and len(b.requests) == 1


def test_a_frozen_backend_is_left_but_a_silent_one_is_waited_for(stand_in, gateway):
    a, b = stand_in(), stand_in()
    b.healthy, a.paused = False, True
    api = gateway(a, b, probe_timeout=1.0)
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(api.served_by)
        stream = pool.submit(api.events, PATH, prompt="Hi", seed=3)
        eventually(lambda: a.running == 2)
        b.healthy, enough = True, a.probes + 8  # longer than a hang takes to find
        eventually(lambda: a.probes > enough and api.state(b) == "live")
        assert a.running == 2 and not b.requests
        a.frozen = True
        assert whole.result() == b.url and text_of(stream.result()) == "".join(words(3))
    assert api.state(a) == "down" and "no probe" in api.replicas()[a.url]["problem"]
    a.frozen = a.paused = False
    eventually(lambda: api.state(a) == "live")


def test_a_backend_that_answers_only_probes_runs_out_of_time(stand_in, gateway):
    stuck = stand_in()
    stuck.paused = True
    api = gateway(stuck, reply_timeout=0.2, retries=0)
    assert "sent nothing for 0.2 s" in api.refusal(PATH, 503, prompt="Hi")["message"]


def test_a_backend_that_starts_late_or_restarts_is_taken_in(stand_in, gateway):
    a = stand_in()
    a.stop()
    api = gateway(a)
    assert api.http.get("/health").status_code == 503
    for _ in range(2):
        assert "cannot connect" in api.refusal(PATH, 503, prompt="Hi", model="m")["message"]
        a.start()
        assert api.served_by(model="m") == a.url
        a.stop()


def test_a_client_that_leaves_stops_the_backend_s_work(stand_in, gateway):
    a = stand_in()
    api = gateway(a)
    a.faults.append(("pause", 1))
    with api.http.stream("POST", PATH, json={"prompt": "Hi", "stream": True}):
        assert a.running == 1
    eventually(lambda: a.running == api.replicas()[a.url]["in_flight"] == 0)
    assert api.state(a) == "live" and len(a.requests) == 1


def test_a_stopping_gateway_ends_its_streams_with_an_error(stand_in, gateway):
    a = stand_in()
    api = gateway(a)
    a.faults.append(("pause", 1))
    with api.http.stream("POST", PATH, json={"prompt": "Hi", "stream": True}) as reply:
        api.server.stop()
        assert '"code":"engine_stopped"' in reply.read().decode()


def test_the_quirks_of_llama_cpp(stand_in, gateway):
    """A path for a name, a fingerprint that promises nothing, comments, and in old versions no [DONE]."""
    llama = stand_in("/models/a b.gguf", native=False)
    api = gateway(llama, alias={"small": llama.model})
    chunks = [
        {
            "id": "x",
            "system_fingerprint": "b1-abc",
            "choices": [{"index": 0, "text": text, "finish_reason": end}],
        }
        for text, end in (("Hi", None), ("", "stop"))
    ]
    first, last = map(event, chunks)

    def events(body):
        llama.faults.append(web.Response(body=body, content_type="text/event-stream"))
        return api.events(PATH, prompt="Hi", model="small")

    assert events(b":\n\n" + (first + last).replace(b"\n", b"\r\n")) == chunks
    assert llama.requests == [{"prompt": "Hi", "model": llama.model, "stream": True}]
    assert "broke off" in events(first)[-1]["error"]["message"]
    too_long = {
        "code": 400,
        "message": "the request exceeds the context",
        "type": "exceed_context_size_error",
    }
    assert events(b"error: %s\n\n" % json.dumps(too_long).encode()) == [{"error": too_long}]
    malformed = {"code": 500, "message": "Failed to parse messages: Missing 'role'", "type": "server_error"}
    llama.faults.append(web.json_response({"error": malformed}, status=500))
    assert api.http.post(PATH, json={}).json() == {"error": malformed}
    assert len(llama.requests) == 4


def test_a_gateway_that_is_out_of_descriptors_answers_429_and_blames_nobody(stand_in, gateway, monkeypatch):
    tries = []

    def no_socket(address):
        tries.append(address)
        raise OSError(errno.EMFILE, "Too many open files")

    api = gateway(backend := stand_in())
    connector = api.server.fleet.http.connector
    monkeypatch.setattr(connector, "_socket_factory", no_socket)
    monkeypatch.setattr(connector, "_force_close", True)
    eventually(lambda: len(tries) > 3)  # probes
    assert "ulimit -n" in api.refusal("/v1/completions", 429, prompt="Hi")["message"]
    assert api.state(backend) == "live"


def test_a_draining_replica_keeps_its_request_however_long_it_is_silent(stand_in, gateway, monkeypatch):
    api = gateway(backend := stand_in())
    [replica] = api.server.fleet.registry.peers.values()
    monkeypatch.setattr(api.server.fleet.http.connector, "_force_close", True)  # so that probes are refused
    backend.paused = True
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(api.served_by)
        eventually(lambda: backend.running)
        backend.drain()
        eventually(lambda: api.state(backend) == "down")
        eventually(lambda: "refused" in replica.problem)
        replica.heard_at, incarnation = replica.heard_at - 1000, replica.incarnation
        eventually(lambda: replica.incarnation > incarnation + 1)
        backend.paused = False
        assert reply.result() == backend.url
