"""The pages at / and /docs, in real Chromium."""

import asyncio
import json
import math
import re
import shutil
import threading

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.fleet.stand_ins import gateway_for
from tests.host.test_many_models import entry, hosting, loaded
from tests.server.browser import assert_readable, browsing, watched
from tests.server.pictures import CHAT, asking, file_of
from tests.support import embedders
from tests.support.server import NAME, serving
from tests.support.vision import random_image
from truestep.server.dialects.openai import ChatGeneration
from truestep.server.examples import JOBS

HOSTILE = '<img src=x onerror="window.hacked=1"><b>bold</b>'
LEFT_OUT = "this message is left out of the chat"


@pytest.fixture(scope="module")
def browser():
    with browsing() as context:
        yield context


@pytest.fixture
def page(browser):
    with watched(browser) as page:
        yield page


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


def events(*pieces, ending="[DONE]", alternatives=0):
    def chunk(text, piece, chance):
        entry = {
            "token": piece.decode(errors="replace"),
            "bytes": list(piece),
            "logprob": math.log(chance),
            "top_logprobs": [{"token": str(rank), "logprob": -9.0 - rank} for rank in range(alternatives)],
        }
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
    expect(page.locator("#send")).to_be_enabled()
    likely, unlikely = page.eval_on_selector_all(
        ".token", "all => all.map(x => getComputedStyle(x).backgroundColor)"
    )
    assert [int(re.findall(r"\d+", colour)[0]) > 200 for colour in (likely, unlikely)] == [False, True]
    page.locator(".token").first.hover()
    expect(page.locator("#alternatives")).to_contain_text("<b>bold</b>")
    for footer in (HOSTILE, "The reply broke off."):
        say(page, "More")
        expect(page.locator("footer .error").last).to_have_text(footer)
    assert page.locator("main b, main img, #alternatives b").count() == 0
    assert [message["content"] for message in sent[-1]] == [HOSTILE, HOSTILE + "🦩", "More"]


def test_a_long_reply_is_followed_to_its_end(page, api):
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=events(*[(" word", b" word", 0.5)] * 4000)))
    page.goto(api.url)
    say(page, "Hi")
    expect(page.locator(".assistant footer")).to_be_in_viewport()
    assert page.locator(".token").count() == 4000
    page.set_viewport_size({"width": 1280, "height": 500})
    expect(page.locator(".assistant footer")).to_be_in_viewport()


def test_a_double_click_sends_once_and_stop_hangs_up_whatever_the_options(page, api, monkeypatch):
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
    page.fill("#message", "Hi")
    page.dblclick("#send")
    expect(page.locator(".waiting")).to_have_count(0)
    expect(page.locator(".token").first).to_be_attached()
    assert (page.locator(".exchange").count(), page.locator("footer").count()) == (1, 0)
    page.fill("[name=top_logprobs]", "999")
    page.click("#stop")
    expect(page.locator(".assistant footer")).to_contain_text("stopped")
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


def test_the_rate_of_a_long_step_is_its_tokens_over_its_own_time(page, api):
    """The clock is the test's. A prompt takes two steps at 80 tokens a second, each over several readings."""
    engine = {"running": 0, "tokens": 0}

    def metrics(route):
        series = [
            f'num_requests_running{{backend="a",model_name="m"}} {engine["running"]}',
            f'computed_prompt_tokens_total{{backend="a",model_name="m"}} {engine["tokens"]}',
        ]
        if seconds := engine.get("seconds"):  # the series begins with the first step
            series.append(f'stage_seconds_sum{{backend="a",stage="forward",model_name="m"}} {seconds}')
        route.fulfill(body="".join(f"truestep:{line}\n" for line in series))

    page.route("**/metrics", metrics)
    page.goto(f"{api.url}/docs")
    read = page.evaluate_handle("""async () => {
        const { RateChart } = await import("./static/chart.js");
        const { Reading } = await import("./static/metrics.js");
        const chart = new RateChart("", "", { prompt: (x) => x.rates("computed_prompt_tokens_total") });
        let reading = null;
        return async (second) => {
            const text = await (await fetch("metrics")).text();
            performance.now = () => 1000 * second;
            chart.add((reading = new Reading(text, reading)));
            return [chart.series[0].output.textContent, chart.series[0].points.map(({ value }) => value)];
        };
    }""")
    shown = []
    for second in range(1, 15):
        engine["running"] = int(2 < second < 13)
        if seconds := {11: 8.75, 13: 11.5}.get(second):  # the second step reaches back over a reading
            engine |= {"tokens": 80 * seconds, "seconds": seconds}
        text, line = read.evaluate("(read, second) => read(second)", second)
        shown.append(text)
    assert shown == ["\N{EN DASH}", "0", *["…"] * 8, *["80"] * 3, "0"]
    assert line == [0, *[80] * 11, 0]


