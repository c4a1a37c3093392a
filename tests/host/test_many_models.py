"""One server with several models, through its routes."""

import asyncio
import gc
import shutil
import threading
import weakref
from contextlib import closing, contextmanager

import pytest

from tests.fleet.stand_ins import gateway_for
from tests.support import embedders
from tests.support.families import FAMILIES, save_family
from tests.support.models import save_lora
from tests.support.server import Api, eventually
from truestep import Engine, hardware
from truestep.checkpoints import files
from truestep.config import EngineConfig
from truestep.engine import survey
from truestep.engine.survey import open_models
from truestep.errors import ConfigError
from truestep.roster import RosterEntry
from truestep.server.app import Application, Server
from truestep.server.listener import reserve
from truestep.server.settings import ServerSettings

HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
GREEDY = {"max_tokens": 4, "temperature": 0, "logprobs": 2}


def entry(name, model, aliases=(), **settings):
    config = EngineConfig(model=str(model), threads=1, **settings)
    return RosterEntry(name=name, config=config, aliases=aliases, own_settings=frozenset(settings))


@contextmanager
def hosting(*entries, **settings):
    with closing(open_models(entries)) as lender:
        server = Server(lender, ServerSettings(port=0, drain_seconds=0, **settings), reserve("127.0.0.1", 0))
        thread = threading.Thread(target=server.serve_until_stopped, daemon=True)
        thread.start()
        assert server.ready.wait(60)
        try:
            with closing(Api(server.url)) as api:
                api.lender = lender
                yield api
        finally:
            server.stop()
            thread.join(60)


def loaded(api):
    return [model["name"] for model in api.http.get("/api/ps").json()["models"]]


def unload(api, name):
    assert api.post("/api/generate", model=name, keep_alive=0)["done_reason"] == "unload"
    eventually(lambda: name not in loaded(api))


