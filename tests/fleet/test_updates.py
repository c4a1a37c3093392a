"""Adapters and weights across replicas."""

import shutil
import time
from unittest.mock import Mock

import pytest
from safetensors.torch import load, save

from tests.fleet.stand_ins import gateway_for
from tests.support.models import save_lora, save_tiny_llama
from tests.support.server import NAME, eventually, serving
from truestep.errors import ConfigError, OverloadedError
from truestep.fleet.journal import Journal
from truestep.net.ledger import FROM_STREAM, NEEDS_HEADER, NEWS_HEADER, NUMBER_HEADER

LOAD, UNLOAD, WEIGHTS = "/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/update_weights_from_disk"


def users(api, model):
    """Who gets requests for it: an idle backend that has had few is tried first, so these reach all."""
    for backend in api.server.fleet.registry.peers.values():
        backend.latency.__init__()
    return {api.served_by(model=model) for _ in range(8)}


def test_updates_reach_every_real_replica(tiny_model, tmp_path, gateway, stack):
    save_lora(tiny_model, tmp_path / "lora")
    (save_tiny_llama(tmp_path / "next", seed=1) / "tokenizer.json").unlink()  # or each update would load it
    replicas = [stack.enter_context(serving(tiny_model, update_root=str(tmp_path))) for _ in range(2)]
    api = gateway(*replicas)

    def answers(model):
        """The same from the gateway and from each replica."""
        [text] = {each.complete("Hi", model=model, seed=1)["choices"][0]["text"] for each in (api, *replicas)}
        assert api.openai.models.retrieve(model).replicas == 2
        return text

    before = answers(NAME)
    assert "below --update-root" in api.refusal(LOAD, lora_name="tuned", lora_path="nowhere")["message"]
    assert [each["success"] for each in api.post(LOAD, lora_name="tuned", lora_path="lora")["replicas"]] == [
        True
    ] * 2
    tuned = answers("tuned")
    assert api.post(WEIGHTS, model_path="next", weight_version=7)["weights_version"] == "7"
    assert len({before, tuned, answers(NAME), answers("tuned")}) == 4
    assert api.http.post("/reset_prefix_cache").json()["success"]
    api.post(UNLOAD, lora_name="tuned")
    api.refusal("/v1/completions", 404, prompt="Hi", model="tuned")

    replicas[0].post(WEIGHTS, model_path="next", weight_version=8)  # behind the gateway's back
    eventually(lambda: api.replicas()[replicas[1].url]["missed_updates"] == [NAME])
    assert {api.complete("Hi", max_tokens=1)["weights_version"] for _ in range(4)} == {"8"}


def test_neither_a_weight_format_nor_a_reused_label_hides_who_took_an_update(
    tiny_model, tmp_path, gateway, stack
):
    weights = (tiny_model / "model.safetensors").read_bytes()
    for path, low_byte in (("a/next", b"1"), ("b/next", b"1"), ("b/last", b"2")):
        (tmp_path / path).mkdir(parents=True)
        shutil.copy(tiny_model / "config.json", tmp_path / path)
        (tmp_path / path / "model.safetensors").write_bytes(weights[:-4] + low_byte + weights[-3:])
    a = stack.enter_context(serving(tiny_model, update_root=str(tmp_path / "a")))
    b = stack.enter_context(serving(tiny_model, update_root=str(tmp_path / "b"), quantization="int8"))
    api = gateway(a, b)

    def missed():
        return [api.replicas()[each.url]["missed_updates"] for each in (a, b)]

    api.post(WEIGHTS, model_path="next")
    assert missed() == [[], []]
    for name in ("next", "last"):
        api.post(WEIGHTS, model_path=name, weight_version="latest")
    assert missed() == [[NAME], []]
    b.engine.close()
    eventually(lambda: api.state(b) == "down")


