"""Every reply format reads any text without an error, and gives the same events however the text is cut."""

import json
import random
from dataclasses import replace
from itertools import pairwise

import pytest

from tests.fuzz.damage import COUNT, SEED
from tests.text.test_replies import FUNCTIONS, TYPES
from truestep.text.events import Arguments, CallStart, Reply
from truestep.text.markers import write
from truestep.text.reply_formats import CALL_FORMATS, MARKUPS, Literals, ReplyFormat, Tags
from truestep.text.reply_parser import AnswerStops, ReplyParser
from truestep.text.reply_shape import ReplyShape

pytestmark = pytest.mark.slow

NAMES = ("f", "f", "sh", "clock", "nobody")
SCRAPS = [
    *"{}[]()'\"\\<>,;:= \n\ta7é🦩\x00\x1c\u2028",
    " " * 70,
    "a" * 300,
    "[" * 40,
    '"input": "',
    '"name": ',
]
SCRAPS += [r"\u", r"\x", r"\ud83e", r"\udda9", r"\u00e9", r"\x2", r"\'", "1e999", "NaN", "None", "9" * 5000]
VALUES = [7, -0.5, None, True, "", "Paris", 'a "b"\n\\ 🦩', [1, [{"a": "}"}]], {"a": {}}, "{[1]: 2}", "[1j]"]


def arguments(format, rng):
    values = {key: rng.choice(VALUES) for key in rng.sample([*TYPES, "input", "other"], rng.randrange(4))}
    style = format.arguments
    if isinstance(style, Tags):
        return "".join(
            write(style.start, key=key, id="0", string=rng.choice(["true", "false"]))
            + rng.choice([str, json.dumps])(value).join(style.padding)
            + style.end
            for key, value in values.items()
        )
    if isinstance(style, Literals):
        pairs = (f"{key}{style.assignment}{value!r}" for key, value in values.items())
        return ",".join(pairs).replace("'", rng.choice(style.quotes)).join(style.brackets)
    return json.dumps(values, ensure_ascii=rng.random() < 0.5)


def well_formed(shape, rng):
    """A thought, an answer and calls, as a list of their parts."""
    format, markup, parts = shape.format.calls, shape.format.markup, []
    if rng.random() < 0.5:
        parts += [write(markup.thought_opener), "Hm.\n", write(markup.thought_closer)]
    if rng.random() < 0.4:
        parts += [write(markup.answer_opener), "So a.", write(markup.answer_closer)]
    for before in [format.opener, format.separator, format.separator][: rng.randrange(4)]:
        parts += [write(before + format.whole_head, name=rng.choice(NAMES), id="0"), arguments(format, rng)]
        parts.append(write(format.whole_tail, id="0"))
    return [*parts, write(format.closer)]


def damaged(parts, rng):
    text = "".join(parts)
    for _ in range(rng.choice([0, 1, 1, 2, 6])):
        start = rng.randint(0, len(text))
        stop = start + rng.choice([0, 0, 1, 5, len(text)])
        text = text[:start] + rng.choice(["", rng.choice(SCRAPS), rng.choice(parts)]) + text[stop:]
    return text


def cuts(text, rng):
    yield [*text, ""]
    for count in (1, 3, len(text) // 4):
        places = sorted(rng.randint(0, len(text)) for _ in range(count))
        yield [text[start:stop] for start, stop in pairwise([0, *places, len(text)])]


def outcome(shape, stop, pieces):
    read, events = [], []
    parser = ReplyParser(shape, lambda text, answer: read.append(text))
    for at, piece in enumerate(pieces, 1):
        events += parser.push(piece, at == len(pieces))
    assert "".join(read) == "".join(pieces), "some text was never read, or read twice"
    latest = -1
    for event in events:
        latest += isinstance(event, CallStart)
        assert not isinstance(event, CallStart | Arguments) or event.index == latest
        getattr(event, "text", "").encode()  # half a surrogate pair could not be sent
    stops = AnswerStops(shape, [stop])
    passed = "".join(map(stops.push, pieces)) + stops.flush()
    return Reply.of(events), parser.made_calls, passed, stops.matched


@pytest.mark.parametrize("format", CALL_FORMATS, ids=lambda format: format.name)
def test_damaged_replies(format):
    rng, calls = random.Random(f"{SEED} {format.name}"), 0
    for trial in range(3 * COUNT):
        shape = ReplyShape(
            format=ReplyFormat(format, MARKUPS[trial % len(MARKUPS)]),
            thinking=rng.choice(["off", "optional", "optional", "begun"]),
            functions=FUNCTIONS,
            must_call=rng.random() < 0.1,
        )
        if rng.random() < 0.1:
            shape = replace(shape, functions=(), must_call=False)
        text, stop = damaged(well_formed(shape, rng), rng), rng.choice(["a.", "\n", "<", "never"])
        whole = outcome(shape, stop, [text])
        calls += len(whole[0].calls)
        for pieces in cuts(text, rng):
            assert outcome(shape, stop, pieces) == whole, (shape.format.markup, shape.thinking, stop, pieces)
    assert calls
