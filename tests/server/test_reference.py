"""The OpenAPI document says what the server really takes and gives."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import closing

import httpx
import pytest
from fastapi.openapi.models import OpenAPI

from tests.server.reference import BROADCAST_ROUTES, Reference
from tests.support.embedders import save_cross_encoder
from tests.support.models import save_lora
from tests.support.server import NAME, Api, eventually, serving
from tests.support.tools import CLOCK, real_template
from tests.support.vision import random_image

MESSAGES = [{"role": "user", "content": "Hi"}]
SCORED = {"max_tokens": 2, "prompt_logprobs": 1, "return_token_ids": True, "user": "me", "best_of": 1}
NOT_RELAYED = BROADCAST_ROUTES | {"/get_world_size"}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}, "resume": {}}


def test_real_replies_fit_the_document(tiny_model, vlm, tmp_path):
    save_lora(tiny_model, tmp_path / "lora")
    shutil.copytree(tiny_model, tmp_path / "weights")
    (tmp_path / "weights/chat_template.jinja").write_text(real_template("llama3_1"))
    random_image(32, 32).save(tmp_path / "view.png")
    with serving(tmp_path / "weights", update_root=str(tmp_path), weight_transfer="stream") as api:
        check = (reference := Reference(api)).check
        for extra in ({}, SCORED | {"logprobs": 1, "echo": True, "seed": None}, SCORED | STREAMED):
            check("/v1/completions", {"prompt": ["One", "Two"], **extra})
        for extra in ({}, {"logprobs": True, "top_logprobs": 1}, {"logprobs": True, **STREAMED}):
            check("/v1/chat/completions", {"messages": MESSAGES, **SCORED, **extra})
        call = {
            "messages": MESSAGES,
            "tools": [CLOCK],
            "tool_choice": CLOCK | {"function": {"name": "clock"}},
        }
        for stream in (False, True):
            assert "tool_calls" in check("/v1/chat/completions", call | {"max_tokens": 40, "stream": stream})
        turn = {"messages": MESSAGES, "max_tokens": 40, "tool_choice": {"type": "any"}}
        for stream in (True, False):
            tools = [{"type": "function", "name": "clock"}]
            asked = {"input": "Hi", "tools": tools, "tool_choice": "required", "max_output_tokens": 40}
            response = check("/v1/responses", asked | {"stream": stream})
            check("/v1/messages", turn | {"tools": [{"name": "clock"}], "stream": stream})
            options = {"options": {"num_predict": 2}, "stream": stream}
            check("/api/chat", {"messages": MESSAGES, **options})
            check("/api/generate", {"prompt": "Hi", **options})
        for method in ("get", "delete"):
            check("/v1/responses/{response_id}", method=method, response_id=json.loads(response)["id"])
        check("/v1/messages/count_tokens", {"messages": MESSAGES})
        check("/api/show", {"model": NAME})
        for path in ("/api/tags", "/api/ps", "/api/version"):
            check(path)
        check("/v1/messages", {}, 400)
        scoring = {"prompt": "A", "responses": ["b"], "top_logprobs": 1, "candidate_ids": [5]}
        for encoding in ("float", "base64"):
            check("/v1/logprobs", scoring | {"return_entropy": True, "encoding_format": encoding})
        sampling = {"max_tokens": 1, "logprobs": 1, "prompt_logprobs": 1}
        check("/inference/v1/generate", {"token_ids": [5, 6], "sampling_params": sampling})
        for text in ("One two", ["One", "Two"]):
            scored = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
            check("/generate", {"text": text, "sampling_params": {"max_new_tokens": 1}, **scored})
        check("/tokenize", {"messages": MESSAGES, "return_token_strs": True})
        check("/detokenize", {"tokens": [5]})
        check("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "lora"})
        check("/update_weights_from_disk", {"model_path": "weights"})
        for path in ("/tokenizer_info", "/health", "/metrics", "/v1/models", "/reset_prefix_cache"):
            check(path)
        for path in ("/server_info", "/version", "/get_world_size", "/is_paused", "/is_sleeping"):
            check(path)
        for path in ("/pause", "/sleep", "/health", "/wake_up", "/resume", "/reset_encoder_cache"):
            check(path)
        check("/update_weights_from_stream", content=(tiny_model / "model.safetensors").read_bytes())
        check("/v1/models/{model}", model=NAME)
        check("/v1/unload_lora_adapter", {"lora_name": "a"})

        check("/v1/unload_lora_adapter", {"lora_name": "a"}, 404)
        check("/v1/completions", {"prompt": 1}, 400)
        check("/score", {}, 400)
        api.engine.close()
        check("/health", None, 503)
        check("/v1/completions", {"prompt": "Hi"}, 503)
    with serving(vlm, media_root=str(tmp_path)) as reference.api:
        check("/score", {"question": "What?", "image_paths": {"a": "view.png"}, "response_ids": [5]})
        check("/update_weights_from_disk", {"model_path": "weights"}, 403)
    with serving(tiny_model, task="embed") as reference.api:
        for encoding in ("float", "base64"):
            check("/v1/embeddings", {"input": ["One", "Two"], "encoding_format": encoding})
        many = json.loads(check("/api/embed", {"input": ["One", "Two"]}))["embeddings"]
        assert json.loads(check("/api/embeddings", {"prompt": "Two"}))["embedding"] == many[1]
        assert reference.api.post("/v1/embeddings", input="Two")["data"][0]["embedding"] == many[1]
    with serving(save_cross_encoder(tmp_path / "reranker", "bert"), kv_cache_tokens=None) as reference.api:
        for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
            check(path, {"query": "One", "documents": ["Two", {"text": "Three"}]})
    assert reference.unchecked == BROADCAST_ROUTES  # test_training.py checks those


def test_a_gateway_has_a_document_of_its_own(api, tmp_path):
    command = [
        sys.executable,
        "-m",
        "truestep",
        "gateway",
        "--port",
        "0",
        "--backend",
        api.url,
        "--api-key",
        "k",
    ]
    with (log := tmp_path / "log").open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            eventually(lambda: process.poll() or re.search(r"Serving on \S+\n", log.read_text()))
            with closing(Api(re.search(r"Serving on (\S+)", log.read_text())[1], "k")) as gateway:
                eventually(lambda: gateway.http.get("/health").is_success)
                check = (reference := Reference(gateway)).check
                for path in ("/health", "/metrics", "/v1/models", "/reset_prefix_cache"):
                    check(path)
                check("/v1/chat/completions", {"messages": MESSAGES, **SCORED, "stream": True})
                check("/generate", {"model": NAME, "text": "Hi", "sampling_params": {"max_new_tokens": 1}})
                heartbeat = {"url": api.url, "role": "encoder", "instance": "1", "model": NAME}
                check("/fleet/join", heartbeat)
                check("/health")
                check("/fleet/leave", heartbeat)
                del gateway.http.headers["Authorization"]
                check("/health")
                check("/metrics", None, 401)
        finally:
            process.kill()
    assert reference.document["paths"].keys() >= Reference(api).document["paths"].keys() - NOT_RELAYED


@pytest.mark.parametrize("mistake", [{"top_k": "1"}, {"best_of": 2}, {"prompt": None}])
def test_what_the_server_refuses_the_document_refuses(api, mistake):
    reference, body = Reference(api), {"prompt": "Hi", **mistake}
    reference.check("/v1/completions", body, 400)
    assert not reference.body_validator("/v1/completions").is_valid(body)


def test_the_document_is_openapi_and_explains_every_body_field(api):
    document = httpx.get(f"{api.url}/openapi.json").json()
    OpenAPI.model_validate(document)
    bodies = {name: schema for name, schema in document["components"]["schemas"].items() if "Body" in name}
    fields = [(name, *field) for name, body in bodies.items() for field in body["properties"].items()]
    assert len(fields) > 100
    assert [(name, field) for name, field, schema in fields if "description" not in schema] == []
