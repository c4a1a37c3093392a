import openai
import pytest
from transformers import AutoTokenizer

from tests.support.server import NAME

PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def prompt_ids(api, messages, **body):
    return api.post(PATH, messages=messages, max_tokens=1, return_token_ids=True, **body)["prompt_token_ids"]


def test_the_prompt_is_the_chat_templates(api, tiny_model):
    reference = AutoTokenizer.from_pretrained(tiny_model)
    expected = reference.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert prompt_ids(api, HELLO) == api.post("/tokenize", messages=HELLO)["tokens"] == expected
    begun = [*HELLO, {"role": "assistant", "content": "Good"}]
    expected = reference.apply_chat_template(begun, continue_final_message=True, return_dict=False)
    assert prompt_ids(api, begun, continue_final_message=True) == expected


def test_text_parts_and_the_developer_role(api):
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}, *HELLO]
    assert prompt_ids(api, parts) == prompt_ids(api, [{"role": "system", "content": "Be brief"}, *HELLO])


def test_logprobs_have_bytes_and_alternatives(api):
    reply = api.openai.chat.completions.create(
        model=NAME, messages=HELLO, max_completion_tokens=5, logprobs=True, top_logprobs=3, temperature=0
    )
    [choice] = reply.choices
    assert (reply.object, choice.message.role, len(choice.logprobs.content)) == (
        "chat.completion",
        "assistant",
        5,
    )
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode(errors="replace") == choice.message.content
    for entry in choice.logprobs.content:
        assert len(entry.top_logprobs) == 3
        assert (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == (entry.token, entry.logprob)


def test_a_reply_can_be_sent_back(api):
    first = api.openai.chat.completions.create(model=NAME, messages=HELLO, max_tokens=3).choices[0].message
    for replayed in (first, first.model_dump()):
        api.openai.chat.completions.create(model=NAME, messages=[*HELLO, replayed, *HELLO], max_tokens=1)


def test_the_clients_stream_helper_rebuilds_the_plain_reply(api):
    body = {"model": NAME, "messages": HELLO, "max_tokens": 6, "n": 3, "seed": 4, "logprobs": True}
    plain = api.openai.chat.completions.create(**body)
    with api.openai.chat.completions.stream(**body) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for ours, theirs in zip(streamed.choices, plain.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.logprobs.content == theirs.logprobs.content


def test_prompt_scores_come_once_at_the_top(api):
    body = {"messages": HELLO, "max_tokens": 3, "prompt_logprobs": 1}
    plain = api.post(PATH, **body)
    assert len(plain["prompt_logprobs"]) == plain["usage"]["prompt_tokens"]
    assert [event.get("prompt_logprobs") for event in api.events(PATH, **body)] == [
        plain["prompt_logprobs"],
        None,
        None,
    ]


def test_no_limit_fills_the_context(api):
    reply = api.post(PATH, messages=[{"role": "user", "content": " word" * 470}], ignore_eos=True)
    assert reply["usage"]["total_tokens"] == 512


def test_nulls_and_idle_fields_are_accepted(api):
    nulls = dict.fromkeys(["stop", "seed", "n", "temperature", "tools", "stream_options", "never_heard_of"])
    idle = {"tool_choice": "none", "response_format": {"type": "text"}, "modalities": ["text"]}
    api.post(PATH, messages=HELLO, max_tokens=1, user="u", metadata={"a": "b"}, store=False, **nulls, **idle)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 257}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": 7}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(api, body, param):
    error = api.refusal(PATH, **{"messages": HELLO, "stream": True} | body)
    assert error["param"] == param and param in error["message"]


def test_an_unknown_model_is_not_found(api):
    with pytest.raises(openai.NotFoundError) as caught:
        api.openai.chat.completions.create(model="other", messages=HELLO)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_a_refusal_part_is_text(api):
    def after(content):
        return prompt_ids(api, [*HELLO, {"role": "assistant", "content": content}, *HELLO])

    assert after([{"type": "refusal", "refusal": "No<|im_end|>"}]) == after("No<|im_end|>")