def test_prompt_tokens_are_counted_when_computed_and_not_when_cached(api):
    counts = [api.metric("truestep:computed_prompt_tokens_total")]
    for _ in range(2):
        usage = api.complete(list(range(300, 400)), max_tokens=3, cache_salt="page")["usage"]
        counts.append(api.metric("truestep:computed_prompt_tokens_total"))
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert cached and counts == [counts[0], counts[0] + 100, counts[0] + 200 - cached]


def test_tokens_take_the_keys_and_parts_of_characters_show_their_bytes(page, api):
    han = "好".encode()
    reply = events(
        ("One", b"One", 0.9),
        (" ", b" " + han[:1], 0.2),
        ("", han[1:2], 0.3),
        ("好", han[2:], 0.4),
        alternatives=20,
    )
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=reply))
    page.goto(api.url)
    say(page, "Hi")
    expect(page.locator(".token")).to_have_text(["One", " ", "好"])
    expect(page.locator("#attach")).to_be_hidden()
    tip, chosen = page.locator("#alternatives"), page.locator("#alternatives .chosen td:first-child")
    page.focus("#clear")
    for key, expected in [
        ("Tab", ["One"]),
        ("ArrowLeft", ["One"]),
        ("ArrowRight", ["·\\xe5"]),
        ("End", ["\\xa5", "\\xbd"]),
    ]:
        page.keyboard.press(key)
        expect(chosen).to_have_text(expected)
        expect(page.locator(".token:focus")).to_have_attribute("aria-describedby", "alternatives")
        token, box = page.locator(".token:focus").bounding_box(), tip.bounding_box()
        assert token["y"] + token["height"] <= box["y"] <= page.viewport_size["height"] - box["height"]
    page.keyboard.press("Escape")
    expect(tip).to_be_hidden()
    page.keyboard.press("Home")
    expect(tip).to_be_visible()
    page.keyboard.press("Tab")
    expect(page.locator("#message")).to_be_focused()
    expect(tip).to_be_hidden()


def test_a_message_without_a_reply_is_marked_and_the_chat_outlasts_the_reference(page, seeing):
    held, sent = [], []

    def answer(route):
        sent.append([message["content"] for message in route.request.post_data_json["messages"]])
        if len(sent) == 1:
            held.append(route)
        elif len(sent) == 2:
            route.abort("connectionrefused")
        elif len(sent) == 3:
            route.fulfill(status=502, body="<h1>Bad Gateway</h1>")
        else:
            route.fulfill(body=events(("Yes", b"Yes", 0.5)))

    page.route(f"**{CHAT}", answer)
    page.goto(seeing.url)
    expect(page.locator("#attach")).to_be_visible()
    picture = {"name": "a.png", "mimeType": "image/png", "buffer": file_of(random_image(40, 24))}
    page.set_input_files("#files", [picture, {"name": "a.txt", "mimeType": "text/plain", "buffer": b"a"}])
    expect(page.locator("#refusal")).to_have_text("a.txt is not an image.")
    expect(page.locator("#attached img")).to_have_count(1)
    with page.expect_request(f"**{CHAT}"):
        say(page, "Look")
    expect(page.locator(".waiting")).to_contain_text(f"Waiting for {NAME}")
    page.click("#stop")
    expect(page.locator(".left-out:has(img) footer")).to_have_text(f"{NAME} · stopped · {LEFT_OUT}")

    say(page, "What is it?")
    expect(page.locator("footer .error")).to_have_text("The server cannot be reached.")
    page.locator(".retry").last.click()
    expect(page.locator("footer .error")).to_have_text("The server answered with HTTP 502.")
    for left_out in (1, 0):
        page.locator(".retry").first.click()
        expect(page.locator(".token")).to_have_count(2 - left_out)
        expect(page.locator(".left-out")).to_have_count(left_out)
    assert sent[1:] == [["What is it?"], ["What is it?"], sent[0], [*sent[0], "Yes", "What is it?"]]

    page.fill("#message", "And then?")
    page.click("#reference")
    page.get_by_text("Live page").click()
    expect(page.locator(".user")).to_have_text(["Look", "What is it?"])
    page.locator(".token").last.hover()
    expect(page.locator("#alternatives .chosen")).to_contain_text("50.0%")
    page.click("#send")
    expect(page.locator(".token")).to_have_count(3)
    assert sent[-1] == [*sent[-2], "Yes", "And then?"]

    page.set_input_files("#files", picture | {"buffer": bytes(6 << 20)})  # more than a tab may store
    expect(page.locator("#attached img")).to_have_count(1)
    with page.context.expect_page() as opened:
        page.click("#reference")
    opened.value.close()
    page.click("#attached button")
    expect(page.locator(".token")).to_have_count(3)


