"""Replies with thinking text and calls: how they are parsed, where stops apply, and what grammars allow."""

import json
import random
from dataclasses import replace
from functools import partial

import pytest

from tests.support.tools import TOOLS, tool
from truestep.config import Limits
from truestep.text.events import Arguments, CallStart, Reply
from truestep.text.grammar import Grammars
from truestep.text.markers import write
from truestep.text.reply_formats import CALL_FORMATS, HERMES, MARKUPS, THINK, ReplyFormat, Tags
from truestep.text.reply_parser import AnswerStops, ReplyParser
from truestep.text.reply_shape import ReplyShape
from truestep.text.tools import read_functions

TYPES = {"text": "string", "count": "integer", "maybe": ["string", "null"], "list": "array"}
TYPED = tool("f", parameters={"properties": {name: {"type": kind} for name, kind in TYPES.items()}})
FUNCTIONS = read_functions([*TOOLS, TYPED, {"type": "custom", "custom": {"name": "sh"}}], 32)
PLAIN = ReplyShape(format=ReplyFormat(HERMES, THINK))
PARIS = '{"city": "Paris"}'


def shaped(name, markup=THINK, thinking="optional"):
    [format] = [format for format in CALL_FORMATS if format.name == name]
    return ReplyShape(format=ReplyFormat(format, markup), functions=FUNCTIONS, thinking=thinking)


TAGGED, BARE = shaped("hermes"), shaped("llama3", thinking="off")
XML, GEMMA, PYTHON = map(shaped, ("qwen-xml", "gemma4", "lfm2"))
HARMONY = shaped("harmony", MARKUPS[0])


def xml(name, **arguments):
    listed = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{listed}</function>\n</tool_call>"


