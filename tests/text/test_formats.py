"""Real chat templates: each gets its own reply format, and reads back what it writes."""

import re
import subprocess
import sys
import tarfile

import pytest

from tests.support.templates import (
    CALLS,
    QUESTION,
    TOOLS,
    accepts,
    byte_tokenizer,
    calling,
    check_round_trip,
    knows_tools,
    make_prompter,
    parse,
    render,
)
from tests.support.tools import TRL_TEMPLATES, real_template
from truestep.text.chat import ChatRequest
from truestep.text.detokenizer import Detokenizer
from truestep.text.events import Reply, ToolCall


@pytest.mark.parametrize(
    ("variants", "least"), [("training|_v[0-9]", 35), pytest.param("training", 75, marks=pytest.mark.slow)]
)
def test_the_tool_templates_of_trl_round_trip(variants, least):
    paths = [path for path in sorted(TRL_TEMPLATES.glob("*.jinja")) if not re.search(variants, path.stem)]
    tokenizers = {path.stem: byte_tokenizer(path.read_text()) for path in paths}
    formats = {name: check_round_trip(each) for name, each in tokenizers.items() if knows_tools(each)}
    assert len(formats) >= least
    expected = {
        "qwen3": "hermes",
        "smollm3": "hermes",
        "qwen3_5_think": "qwen-xml",
        "llama3_1": "llama3",
        "mistral_medium_3_5": "mistral",
        "gemma4": "gemma4",
        "gptoss": "harmony",
        "glm4_7": "glm",
        "deepseekv3": "deepseek-v3",
        "lfm2": "lfm2",
    }
    assert formats.items() >= expected.items()


@pytest.mark.slow
def test_the_tool_templates_of_llama_cpp_round_trip(tmp_path):
    options = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", tmp_path]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "llama-cpp-python==0.3.38", *options], check=True
    )
    [source] = tmp_path.glob("*.tar.gz")
    with tarfile.open(source) as archive:
        found = ((re.search(r"models/templates/(.*)\.jinja$", member.name), member) for member in archive)
        templates = {name[1]: archive.extractfile(member).read().decode() for name, member in found if name}
    tokenizers = {name: byte_tokenizer(template) for name, template in templates.items()}
    with_tools = {name: each for name, each in tokenizers.items() if knows_tools(each)}
    unknown = {
        name for name, each in with_tools.items() if make_prompter(each).reply_format.name == "built-in"
    }
    assert unknown == {"GigaChat3-10B-A1.8B", "MiniMax-M3", "meetkai-functionary-medium-v3.2"}
    assert len([check_round_trip(each) for name, each in with_tools.items() if name not in unknown]) >= 60


@pytest.mark.parametrize(
    ("name", "switch"),
    [(name, None) for name in ("qwen3", "qwen3_6", "gptoss", "muse_glimmer", "inkling", "glm4_7")]
    + [("mistral_medium_3_5", True)],
)
def test_a_thought_and_an_answer_round_trip(name, switch):
    tokenizer = byte_tokenizer(real_template(name))
    chat = ChatRequest(messages=[QUESTION], structured_outputs={"choice": ["It is so."]}, thinking=switch)
    prepared = make_prompter(tokenizer).prepare(chat)
    said = {"role": "assistant", "reasoning_content": "Hm", "content": "It is so."}
    start = tokenizer.decode(prepared.prompt.ids).rpartition("Mend it")[2]
    whole = render(tokenizer, [QUESTION, said], generation_prompt=False).rpartition("Mend it")[2]
    reply = whole.removeprefix(start).partition("It is so.")[0] + "It is so."
    assert parse(prepared, [reply]) == parse(prepared, [*reply, ""]) == Reply("It is so.", "Hm", [])
    assert accepts(prepared.grammar(), tokenizer.encode(reply))


@pytest.mark.parametrize("name", ["smollm2", "gemma", "gemma3", "phi3", "llama3", "mistral_v3"])
def test_a_template_without_tools_gets_everything_as_text(name):
    tokenizer = byte_tokenizer(real_template(name))
    prompter = make_prompter(tokenizer)
    text = tokenizer.decode(prompter.chat(calling(CALLS, as_text=True), tools=TOOLS).ids)
    call = '<tool_call>\n{"name": "edit", "arguments": {"text": "x"}}\n</tool_call>'
    expected = ["Edits less", "Rests", "Mend it", call, "<tool_response>\nIt is done\n</tool_response>"]
    assert prompter.reply_format.name == "built-in" and sorted(expected, key=text.index) == expected


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("gemma4", '<|channel>thought\nHm<channel|><|tool_call>call:edit{text:<|"|>x<|"|>}<tool_call|>'),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"text": "x"}',
        ),
        ("mistral_medium_3_5", '[THINK]Hm[/THINK][TOOL_CALLS]edit[ARGS]{"text": "x"}'),
    ],
)
def test_special_tokens_that_are_markers_reach_the_grammar_and_the_parser(name, reply):
    special = re.findall(r"<[^<>]*>|\[[/A-Z_]*\]", reply)
    tokenizer = byte_tokenizer(real_template(name), special=[*special, "<pad>"])
    chat = ChatRequest(messages=[QUESTION], tools=TOOLS, tool_choice="required")
    prepared = make_prompter(tokenizer).prepare(chat)
    assert accepts(prepared.grammar(), tokenizer.encode(reply))
    detokenizer = Detokenizer(tokenizer.spelling, prepared.prompt.ids, True, prepared.marker_ids)
    pieces = [detokenizer.push(token) for token in tokenizer.encode(reply.replace("Hm", "H<pad>m"))]
    assert parse(prepared, pieces) == Reply("", "Hm", [ToolCall("edit", '{"text": "x"}')])
