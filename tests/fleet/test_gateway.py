"""The gateway's routes and settings."""

import httpx
import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import NAME, eventually, serving
from truestep.fleet.settings import GatewaySettings
from truestep.tools.cli.main import main

PATH = "/v1/completions"


def test_every_route_answers_as_a_real_replica_does(tiny_model, stand_in, gateway, stack):
    replica = stack.enter_context(serving(tiny_model))
    api = gateway(replica, stand_in("other"), alias={"default": NAME})
    messages = [{"role": "user", "content": "Hi"}]
    calls = {
        PATH: ({"prompt": "Hi", "seed": 1, "logprobs": 2}, "choices"),
        "/v1/chat/completions": ({"messages": messages, "seed": 1, "max_tokens": 3}, "choices"),
        "/v1/logprobs": ({"prompt": "Hi", "responses": [" you"]}, "data"),
        "/generate": ({"text": "Hi", "sampling_params": {"seed": 1, "max_new_tokens": 3}}, "text"),
        "/inference/v1/generate": (
            {"token_ids": [5], "sampling_params": {"seed": 1, "max_tokens": 3}},
            "choices",
        ),
        "/tokenize": ({"prompt": "Hi"}, "tokens"),
        "/detokenize": ({"tokens": [500]}, "prompt"),
    }
    for path, (body, field) in calls.items():
        expected = replica.post(path, **body)[field]
        assert api.post(path, **body)[field] == api.post(path, **body, model=NAME)[field] == expected
    assert api.http.get("/tokenizer_info").json() == replica.http.get("/tokenizer_info").json()
    refused = {
        PATH: {"prompt": "Hi", "top_k": -7, "stream": True},
        "/v1/embeddings": {"input": "Hi"},
        "/score": {"question": "?", "image_paths": {}, "response_ids": []},
    }
    for path, body in refused.items():
        ours, theirs = (each.http.post(path, json=body) for each in (api, replica))
        assert (ours.status_code, ours.json()) == (400, theirs.json())


def test_requests_go_by_model_or_alias(stand_in, gateway):
    a, b, c = stand_in("a"), stand_in("b"), stand_in("b.gguf", native=False)
    api = gateway(a, b, c, alias={"teacher": "b"})
    assert [api.served_by(model=name) for name in ("a", "b", "teacher")] == [a.url, b.url, b.url]
    assert b.requests[-1]["model"] == "b"
    assert api.post("/score?model=a")["by"] == a.url and a.requests[-1] == {}
    assert "several" in api.refusal(PATH, prompt="Hi")["message"]
    assert "'a', 'b'" in api.refusal(PATH, 404, prompt="Hi", model="nobody")["message"]
    assert [(card.id, card.replicas) for card in api.openai.models.list()] == [
        (name, 1) for name in ("a", "b", "b.gguf", "teacher")
    ]
    assert api.openai.models.retrieve("teacher").alias_of == ["b"]
    assert api.http.get("/v1/models/nobody").status_code == 404


def test_a_request_without_a_model_goes_by_task_and_its_error_names_that_model(stand_in, gateway):
    chat, embedder, judge = (stand_in(name, task=name) for name in ("generate", "embed", "rerank"))
    api = gateway(embedder, judge, retries=0, member_timeout=600)
    member = {"role": "replica", "instance": "1", "model": "m"}
    api.post("/fleet/join", url=chat.url, **member)
    eventually(lambda: api.state(chat) == "live")
    paths = ("/v1/chat/completions", "/v1/embeddings", "/v1/rerank")
    assert [api.post(path)["by"] for path in paths] == [chat.url, embedder.url, judge.url]
    assert [model.task for model in api.openai.models.list()] == ["embed", "rerank", "generate"]

    def blames_only(api, name, **body):
        message = api.refusal(paths[0], 503, **body)["message"]
        return name in message and chat.url in message and embedder.url not in message

    chat.stop()
    assert blames_only(api, "'generate'")
    api.post("/fleet/leave", url=chat.url, **member)
    assert blames_only(api, "'generate'") and blames_only(api, "'generate'", model="generate")
    assert blames_only(gateway(chat, embedder, retries=0), "this request")  # it has never said its name


def test_odd_bodies_are_the_backend_s_to_judge_or_a_400(stand_in, gateway):
    a = stand_in()
    api = gateway(a, max_body_size=4000)
    odd = [
        None,
        True,
        -1,
        2**70,
        1.5,
        "x",
        [],
        [[]],
        [None],
        [1, "x"],
        [-1],
        [2**40],
        {},
        [{}],
        [{"content": 1}],
    ]
    names = (
        "prompt",
        "messages",
        "n",
        "max_tokens",
        "sampling_params",
        "image_data",
        "cache_salt",
        "responses",
    )
    for value in odd:
        assert api.http.post(PATH, json=dict.fromkeys(names, value)).status_code == 200
    for body in ({"model": 1}, {"stream": True, "resume": 1}, {"stream": True, "resume": {"choices": [{}]}}):
        api.refusal(PATH, **body)
    json_type = {"Content-Type": "application/json"}
    for content in (
        b"{",
        b"[]",
        b'{"a": NaN}',
        b'{"a":' + b"[" * 999 + b"]" * 999 + b"}",
    ):
        assert api.http.post(PATH, content=content, headers=json_type).status_code == 400
    assert api.http.post(PATH, content=b"{}", headers={"Content-Type": "text/plain"}).status_code == 400
    api.refusal(PATH, 413, prompt="x" * 4000)
    assert len(a.requests) == len(odd)


