"""Random requests for the soak. Their prompts and images overlap, so that every cache hits and evicts."""

import json
import random
from functools import cache
from typing import Any

import httpx

from tests.server.pictures import asking, data_url
from tests.support.vision import random_image

Body = dict[str, Any]
COMPLETIONS, CHAT, SCORES = "/v1/completions", "/v1/chat/completions", "/v1/logprobs"
ADAPTER = "tuned"
STEMS = [random.Random(stem).choices(range(100, 40000), k=200) for stem in range(12)]


def request(rng: random.Random) -> tuple[str, str, Body]:
    """Its kind, its route and its body."""
    kind = rng.choice(list(KINDS))
    path, body = KINDS[kind](rng)
    body["priority"] = rng.choice([0, 0, 0, -1, 1])
    if rng.random() < 0.4:
        body["model"] = ADAPTER
    if path != SCORES:
        body |= _sampling(rng)
    return kind, path, body


def answer(client: httpx.Client, path: str, body: Body) -> tuple[str, Any]:
    """The version of the weights that replied, and all of the reply that must not depend on the load."""
    reply = client.post(path, json=body).raise_for_status()
    if not body.get("stream"):
        whole = reply.json()
        return whole["weights_version"], [whole.get(part) for part in ("choices", "data", "prompt_logprobs")]
    events = [json.loads(event.removeprefix("data: ")) for event in reply.text.split("\n\n")[:-2]]
    choices: dict[int, list[Any]] = {}
    for event in events:
        if "error" in event:
            raise httpx.HTTPError(str(event))
        for part in event["choices"]:
            text, ids, _ = choices.get(part["index"], ("", [], None))
            text += part.get("text") or part.get("delta", {}).get("content") or ""
            choices[part["index"]] = [text, ids + part["token_ids"], part["finish_reason"]]
    (version,) = {event["weights_version"] for event in events}
    return version, choices


def abandon(client: httpx.Client, path: str, body: Body, rng: random.Random) -> None:
    """Hang up while the request is queued, encoded, read or answered."""
    try:
        with client.stream(
            "POST", path, json=body, timeout=httpx.Timeout(60, read=rng.uniform(0.001, 0.3))
        ) as reply:
            next(reply.raise_for_status().iter_bytes(), None)
    except httpx.ReadTimeout:
        pass


def _sampling(rng: random.Random) -> Body:
    return {
        "max_tokens": rng.choice([1, 8, 24, 64]),
        "n": rng.choice([1, 1, 3]),
        "seed": rng.randrange(4),
        "temperature": rng.choice([0, 0.7, 1]),
        "top_p": rng.choice([1, 0.9]),
        "frequency_penalty": rng.choice([0, 0, 0.5]),
        "stream": rng.random() < 0.5,
        "return_token_ids": True,
    }


def _prompt(rng: random.Random) -> list[int]:
    return rng.choice(STEMS)[: rng.randint(1, 200)] + rng.choices(range(100, 40000), k=rng.choice([0, 2, 30]))


@cache
def _picture(seed: int) -> str:
    return data_url(random_image(40 + seed % 5 * 16, 48 + seed % 3 * 16, seed))


def _pictures(rng: random.Random) -> list[Any]:
    return asking(*(_picture(rng.randrange(200)) for _ in range(rng.randint(1, 3))))


def _generation(rng: random.Random) -> tuple[str, Body]:
    return COMPLETIONS, {"prompt": _prompt(rng), "logprobs": 2, "stop": rng.choice([[], ["ing", " a"]])}


def _scoring(rng: random.Random) -> tuple[str, Body]:
    context = {"messages": _pictures(rng)} if rng.random() < 0.3 else {"prompt": _prompt(rng)}
    responses = [_prompt(rng)[-rng.randint(1, 20) :] for _ in range(rng.randint(1, 4))]
    return SCORES, context | {"responses": responses, "top_logprobs": rng.choice([0, 5])}


def _images(rng: random.Random) -> tuple[str, Body]:
    return CHAT, {"messages": _pictures(rng), "logprobs": True}


def _grammar(rng: random.Random) -> tuple[str, Body]:
    """More of them than the server keeps compiled."""
    number = {"type": "integer", "minimum": 0, "maximum": rng.randrange(1, 300)}
    schema = {"type": "object", "properties": {"count": number}, "required": ["count"]}
    wanted = rng.choice([{"json": schema}, {"regex": f"(ab|c){{{rng.randint(1, 20)}}}"}])
    return COMPLETIONS, {"prompt": _prompt(rng), "structured_outputs": wanted}


KINDS = {"generation": _generation, "scoring": _scoring, "images": _images, "grammars": _grammar}
