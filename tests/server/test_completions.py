from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.models import reference_logprobs
from tests.support.server import NAME

PATH = "/v1/completions"
TEXT = "The quick brown fox jumps over the lazy dog"


@pytest.mark.filterwarnings("ignore:deprecated")  # the client frowns on this route
def test_the_openai_client_gets_sixteen_tokens_by_default(api):
    reply = api.openai.completions.create(model=NAME, prompt=TEXT, seed=1)
    assert (reply.object, reply.model) == ("text_completion", NAME)
    assert reply.choices[0].finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (9, 16, 25)
    assert reply.weights_version == api.engine.weights_version
    assert reply._request_id


def test_every_form_of_prompt_gives_the_same_text(api):
    ids = api.tokenize(TEXT)
    replies = [api.complete(prompt, temperature=0) for prompt in (TEXT, ids, [TEXT, TEXT], [ids, ids])]
    assert [len(reply["choices"]) for reply in replies] == [1, 1, 2, 2]
    assert len({choice["text"] for reply in replies for choice in reply["choices"]}) == 1


def test_choices_come_prompt_by_prompt(api):
    prompts = [[300, 301], [400, 401, 402]]
    reply = api.complete(prompts, n=2, seed=3, max_tokens=4, return_token_ids=True)
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert [choice["prompt_token_ids"] for choice in reply["choices"]] == [p for p in prompts for _ in "ab"]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 16)


def test_echo_scores_match_transformers_whatever_the_temperature(api, tiny_model):
    reply = api.complete(TEXT, echo=True, logprobs=2, max_tokens=3, temperature=0.3, return_token_ids=True)
    [choice] = reply["choices"]
    ids, scores = choice["prompt_token_ids"] + choice["token_ids"], choice["logprobs"]
    assert {len(column) for column in scores.values()} == {len(ids)}
    assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
    expected = reference_logprobs(tiny_model, ids)[:-1]
    assert scores["token_logprobs"][1:] == pytest.approx(expected[np.arange(len(ids) - 1), ids[1:]], abs=0.02)
    assert [max(top.values()) for top in scores["top_logprobs"][1:]] == pytest.approx(
        expected.max(1), abs=0.02
    )


@pytest.mark.parametrize("echo", [False, True])
def test_offsets_point_at_each_token(api, echo):
    reply = api.complete("<|im_start|>Café, then tea", echo=echo, logprobs=0, max_tokens=6, seed=2)
    text, scores = reply["choices"][0]["text"], reply["choices"][0]["logprobs"]
    assert text == "".join(scores["tokens"])
    assert all(map(text.startswith, scores["tokens"], scores["text_offset"]))
    assert scores["top_logprobs"][-1] == {scores["tokens"][-1]: scores["token_logprobs"][-1]}


@pytest.mark.parametrize("prompt", [[300], [300, 301, 302]])
def test_zero_tokens_only_scores(api, prompt):
    [choice] = api.complete(prompt, echo=True, logprobs=1, prompt_logprobs=0, max_tokens=0)["choices"]
    assert len(choice["logprobs"]["token_logprobs"]) == len(choice["prompt_logprobs"]) == len(prompt)
    assert choice["finish_reason"] == "length"


def test_echo_has_a_row_for_a_final_eos(api):
    [choice] = api.complete([300, 301], echo=True, logprobs=1, max_tokens=1, logit_bias={"2": 100})["choices"]
    assert (len(choice["logprobs"]["tokens"]), choice["finish_reason"]) == (3, "stop")


def test_echo_and_prompt_logprobs_each_keep_their_own_width(api):
    body = {"echo": True, "logprobs": 1, "prompt_logprobs": 5, "return_tokens_as_token_ids": True}
    [choice] = api.complete([300, 301, 302], max_tokens=0, **body)["choices"]
    assert choice["logprobs"]["tokens"] == ["token_id:300", "token_id:301", "token_id:302"]
    assert len(choice["logprobs"]["top_logprobs"][1]) == 2
    actual, *top = choice["prompt_logprobs"][1].items()
    assert actual[0] == "301" and actual[1]["logprob"] == choice["logprobs"]["token_logprobs"][1]
    assert [entry["rank"] for _, entry in top] == [1, 2, 3, 4, 5]


def test_a_cached_prompt_gives_the_cold_reply(api):
    body = {"prompt": list(range(500, 564)), "echo": True, "logprobs": 3, "seed": 5, "cache_salt": "cold"}
    cold, warm = api.complete(**body), api.complete(**body)
    salted = api.complete(**body | {"cache_salt": "other"})
    assert cold["choices"] == warm["choices"] == salted["choices"]
    api.post("/reset_prefix_cache")
    replies = (cold, warm, salted, api.complete(**body))
    hits = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies]
    assert hits == [False, True, False, False]


def test_a_crowd_gets_the_replies_of_solo_runs(api):
    def ask(seed):
        body = {"seed": seed, "logprobs": 1, "presence_penalty": 0.5, "repetition_penalty": 1.2}
        return api.complete(list(range(700, 705 + 9 * seed)), **body)["choices"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [ask(seed) for seed in range(8)]


def test_truncation_happens_only_on_request(api):
    prompt = list(range(1000, 1600))
    for keep, kept in ((10, 10), (-1, 508)):
        reply = api.complete(prompt, truncate_prompt_tokens=keep, max_tokens=4, return_token_ids=True)
        assert reply["choices"][0]["prompt_token_ids"] == prompt[-kept:]
    assert api.complete("word " * 20_000, truncate_prompt_tokens=5)["usage"]["prompt_tokens"] == 5


def test_a_large_reply_arrives_whole(api):
    reply = api.http.post(PATH, json={"prompt": list(range(300, 400)), "prompt_logprobs": 100})
    assert reply.headers["transfer-encoding"] == "chunked"
    assert [len(row) >= 100 for row in reply.json()["choices"][0]["prompt_logprobs"][1:]] == [True] * 99


def test_vllms_rules_for_tokens(api):
    def choice(**body):
        return api.complete("Hi", max_tokens=6, seed=0, return_token_ids=True, **body)["choices"][0]

    [cat], [dog] = api.tokenize(" cat"), api.tokenize(" dog")
    assert set(choice(allowed_token_ids=[cat, dog])["token_ids"]) == {cat, dog}
    assert choice(allowed_token_ids=[cat, dog], bad_words=["cat"])["text"] == " dog" * 6
    assert choice(allowed_token_ids=[cat], stop="t c", include_stop_str_in_output=True)["text"] == " cat c"


def test_chosen_tokens_are_scored_like_a_response(api):
    messages = [{"role": "user", "content": "Hi"}]
    [scored] = api.post("/v1/logprobs", messages=messages, responses=[[300]])["data"]
    body = {"max_tokens": 1, "logprob_token_ids": [300], "return_tokens_as_token_ids": True}
    [text] = api.complete(api.post("/tokenize", messages=messages)["tokens"], **body)["choices"]
    [chat] = api.post("/v1/chat/completions", messages=messages, **body)["choices"]
    [alternative] = chat["logprobs"]["content"][0]["top_logprobs"]
    assert alternative["token"] == "token_id:300"
    assert (
        [alternative["logprob"]]
        == [text["logprobs"]["top_logprobs"][0]["token_id:300"]]
        == scored["token_logprobs"]
    )
