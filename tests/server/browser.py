"""Real Chromium, and checks of how a page looks in it."""

import shutil
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

# WCAG AA: a contrast of 4.5 for text, and 3 for the edge of a field. Disabled controls are exempt.
FAULTS = """() => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const luminance = (colours) => {
        for (const colour of colours) {
            pen.fillStyle = colour;
            pen.fillRect(0, 0, 1, 1);
        }
        const linear = [...pen.getImageData(0, 0, 1, 1).data].map((x) => x / 255)
            .map((x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4));
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2];
    };
    const behind = (x) => (x ? [...behind(x.parentElement), getComputedStyle(x).backgroundColor] : ["white"]);
    const faults = new Set();
    const name = (x) => `${x.tagName}.${x.className}`;
    const check = (x, colour, least) => {
        const [low, high] = [luminance(behind(x)), luminance([...behind(x), colour])].sort((a, b) => a - b);
        const contrast = (high + 0.05) / (low + 0.05);
        if (contrast < least) faults.add(`${name(x)}: contrast ${contrast.toFixed(2)}`);
    };
    for (const x of document.querySelectorAll("body *:not(:disabled, option, optgroup)")) {
        if (!x.checkVisibility()) continue;
        const style = getComputedStyle(x);
        const isField = x.matches("input, textarea, select");
        const hasText = [...x.childNodes].some((node) => node instanceof Text && node.data.trim());
        if (hasText || isField) check(x, style.color, 4.5);
        if (isField) check(x, style.borderTopColor, 3);
        if (x.placeholder) check(x, getComputedStyle(x, "::placeholder").color, 4.5);
        if (x.getBoundingClientRect().right > innerWidth + 0.5) faults.add(`${name(x)}: too wide`);
    }
    return [...faults];
}"""


@contextmanager
def browsing():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=chromium, args=QUIET)) as browser,
    ):
        context = browser.new_context()
        context.set_default_timeout(60_000)
        yield context


@contextmanager
def watched(context):
    """A new tab. It fails a test that raises in a script, breaks the content policy or calls another host."""
    faults = []
    with closing(context.new_page()) as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda x: x.url.startswith(("http://127.0.0.1:", "data:")) or faults.append(x.url))
        yield page
    assert faults == []


def assert_readable(page, prepare=lambda: None):
    """Narrow and wide, light and dark."""
    for width, height in ((320, 640), (1280, 720)):
        page.set_viewport_size({"width": width, "height": height})
        prepare()
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(FAULTS) == [], (width, scheme)
