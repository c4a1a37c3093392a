import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from transformers import AutoTokenizer

from tests.support.server import NAME, serving
from truestep.text.tokenizer import tokenizer_fingerprint


def test_health_identifies_the_tokenizer(api, tiny_model):
    assert api.http.get("/health").json() == {
        "num_views": None,
        "view_order": None,
        "ok": True,
        "model": NAME,
        "weights_version": api.engine.weights_version,
        "tokenizer_size": 49152,
        "tokenizer_sha256": tokenizer_fingerprint(AutoTokenizer.from_pretrained(tiny_model)),
    }


def test_a_stopped_engine_is_unhealthy(tiny_model):
    with serving(tiny_model) as api:
        api.engine.close()
        reply = api.http.get("/health")
        assert (reply.status_code, reply.json()["ok"]) == (503, False)
        assert api.refusal("/v1/completions", 503, prompt="Hi")["code"] == "engine_stopped"


def test_models(api):
    [model] = api.openai.models.list().data
    assert (model.id, model.max_model_len) == (NAME, 512)
    assert api.openai.models.retrieve(NAME) == model
    with pytest.raises(openai.NotFoundError):
        api.openai.models.retrieve("some/other")


def test_metrics_count_tokens(api):
    before = api.metric("truestep:generation_tokens_total")
    api.complete("Hi", max_tokens=5, ignore_eos=True)
    assert api.metric("truestep:generation_tokens_total") == before + 5


def test_tokenize_and_detokenize_round_trip(api):
    text = "<|im_start|>Héllo 🦩" + " word" * 600
    reply = api.post("/tokenize", prompt=text, add_special_tokens=False, return_token_strs=True)
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"]) > reply["max_model_len"]
    assert api.post("/detokenize", tokens=reply["tokens"]) == {"prompt": text}
    assert api.refusal("/detokenize", tokens=[49152])["param"] == "tokens"
    assert api.refusal("/tokenize")["param"] == "prompt"
    assert api.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"


def test_every_reply_has_a_request_id(api):
    assert len({api.http.get(path).headers["x-request-id"] for path in ("/health", "/health", "/none")}) == 3
    assert api.http.get("/health", headers={"x-request-id": "mine-1"}).headers["x-request-id"] == "mine-1"


def test_slow_tokenising_holds_up_nobody_else(api, monkeypatch):
    started, release = threading.Event(), threading.Event()

    def encode(*args, **kwargs):
        started.set()
        assert release.wait(60)
        return [300]

    monkeypatch.setattr(api.engine.tokenizer, "encode", encode)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(api.complete, "A very long text")
        started.wait()
        api.complete([300])
        release.set()
    assert slow.result()["choices"]
