"""Both commands on a real engine, in their own process and through a server."""

import subprocess
import sys

import pytest

from tests.embeddings.test_reranking import save_cross_encoder
from tests.fleet.stand_ins import gateway_for
from tests.support.server import NAME, serving

MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 5, "seed": 1, "logprobs": True},
    "/v1/completions": {"model": NAME, "prompt": ["One", "Two"], "max_tokens": 5, "seed": 2},
    "/v1/logprobs": {"prompt": "One", "responses": [" two", " three"], "top_logprobs": 2},
}


@pytest.fixture(scope="module")
def api(tiny_model):
    with serving(tiny_model, api_key="k", max_body_size="64KiB") as served:
        yield served


def truestep(*arguments, typed=""):
    command = [sys.executable, "-m", "truestep", *map(str, arguments), "--threads", "1"]
    result = subprocess.run(command, input=typed, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("where", ["in process", "at a URL"])
def test_a_batch_gives_the_server_s_answers_and_refusals(api, job, tiny_model, where):
    wrong = [{"prompt": "Hi", "top_k": -7}, {"prompt": "Hi", "model": "gpt"}, {"prompt": "word " * 400_000}]
    job.write(
        [{"custom_id": url, "url": url, "body": body} for url, body in BODIES.items()]
        + [{"custom_id": index, "url": "/v1/completions", "body": body} for index, body in enumerate(wrong)]
    )
    if where == "at a URL":
        assert job.run("--url", f"{api.url}/v1", "--api-key", "k") == 0
    else:
        flags = ("--model", tiny_model, "--served-model-name", NAME, "--max-body-size", "64KiB")
        log = truestep(*job.arguments(*flags)).stderr
        assert all(fact in log for fact in (str(tiny_model), "native", "1 thread", "cache", "Memory"))
    assert job.errors() == [(4, "invalid_request"), (5, "model_not_found"), (6, "content_too_large")]
    replies = {row["custom_id"]: row["response"]["body"] for row in job.rows()}
    for url, body in BODIES.items():
        part = "data" if url == "/v1/logprobs" else "choices"
        assert replies[url][part] == api.post(url, **body)[part]


def test_a_batch_embeds(job, tiny_model):
    job.write([{"custom_id": "a", "url": "/v1/embeddings", "body": {"input": ["One", "Two"]}}])
    with serving(tiny_model, task="embed") as embedder:
        assert job.run("--url", embedder.url) == 0
        [row] = job.rows()
        assert row["response"]["body"] == embedder.post("/v1/embeddings", input=["One", "Two"])


def test_a_batch_takes_responses_and_reranks(api, job, tmp_path):
    ask, rank = {"input": "Hi", "max_output_tokens": 5, "seed": 1}, {"query": "One", "documents": ["a", "b"]}
    urls = {"/v1/responses": ask, "/v1/rerank": rank}
    job.write([{"custom_id": url, "url": url, "body": body} for url, body in urls.items()])
    with (
        serving(
            save_cross_encoder(tmp_path / "judge", "bert"), served_model_name="judge", kv_cache_tokens=None
        ) as judge,
        gateway_for(api, judge, backend_api_key="k") as gateway,
    ):
        assert job.run("--url", gateway.url) == 0
        replies = {row["custom_id"]: row["response"]["body"] for row in job.rows()}
        assert replies["/v1/rerank"]["results"] == judge.post("/v1/rerank", **rank)["results"]
    ours, theirs = (
        reply["output"][0]["content"]
        for reply in (replies["/v1/responses"], api.post("/v1/responses", **ask))
    )
    assert ours == theirs


def test_a_chat_in_process_says_what_the_server_says(api, tiny_model):
    said = truestep("chat", tiny_model, "--temperature", 0, "--max-tokens", 6, typed="Hi\n").stdout
    [choice] = api.post("/v1/chat/completions", messages=MESSAGES, temperature=0, max_tokens=6)["choices"]
    assert said == choice["message"]["content"] + "\n"
