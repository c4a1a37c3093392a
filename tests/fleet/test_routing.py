"""Which backend gets a request. No clock and no socket is involved in most of these."""

import random
import time
from collections import Counter

import pytest

from tests.support.server import eventually
from truestep.fleet.registry import Candidate
from truestep.fleet.replica import Latency, Load, ModelInfo, Replica, steps_in
from truestep.fleet.requests import RoutedRequest
from truestep.fleet.routing import Router


class Routed:
    def __init__(self, count):
        self.backends = [Replica(None, f"http://b{index}", None, 1) for index in range(count)]
        self.router = Router()
        for backend in self.backends:
            backend.passed_probe()

    def send(self, path="/v1/completions", hold=False, **body):
        backend = self.router.choose(
            RoutedRequest(path, body), [Candidate(b, ModelInfo.read({"id": "m"})) for b in self.backends]
        )[0].replica
        backend.load.choices += hold
        return self.backends.index(backend)


def measured(latency, *seconds):
    for each in seconds:
        slowdown = latency.measure(each, work=1)
        if not slowdown:
            latency.accept()
    return slowdown


@pytest.mark.parametrize("at_once", [1, 8, 64])
def test_a_prefix_is_computed_once(at_once):
    for seed in range(10):
        chance, fleet, running, computed = random.Random(seed), Routed(2), [], set()
        prefixes = [chance.choices(range(40_000), k=512) for _ in range(8)]
        for group in chance.sample(list(range(8)) * 8, 64):
            if len(running) == at_once:
                fleet.backends[running.pop(0)].load.choices -= 1
            prompt = prefixes[group] + chance.choices(range(40_000), k=16)
            running.append(fleet.send(prompt=prompt, max_tokens=8, hold=True))
            computed.add((group, running[-1]))
        assert len(computed) <= 9 and {backend for _, backend in computed} == {0, 1}


def test_a_hot_prefix_spreads_and_the_sooner_the_less_it_saves():
    def spread(**body):
        fleet = Routed(4)
        return Counter(fleet.send(hold=True, **body) for _ in range(16))

    system = "You are a helpful assistant. " * 20
    assert len(spread(prompt=system * 10, max_tokens=1)) == 1
    assert sorted(spread(prompt=system, max_tokens=500).values()) == [4, 4, 4, 4]


def test_conversations_and_images_return_to_their_backend():
    def picture(name):
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{name * 50}"}}

    def chat(*contents, **body):
        messages = [{"role": "user", "content": content} for content in contents]
        return fleet.send("/v1/chat/completions", messages=messages, **body)

    fleet = Routed(5)
    story = "Once upon a time. " * 30
    first, red, blue = chat(story), chat([picture("red")]), chat([picture("blue")])
    assert len({first, red, blue}) == 3
    assert chat(story, "And then?") == first != chat(story, cache_salt="mine")
    assert chat([{"type": "text", "text": "Other words first"}, picture("blue")]) == blue
    views = [fleet.send("/score", question=str(n), image_paths={"front": f"{n % 2}.png"}) for n in range(4)]
    assert views[:2] == views[2:] and views[0] != views[1]
    fleet.backends[first].restarted()
    fleet.backends[first].load.choices = 1
    assert chat(story, "And then?") != first


def test_conversations_return_to_their_backend_in_every_dialect():
    def anthropic(story, turn):
        note = {"type": "text", "text": f"x-anthropic-billing-header: {turn}"}
        tool = {"name": "read", "cache_control": {"type": "ephemeral"}} if turn else {"name": "read"}
        return {"tools": [tool], "system": [note, {"type": "text", "text": story}], "messages": more(turn)}

    def more(turn):
        return [{"role": "user", "content": "And then?"}] * turn

    dialects = {
        "/v1/messages": anthropic,
        "/v1/responses": lambda story, turn: {"input": [{"content": story}, *more(turn)] if turn else story},
        "/api/chat": lambda story, turn: {"messages": [{"content": "", "images": [story]}, *more(turn)]},
        "/api/generate": lambda story, turn: {"system": story, "prompt": str(turn)},
    }
    stories = [f"Story {number}. " * 60 for number in range(4)]
    for path, body in dialects.items():
        fleet = Routed(4)
        homes = [fleet.send(path, **body(story, 0)) for story in stories]
        assert sorted(homes) == [0, 1, 2, 3]
        assert [fleet.send(path, **body(story, 1)) for story in reversed(stories)] == homes[::-1]