def tagged(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def bare(name, arguments):
    return f'{{"name": "{name}", "parameters": {arguments}}}'


def parse(shape, pieces):
    parser = ReplyParser(shape)
    reply = Reply.of(
        [event for at, piece in enumerate(pieces, 1) for event in parser.push(piece, at == len(pieces))]
    )
    return (
        reply.thinking,
        reply.text,
        [[call.name, call.arguments] for call in reply.calls],
        parser.made_calls,
    )


TRICKY = r'{"a": ["}", {"b": "\"</tool_call>\\"}]}'
UNCHANGED = [
    " a <tool \n",
    "a <think>b</think>",
    "<thin",
    tagged("unknown", "{}"),
    '<tool_call>{"name": "clo',
    r'<tool_call>{"\"' * 40,
]
CASES = [
    *[(TAGGED, text, "", text, []) for text in [*UNCHANGED, "a\n<tool_call>b</tool_call>\n", ""]],
    (TAGGED, "\n<think>\nHm <b>.\n</think>\n\n Yes\n", "Hm <b>.", " Yes\n", []),
    (TAGGED, "<think>\nCut </thi", "Cut </thi", "", []),
    (TAGGED, "<think>Hm\x1c</think>Yes", "Hm", "Yes", []),
    (replace(PLAIN, thinking="begun"), f"{tagged('clock', '{}')}</think>A", tagged("clock", "{}"), "A", []),
    (TAGGED, f"Sure.\n{tagged('weather', PARIS)}\n", "", "Sure.", [["weather", PARIS]]),
    (
        TAGGED,
        f"<think>\n\n</think>\n\n{tagged('clock', '{}')}\n{tagged('weather', TRICKY)} Done",
        "",
        " Done",
        [["clock", "{}"], ["weather", TRICKY]],
    ),
    (
        TAGGED,
        '<tool_call>{"arguments": {"é":1}, "name": "clock"}</tool_call>',
        "",
        "",
        [["clock", '{"é": 1}']],
    ),
    (TAGGED, '<tool_call>{"name": "clock"}</tool_', "", "", [["clock", "{}"]]),
    (TAGGED, '<tool_call>{"name":"clock","arguments":{},"id":[1]}', "", "", [["clock", "{}"]]),
    (TAGGED, '<tool_call>{"name":"clock","arguments":{"a":[1}</tool_call>', "", "", [["clock", '{"a":[1}']]),
    (
        BARE,
        f"<|python_tag|>{bare('weather', PARIS)}; {bare('clock', '{}')}\n",
        "",
        "",
        [["weather", PARIS], ["clock", "{}"]],
    ),
    (BARE, '{"type": "function", "name": "clock", "parameters": {}}', "", "", [["clock", "{}"]]),
    *[
        (BARE, text, "", text, [])
        for text in ('{"name": "clock", "age": 3}', " {a}", f"Try {bare('clock', '{}')}")
    ],
    *[
        (XML, xml("f", **given), "", "", [["f", json.dumps(typed, ensure_ascii=False)]])
        for given, typed in [
            ({"text": '\n 7 "é" </p>\n', "count": " 7"}, {"text": '\n 7 "é" </p>\n', "count": 7}),
            ({"text": "null", "maybe": "None"}, {"text": "null", "maybe": None}),
            ({"maybe": "7", "count": "many", "other": "[1]"}, {"maybe": "7", "count": "many", "other": [1]}),
            ({"list": "['a', True]", "count": "NaN"}, {"list": ["a", True], "count": "NaN"}),
            ({"list": "[" * 5}, {"list": "[" * 5}),
        ]
    ],
    (XML, f"So\n\n{xml('clock')}\n{xml('nobody')}", "", f"So\n{xml('nobody')}", [["clock", "{}"]]),
    (XML, xml("sh", input='echo "\\n"\n🦩'), "", "", [["sh", 'echo "\\n"\n🦩']]),
    (TAGGED, tagged("sh", r'{"input": "a\n\ud83e\udda9\ud83e\"\\u"}'), "", "", [["sh", 'a\n🦩\ufffd"\\u']]),
    (TAGGED, tagged("sh", '{"command": "ls"}'), "", "", [["sh", '{"command": "ls"}']]),
    (
        GEMMA,
        '<|tool_call>call:f{text:<|"|>a,"b"}\\<|"|>,list:[1.5,{a b:None}]}<tool_call|>',
        "",
        "",
        [["f", r'{"text": "a,\"b\"}\\", "list": [1.5, {"a b": null}]}']],
    ),
    (
        PYTHON,
        r"""<|tool_call_start|>[f(text='it\'s "so"\x21\n', list=(True, "a"b",), ), clock()]""",
        "",
        "",
        [["f", r"""{"text": "it's \"so\"\u0021\n", "list": [true, "a\"b"]}"""], ["clock", "{}"]],
    ),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>Wait<|end|>"
        f"<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{PARIS}",
        "Hm",
        "Wait",
        [["weather", PARIS]],
    ),
    (HARMONY, "<|channel|>final<|message|>Go to=it", "", "Go to=it", []),
]


@pytest.mark.parametrize(("shape", "text", "reasoning", "content", "calls"), CASES)
def test_a_reply_is_split_alike_wherever_it_is_cut(shape, text, reasoning, content, calls):
    cuts = [[text[:at], text[at:]] for at in range(len(text) + 1)]
    for pieces in ([text], [*text, ""], *cuts):
        assert parse(shape, pieces) == (reasoning, content, calls, bool(calls))


@pytest.mark.parametrize("format", CALL_FORMATS, ids=lambda format: format.name)
def test_jumbled_replies_are_split_alike_too(format):
    draw = random.Random(0)
    heads = [write(format.opener + format.whole_head, name=name, id="0") for name in ("f", "sh", "x")]
    if isinstance(format.arguments, Tags):
        heads += [heads[0] + write(format.arguments.start, key=key, id="0", string="true") for key in TYPES]
    for markup in (THINK, draw.choice(MARKUPS)):
        shape = shaped(format.name, markup)
        fields = {"name": "f", "key": "count", "id": "0", "string": "false"}
        words = [write(marker, **fields) for marker in shape.markers] + heads * 2
        words += ["\n", " ", " " * 70, "a", "7", '{"input": "', "(a=", "{a:", *"{}[]()'\"\\<,;"]
        for _ in range(25):
            text = "".join(draw.choices(words, k=draw.randrange(12)))
            assert parse(shape, [*text, ""]) == parse(shape, [text]), text


