"""Mixed requests to three models, under a memory cap that fits only two of them at a time.

python -m benchmarks.reliability.many_models [--requests 500] [--cap 1100]
"""

import argparse
import json
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from typing import Any

import httpx

from benchmarks.reliability.probes import Report, megabytes, metric
from benchmarks.serving import serving

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MODELS = (CHAT, EMBEDDER, RERANKER)
TEXT = "the river runs past an old mill where children watch boats carry grain to a distant harbour"
KINDS = 30  # of request for each model. Each comes several times, so that replies can be compared

Request = tuple[str, dict[str, Any]]


def make_request(model: str, kind: int) -> Request:
    words = random.Random(kind)
    texts = [" ".join(words.choices(TEXT.split(), k=words.randint(5, 200))) for _ in range(4)]
    if model == EMBEDDER:
        return "/v1/embeddings", {"model": model, "input": texts}
    if model == RERANKER:
        return "/v1/rerank", {"model": model, "query": texts[0], "documents": texts[1:]}
    options = {"max_tokens": 8, "seed": kind, "logprobs": True, "stream": kind % 2 == 0}
    return "/v1/chat/completions", {
        "model": model,
        "messages": [{"role": "user", "content": texts[0]}],
        **options,
    }


def result_of(reply: httpx.Response) -> str:
    """What must be the same every time: not the ids, times or counts of cached tokens."""
    if reply.headers["content-type"].startswith("text/event-stream"):
        events = [json.loads(x.removeprefix("data: ")) for x in reply.text.split("\n\n")[:-2]]
        scored = [choice["logprobs"] for event in events for choice in event["choices"] if choice["logprobs"]]
        return json.dumps([token for logprobs in scored for token in logprobs["content"]])
    body = reply.json()
    return json.dumps(body.get("choices") or body.get("data") or body["results"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--cap", type=int, default=1100, help="in MB")
    given, report, choices = parser.parse_args(), Report(), random.Random(0)
    picks = [(choices.choice(MODELS), choices.randrange(KINDS)) for _ in range(given.requests)]
    flags = (f"--max-memory={given.cap}MB", "--no-access-log")
    with serving(*MODELS, *flags) as (client, pid), ThreadPoolExecutor(given.clients) as clients:
        at_start, budget = megabytes(pid), metric(client, "memory_budget_bytes") / 1e6
        sizes = [metric(client, "model_memory_bytes", model_name=model) / 1e6 for model in MODELS]
        fits_two = max(map(sum, combinations(sizes, 2))) <= budget < sum(sizes)
        report.check(fits_two, f"the models may take {[round(x) for x in sizes]} MB of {budget:.0f} MB")

        def send(pick: tuple[str, int]) -> httpx.Response:
            path, body = make_request(*pick)
            return client.post(path, json=body)

        replies = list(clients.map(send, picks))
        statuses = Counter(reply.status_code for reply in replies)
        report.check(statuses.keys() == {200}, f"statuses: {dict(statuses)}")
        results = defaultdict(set)
        for pick, reply in zip(picks, replies, strict=True):
            results[pick].add(result_of(reply) if reply.status_code == 200 else reply.text)
        loads = metric(client, "model_loads_total")
        same = all(len(own) == 1 for own in results.values())
        report.check(
            same, f"{len(results)} distinct requests each always got one reply, over {loads:.0f} loads"
        )
        peak = megabytes(pid, "VmHWM")
        report.check(peak <= given.cap, f"resident memory peaked at {peak:.0f} MB, of {given.cap} MB")

        for model in MODELS:
            client.post("/api/generate", json={"model": model, "keep_alive": 0}).raise_for_status()
        deadline = time.monotonic() + 30
        while (left := megabytes(pid)) > at_start + 100 and time.monotonic() < deadline:
            time.sleep(0.2)
        finding = f"with all unloaded, {left:.0f} MB are resident; at the start, {at_start:.0f} MB"
        report.check(left <= at_start + 100, finding)
    return report.failed


if __name__ == "__main__":
    raise SystemExit(main())
