import json
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
import safetensors.torch
import torch

from tests.server.reference import BROADCAST_ROUTES, Reference
from tests.support.families import save_family
from tests.support.models import save_lora
from tests.support.server import ENDLESS, KEY, eventually, serving
from tests.support.training import (
    IDS,
    broadcast_packed,
    free_port,
    served_scores,
    trained,
    trainer_group,
    trainer_scores,
)
from truestep import CheckpointError, Client, FleetUnavailableError, InvalidRequestError

STREAM = "/update_weights_from_stream"
LONG = ENDLESS | {"prompt": [[5 + i] for i in range(16)]}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("root") / "small", "llama")


@pytest.fixture
def api(small):
    settings = {"weight_transfer": "gloo", "update_root": str(small.parent), "kv_cache_dtype": "float32"}
    with serving(small, api_key=KEY, update_timeout=60, **settings) as served:
        yield served


@pytest.fixture
def model(small):
    return trained(small, dtype=torch.float32)


def with_header(**entries):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text


def test_it_is_all_off_unless_enabled_and_behind_the_key(small, api):
    with serving(small) as plain:
        for path in (STREAM, "/pause", "/resume", "/sleep", "/wake_up", *BROADCAST_ROUTES):
            assert "--weight-transfer" in plain.refusal(path, 403)["message"]
            assert api.http.post(path, headers={"Authorization": "Bearer other"}).status_code == 401
            assert api.http.post(path, headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
        assert plain.http.get("/server_info").json()["vllm_config"]["weight_transfer_config"] is None
    with serving(small, update_root=str(small)) as from_disk:
        from_disk.refusal(STREAM, 403)


def test_a_stream_is_taken_whole_or_not_at_all(api, small, model):
    before, data = served_scores(api), safetensors.torch.save(model.state_dict())
    huge = {"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 4 << 40]}
    for content, cause in [
        (b"", "ends inside its header"),
        (data[:-1], "ends in model.norm.weight"),
        (data + b" ", "goes on after"),
        (b"\x80\x04 a pickle", "not safetensors"),
        (with_header(x=1), "not valid"),
        (with_header(x=huge), "in float32 has"),
        (with_header(x=huge | {"shape": [2]}), "offsets of x"),
        (with_header(x=huge | {"dtype": "F64"}), "has type F64"),
        (data[:-4] + b"\xff" * 4, "NaN"),
    ]:
        reply = api.http.post(STREAM, content=content)
        assert reply.status_code == 400 and cause in reply.text
    for length in (len(data), 1 << 40):
        with closing(HTTPConnection(api.url.removeprefix("http://"))) as cut:
            headers = {"Authorization": f"Bearer {KEY}", "Content-Length": str(length)}
            cut.request("POST", STREAM, data[:-9], headers)
            assert length == len(data) or cut.getresponse().status == 413

    def slowly():
        yield data[:5000]
        assert served_scores(api) == before
        yield data[5000:]

    assert api.http.post(STREAM + "?weight_version=7", content=slowly()).json()["weights_version"] == "7"
    assert served_scores(api) == pytest.approx(trainer_scores(model), abs=0.001)
    from_memory = api.http.post(STREAM, content=(small / "model.safetensors").read_bytes()).json()
    assert from_memory == api.post("/update_weights_from_disk", model_path="small")


def test_a_stream_that_waits_for_a_long_request_is_dropped_if_its_sender_leaves(api, model, monkeypatch):
    before, never_idle = served_scores(api), Future()
    monkeypatch.setattr(api.engine.core, "when_idle", lambda action: never_idle)
    with closing(HTTPConnection(api.url.removeprefix("http://"))) as sender:
        data = safetensors.torch.save(model.state_dict())
        sender.request("POST", STREAM, data, {"Authorization": f"Bearer {KEY}"})
        eventually(lambda: api.engine.updates.pending)
    with pytest.raises(CancelledError):
        never_idle.result(30)  # well within the server's --update-timeout
    assert served_scores(api) == before


@pytest.mark.parametrize("buffer_bytes", [0, 50_000])
def test_weights_come_by_broadcast(api, model, monkeypatch, buffer_bytes):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    check, before, weights = Reference(api).check, served_scores(api), model.state_dict()
    assert "no group" in api.refusal("/start_weight_update")["message"]
    info = {"master_address": "127.0.0.1", "master_port": free_port(), "rank_offset": 1, "world_size": 2}
    if buffer_bytes:
        info |= {"packed": True, "packed_buffer_size_bytes": buffer_bytes}

    def manifest(names):
        shapes = [list(weights[name].shape) for name in names]
        return {"update_info": {"names": names, "dtype_names": ["float32"] * len(names), "shapes": shapes}}

    with ThreadPoolExecutor(1) as pool:
        joined = pool.submit(trainer_group, info)
        check("/init_weight_transfer_engine", {"init_info": info})
        group = joined.result()
        del joined
        check("/start_weight_update")
        for names in (list(weights)[:5], list(weights)[5:]):
            received = pool.submit(check, "/update_weights", manifest(names))
            broadcast_packed([weights[name] for name in names], group, buffer_bytes)
            received.result()
            assert served_scores(api) == before
        check("/finish_weight_update")
    after = served_scores(api)
    assert after == pytest.approx(trainer_scores(model), abs=0.001)
    check("/start_weight_update")
    del group  # the trainer has died
    assert "broadcast of" in api.refusal("/update_weights", **manifest(list(weights)))["message"]
    assert "no update" in api.refusal("/finish_weight_update")["message"]
    assert served_scores(api) == after


def test_a_pause_holds_requests_for_the_next_weights(api, model):
    assert api.post("/pause?mode=wait") == {"status": "paused"}
    assert api.http.get("/is_paused").json()["is_paused"] and api.http.get("/health").json()["is_paused"]
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(served_scores, api)
        eventually(lambda: api.metric("truestep:num_requests_waiting") == 1)
        api.http.post(STREAM, content=safetensors.torch.save(model.state_dict())).raise_for_status()
        api.post("/sleep")
        api.post("/resume")
        assert not held.done()
        api.post("/wake_up")
        assert held.result() == pytest.approx(trainer_scores(model), abs=0.001)
        api.post("/sleep?level=0")
        held = pool.submit(api.refusal, "/v1/completions", 503, prompt=IDS)
        eventually(lambda: api.metric("truestep:num_requests_waiting") == 1)
        api.engine.close()
        assert "closed" in held.result()["message"]


@pytest.mark.parametrize("path", ["/pause", "/sleep"])
def test_running_requests_are_aborted_unless_they_are_kept(api, path):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(api.refusal, "/v1/completions", 503, **LONG)
        eventually(lambda: api.engine.core.started_calls)
        api.post("/pause?mode=keep")
        assert not running.done()
        api.post(path)
        assert "aborted" in running.result()["message"]


def test_a_sleeping_server_says_so(api):
    before = served_scores(api)
    for query in ("/sleep?level=3", "/sleep?level=x", "/pause?mode=x", "/wake_up?tags=x"):
        assert api.refusal(query)["param"] in query
    assert api.post("/sleep?level=2") == api.post("/sleep") == {"is_sleeping": True}
    assert api.http.get("/health").raise_for_status().json()["is_sleeping"]
    assert api.refusal("/v1/completions", 503, prompt=IDS)["code"] == "model_asleep"
    api.post("/reset_prefix_cache")
    assert api.post("/wake_up?tags=weights") == {"is_sleeping": True}
    assert api.post("/wake_up?tags=weights&tags=kv_cache") == api.post("/wake_up") == {"is_sleeping": False}
    assert served_scores(api) == before


def test_a_client_controls_all_its_servers(api, small, model):
    save_lora(small, small.parent / "lora")
    settings = {"weight_transfer": "stream", "update_root": str(small.parent), "kv_cache_dtype": "float32"}
    with serving(small, **settings) as other, Client([api.url, other.url], api_key=KEY) as client:

        def reported(field):
            return [report.get(field) for report in client.health().values()]

        before, version = served_scores(api), client.update_weights(model.named_parameters())
        assert reported("weights_version") == [version] * 2
        assert served_scores(api) == served_scores(other) == pytest.approx(trainer_scores(model), abs=0.001)
        with pytest.raises(CheckpointError, match="shape"):
            client.update_weights(model.state_dict() | {"lm_head.weight": torch.ones(1)})
        assert client.update_weights("small", "first") == "first"
        client.load_adapter("a", "lora")
        client.pause()
        client.sleep(2)
        assert reported("is_paused") == reported("is_sleeping") == [True] * 2
        client.wake_up(["weights", "kv_cache"])
        client.resume()
        assert served_scores(other) == before
        assert client.score(IDS[:1], [IDS[1:]], model="a")["data"][0]["token_logprobs"] != before
        client.unload_adapter("a")
        with pytest.raises(InvalidRequestError, match="'a'"):
            client.unload_adapter("a")
        other.engine.close()
        assert reported("ok") == [True, False]
        with pytest.raises(FleetUnavailableError, match="1 of 2") as failure:
            client.update_weights("small")
        assert list(failure.value.causes) == [other.url]