@pytest.fixture(scope="module")
def several(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("several")
    embedders.save_tiny_model(root / "embed", "bert")
    embedders.save_cross_encoder(root / "rerank", "bert")
    shutil.copytree(tiny_model, root / "base", ignore=shutil.ignore_patterns("chat_template.jinja"))
    embedders.edit_json(root / "base/tokenizer_config.json", chat_template=None)
    names = {"embed": root / "embed", "chat": tiny_model, "base": root / "base", "rerank": root / "rerank"}
    with hosting(*(entry(name, folder) for name, folder in names.items())) as api:
        yield api


@pytest.mark.slow
def test_each_task_has_its_own_form_and_looking_loads_nothing(page, several):
    def choose(model, *controls):
        page.select_option("#model", model)
        expect(page.locator("#playground button:visible")).to_have_text(controls)

    page.goto(several.url)
    expect(page.locator("#model")).to_have_value("chat")
    expect(page.locator("#serving")).to_have_text("4 models")
    for model in ("base", "chat"):
        choose(model, "New chat", "Stop", "Send")
    choose("rerank", "Rank")
    choose("embed", "Embed")
    expect(page.locator("#models .pill")).to_have_text(["unloaded"] * 4)
    assert several.metric("truestep:model_loads_total") == 0

    texts = [HOSTILE, "One two"]
    page.fill("[name=texts]", "\n\n".join(texts))
    page.click("#embed button")
    first, second = (np.array(x["embedding"]) for x in several.post("/v1/embeddings", input=texts)["data"])
    cosine = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    expect(page.locator("#embed td:last-child")).to_have_text(["1.000", f"{cosine:.3f}"])
    expect(page.locator("#embed td").first).to_contain_text(HOSTILE)
    assert loaded(several) == ["embed"]

    choose("rerank", "Rank")
    page.fill("[name=query]", "Three")
    page.fill("[name=documents]", "\n".join(texts))
    page.click("#rerank button")
    ranked = several.post("/v1/rerank", query="Three", documents=texts)["results"]
    cells = [cell for x in ranked for cell in (x["document"]["text"], f"{x['relevance_score']:.4f}")]
    expect(page.locator("#rerank td")).to_have_text(cells)

    choose("base", "New chat", "Stop", "Send")
    expect(page.locator("#system")).to_be_hidden()
    page.fill("[name=max_tokens]", "12")
    page.fill("[name=seed]", "3")
    say(page, "Once")
    expect(page.locator(".assistant footer")).to_contain_text("base · 12 tokens")
    [choice] = several.complete("Once", model="base", max_tokens=12, seed=3, temperature=0.7)["choices"]
    assert "".join(page.locator(".token").all_text_contents()) == choice["text"]


@pytest.mark.slow
def test_a_gateway_keeps_the_chosen_model_and_knows_nothing_once_it_stops(page, api, tiny_model):
    with serving(tiny_model, served_model_name="other") as other, gateway_for(api, other) as gateway:
        page.goto(gateway.url)
        expect(page.locator("#replicas .pill")).to_have_text(["live", "live"])
        page.select_option("#model", "other")
        page.fill("[name=max_tokens]", "3")
        page.fill("[name=seed]", "3")
        say(page, "Hi")
        expect(page.locator(".assistant footer")).to_contain_text("other · 3 tokens")
        other.server.stop()
        expect(page.locator("#replicas .pill")).to_have_text(["live", "down"])
        expect(page.locator("#notice")).to_contain_text("other is not being served now")
        expect(page.locator("#model option:checked")).to_have_text("other (unavailable)")
        with page.expect_request(f"**{CHAT}") as sent:
            say(page, "Again")
        assert sent.value.post_data_json["model"] == "other"
        expect(page.locator(".left-out footer")).to_contain_text(f"other · failed · {LEFT_OUT}")
        page.select_option("#model", NAME)
        page.click(".retry")
        expect(page.locator(".assistant footer").last).to_contain_text(f"{NAME} · 3 tokens")
    expect(page.locator("#state")).to_have_text("unreachable")
    expect(page.locator("#replicas .pill")).to_have_text(["unknown", "unknown"])
    expect(page.locator("#models .pill")).to_have_text(["unknown"])
    assert page.locator(".pill.good").count() == 0


@pytest.mark.slow
def test_every_state_fits_320_pixels_and_has_contrast(page, several):
    states = ("live", "slow", "down")
    replicas = [
        {"url": f"http://{x * 12}:8000", "state": x, "models": ["m" * 60], "in_flight": 1} for x in states
    ]
    page.route("**/health", lambda x: x.fulfill(json={"ok": True, "gateway": True, "replicas": replicas}))
    reply = events(*[(" word", b" word", chance) for chance in (0.001, 0.1, 0.3, 0.4, 0.5, 0.7, 1)])
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=reply))
    page.goto(several.url)
    say(page, "x" * 200)
    expect(page.locator(".token")).to_have_count(7)
    page.route(f"**{CHAT}", lambda route: route.abort())
    say(page, "More")
    expect(page.locator(".retry")).to_be_visible()
    assert_readable(page, prepare=page.locator(".token").last.focus)
    for model in ("embed", "rerank"):
        page.select_option("#model", model)
        page.click(f"#{model} button")
        expect(page.locator(f"#{model} footer")).to_be_visible()
        assert_readable(page)
    page.route("**/metrics", lambda route: route.abort())
    expect(page.locator("#notice")).to_contain_text("cannot be reached")
    assert_readable(page)
    page.route("**/metrics", lambda route: route.fulfill(status=401))
    expect(page.locator("#unlock")).to_be_visible()
    assert_readable(page)

    page.goto(f"{several.url}/docs")
    for summary in ("Body", "Query", "Errors", "Reply (application/json)", "ChatChoice"):
        page.get_by_text(summary, exact=True).first.click()
    assert_readable(page)
    page.route("**/openapi.json", lambda route: route.abort())
    page.reload()
    expect(page.locator("main")).to_have_text("The server cannot be reached.")


def test_the_reference_lists_routes_fields_and_replies(page, api):
    page.goto(f"{api.url}/docs")
    paths = api.http.get("/openapi.json").json()["paths"]
    expect(page.locator("nav a")).to_have_count(sum(map(len, paths.values())))
    expect(page.locator("h2.job")).to_have_text([job for job in JOBS if job != "Join a fleet"])
    chat = page.locator(f'[id="post{CHAT}"]')
    page.context.grant_permissions(["clipboard-read"])
    chat.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == chat.locator("pre").text_content()
    chat.get_by_text("Body", exact=True).click()
    expect(chat.get_by_role("row", name=re.compile("^repetition_penalty"))).to_contain_text("default 1")
    chat.get_by_text("Each event of a stream").click()
    chat.locator("summary", has_text="Choices_ChatChoice").click()
    expect(chat).to_contain_text("chat.completion.chunk")
