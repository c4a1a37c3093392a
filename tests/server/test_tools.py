import json
import shutil
from dataclasses import replace

import pytest

from tests.support.resume import check_resumes_anywhere
from tests.support.server import NAME, serving
from tests.support.tools import CLOCK, TOOLS, WEATHER, real_template, tool

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "Rain?"}]
CALLS = [("weather", '{"city": "Zürich"}'), ("clock", "{}")]
HERMES = "<think>\nHm.\n</think>\n\nOne moment." + "".join(
    f'\n<tool_call>\n{{"name": "{name}", "arguments": {given}}}\n</tool_call>' for name, given in CALLS
)
LLAMA = "; ".join(f'{{"name": "{name}", "parameters": {given}}}' for name, given in CALLS)


def serve_with(template, tiny_model, folder):
    """The tags take the place of some of SmolLM2's special tokens."""
    shutil.copytree(tiny_model, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(real_template(template))
    edits = {
        "<reponame>": "<think>",
        "<file_sep>": "</think>",
        "<filename>": "<tool_call>",
        ": 512": ": 2048",
    }
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        text = (folder / name).read_text()
        for old, new in edits.items():
            text = text.replace(old, new) if old.startswith("<") or name == "config.json" else text
        (folder / name).write_text(text)
    return serving(folder)


@pytest.fixture(scope="module")
def qwen(tiny_model, tmp_path_factory):
    with serve_with("qwen3", tiny_model, tmp_path_factory.mktemp("qwen")) as served:
        yield served


@pytest.fixture(scope="module")
def llama(tiny_model, tmp_path_factory):
    with serve_with("llama3_1", tiny_model, tmp_path_factory.mktemp("llama")) as served:
        yield served


@pytest.fixture
def script(monkeypatch):
    """Makes a random model say a given text."""

    def make(api, text):
        submit, grammar = api.engine.submit, api.engine.grammars.compile({"choice": [text]})
        monkeypatch.setattr(api.engine, "submit", lambda asked: submit([replace(*asked, grammar=grammar)]))

    return make


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


@pytest.mark.parametrize(("model", "text"), [("qwen", HERMES), ("llama", LLAMA)])
def test_two_calls_stream_and_the_next_turn_works(request, script, model, text):
    api = request.getfixturevalue(model)
    script(api, text)
    chat, body = api.openai.chat.completions, {"model": NAME, "tools": TOOLS, "seed": 1}
    [whole] = chat.create(messages=QUESTION, **body).choices
    with chat.stream(messages=QUESTION, **body) as stream:
        [streamed] = stream.get_final_completion().choices
    assert [call.index for call in streamed.message.tool_calls] == [0, 1]
    ids = [call.id for call in whole.message.tool_calls]
    assert len(set(ids)) == 2 and [call.id for call in streamed.message.tool_calls] == ids
    results = [{"role": "tool", "tool_call_id": id, "content": "Dry"} for id in ids]
    for choice in (whole, streamed):
        message = choice.message
        assert (choice.finish_reason, calls_of(message)) == ("tool_calls", CALLS)
        said = message.content, getattr(message, "reasoning_content", None)
        assert said == (("One moment.", "Hm.") if model == "qwen" else (None, None))
        for replayed in (message, message.model_dump() | {"content": None}):
            [again] = chat.create(messages=[*QUESTION, replayed, *results], **body).choices
            assert again.message.tool_calls[0].id not in ids


def test_calls_and_thoughts_resume_with_their_ids(qwen, script):
    script(qwen, HERMES)
    check_resumes_anywhere(qwen, CHAT, every=3, messages=QUESTION, tools=TOOLS, seed=2)


def test_a_cut_call_says_length(qwen, script):
    script(qwen, HERMES)
    cut = len(qwen.tokenize(HERMES.partition("rich")[0]))
    [choice] = qwen.post(CHAT, messages=QUESTION, tools=TOOLS, max_tokens=cut)["choices"]
    assert choice["finish_reason"] == "length" and len(choice["message"]["tool_calls"]) == 1


def test_none_shows_no_tools_and_finds_no_calls(llama, script):
    script(llama, LLAMA)
    reply = llama.post(CHAT, messages=QUESTION, tools=TOOLS, tool_choice="none")
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": LLAMA}
    counts = [llama.post("/tokenize", messages=QUESTION, tools=tools)["count"] for tools in ([], TOOLS)]
    assert reply["usage"]["prompt_tokens"] == counts[0] < counts[1]


def test_a_continued_reply_may_be_inside_its_thought(qwen, script):
    script(qwen, " so.</think>\n\nYes")
    begun = [*QUESTION, {"role": "assistant", "content": "<think>\nI think"}]
    message = qwen.post(CHAT, messages=begun, continue_final_message=True)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (" so.", "Yes")


def test_a_stop_string_ends_the_answer_but_not_the_thought(qwen, script):
    script(qwen, "<think>\nQuestion: rain?\n</think>\n\nNo. Question: and then a great deal more")
    body = {"messages": QUESTION, "stop": ["Question:"], "seed": 0}
    reply = qwen.post(CHAT, **body)
    [choice] = reply["choices"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == (
        "Question: rain?",
        "No. ",
    )
    said = "<think>\nQuestion: rain?\n</think>\n\nNo. Question:"
    assert (choice["stop_reason"], reply["usage"]["completion_tokens"]) == (
        "Question:",
        len(qwen.tokenize(said)),
    )
    check_resumes_anywhere(qwen, CHAT, every=4, **body)


def test_a_model_calls_in_its_own_format(tiny_model, tmp_path, script):
    with serve_with("qwen3_5_think", tiny_model, tmp_path) as api:
        assert "tool calls qwen-xml" in api.engine.description
        options = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
        [forced] = api.post(CHAT, messages=QUESTION, tools=[WEATHER], seed=0, **options)["choices"]
        assert json.loads(forced["message"]["tool_calls"][0]["function"]["arguments"]) in [
            {"city": "Paris"},
            {"city": "Zürich"},
        ]
        call = "<function=weather>\n<parameter=city>\nZürich\n</parameter>\n</function>"
        script(api, f"Hm.\n</think>\n\n<tool_call>\n{call}\n</tool_call>")
        [choice] = api.openai.chat.completions.create(model=NAME, messages=QUESTION, tools=TOOLS).choices
        assert (choice.finish_reason, calls_of(choice.message)) == ("tool_calls", CALLS[:1])
        check_resumes_anywhere(api, CHAT, every=5, messages=QUESTION, tools=TOOLS, seed=2)


def test_a_format_applies_after_the_thought(qwen):
    body = {"messages": QUESTION, "structured_outputs": {"choice": ["yes"]}, "max_tokens": 200, "n": 4}
    [opener], [closer] = qwen.tokenize("<think>"), qwen.tokenize("</think>")
    body |= {"logit_bias": {str(opener): 12, str(closer): 11}, "seed": 0}
    thinking = [choice["message"] for choice in qwen.post(CHAT, **body)["choices"]]
    assert {message["content"] for message in thinking} == {"yes"}
    assert any("reasoning_content" in message for message in thinking)
    for choice in qwen.post(CHAT, chat_template_kwargs={"enable_thinking": False}, **body)["choices"]:
        assert choice["message"] == {"role": "assistant", "content": "yes"}


@pytest.mark.parametrize("model", ["api", "qwen", "llama", "seeing"])
def test_required_and_named_calls_are_enforced(request, model):
    api = request.getfixturevalue(model)
    body = {"messages": QUESTION, "tools": TOOLS, "n": 6, "seed": 0, "max_tokens": 120}
    body["chat_template_kwargs"] = {"enable_thinking": False}
    valid = [("clock", {}), ("weather", {"city": "Paris"}), ("weather", {"city": "Zürich"})]
    named = {"type": "function", "function": {"name": "weather"}}
    for options, allowed in [
        ({"tool_choice": "required", "parallel_tool_calls": False}, valid),
        ({"tool_choice": named}, valid[1:]),
    ]:
        for choice in api.post(CHAT, **body, **options)["choices"]:
            [call] = choice["message"]["tool_calls"]
            assert (call["function"]["name"], json.loads(call["function"]["arguments"])) in allowed
            assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)


def test_with_a_format_the_model_answers_in_it_or_calls(llama):
    body = {
        "tools": [CLOCK],
        "structured_outputs": {"json": {"const": {"nap": 1}}},
        "parallel_tool_calls": False,
    }
    messages = [
        choice["message"] for choice in llama.post(CHAT, messages=QUESTION, n=24, seed=0, **body)["choices"]
    ]
    answers = [json.loads(message["content"]) for message in messages if "tool_calls" not in message]
    assert 0 < len(answers) < 24 and all(answer == {"nap": 1} for answer in answers)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": [tool("f", parameters={"type": "strng"})]}, "tools[0].function.parameters"),
        ({"tools": [tool("f", parameters={"items": {"$ref": "#/x"}})]}, "tools[0].function.parameters"),
        ({"tools": [tool("f", parameters={"type": "string"})]}, "tools[0].function.parameters"),
        ({"tools": [tool("f", parameters={"not": {"required": ["a"]}}, strict=True)]}, "tools"),
        ({"tools": [tool('f"')]}, "tools[0].function.name"),
        ({"tools": [CLOCK, CLOCK]}, "tools[1]"),
        ({"tools": [{"type": "custom"}]}, "tools[0]"),
        ({"tools": [CLOCK], "chat_template_kwargs": {"tools": [WEATHER]}}, "tools"),
        ({"tools": [CLOCK], "tool_choice": tool("weather")}, "tool_choice"),
        ({"tools": [CLOCK], "tool_choice": "some"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
)
def test_bad_tools_are_refused_before_the_stream(qwen, body, param):
    error = qwen.refusal(CHAT, messages=QUESTION, stream=True, **body)
    assert error["param"] == param and param in error["message"]
