import pytest

from tests.support.resume import check_resumes_anywhere, progress_of

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SAMPLED = {"seed": 5, "n": 2, "max_tokens": 4, "frequency_penalty": 1.0, "return_token_ids": True}


def test_completions_resume_with_echo_and_offsets(api):
    body = {"prompt": ["Once upon", "a time"], "echo": True, "logprobs": 2, "prompt_logprobs": 1}
    check_resumes_anywhere(api, COMPLETIONS, **body, **SAMPLED)


def test_chat_resumes_even_after_only_its_role(api):
    body = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "prompt_logprobs": 0}
    whole = check_resumes_anywhere(api, CHAT, **body, **SAMPLED)
    assert whole[0]["choices"][0]["progress"]["token_ids"] == []


def test_held_back_text_survives(api):
    """Half a character and half a stop string are in the ids, but not yet in the text."""
    bias = dict.fromkeys(map(str, [*api.tokenize("🦩"), *api.tokenize(" a b")]), 100)
    body = {"prompt": "Say", "seed": 1, "max_tokens": 24, "logit_bias": bias, "logprobs": 0}
    text = api.complete(**body)["choices"][0]["text"]
    whole = check_resumes_anywhere(api, COMPLETIONS, stop=[text[-8:], " a b c"], **body)
    choices = [event["choices"][0] for event in whole[:-1]]
    assert choices[-1]["finish_reason"] == "stop" and any(not choice["text"] for choice in choices[:-1])
    assert choices[-1]["progress"]["characters"] == sum(len(choice["text"]) for choice in choices)


def test_the_gateways_seed_stands_in_and_keeps_equal_prompts_apart(api):
    def texts(**body):
        events = api.events(COMPLETIONS, prompt=["Hi", "Hi"], max_tokens=1, **body)
        return [event["choices"][0]["text"] for event in events]

    assert texts(resume={"seed": 7}) == [texts(seed=7)[0], texts(seed=8)[0]] != texts(seed=7)
    assert texts(resume={"seed": 7}, seed=1) == texts(seed=1)


def test_progress_comes_only_on_request(api):
    [event] = api.events(COMPLETIONS, prompt="Hi", max_tokens=1)
    assert "progress" not in event["choices"][0]
    assert event["system_fingerprint"] == api.complete("Hi")["system_fingerprint"] == api.engine.fingerprint()


@pytest.mark.parametrize(
    ("change", "edit", "status", "param"),
    [
        ({}, {"fingerprint": "another"}, 409, None),
        ({}, {"fingerprint": None}, 409, None),
        ({"stream": False}, {}, 400, "resume"),
        ({"seed": None}, {}, 400, "seed"),
        ({}, {"choices": [{"index": 1}]}, 400, "resume.choices"),
        ({}, {"choices": [{"index": 0}, {"index": 0}]}, 400, "resume.choices"),
        ({}, {"choices": [{"index": 0, "output_ids": [10**6]}]}, 400, "resume"),
        ({}, {"choices": [{"index": 0, "output_ids": [7] * 4}]}, 400, "resume"),
        ({}, {"choices": [{"index": 0, "characters": -1}]}, 400, "resume.choices[0].characters"),
    ],
)
def test_a_resume_that_cannot_be_exact_is_refused(api, change, edit, status, param):
    body = {"prompt": "Hi", **SAMPLED}
    resume = progress_of(api.events(COMPLETIONS, resume={}, **body)[:1]) | edit
    body |= {"stream": True, "resume": resume} | change
    assert api.refusal(COMPLETIONS, status, **body)["param"] == param