def test_a_replica_that_missed_the_weights_gets_no_traffic_until_it_has_them(stand_in, gateway):
    a, b, other = stand_in(), stand_in(), stand_in("other")
    api = gateway(a, b, other)
    assert "several" in api.refusal(WEIGHTS, model_path="v1")["message"]
    api.refusal(WEIGHTS, 404, model_path="v1", model="nobody")
    api.post(LOAD, lora_name="tuned", lora_path="t1", model="m")
    b.takes_updates = False
    reply = api.post(f"{WEIGHTS}?model=m", model_path="v1")
    assert [(each["url"], each["success"]) for each in reply["replicas"]] == [(a.url, True), (b.url, False)]
    assert not other.requests and api.replicas()[b.url]["missed_updates"] == ["m", "tuned"]
    second = gateway(a, b)
    assert users(api, "m") == users(api, "tuned") == users(second, "m") == {a.url}

    a.takes_updates = False
    a.stop()
    a.start()  # with its first weights
    eventually(lambda: "answered 500" in (api.replicas()[a.url]["update_problem"] or ""))
    assert "missed an update" in api.refusal("/v1/completions", 503, model="m")["message"]
    a.takes_updates = b.takes_updates = True
    eventually(lambda: users_or_none(api, "tuned") == {a.url, b.url})
    assert [{name: each.versions[name][0] for name in each.versions} for each in (a, b)] == [
        {None: "v1", "tuned": "t1"}
    ] * 2
    second.post(WEIGHTS, model_path="v2")
    eventually(lambda: api.http.get("/v1/models/m").json().get("weights_id") == "v2")


def users_or_none(api, model):
    return users(api, model) if api.http.get(f"/v1/models/{model}").is_success else None


def test_a_replica_of_the_first_release_that_applies_an_update_late_takes_nobody_back(stand_in, gateway):
    a, b = stand_in(), stand_in()
    api = gateway(a, b)
    api.post(WEIGHTS, model_path="v1")
    api.post(WEIGHTS, model_path="v2")
    b.versions[None] = "v1", time.time()
    eventually(lambda: b.versions[None][0] == "v2")
    assert [body["model_path"] for body in a.requests] == ["v1", "v2"]


def test_a_replica_that_missed_an_adapter_still_serves_the_model(stand_in, gateway):
    a, b, c = stand_in(), stand_in(), stand_in(native=False)
    api = gateway(a, b, c)
    everyone = {a.url, b.url, c.url}
    b.takes_updates = False
    api.post(LOAD, lora_name="tuned", lora_path="t1")
    assert users(api, "tuned") == {a.url, c.url} and users(api, "m") == everyone
    assert api.replicas()[b.url]["missed_updates"] == ["tuned"]

    a.takes_updates, b.takes_updates, c.takes_updates = False, True, False
    api.post(LOAD, lora_name="tuned", lora_path="t2", load_inplace=True)
    assert users(api, "tuned") == {b.url}
    api.post("/generate", lora_path="tuned")
    assert b.requests[-1] == {"lora_path": "tuned"}
    a.takes_updates = c.takes_updates = True
    eventually(lambda: users(api, "tuned") == everyone)

    b.takes_updates = False
    api.post(UNLOAD, lora_name="tuned")
    api.refusal("/v1/completions", 404, model="tuned")
    assert [card.id for card in api.openai.models.list()] == ["m"]
    b.takes_updates = True
    eventually(lambda: "tuned" not in b.versions)
    api.post(LOAD, lora_name="tuned", lora_path="t3")
    assert users(api, "tuned") == everyone


def test_an_update_that_nobody_took_changes_nothing(stand_in, gateway):
    a, b = stand_in(), stand_in()
    api = gateway(a, b)
    a.faults += [500, 500]
    b.faults += [400, 503]
    assert api.refusal(WEIGHTS, model_path="v1")["message"] == "told to say 400"
    assert a.url in api.refusal(WEIGHTS, 503, model_path="v1")["message"]
    assert "taken" in api.refusal(LOAD, lora_name="m", lora_path="t1")["message"]
    assert users(api, "m") == {a.url, b.url}


