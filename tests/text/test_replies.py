"""Tool formats, and replies with thinking text and calls: how they are parsed, and what grammars allow."""

import random
from dataclasses import replace
from functools import partial

import pytest

from tests.support.tools import TOOLS, real_template, tool
from truestep.config import EngineConfig, Limits
from truestep.engine.prompting import Prompter
from truestep.text.chat import ChatRequest
from truestep.text.events import Reply, ToolCall
from truestep.text.grammar import Grammars
from truestep.text.reply_parser import ReplyParser
from truestep.text.reply_shape import ReplyShape
from truestep.text.tools import HERMES, LLAMA3, read_functions

FUNCTIONS = read_functions(TOOLS, 32)
TAGGED = ReplyShape(functions=FUNCTIONS, thinking="optional")
BARE = ReplyShape(functions=FUNCTIONS, format=LLAMA3)
PARIS = '{"city": "Paris"}'


def tagged(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def bare(name, arguments):
    return f'{{"name": "{name}", "parameters": {arguments}}}'


def parse(shape, pieces):
    parser, reasoning, content, calls = ReplyParser(shape), "", "", []
    for at, piece in enumerate(pieces, 1):
        parsed = parser.push(piece, last=at == len(pieces))
        reasoning, content = reasoning + parsed.reasoning, content + parsed.content
        for call in parsed.calls:
            if call.name:
                calls.append([call.name, ""])
            assert call.index == len(calls) - 1
            calls[-1][1] += call.arguments
    return reasoning, content, calls, parser.made_calls


TRICKY = r'{"a": ["}", {"b": "\"</tool_call>\\"}]}'
UNCHANGED = [
    " a <tool \n",
    "a <think>b</think>",
    "<thin",
    tagged("unknown", "{}"),
    '<tool_call>{"name": "clo',
]
CASES = [
    *[(TAGGED, text, "", text, []) for text in [*UNCHANGED, "a\n<tool_call>b</tool_call>\n", ""]],
    (TAGGED, "\n<think>\nHm <b>.\n</think>\n\n Yes\n", "Hm <b>.", " Yes\n", []),
    (TAGGED, "<think>\nCut </thi", "Cut </thi", "", []),
    (ReplyShape(thinking="begun"), f"{tagged('clock', '{}')}</think>A", tagged("clock", "{}"), "A", []),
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
]


@pytest.mark.parametrize(("shape", "text", "reasoning", "content", "calls"), CASES)
def test_a_reply_is_split_alike_wherever_it_is_cut(shape, text, reasoning, content, calls):
    cuts = [[text[:at], text[at:]] for at in range(len(text) + 1)]
    for pieces in ([text], [*text, ""], *cuts):
        assert parse(shape, pieces) == (reasoning, content, calls, bool(calls))


def test_jumbled_replies_are_split_alike_too():
    words = ["<think>", "</think>", "<tool_call>", "</tool_call>", "\n", " ", "a", ";", *'{}[]"\\<']
    words += ['{"name": "clock"', ', "arguments": {', tagged("clock", "{}"), bare("clock", "{}")]
    draw = random.Random(0)
    for _ in range(1000):
        text = "".join(draw.choices(words, k=draw.randrange(12)))
        for shape in (TAGGED, BARE):
            assert parse(shape, [*text, ""]) == parse(shape, [text]), text


def test_arguments_stream_and_a_cut_call_is_not_made():
    text = tagged("weather", PARIS).partition("ris")[0]
    assert ReplyParser(TAGGED).push(text).calls[0].arguments == '{"city": "Pa'
    assert parse(replace(TAGGED, must_call=True), [text[:20]]) == ("", "", [], False)
    assert parse(TAGGED, [text]) == ("", "", [["weather", '{"city": "Pa']], False)


def prompter(make_llama, name):
    tokenizer, reference = make_llama(chat_template=real_template(name))
    return Prompter(EngineConfig(model="unused"), tokenizer, None, 10**5, False, None), tokenizer, reference


def calling(*arguments):
    calls = [
        {"id": f"id{i}", "type": "function", "function": {"name": "weather", "arguments": given}}
        for i, given in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"sun{call['id']}"} for call in calls]
    return [{"role": "user", "content": "Rain?"}, {"role": "assistant", "tool_calls": calls}, *results[::-1]]


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("qwen2_5", HERMES),
        ("qwen3", HERMES),
        ("qwen3_vl", HERMES),
        ("llama3_1", LLAMA3),
        ("llama3_2", LLAMA3),
    ],
)
def test_a_template_with_a_known_format_writes_the_prompt(make_llama, name, format):
    ours, _, reference = prompter(make_llama, name)
    expected = reference.apply_chat_template(
        calling({"city": "Paris"}), tools=TOOLS, add_generation_prompt=True, return_dict=False
    )
    assert ours.tool_format == format
    assert ours.chat(calling(PARIS), tools=TOOLS).ids == expected


def test_llama_gets_parallel_calls_one_at_a_time(make_llama):
    ours, tokenizer, _ = prompter(make_llama, "llama3_1")
    text = tokenizer.decode(ours.chat(calling('{"n": 0}', '{"n": 1}'), tools=TOOLS).ids)
    assert text.index('{"n": 1}') < text.index("sunid1") < text.index('{"n": 0}') < text.index("sunid0")


@pytest.mark.parametrize(
    "name", ["smollm2", "gemma", "gemma3", "phi3", "llama3", "qwen3_coder", "mistral_v3"]
)
def test_any_other_template_gets_everything_as_text(make_llama, name):
    ours, tokenizer, _ = prompter(make_llama, name)
    text = tokenizer.decode(ours.chat(calling(PARIS, "not JSON"), tools=TOOLS).ids)
    assert not ours.tool_format.in_template
    expected = [
        "Today's weather",
        "The time",
        "Rain?",
        tagged("weather", PARIS),
        "not JSON",
        "sunid1",
        "sunid0",
    ]
    assert sorted(expected, key=text.index) == expected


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


def test_only_strict_schemas_must_be_enforced_whole(fits):
    parameters = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    shapes = [
        ReplyShape(functions=read_functions([tool("f", parameters=parameters, strict=strict)], 32))
        for strict in (False, True)
    ]
    assert fits(shapes[0].calls_source(False), tagged("f", '{"a": [1, 1]}'))
    with pytest.raises(ValueError, match="uniqueItems"):
        fits(shapes[1].calls_source(False), "")


@pytest.mark.parametrize(
    ("thinking", "good"),
    [
        ("off", ["7"]),
        ("optional", ["7", "<think>a</think>\n\n7"]),
        ("begun", ["<think>a</think>\n\n7", "a</think>7"]),
    ],
)
def test_a_grammar_starts_after_the_thought(fits, thinking, good):
    source = ReplyShape(thinking=thinking).answer_source({"json_schema": {"type": "integer"}})
    texts = ["7", "<think>a</think>\n\n7", "a</think>7", "<think>7", "<think></think>a</think>7"]
    assert list(filter(partial(fits, source), texts)) == good


def test_a_prepared_chat_reads_its_replies_as_events(make_llama):
    ours, _, _ = prompter(make_llama, "qwen3")
    prepared = ours.prepare(ChatRequest(messages=calling(PARIS), tools=TOOLS))
    events = prepared.parser().push(f"<think>Hm</think>So{tagged('weather', PARIS)}", last=True)
    assert Reply.of(events) == Reply("So", "Hm", [ToolCall("weather", PARIS)])
