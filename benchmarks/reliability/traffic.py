"""Random requests for the soak. Their prompts and images overlap, so that every cache hits and evicts."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import httpx

from benchmarks.reliability.soak_models import ADAPTER, EMBEDDER, RERANKER, VISION
from tests.server.pictures import asking, data_url
from tests.support.vision import random_image

Body = dict[str, Any]
COMPLETIONS, CHAT, SCORES = "/v1/completions", "/v1/chat/completions", "/v1/logprobs"
RESPONSES = "/v1/responses"
IDS = range(20, 259)  # every model has these
STEMS = [random.Random(stem).choices(IDS, k=200) for stem in range(12)]
TEXT = "the river runs past an old mill where children watch boats carry grain to a distant harbour"
SENTENCES = [" ".join(random.Random(stem).choices(TEXT.split(), k=40)) for stem in range(12)]
# Requests that come again and again, so that n-grams of earlier replies are right.
FAVOURITES = 20
# The fields of the other dialects' replies and events that must not depend on the load.
COMPARED = {"text", "delta", "content", "response", "thinking", "partial_json", "arguments", "input", "count"}
COMPARED |= {"stop_reason", "done_reason", "status", "output_tokens", "eval_count"}


class Request(NamedTuple):
    kind: str
    path: str
    body: Body


class Answer(NamedTuple):
    version: str | None  # of the weights, where the reply says
    content: Any


def request(model: str, rng: random.Random) -> Request:
    if rng.random() < 0.3:
        rng = random.Random(rng.randrange(FAVOURITES))
    kind = rng.choice(kinds_for(model))
    path, body = KINDS[kind](rng, model == VISION)
    body["model"] = ADAPTER if model == VISION and rng.random() < 0.4 else model
    return Request(kind, path, body)


def kinds_for(model: str) -> list[str]:
    if model in (EMBEDDER, RERANKER):
        return ["embeddings" if model == EMBEDDER else "rerank"]
    own = "images" if model == VISION else "stored responses"
    return ["generation", "scoring", "grammars", "responses", "messages", "ollama", own]


def answer(client: httpx.Client, request: Request) -> Answer:
    """All of the reply that must not depend on the load."""
    parts = _send(client, request.path, request.body)
    if request.kind == "stored responses":
        follow_up = {"previous_response_id": parts[0]["id"], "input": "Go on"}
        parts += _send(client, request.path, request.body | follow_up)
    versions = {part["weights_version"] for part in parts if "weights_version" in part}
    if len(versions) > 1:
        raise httpx.HTTPError(f"one reply came from the weights {versions}")
    if request.kind in ("responses", "stored responses", "messages", "ollama"):
        content: Any = _joined_fields(parts)
    elif request.body.get("stream"):
        content = _joined_choices(parts)
    else:
        names = ("choices", "data", "prompt_logprobs", "results", "embeddings")
        content = {name: parts[0][name] for name in names if name in parts[0]}
    if not content:
        raise httpx.HTTPError(f"there is nothing to compare in {parts}")
    return Answer(next(iter(versions), None), content)


def abandon(client: httpx.Client, request: Request, rng: random.Random) -> None:
    """Hang up while the model is loaded, or the request is queued, encoded, read or answered."""
    timeout = httpx.Timeout(600, read=rng.uniform(0.001, 0.3))
    try:
        with client.stream("POST", request.path, json=request.body, timeout=timeout) as reply:
            next(reply.raise_for_status().iter_bytes(), None)
    except httpx.ReadTimeout:
        pass


def _send(client: httpx.Client, path: str, body: Body) -> list[Body]:
    """The reply, or its events."""
    reply = client.post(path, json=body)
    if not reply.is_success:
        raise httpx.HTTPError(f"{reply.status_code} {reply.text}")
    lines = [line.removeprefix("data: ") for line in reply.text.split("\n")]
    parts = [json.loads(line) for line in lines if line.startswith("{")]
    for part in parts:
        if part.get("error") or part.get("type") in ("error", "response.failed"):
            raise httpx.HTTPError(str(part))
    return parts


def _joined_choices(events: list[Body]) -> dict[int, list[Any]]:
    choices: dict[int, list[Any]] = {}
    for part in (part for event in events for part in event["choices"]):
        text, ids, _ = choices.get(part["index"], ("", [], None))
        text += part.get("text") or part.get("delta", {}).get("content") or ""
        choices[part["index"]] = [text, ids + part["token_ids"], part["finish_reason"]]
    return choices


def _joined_fields(parts: list[Body]) -> dict[str, str]:
    joined: dict[str, str] = defaultdict(str)
    for place, value in _leaves(parts, ""):
        if place.rpartition("/")[2] in COMPARED:
            joined[place] += str(value)
    return dict(joined)


def _leaves(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, f"{place}/{name}")
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, place)
    else:
        yield place, value


# Parts of requests


def _sampling(rng: random.Random) -> Body:
    return {
        "seed": rng.randrange(4),
        "temperature": rng.choice([0, 0.7, 1]),
        "top_p": rng.choice([1, 0.9]),
        "frequency_penalty": rng.choice([0, 0, 0.5]),
    }


def _length(rng: random.Random) -> int:
    return rng.choice([1, 8, 24, 64])


def _delivery(rng: random.Random) -> Body:
    return {"stream": rng.random() < 0.5, "priority": rng.choice([0, 0, 0, -1, 1])}


def _openai_options(rng: random.Random) -> Body:
    options = {"max_tokens": _length(rng), "n": rng.choice([1, 1, 3]), "return_token_ids": True}
    return options | _sampling(rng) | _delivery(rng)


def _prompt(rng: random.Random) -> list[int]:
    return rng.choice(STEMS)[: rng.randint(1, 200)] + rng.choices(IDS, k=rng.choice([0, 2, 30]))


def _text(rng: random.Random, longest: int = 200) -> str:
    return rng.choice(SENTENCES)[: rng.randint(1, longest)]


def _pictures(rng: random.Random, least: int = 1) -> list[str]:
    """Half have never been seen before, so that whatever is kept for each image shows in the memory."""
    seeds = [rng.randrange(rng.choice([10, 2**32])) for _ in range(rng.randint(least, 3))]
    return [data_url(random_image(40 + seed % 5 * 16, 48 + seed % 3 * 16, seed)) for seed in seeds]


def _schema(rng: random.Random) -> Body:
    """More of them than the server keeps compiled."""
    number = {"type": "integer", "minimum": 0, "maximum": rng.randrange(1, 300)}
    return {"type": "object", "properties": {"count": number}, "required": ["count"]}


# Kinds of request. `sees` says whether the model takes images.


def _generation(rng: random.Random, sees: bool) -> tuple[str, Body]:
    body = {"prompt": _prompt(rng), "logprobs": 2, "stop": rng.choice([[], ["ing", " a"]])}
    return COMPLETIONS, body | _openai_options(rng)


def _scoring(rng: random.Random, sees: bool) -> tuple[str, Body]:
    context = (
        {"messages": asking(*_pictures(rng))} if sees and rng.random() < 0.3 else {"prompt": _prompt(rng)}
    )
    responses = [_prompt(rng)[-rng.randint(1, 20) :] for _ in range(rng.randint(1, 4))]
    return SCORES, context | {"responses": responses, "top_logprobs": rng.choice([0, 5])}


def _images(rng: random.Random, sees: bool) -> tuple[str, Body]:
    return CHAT, {"messages": asking(*_pictures(rng)), "logprobs": True} | _openai_options(rng)


def _grammar(rng: random.Random, sees: bool) -> tuple[str, Body]:
    wanted = rng.choice([{"json": _schema(rng)}, {"regex": f"(ab|c){{{rng.randint(1, 20)}}}"}])
    return COMPLETIONS, {"prompt": _prompt(rng), "structured_outputs": wanted} | _openai_options(rng)


def _responses(rng: random.Random, sees: bool) -> tuple[str, Body]:
    images = [{"type": "input_image", "image_url": url} for url in _pictures(rng, 0)] if sees else []
    content = [*images, {"type": "input_text", "text": _text(rng)}]
    body = {"input": [{"role": "user", "content": content}], "max_output_tokens": _length(rng)}
    if rng.random() < 0.2:
        body["tools"] = [{"type": "function", "name": "tally", "parameters": _schema(rng), "strict": True}]
        body["tool_choice"] = "required"
    return RESPONSES, body | _sampling(rng) | _delivery(rng)


def _stored_responses(rng: random.Random, sees: bool) -> tuple[str, Body]:
    """`answer` sends a second turn after it."""
    return RESPONSES, {"input": _text(rng), "max_output_tokens": _length(rng)} | _sampling(rng)


def _messages(rng: random.Random, sees: bool) -> tuple[str, Body]:
    encoded = [url.partition(",")[2] for url in _pictures(rng, 0)] if sees else []
    sources = [{"type": "base64", "media_type": "image/png", "data": data} for data in encoded]
    content = [*({"type": "image", "source": x} for x in sources), {"type": "text", "text": _text(rng)}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": _length(rng)}
    if rng.random() < 0.2:
        body["tools"] = [{"name": "tally", "input_schema": _schema(rng)}]
        body["tool_choice"] = {"type": "any"}
    return "/v1/messages", body | _sampling(rng) | _delivery(rng)


def _ollama(rng: random.Random, sees: bool) -> tuple[str, Body]:
    images = [url.partition(",")[2] for url in _pictures(rng, 0)] if sees else []
    body = {"options": {"num_predict": _length(rng)} | _sampling(rng)} | _delivery(rng)
    if rng.random() < 0.2:
        body["format"] = _schema(rng)
    if rng.random() < 0.5:
        return "/api/generate", body | {"prompt": _text(rng), "images": images}
    return "/api/chat", body | {"messages": [{"role": "user", "content": _text(rng), "images": images}]}


def _embeddings(rng: random.Random, sees: bool) -> tuple[str, Body]:
    texts = [_text(rng, 80) for _ in range(rng.randint(1, 6))]
    return rng.choice(["/v1/embeddings", "/api/embed"]), {"input": texts}


def _rerank(rng: random.Random, sees: bool) -> tuple[str, Body]:
    documents = [_text(rng, 60) for _ in range(rng.randint(1, 6))]
    return rng.choice(["/v1/rerank", "/v2/rerank"]), {"query": _text(rng, 20), "documents": documents}


KINDS = {
    "generation": _generation,
    "scoring": _scoring,
    "images": _images,
    "grammars": _grammar,
    "responses": _responses,
    "stored responses": _stored_responses,
    "messages": _messages,
    "ollama": _ollama,
    "embeddings": _embeddings,
    "rerank": _rerank,
}