@pytest.mark.parametrize(
    ("shape", "text"),
    [
        (TAGGED, tagged("f", '{"text": "Paris"}')),
        (XML, xml("f", text="Paris")),
        (GEMMA, '<|tool_call>call:f{text:<|"|>Paris'),
        (PYTHON, "<|tool_call_start|>[f(text='Paris"),
    ],
)
def test_arguments_stream_and_a_cut_call_is_not_made(shape, text):
    text = text.partition("ris")[0]
    assert ReplyParser(shape).push(text) == [CallStart(0, "f"), Arguments(0, '{"text": "Pa')]
    assert parse(replace(shape, must_call=True), [text[:15]]) == ("", "", [], False)
    assert parse(shape, [text]) == ("", "", [["f", '{"text": "Pa']], False)


@pytest.mark.parametrize(
    ("text", "stop", "passed"),
    [
        ("<think>Q: why</think>\n\nSo. Q: more", "Q:", "<think>Q: why</think>\n\nSo. "),
        ("<think>a\n\nb</think>\n\nc\n\nd", "\n\n", "<think>a\n\nb</think>\n\nc"),
        ("<think>a</think>b <thi", "<th", "<think>a</think>b "),
        ("a\n", "\n", "a"),
        (f"So\n{xml('f', text='Q: a')}", "Q:", None),
        (f"So\n{xml('f', text='a')}", "\n", None),
    ],
)
def test_stops_apply_to_the_answer_only(text, stop, passed):
    for pieces in ([text], text):
        stops = AnswerStops(XML, [stop])
        assert "".join(map(stops.push, pieces)) + stops.flush() == (passed or text)
        assert stops.matched == (passed and stop)


@pytest.fixture(scope="module")
def fits(smollm):
    tokenizer = smollm[0]
    grammars = Grammars(tokenizer, tokenizer.size, [2], Limits())

    def check(source, text):
        mask = grammars.compile_source(source, "tools")().mask(tokenizer.encode(text))
        return mask is not None and bool(mask[0] & 1 << 2)

    return check


@pytest.mark.parametrize(("shape", "call", "between"), [(TAGGED, tagged, "\n"), (BARE, bare, "; ")])
def test_grammars_hold_calls_to_their_schemas(fits, shape, call, between):
    one, two = call("weather", PARIS), call("weather", PARIS) + between + call("clock", "{}")
    bad = [call("weather", "{}"), call("weather", '{"city": "Rome"}'), call("clock", PARIS), call("x", "{}")]
    for parallel, or_text, good in [
        (True, False, [one, two]),
        (False, False, [one]),
        (True, True, [one, two, "No.", ""]),
        (False, True, [one, "No.", ""]),
    ]:
        source = replace(shape, parallel=parallel).calls_source(or_text)
        assert list(filter(partial(fits, source), [one, two, "No.", "", one[:-1], *bad])) == good


@pytest.mark.parametrize(
    ("thinking", "good"),
    [
        ("off", ["7"]),
        ("optional", ["7", "<think>a</think>\n\n7"]),
        ("begun", ["<think>a</think>\n\n7", "a</think>7"]),
    ],
)
def test_a_grammar_starts_after_the_thought(fits, thinking, good):
    source = replace(PLAIN, thinking=thinking).answer_source({"json_schema": {"type": "integer"}})
    texts = ["7", "<think>a</think>\n\n7", "a</think>7", "<think>7", "<think></think>a</think>7"]
    assert list(filter(partial(fits, source), texts)) == good


def test_a_thought_may_mention_a_call(fits):
    assert fits(TAGGED.calls_source(or_text=True), "<think>Use <tool_call> tags?</think>No.")