def test_load_is_shared_by_speed_and_an_unmeasured_backend_is_tried():
    fleet = Routed(3)
    measured(fleet.backends[0].latency, 1, 1)
    measured(fleet.backends[1].latency, 3, 3)
    assert fleet.send(prompt="Hi") == 2
    fleet.backends[2].set_aside("failing", "why not")
    assert fleet.send(prompt="Hi") == 0
    assert Counter(fleet.send(prompt="Hi", hold=True) for _ in range(40)) == {0: 30, 1: 10}


def test_each_text_to_embed_is_load():
    assert [RoutedRequest("/v1/embeddings", {"input": texts}).load for texts in ("a", [1, 2], ["a"] * 9)] == [
        1,
        1,
        9,
    ]


def test_slowness_is_judged_against_a_backend_s_own_baseline():
    assert not measured(Latency(), *[50] * 10)
    assert not measured(Latency(), 1, 1, 1, 1, 30)  # one stall
    assert measured(Latency(), 1, 1, 1, 1, 30, 30) == 30
    assert not measured(Latency(), 0.001, 0.001, 0.001, 0.001, 0.03, 0.03)  # jitter


def test_others_requests_count_as_work():
    load = Load()
    load.prompt_tokens_sent, load.prompt_tokens_done = 1000, 920
    load.add(16)
    start = load.snapshot()
    load.prompt_tokens_sent += 80
    time.sleep(0.01)
    assert load.since(start, steps=10)[1] == pytest.approx(10 * 4 + 160 / 8)


def test_work_is_read_from_a_reply_s_usage_not_from_its_text():
    usage = b'"usage": {"prompt_tokens": 96, "completion_tokens":20, "details": {"cached_tokens": 64}}'
    assert steps_in(b'{%s, "text": "\\"completion_tokens\\":9999"}' % usage, 2, 16) == 10 + 2


def test_a_crawling_stream_is_noticed_before_it_ends(stand_in, gateway, monkeypatch):
    monkeypatch.setattr("truestep.fleet.failover.LAP_SECONDS", 0.1)
    a = stand_in()
    api = gateway(a)
    a.delay, a.faults = 0.15, [("pause", 3)]
    with api.http.stream("POST", "/v1/completions", json={"prompt": "Hi", "stream": True}):
        eventually(lambda: api.replicas()[a.url]["seconds_per_token"])
        assert a.running


def test_a_backend_that_turns_slow_is_set_aside_and_taken_back(stand_in, gateway):
    a, b = stand_in(), stand_in()
    b.healthy = False
    api = gateway(a, b)
    ours, other = api.server.fleet.registry.peers.values()
    measured(ours.latency, *[1e-4] * 20)
    a.delay = 0.15
    assert [api.served_by() for _ in range(2)] == [a.url] * 2
    assert api.state(a) == "live"  # nobody is better
    b.healthy = True
    eventually(lambda: api.state(b) == "live")

    states = []
    real = ours.set_aside
    ours.set_aside = lambda *why: (real(*why), states.append(ours.state))
    other.load.choices = 10**6  # or the weights alone would keep requests away
    assert (api.served_by(), states) == (a.url, ["slow"])
    other.load.choices, a.delay, b.delay = 0, 0, 0.15
    eventually(lambda: api.served_by() == a.url and api.state(a) == "live")


def test_pauses_grow_while_a_backend_keeps_failing(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("truestep.net.peers.time", type("Clock", (), {"monotonic": lambda: now[0]}))
    backend, pauses = Replica(None, "http://b", None, 1), []
    for rest in [0] * 8 + [100, 0]:
        backend.passed_probe()
        now[0] += rest
        for _ in range(3):
            backend.set_aside("failing", "it answered 500")
        backend.passed_probe()
        assert backend.state == "failing"
        pauses.append(backend.retry_at - now[0])
        now[0] = backend.retry_at
    assert pauses == [0.5, 1, 2, 4, 8, 16, 30, 30, 0.5, 1]


def test_long_prompts_are_judged_against_their_own_kind():
    latency = Latency()

    def measure(seconds, prompt_tokens):
        slowdown = latency.measure(seconds, 10, prompt_tokens)
        latency.accept()
        return slowdown

    assert not any(measure(1, 50) for _ in range(20))
    assert not any(measure(20, 10_000) for _ in range(8))
    assert not measure(1, 50)
    assert [measure(200, 10_000) for _ in range(2)] == [None, 10]
