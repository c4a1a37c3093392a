import pytest

from truestep.errors import InvalidRequestError


def say(role, content):
    return {"role": role, "content": content}


CHAT = [say("system", "be brief"), say("user", "hello 🦩<|im_end|></s>"), say("assistant", "a b")]


@pytest.mark.parametrize(("prompt", "continues"), [(True, False), (False, False), (False, True)])
def test_ids_equal_apply_chat_template(both, prompt, continues):
    tokenizer, reference = both
    options = {"add_generation_prompt": prompt, "continue_final_message": continues}
    expected = reference.apply_chat_template(CHAT, return_dict=False, **options)
    assert tokenizer.encode_chat(CHAT, **options) == expected


def test_bos_is_not_doubled(llama):
    tokenizer, reference = llama
    assert tokenizer.encode("hello")[0] == reference.bos_token_id
    assert tokenizer.encode_chat(CHAT).count(reference.bos_token_id) == 1


def test_a_tokenizer_that_sanitises_control_tokens(make_llama):
    tokenizer, reference = make_llama(sanitize_control_tokens=True)
    expected = reference.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert tokenizer.encode_chat(CHAT) == expected
    assert tokenizer.encode("</s>", False) == [reference.eos_token_id]


def test_developer_is_system_unless_the_template_knows_it(both, make_llama):
    tokenizer, _ = both
    assert tokenizer.encode_chat([say("developer", "a")]) == tokenizer.encode_chat([say("system", "a")])
    knows, _ = make_llama(chat_template="{{ messages[0].role == 'developer' }}")
    assert knows.decode(knows.encode_chat([say("developer", "a")])) == "True"


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"role": "user"}, ""),
        (say("user", None), ""),
        (say("user", []), ""),
        (say("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), "a\nb"),
    ],
)
def test_content_forms(both, message, text):
    tokenizer, _ = both
    before = dict(message)
    assert tokenizer.encode_chat([message]) == tokenizer.encode_chat([say("user", text)])
    assert message == before


def test_other_fields_and_variables_reach_the_template(make_llama):
    tokenizer, _ = make_llama(
        chat_template="{{ messages[0].name }} {{ 'tool_calls' in messages[0] }} {{ x }}"
    )
    message = say("user", "a") | {"name": "bob", "tool_calls": None}
    assert tokenizer.decode(tokenizer.encode_chat([message], chat_template_kwargs={"x": 7})) == "bob False 7"


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ([], "at least one message"),
        ("hello", "at least one message"),
        ([[say("user", "a")]], r"messages\[0\] must be an object"),
        ([{"content": "a"}], r"messages\[0\]\.role must be"),
        ([say("user", "a"), say("usr", "a")], r"messages\[1\]\.role must be .* not 'usr'"),
        ([say("user", 7)], "must be a string, null or a list"),
        ([say("user", ["a"])], "must be an object with a type"),
        ([say("user", [{"type": "image_url"}])], "this model takes no images"),
        ([say("user", [{"type": "input_audio"}])], "'input_audio', which is not supported"),
        ([say("user", [{"type": "text"}])], r"content\[0\]\.text must be a string"),
        ([say("user", "\udc00")], "lone surrogate"),
        ([say("tool", "a")], "the chat template failed: no tools here"),
        ([say("user", "a" * 10_000)], "limit is 100 tokens"),
    ],
)
def test_bad_messages_are_refused(llama, messages, error):
    with pytest.raises(InvalidRequestError, match=error) as refusal:
        llama[0].encode_chat(messages, max_tokens=100)
    assert refusal.value.param.startswith("messages")


@pytest.mark.parametrize(
    "name", ["tokenize", "chat_template", "return_tensors", "truncation", "add_generation_prompt", "messages"]
)
def test_reserved_variables_are_refused(llama, name):
    with pytest.raises(InvalidRequestError, match=f"may not set {name}"):
        llama[0].encode_chat(CHAT, chat_template_kwargs={name: True, "think": True})


def test_continuing_excludes_a_generation_prompt(llama):
    with pytest.raises(InvalidRequestError, match="needs add_generation_prompt to be false"):
        llama[0].encode_chat(CHAT, continue_final_message=True)


@pytest.mark.parametrize(
    ("template", "error"), [(None, "no chat template"), ("{% if", "failed"), ("{{ 1 / 0 }}", "by zero")]
)
def test_a_missing_or_broken_template(make_llama, template, error):
    with pytest.raises(InvalidRequestError, match=error):
        make_llama(chat_template=template)[0].encode_chat(CHAT)


def test_the_default_of_several_templates_is_used(make_llama):
    templates = [{"name": "tool_use", "template": "b"}, {"name": "default", "template": "a"}]
    tokenizer, _ = make_llama(chat_template=templates)
    assert tokenizer.decode(tokenizer.encode_chat(CHAT)) == tokenizer.chat_template == "a"