@pytest.fixture(scope="module", autouse=True)
def no_collections():
    """Each takes most of a second in a process that has imported torch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "return_free_memory", lambda: None)
        yield


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("many")
    save_family(root / "chat", "llama")
    save_family(root / "other", "llama", seed=1)
    save_lora(root / "chat", root / "lora")
    embedders.save_tiny_model(root / "embed", "bert")
    embedders.save_cross_encoder(root / "rerank", "bert")
    return root


@pytest.fixture(scope="module")
def three(root):
    chat = {"chat_template": TEMPLATE, "lora_modules": {"tuned": str(root / "lora")}}
    with hosting(
        entry("embed", root / "embed"),
        entry("chat", root / "chat", ["gpt"], **chat),
        entry("rerank", root / "rerank"),
    ) as api:
        yield api


@pytest.fixture
def api(three):
    yield three
    for name in ("chat", "embed", "rerank"):
        unload(three, name)


def test_models_are_described_without_loading_and_the_same_once_loaded(api):
    before = api.http.get("/v1/models").json()["data"]
    assert [(x["id"], x["task"], x["parent"], x.get("alias_of"), x["takes_images"]) for x in before] == [
        ("embed", "embed", None, None, False),
        ("chat", "generate", None, None, False),
        ("tuned", "generate", "chat", None, False),
        ("gpt", "generate", None, ["chat"], False),
        ("rerank", "rerank", None, None, False),
    ]
    assert api.post("/api/show", model="gpt:latest")["capabilities"] == ["completion", "tools"]
    assert len(api.http.get("/api/tags").json()["models"]) == 5
    health = api.http.get("/health").json()
    assert (health["model"], {model["state"] for model in health["models"]}) == ("chat", {"unloaded"})
    assert "cannot embed" in api.refusal("/v1/embeddings", model="chat", input="Hi")["message"]
    assert api.refusal("/v1/completions", 404, model="org/other", prompt="Hi")["code"] == "model_not_found"
    assert api.post("/reset_prefix_cache")["success"] and loaded(api) == []
    for name in ("embed", "chat", "rerank"):
        assert api.post("/api/generate", model=name)["done_reason"] == "load"
    assert api.http.get("/v1/models").json()["data"] == [card | {"loaded": True} for card in before]


@pytest.mark.parametrize(
    "path, name, body",
    [
        ("/v1/chat/completions", "chat", {"messages": HELLO, "max_tokens": 1}),
        ("/v1/responses", "chat", {"input": "Hi", "max_output_tokens": 16}),
        ("/v1/messages", "chat", {"messages": HELLO, "max_tokens": 1}),
        ("/v1/logprobs", "chat", {"prompt": "Hi", "responses": [" you"]}),
        ("/generate", "chat", {"text": "Hi", "sampling_params": {"max_new_tokens": 1}}),
        ("/tokenize", "chat", {"prompt": "Hi"}),
        ("/api/chat", "chat", {"messages": HELLO, "stream": False, "options": {"num_predict": 1}}),
        ("/v1/embeddings", "embed", {"input": "Hi"}),
        ("/api/embed", "embed", {"input": "Hi"}),
        ("/v2/rerank", "rerank", {"query": "Hi", "documents": ["a", "b"]}),
    ],
)
def test_a_route_takes_its_task_s_model_or_the_one_named(api, path, name, body):
    api.post(path, **body)
    assert "truestep-ignored-fields" not in api.http.post(path, json=body | {"model": name}).headers
    assert loaded(api)[0] == name and api.metric("truestep:model_loaded") == 1
    assert api.http.post(path, json=body | {"model": "none"}).status_code == 404


def test_a_reload_gives_the_same_bits_asks_no_hub_and_keeps_the_counts(api, root, monkeypatch):
    monkeypatch.setattr(files.Source, "gather", None)
    monkeypatch.setattr(files, "download", None)
    loads, tokens = (
        api.metric(f"truestep:{name}_total", model_name="chat")
        for name in ("model_loads", "generation_tokens")
    )
    rounds = []
    for _ in range(2):
        replies = [api.complete("Hi", model=name, ignore_eos=True, **GREEDY) for name in ("gpt", "tuned")]
        rounds.append([(reply["choices"], reply["system_fingerprint"]) for reply in replies])
        unload(api, "chat")
    assert rounds[0] == rounds[1] and rounds[0][0][0] != rounds[0][1][0]
    assert api.metric("truestep:model_loads_total", model_name="chat") == loads + 2
    assert api.metric("truestep:generation_tokens_total", model_name="chat") == tokens + 16
    monkeypatch.undo()
    with Engine(root / "chat", threads=1, kv_cache_tokens=256) as alone:
        text = alone.generate("Hi", max_tokens=4, temperature=0, ignore_eos=True).text
    assert rounds[0][0][0][0]["text"] == text


def test_a_stream_holds_its_model_and_keep_alive_is_honoured(api):
    model, hold = api.lender.find("chat"), threading.Event()
    api.post("/api/generate", model="chat", keep_alive="-1m")
    assert api.http.get("/api/ps").json()["models"][0]["expires_at"] > "2200"
    assert "keep_alive" in api.http.post("/api/generate", json={"keep_alive": "soon"}).json()["error"]
    model.engine.core.post(hold.wait)
    streamed = []
    stream = threading.Thread(target=lambda: streamed.extend(api.events("/v1/completions", prompt="Hi")))
    eventually(lambda: not model.users)
    stream.start()
    eventually(lambda: model.users)
    api.post("/api/generate", model="chat", keep_alive=0)
    assert "chat" in loaded(api)
    hold.set()
    stream.join(60)
    assert streamed[-1]["choices"][0]["finish_reason"]
    eventually(lambda: not loaded(api))


def test_updates_go_to_the_model_named_and_keep_it_loaded(root):
    two = [entry(name, root / name, enable_updates=True) for name in ("chat", "other")]
    with hosting(*two, update_root=str(root)) as api:
        chat, other = api.lender.models
        assert "there are several" in api.refusal("/update_weights_from_disk", model_path="other")["message"]
        api.post("/v1/load_lora_adapter?model=other", lora_name="tuned", lora_path="lora")
        for taken in ("tuned", "other"):
            api.refusal("/v1/load_lora_adapter", model="chat", lora_name=taken, lora_path="lora")
        assert other.kept and not chat.kept and api.complete("Hi", model="tuned")["model"] == "tuned"
        api.post("/pause?model=chat")
        assert chat.kept and api.post("/resume?model=chat") and not chat.kept
        api.post("/update_weights_from_disk", model="chat", model_path="other")
        api.post("/api/generate", model="chat", keep_alive=0)
        api.post("/v1/unload_lora_adapter", lora_name="tuned")
        unload(api, "other")
        assert loaded(api) == ["chat"]
        ours, theirs = (api.complete("Hi", model=name, **GREEDY)["choices"] for name in ("chat", "other"))
        assert ours == theirs


def test_under_a_cap_models_take_turns_and_those_that_cannot_run_fail_alone(root, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "resident_memory", lambda: 0)
    cap, copy = {"max_memory": "180MiB"}, shutil.copytree(root / "chat", tmp_path / "copy")
    entries = [entry(name, root / name, **cap) for name in ("chat", "embed")]
    entries += [entry("huge", root / "chat", max_cache_size="1GiB", **cap), entry("changed", copy, **cap)]
    with hosting(*entries) as api:
        shutil.copyfile(root / "other/model.safetensors", copy / "model.safetensors")
        error = api.refusal("/v1/completions", 503, model="changed", prompt="Hi")
        assert error["code"] == "model_unavailable" and "the file has changed" in error["message"]
        api.complete("Hi", model="chat")
        assert "--max-memory" in api.refusal("/v1/completions", 503, model="huge", prompt="Hi")["message"]
        assert loaded(api) == ["chat"]
        api.post("/v1/embeddings", input="Hi")
        assert loaded(api) == ["embed"] and api.http.get("/health").status_code == 200


def test_a_client_that_stops_reading_does_not_keep_its_model_from_others(root, monkeypatch):
    async def complete(app, name, stall):
        async def send(message):
            sent.append(message)
            if stall and message.get("body"):
                stalled.set()
                await asyncio.Event().wait()

        inbox, sent = asyncio.Queue(), []
        inbox.put_nowait(
            {"type": "http.request", "body": b'{"prompt": "Hi", "stream": true, "model": "%s"}' % name}
        )
        headers = [(b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
        await app(scope | {"headers": headers}, inbox.get, send)
        return b"[DONE]" in b"".join(message.get("body", b"") for message in sent)

    async def both(app):
        first = asyncio.create_task(complete(app, b"chat", stall=True))
        await stalled.wait()
        return await asyncio.wait_for(asyncio.gather(first, complete(app, b"other", stall=False)), 60)

    monkeypatch.setattr(hardware, "resident_memory", lambda: 0)
    stalled = asyncio.Event()
    with closing(open_models([entry(x, root / x, max_memory="180MiB") for x in ("chat", "other")])) as lender:
        assert asyncio.run(both(Application(lender, ServerSettings(read_timeout=0.05)))) == [False, True]


def test_models_that_the_budget_cannot_count_load_at_the_start_and_share_the_memory(root, monkeypatch):
    monkeypatch.setattr(survey, "_stays", lambda config: True)  # as on a GPU
    with hosting(*(entry(name, root / name) for name in ("chat", "other", "embed"))) as api:
        api.post("/api/generate", model="chat", keep_alive=0)
        assert loaded(api) == ["chat", "other", "embed"] and api.complete("Hi", model="other")["choices"]
        first, second = (model.engine.loader.cache_bytes for model in api.lender.models[:2])
        assert 0.5 < first / second < 2


def test_prompts_on_disk_outlast_unloading(root, tmp_path):
    with hosting(entry("chat", root / "chat", prompt_cache_dir=str(tmp_path / "prompts"))) as api:
        cold = api.complete([*range(3, 100)], **GREEDY)
        unload(api, "chat")
        warm = api.complete([*range(3, 100)], **GREEDY)
        assert warm["choices"] == cold["choices"] and warm["usage"]["prompt_tokens_details"]["cached_tokens"]
        unload(api, "chat")
        assert api.metric("truestep:prompt_cache_bytes_total", direction="read") > 0


@pytest.mark.slow
def test_a_model_that_has_followed_a_grammar_leaves_no_tokenizer_behind(root):
    def is_freed():
        gc.collect()
        return tokenizer() is None

    with hosting(entry("chat", root / "chat")) as api:
        api.complete("Hi", structured_outputs={"regex": "ab"})
        tokenizer = weakref.ref(api.lender.models[0].engine.tokenizer)
        unload(api, "chat")
        eventually(is_freed)


def test_a_gateway_routes_by_name_and_task_to_replicas_with_many_models(root):
    def replica(**other):
        chat = entry("chat", root / "chat", ["gpt"], enable_updates=True)
        return hosting(
            entry("embed", root / "embed"), chat, entry("other", root / "other", **other), **options
        )

    def tokens(api, name):
        return api.post("/generate", model=name, text="Hi", sampling_params=greedy)["output_ids"]

    options = {"update_root": str(root), "strict_fields": True}
    greedy = {"max_new_tokens": 4, "temperature": 0}
    with replica(max_cache_size="100TiB") as small, replica() as large:
        large.post("/api/generate", model="embed")
        with gateway_for(small, large, retries=1) as gateway:
            listed = {model.id: (model.task, model.loaded) for model in gateway.openai.models.list()}
            assert (listed["embed"], listed["gpt"]) == (("embed", True), ("generate", False))
            assert loaded(gateway) == ["embed"]
            for _ in range(3):
                assert gateway.post("/v1/embeddings", input="Hi")["model"] == "embed"
            assert loaded(small) == []
            assert "there are several" in gateway.refusal("/v1/completions", prompt="Hi")["message"]
            assert tokens(gateway, "other") == tokens(gateway, "other") != tokens(gateway, "gpt")
            assert gateway.state(small) == "live"
            infos = [gateway.http.get(f"/tokenizer_info?model={name}").json() for name in ("embed", "chat")]
            assert infos == [large.http.get(f"/tokenizer_info?model={x}").json() for x in ("embed", "chat")]
            gateway.post("/update_weights_from_disk?model=chat", model_path="other")
            assert tokens(small, "gpt") == tokens(gateway, "gpt") == tokens(large, "other")


def test_engines_share_one_pool_and_one_cap(root, monkeypatch):
    monkeypatch.setattr(hardware, "resident_memory", lambda: 0)
    with Engine(root / "chat", max_memory="1GiB") as first, Engine(root / "embed") as second:
        assert first._served.loader.backend.machine is second._served.loader.backend.machine
        assert 800 << 20 < first._served.loader.cache_bytes < 900 << 20
        with pytest.raises(ConfigError, match="--max-memory"):
            Engine(root / "other", max_memory="900MiB")
        first.close()
        assert second.embed("Hi").any()


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_loads_as_it_was_planned(tmp_path, family):
    """Loading fails if the context or the fingerprint is not the one that was listed."""
    with closing(open_models([entry("m", save_family(tmp_path, family))])) as lender:
        [model] = lender.models
        engine = lender.borrow(model).result(60)
        assert engine.loader.cache_bytes < model.footprint


@pytest.mark.slow
@pytest.mark.parametrize("speculate", ["self", "draft"])
def test_a_model_with_a_draft_loads_as_it_was_planned(root, speculate):
    speculate = str(root / "other") if speculate == "draft" else speculate
    with hosting(entry("m", root / "chat", speculate=speculate, adapter_path=str(root / "lora"))) as api:
        assert api.complete("Hi")["choices"]


def test_a_sleeping_model_stays_and_the_others_serve(root):
    entries = (entry(name, root / name, enable_updates=True) for name in ("chat", "other"))
    with hosting(*entries, weight_transfer="stream") as api:
        expected = api.complete([5], model="other", **GREEDY)["choices"]
        api.post("/sleep?model=chat&level=2")
        assert [model["state"] for model in api.http.get("/health").json()["models"]] == ["asleep", "loaded"]
        assert api.complete([5], model="other", **GREEDY)["choices"] == expected
        weights = (root / "other/model.safetensors").read_bytes()
        api.http.post("/update_weights_from_stream?model=chat", content=weights).raise_for_status()
        api.post("/wake_up?model=chat")
        assert api.complete([5], model="chat", **GREEDY)["choices"] == expected