def test_an_update_is_not_sent_twice_when_its_connection_breaks(stand_in, gateway):
    a = stand_in()
    api = gateway(a)
    a.faults.append("hang up")
    assert (
        "connection broke"
        in api.refusal("/v1/load_lora_adapter", 503, lora_name="x", lora_path="p")["message"]
    )
    assert len(a.requests) == 1


def test_a_server_refuses_late_updates_and_requests_that_need_what_it_lacks(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "same", ignore=shutil.ignore_patterns("tok*"))
    with serving(tiny_model, update_root=str(tmp_path)) as api:

        def update(number, path="same"):
            body = {"model_path": path, "weight_version": number}
            return api.http.post(WEIGHTS, json=body, headers={NUMBER_HEADER: str(number)}).status_code

        def request(number):
            needs = {NEEDS_HEADER: f'{{"{NAME}": {{"weights": [{number}, "other"]}}}}'}
            return api.http.post("/tokenize", json={"prompt": "Hi"}, headers=needs).status_code

        assert [update(9, "nowhere"), update(5), update(5), update(4), update("x"), update(2**53)] == [
            400,
            200,
            409,
            409,
            400,
            400,
        ]
        assert (api.engine.weights_version, request(4), request(6), request("[]")) == ("5", 200, 503, 400)
        api.http.get("/v1/models", headers={NEWS_HEADER: f'{{"{NAME}": {{"weights": [8, "other"]}}}}'})
        assert (update(7), update(8)) == (409, 200)


def test_streams_pauses_and_sleep_reach_a_replica_that_starts_after_the_gateway_has_restarted(
    tiny_model, tmp_path, hurried
):
    """The stream holds one tensor, so the replica needs the update from disk before it too."""
    (save_tiny_llama(tmp_path / "next", seed=1) / "tokenizer.json").unlink()
    name, tensor = min(load((tiny_model / "model.safetensors").read_bytes()).items())
    stream, state = save({name: -tensor}), tmp_path / "state"
    options = {"update_root": str(tmp_path), "weight_transfer": "stream"}

    def spools():
        return [path.read_bytes() for path in state.glob("*.safetensors")]

    with (
        serving(tiny_model, **options) as first,
        gateway_for(first, state_dir=str(state), max_stream_size=len(stream)) as api,
    ):
        api.post(WEIGHTS, model_path="next")
        for content in (save({name: 2 * tensor}), iter([stream[:100], stream[100:]])):
            reply = api.http.post(FROM_STREAM, params={"weight_version": "7"}, content=content)
            assert reply.json()["weights_version"] == "7"
        assert api.http.post(FROM_STREAM, content=stream[:-1]).status_code == 400
        assert api.http.post(FROM_STREAM, content=iter([stream, b" "])).status_code == 413
        assert spools() == [stream]
        expected = api.complete("Hi", seed=1, logprobs=1)["choices"]
        assert api.http.post("/pause", headers={"Origin": "http://elsewhere.test"}).status_code == 403
        api.post("/pause?mode=wait")
        assert first.http.get("/is_paused").json()["is_paused"]
        api.post("/sleep?level=1")
        with pytest.raises(ConfigError, match="another gateway is using"), Journal(str(state)):
            pass

    with serving(tiny_model, **options) as second, gateway_for(second, state_dir=str(state)) as api:
        eventually(lambda: api.http.get("/health").is_success)
        assert (
            api.http.get("/is_sleeping").json()["is_sleeping"]
            and api.http.get("/is_paused").json()["is_paused"]
        )
        assert "asleep" in api.refusal("/v1/completions", 503, prompt="Hi")["message"]
        assert api.state(second) == "live"
        api.post("/wake_up?tags=weights&tags=kv_cache&tags=scheduling")
        api.post("/resume")
        assert api.complete("Hi", seed=1, logprobs=1)["choices"] == expected
        api.post(WEIGHTS, model_path="next")
        assert not spools()

    (state / "updates").write_bytes((state / "updates").read_bytes()[:-1])
    with pytest.raises(ConfigError, match="is damaged"), Journal(str(state)):
        pass


