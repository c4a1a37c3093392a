"""Real replicas and a real gateway, each in its own process."""

import json
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.support.server import NAME, Api, eventually, serving_command
from truestep import Client

KEY = "sesame"
LONG = {"max_tokens": 60, "ignore_eos": True, "stream_options": {"include_usage": True}}
GRAMMAR = {"structured_outputs": {"regex": "([a-m]+ [n-z]+, ){90}"}, "ignore_eos": False}
SEED = 77


def chat(text, **fields):
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **LONG, **fields}


def complete(prompt, **fields):
    return "/v1/completions", {"prompt": prompt, **LONG, **fields}


def requests_of(variant):
    """The stops are often begun, so that text is held back at the break, and now and then completed."""
    text, seed = f"Story {variant} 🦩", {"seed": variant}
    return [
        complete(text, temperature=0, repetition_penalty=1.3, logprobs=2),
        complete(text, n=2, presence_penalty=1.5, frequency_penalty=0.7, logprobs=0, **seed),
        complete(text, n=2, stop=["e never", "s never", "ing s"], min_tokens=20, **seed),
        complete([text, "Two"], echo=True, logprobs=1, top_k=50, return_token_ids=True, **seed),
        complete(
            text, logit_bias={str(token): 12 for token in range(110, 190)}, **seed
        ),  # parts of characters
        chat(text, n=2, logprobs=True, top_logprobs=2, **seed),
        chat(text, top_p=0.9, stop=["t never", "ed t"], min_tokens=20, frequency_penalty=1, **seed),
        chat(text, temperature=0, prompt_logprobs=1) if variant == 1 else chat(text, **GRAMMAR, **seed),
    ]


STREAMS = [*requests_of(1), *requests_of(2)]
UNSEEDED = [{"prompt": ["Same", "Same"], "logprobs": 1, "presence_penalty": 1, **LONG} for _ in range(2)]


def whole(chunks):
    """All that a stream says, however it was cut into chunks and its choices interleaved."""

    def add(total, part):
        for name, value in part.items():
            if isinstance(value, dict):
                add(total.setdefault(name, {}), value)
            elif isinstance(value, str | list):
                total[name] = total.get(name, type(value)()) + value

    choices = defaultdict(dict)
    for chunk in chunks:
        assert "error" not in chunk and (chunk["id"], chunk["created"]) == (
            chunks[0]["id"],
            chunks[0]["created"],
        )
        add(choices["prompt"], {"scores": chunk.get("prompt_logprobs")})
        for choice in chunk["choices"]:
            add(choices[choice["index"]], choice)
    return choices, chunks[-1]["usage"]["total_tokens"]


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    logs = tmp_path_factory.mktemp("fleet")
    with ExitStack() as stack:
        key = ["--api-key", KEY]
        _, url = stack.enter_context(
            serving_command([*key, "--member-timeout", "60"], logs / "log", "gateway")
        )
        flags = [str(tiny_model), *key, "--served-model-name", NAME, "--threads", "1", "--register", url]
        flags += ["--kv-cache-tokens", "8192"]
        program = [str(Path(__file__).with_name("held_replica.py")), str(logs / "hold")]
        started = (serving_command(flags, logs / name, program=program) for name in "ab")
        replicas = dict(stack.enter_context(each)[::-1] for each in started)
        api = stack.enter_context(closing(Api(url, KEY)))
        with closing(Api(next(iter(replicas)), KEY)) as direct, ThreadPoolExecutor(18) as pool:
            seeded = [("/v1/completions", body | {"resume": {"seed": SEED}}) for body in UNSEEDED[:1]]
            undisturbed = list(pool.map(lambda each: direct.events(each[0], **each[1]), STREAMS + seeded))
        for choice in (choice for chunk in undisturbed[-1] for choice in chunk["choices"]):
            del choice["progress"]
        yield api, replicas, list(map(whole, undisturbed)), logs / "hold"
    assert "Traceback" not in (logs / "log").read_text()


def disturb(fleet, monkeypatch, number):
    """Signal the busier replica under 16 gateway streams, and two unseeded ones from a `Client`."""
    api, replicas, (*undisturbed, unseeded), hold = fleet
    monkeypatch.setattr("truestep.fleet.streams.new_seed", lambda: SEED)
    eventually(lambda: api.http.get("/health").json()["live_replicas"] == 2)
    resumed = api.metric("truestep:gateway_resumed_streams_total")
    begun = threading.Semaphore(0)

    def read(chunks):
        first = next(chunks)
        begun.release()
        return whole([first, *chunks])

    def through_gateway(path, body):
        with api.http.stream("POST", path, json=body | {"stream": True}) as reply:
            lines = filter(None, reply.iter_lines())
            return read(json.loads(line[6:]) for line in iter(lines.__next__, "data: [DONE]"))

    hold.touch()
    with Client(list(replicas), api_key=KEY) as client, ThreadPoolExecutor(18) as pool:
        streams = [pool.submit(through_gateway, *each) for each in STREAMS]
        streams += [pool.submit(lambda x: read(client.complete(stream=True, **x)), body) for body in UNSEEDED]
        for _ in streams:
            assert begun.acquire(timeout=120)
        busier = max(api.http.get("/health").json()["replicas"], key=lambda replica: replica["in_flight"])
        victim = replicas[busier["url"]]
        victim.send_signal(number)
        hold.unlink()
        plain = pool.submit(api.complete, "Hi", seed=1)
        assert [stream.result() for stream in streams] == [*undisturbed, unseeded, unseeded]
        assert plain.result()["choices"] == api.complete("Hi", seed=1)["choices"]
    assert unseeded[0][0]["text"] != unseeded[0][1]["text"]  # equal prompts still get their own seeds
    assert api.metric("truestep:gateway_resumed_streams_total") > resumed
    return victim


def test_a_frozen_replica_changes_no_reply_and_a_killed_one_neither(fleet, monkeypatch):
    disturb(fleet, monkeypatch, signal.SIGSTOP).send_signal(signal.SIGCONT)
    killed = disturb(fleet, monkeypatch, signal.SIGKILL)

    api, (survivor,) = fleet[0], (each for each in fleet[1].items() if each[1] is not killed)
    assert api.metric("truestep:generation_tokens_total", backend=survivor[0]) > 0
    survivor[1].terminate()
    assert survivor[1].wait(60) == 0
    assert survivor[0] not in api.http.get("/health").text  # it has said goodbye


def test_the_gateway_and_the_client_load_no_engine():
    code = (
        "import sys, truestep.tools.cli.main, truestep.fleet.gateway; truestep.Client;"
        "print({'numpy', 'transformers', 'torch', 'truestep.engine'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