def test_each_side_has_its_own_key_and_health_hides_addresses(stand_in, gateway):
    a, b = stand_in(key="inner"), stand_in(key="another")
    api = gateway(a, b, api_key="outer", backend_api_key="inner")
    a.faults.append(web.json_response({}, headers={"Set-Cookie": "who=first"}))
    for _ in range(2):
        reply = api.http.post(PATH, json={}, headers={"x-request-id": "mine"})
    assert reply.headers["x-request-id"] == a.headers["x-request-id"] == "mine" and "Cookie" not in a.headers
    assert api.replicas()[b.url]["problem"] == "it refuses our API key"
    with httpx.Client(base_url=api.url, trust_env=False) as stranger:
        assert stranger.get("/health").json() == {
            "ok": True,
            "gateway": True,
            "live_replicas": 1,
            "live_encoders": 0,
        }
        assert {stranger.get(path).status_code for path in ("/metrics", "/v1/models", PATH)} == {401}


def test_metrics_cover_the_fleet(stand_in, gateway):
    a, b, dead = stand_in(), stand_in(), stand_in()
    api = gateway(a, b, dead)
    dead.stop()
    [family] = [f for f in text_string_to_metric_families(api.http.get("/metrics").text) if f.name == "t"]
    assert family.type == "counter"
    assert [(x.labels, x.value) for x in family.samples] == [
        ({"backend": x.url, "a": "b}"}, x.port) for x in (a, b)
    ]
    eventually(lambda: api.metric("truestep:gateway_backend_live") == 2)


def test_a_gateway_is_never_its_own_backend(stand_in, gateway):
    api = gateway(stand_in())
    api.post("/fleet/join", url=api.url, role="replica", instance="1", model="m")
    eventually(lambda: "itself" in api.replicas()[api.url]["problem"])


def test_a_body_has_a_server_s_limits(stand_in, gateway):
    a = stand_in()
    api, as_json = gateway(a, max_json_depth=3), {"Content-Type": "application/json"}
    assert "--max-json-depth" in api.refusal("/v1/completions", prompt=[[[1]]])["message"]
    many = api.http.post("/v1/completions", content=b'{"prompt":[%s[]]}' % (b"[]," * 2**20), headers=as_json)
    assert many.status_code == 413 and not a.requests
    assert api.served_by("long " * 100_000) == a.url


def test_a_server_s_variables_do_not_reach_the_list_of_backends(monkeypatch, capsys):
    monkeypatch.setattr("truestep.tools.cli.servers.reserve", lambda *_: pytest.fail("it would have started"))
    monkeypatch.setenv("TRUESTEP_BACKEND", "native")
    monkeypatch.setenv("TRUESTEP_BACKENDS", "http://a:1 b:2")
    assert main(["gateway"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith("not 'b:2' (set by TRUESTEP_BACKENDS)")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_lists_backends_keys_and_aliases(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("THEIR_KEY", "theirs")
    text = """
        backends = ["http://A:1/v1/", {url = "https://b/api/v1", api_key_env = "THEIR_KEY"}]
        [aliases]
        "élève" = ["a", "b"]
        """
    (tmp_path / "f.toml").write_text(text, encoding, newline="\r\n")
    plan = GatewaySettings(
        config=str(tmp_path / "f.toml"), backend=["http://a:1"], api_key="ours"
    ).fleet_config()
    assert plan.keys == {"http://a:1": "ours", "https://b/api": "theirs"}
    assert plan.aliases == {"élève": ["a", "b"]} and "theirs" not in repr(plan)


@pytest.mark.parametrize(
    ("flags", "file", "complaint"),
    [
        ("--backend localhost:8000", "", "--backend takes a URL"),
        ("--backend http://a:70000", "", "--backend takes a URL"),
        ("--backend http://me:secret@a", "", "a user"),
        ("--retries -1", "", "--retries"),
        ("--probe-timeout nan", "", "--probe-timeout"),
        ("--alias a", "", "--alias"),
        ("--host 0.0.0.0", "", "--api-key"),
        ("", "backends = [", "not valid TOML"),
        ("", "backend = []", "unknown key 'backend'"),
        ("", "backends = 'http://a'", "must be an array"),
        ("", "backends = [1]", "backend 1 of"),
        ("", "[[backends]]\napi_key = 'secret'", "has no url"),
        ("", "[[backends]]\nurl = 'http://a'\napi_key_env = 'NO_SUCH_KEY'", "NO_SUCH_KEY"),
        ("", "[aliases]\na = []", "the alias 'a'"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, capsys, monkeypatch, flags, file, complaint):
    monkeypatch.setattr("truestep.tools.cli.servers.reserve", lambda *_: pytest.fail("it would have started"))
    monkeypatch.delenv("TRUESTEP_API_KEY", raising=False)
    (tmp_path / "f.toml").write_text(file)
    assert main(["gateway", "--config", str(tmp_path / "f.toml"), *flags.split()]) != 0
    [line] = capsys.readouterr().err.splitlines()
    assert complaint in line and "secret" not in line


def test_the_log_names_the_model_that_answered(stand_in, gateway, caplog):
    caplog.set_level("INFO", "truestep")
    gateway(stand_in("m"), alias={"short": "m"}).post(PATH, prompt="Hi", model="short")
    eventually(lambda: any(PATH in line and line.endswith(" model=m") for line in caplog.messages))