@pytest.mark.parametrize("alone", [False, True])
def test_a_stream_of_some_tensors_never_brings_back_older_ones(tiny_model, tmp_path, gateway, stack, alone):
    """The first replica could not read the update from disk, which supplies the other tensors."""
    (save_tiny_llama(tmp_path / "b/next", seed=1) / "tokenizer.json").unlink()
    (tmp_path / "a").mkdir()
    name, tensor = min(load((tiny_model / "model.safetensors").read_bytes()).items())
    a, b = (
        stack.enter_context(serving(tiny_model, update_root=str(tmp_path / root), weight_transfer="stream"))
        for root in "ab"
    )
    api = gateway(a, b)
    api.post(WEIGHTS, model_path="next")
    eventually(lambda: api.replicas()[a.url]["update_problem"])
    if alone:
        b.engine.close()
        eventually(lambda: api.state(b) == "down")
        api.server.fleet.registry.on_probe = lambda replica: None  # the stream comes before the next try
        shutil.copytree(tmp_path / "b/next", tmp_path / "a/next")
    api.http.post(FROM_STREAM, content=save({name: -tensor})).raise_for_status()
    served = api.complete("Hi", seed=1, logprobs=1)["choices"]
    assert [api.replicas()[each.url]["missed_updates"] for each in (a, b)] == (
        [[], [NAME]] if alone else [[NAME], []]
    )

    whole = load((tmp_path / "b/next/model.safetensors").read_bytes()) | {name: -tensor}
    a.http.post(FROM_STREAM, content=save(whole)).raise_for_status()
    assert a.complete("Hi", seed=1, logprobs=1)["choices"] == served


def test_pausing_a_fleet_leaves_a_model_that_takes_no_updates_serving(tiny_model, gateway, stack):
    student = stack.enter_context(serving(tiny_model, weight_transfer="stream"))
    teacher = stack.enter_context(serving(tiny_model, served_model_name="teacher"))
    api = gateway(student, teacher)
    for path in ("/pause", "/sleep"):
        assert [each["url"] for each in api.post(path)["replicas"]] == [student.url]
        assert api.complete("Hi", model="teacher", max_tokens=1)["model"] == "teacher"


def test_a_sleep_that_resuming_has_ended_is_not_sent_again(tiny_model, tmp_path, hurried):
    with (
        serving(tiny_model, weight_transfer="stream") as first,
        gateway_for(first, state_dir=str(tmp_path)) as api,
    ):
        api.post("/sleep?level=0")
        api.post("/resume")
    with (
        serving(tiny_model, weight_transfer="stream") as second,
        gateway_for(second, state_dir=str(tmp_path)) as api,
    ):
        eventually(lambda: api.http.get("/health").is_success)
        assert not api.http.get("/is_paused").json()["is_paused"]


def test_a_replica_that_missed_one_tag_is_woken_in_full(tiny_model, gateway, stack, monkeypatch):
    a, b = (stack.enter_context(serving(tiny_model, weight_transfer="stream")) for _ in range(2))
    api = gateway(a, b)
    api.post("/sleep")
    api.server.fleet.registry.on_probe = lambda replica: None  # the next tag comes before it has caught up
    with monkeypatch.context() as patch:
        patch.setattr(b.engine.sleeper, "wake_up", Mock(side_effect=OverloadedError("it is busy")))
        api.post("/wake_up?tags=weights")
    api.post("/wake_up?tags=kv_cache")
    assert not a.engine.sleeper.is_sleeping and not b.engine.sleeper.is_sleeping


def test_no_stream_is_kept_unless_a_replica_takes_streams(stand_in, gateway):
    reply = gateway(stand_in()).http.post(FROM_STREAM, content=b"weights")
    assert reply.status_code == 403 and "--weight-transfer" in reply.text


def test_an_update_that_cannot_be_recorded_is_not_sent(stand_in, gateway, tmp_path):
    api = gateway(a := stand_in(), state_dir=str(tmp_path))
    (tmp_path / "updates.new").mkdir()
    assert "cannot record the update" in api.refusal(WEIGHTS, 503, model_path="v1")["message"]
    assert not a.requests and api.served_by() == a.url
