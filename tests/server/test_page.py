"""The pages at / and /docs, in real Chromium."""

import asyncio
import json
import math
import re
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.fleet.stand_ins import gateway_for
from tests.server.pictures import CHAT, asking, file_of
from tests.support.server import NAME, serving
from tests.support.vision import random_image
from truestep.server.dialects.openai import ChatGeneration

HOSTILE = '<img src=x onerror="window.hacked=1"><b>bold</b>'
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def tab():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page()
        page.set_default_timeout(60_000)
        yield page
        browser.close()


@pytest.fixture
def page(tab):
    """It fails a test that raises in a script, breaks the content policy, or calls another host."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: "Content Security" in message.text and faults.append(message.text),
        "request": lambda x: x.url.startswith(("http://127.0.0.1:", "data:")) or faults.append(x.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    tab.goto("about:blank")
    tab.unroute_all()
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert faults == []


def say(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")


def reading(page, name):
    return page.locator(f'output[aria-label="{name}"]')


def test_with_a_key_a_chat_about_an_image_shows_the_server_s_scores(page, vlm):
    image = random_image(40, 24)
    with serving(vlm, api_key="sesame") as api:
        page.goto(api.url)
        page.fill("#unlock input", "wrong")
        page.click("#unlock button")
        expect(page.get_by_text("That key was refused")).to_be_visible()
        page.fill("#unlock input", "sesame")
        page.click("#unlock button")
        expect(page.locator("#state")).to_have_text("live")
        expect(page.locator("[name=model]")).to_have_value(NAME)

        page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": file_of(image)})
        expect(page.locator("#attached img")).to_be_visible()
        page.fill("[name=max_tokens]", "6")
        page.fill("[name=seed]", "3")
        say(page, "What is this?")
        expect(page.locator(".assistant footer")).to_contain_text("6 tokens")
        options = {"max_tokens": 6, "seed": 3, "temperature": 0.7, "logprobs": True, "top_logprobs": 5}
        [choice] = api.post(CHAT, messages=asking(image), **options)["choices"]
        assert "".join(page.locator(".token").all_text_contents()) == choice["message"]["content"]

        first = choice["logprobs"]["content"][0]
        page.locator(".token").first.hover()
        shown = page.locator("#alternatives td:last-child").all_text_contents()
        assert shown[:5] == [f"{entry['logprob']:.2f}" for entry in first["top_logprobs"]]
        expect(page.locator("#alternatives .chosen")).to_contain_text(f"{first['logprob']:.2f}")
        expect(reading(page, "between tokens")).to_have_text(re.compile(r"\d"))

        page.reload()
        expect(page.locator("#state")).to_have_text("live")
        expect(page.locator("[name=model] option")).to_have_text([NAME])
        with_adapter = {"data": [{"id": NAME}, {"id": "loaded later"}]}
        page.route("**/v1/models", lambda route: route.fulfill(json=with_adapter))
        expect(page.locator("[name=model] option")).to_have_text([NAME, "loaded later"])
    expect(page.locator("#state")).to_have_text("unreachable")


def events(*pieces, ending="[DONE]"):
    def chunk(text, piece, chance):
        entry = {"token": HOSTILE, "bytes": list(piece), "logprob": math.log(chance), "top_logprobs": []}
        return json.dumps({"choices": [{"delta": {"content": text}, "logprobs": {"content": [entry]}}]})

    return "".join(f"data: {data}\n\n" for data in (*(chunk(*piece) for piece in pieces), ending))


def test_model_output_is_text_and_a_failure_is_shown(page, api):
    flamingo = "🦩".encode()
    replies = [
        events((HOSTILE, HOSTILE.encode(), 0.99), ("", flamingo[:2], 0.01), ("🦩", flamingo[2:], 0.99)),
        events(ending=json.dumps({"error": {"message": HOSTILE}})),
        events(("Half", b"Half", 0.5), ending='{"choices": []}'),
    ]
    sent = []

    def answer(route):
        sent.append(route.request.post_data_json["messages"])
        route.fulfill(body=replies[len(sent) - 1], content_type="text/event-stream")

    page.route(f"**{CHAT}", answer)
    page.goto(api.url)
    say(page, HOSTILE)
    expect(page.locator(".token")).to_have_text([HOSTILE, "🦩"])
    expect(page.locator("#send")).to_have_text("Send")
    likely, unlikely = page.eval_on_selector_all(
        ".token", "all => all.map(x => getComputedStyle(x).backgroundColor)"
    )
    assert [int(re.findall(r"\d+", colour)[0]) > 200 for colour in (likely, unlikely)] == [False, True]
    page.locator(".token").first.hover()
    expect(page.locator("#alternatives")).to_contain_text("<b>bold</b>")
    for footer in (HOSTILE, "the reply broke off"):
        say(page, "More")
        expect(page.locator("footer.error").last).to_have_text(footer)
    assert page.locator("main b, main img, #alternatives b").count() == 0
    assert [message["content"] for message in sent[-1]] == [HOSTILE, HOSTILE + "🦩", "More"]


def test_a_long_reply_is_followed_to_its_end(page, api):
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=events(*[(" word", b" word", 0.5)] * 4000)))
    page.goto(api.url)
    say(page, "Hi")
    expect(page.locator(".assistant footer")).to_be_in_viewport()
    assert page.locator(".token").count() == 4000


def test_stop_hangs_up_on_the_server(page, api, monkeypatch):
    hung_up = threading.Event()

    async def one_token_then_silence(self, deltas):
        yield await anext(aiter(deltas))
        try:
            await asyncio.Event().wait()
        finally:
            hung_up.set()

    monkeypatch.setattr(ChatGeneration, "streamed", one_token_then_silence)
    page.goto(api.url)
    page.fill("[name=max_tokens]", "5")
    page.fill("[name=seed]", "1")
    say(page, "Hi")
    expect(page.locator(".token").first).to_be_attached()
    page.click("#send")
    expect(page.locator(".assistant footer")).to_have_text("stopped")
    assert hung_up.wait(60)


def test_a_fleet_s_metrics_are_summed_and_a_replica_that_joins_makes_no_spike(page, api):
    polls = []

    def metrics(route):
        polls.append(None)
        series = ['num_requests_waiting{backend="a"} 2', 'num_requests_waiting{backend="b"} 3']
        series += [
            'kv_cache_blocks{backend="a",state="used"} 1',
            'kv_cache_blocks{backend="b",state="free"} 3',
        ]
        series += [f'generation_tokens_total{{backend="{len(polls)}"}} 1e+06']
        route.fulfill(body="".join(f"truestep:{line}\n" for line in series))

    page.route("**/metrics", metrics)
    page.goto(api.url)
    for name, value in {"waiting": "5", "in use": "25", "generated": "0"}.items():
        expect(reading(page, name)).to_have_text(value)


def test_a_gateway_shows_its_replicas_and_relays_the_playground(page, tiny_model):
    with serving(tiny_model) as replica, gateway_for(replica) as gateway:
        page.goto(gateway.url)
        expect(page.locator("#replicas tr", has_text=replica.url)).to_contain_text("live")
        expect(page.locator("[name=model]")).to_have_value(NAME)
        page.fill("[name=max_tokens]", "3")
        say(page, "Hi")
        expect(page.locator(".assistant footer")).to_contain_text("3 tokens")
        replica.server.stop()
        expect(page.locator("#replicas .pill")).to_have_text("down")
        expect(page.locator("#state")).to_have_text("no live replica")


def test_the_reference_lists_routes_fields_and_replies(page, api):
    page.goto(f"{api.url}/docs")
    paths = api.http.get("/openapi.json").json()["paths"]
    expect(page.locator("nav a")).to_have_count(sum(map(len, paths.values())))
    chat = page.locator(f'[id="post{CHAT}"]')
    expect(chat.get_by_role("row", name=re.compile("^repetition_penalty"))).to_contain_text("default 1")
    chat.get_by_text("Each event of a stream").click()
    chat.locator("summary", has_text="Choices_ChatChoice").click()
    expect(chat).to_contain_text("chat.completion.chunk")
