import base64
import tracemalloc

import numpy as np
import pytest

from tests.support.models import reference_logprobs

PATH = "/v1/logprobs"
PROMPT = list(range(300, 340))
RESPONSES = [[500, 501, 502], [600]]


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_every_readout_matches_transformers(api, tiny_model, temperature):
    body = {"top_logprobs": 4, "candidate_ids": [7, 900], "return_entropy": True, "temperature": temperature}
    reply = api.post(PATH, prompt=PROMPT, responses=RESPONSES, **body)
    assert (reply["temperature"], reply["weights_version"]) == (temperature, api.engine.weights_version)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["response_tokens"]) == (40, 4)
    for index, (entry, response) in enumerate(zip(reply["data"], RESPONSES, strict=True)):
        scaled = reference_logprobs(tiny_model, PROMPT + response)[len(PROMPT) - 1 : -1] / temperature
        table = scaled - np.log(np.exp(scaled).sum(1, keepdims=True))
        expected = {
            "token_logprobs": table[np.arange(len(response)), response],
            "top_logprobs": -np.sort(-table)[:, :4],
            "candidate_logprobs": table[:, [7, 900]],
            "entropy": -(np.exp(table) * table).sum(1),
        }
        assert (entry["index"], entry["token_ids"]) == (index, response)
        for name, values in expected.items():
            np.testing.assert_allclose(entry[name], values, atol=0.02)
        of_top_ids = np.take_along_axis(table, np.array(entry["top_ids"]), 1)
        np.testing.assert_allclose(entry["top_logprobs"], of_top_ids, atol=0.02)


def test_only_what_was_asked_for_is_sent(api):
    [entry] = api.post(PATH, prompt="The sky is", responses=[" blue today"])["data"]
    assert set(entry) == {"index", "token_ids", "token_logprobs"}
    assert entry["token_ids"] == api.tokenize(" blue today")


def test_rescoring_a_chat_reply_gives_the_bits_of_generation(api):
    messages = [{"role": "user", "content": "Hello"}]
    body = {"n": 3, "max_tokens": 20, "logprobs": True, "return_token_ids": True, "temperature": 0.7}
    choices = api.post("/v1/chat/completions", messages=messages, **body)["choices"]
    reply = api.post(PATH, messages=messages, responses=[choice["token_ids"] for choice in choices])
    for choice, entry in zip(choices, reply["data"], strict=True):
        assert entry["token_logprobs"] == [token["logprob"] for token in choice["logprobs"]["content"]]


def test_candidates_for_each_position(api):
    candidates = [[[token, 9] for token in response] for response in RESPONSES]
    for entry in api.post(PATH, prompt=PROMPT, responses=RESPONSES, candidate_ids=candidates)["data"]:
        assert [row[0] for row in entry["candidate_logprobs"]] == entry["token_logprobs"]


def test_base64_holds_the_same_numbers(api):
    body = {
        "prompt": PROMPT,
        "responses": RESPONSES,
        "top_logprobs": 3,
        "candidate_ids": [5],
        "return_entropy": True,
    }
    plain = api.post(PATH, **body)["data"][0]
    packed = api.post(PATH, encoding_format="base64", **body)["data"][0]
    for name in ("token_logprobs", "top_ids", "top_logprobs", "candidate_logprobs", "entropy"):
        values = np.frombuffer(base64.b64decode(packed[name]), "<i4" if name == "top_ids" else "<f4")
        assert values.tolist() == np.ravel(plain[name]).tolist()


def test_eight_thousand_tokens_with_the_top_256_take_little_memory(api):
    responses = [[1000 + index] * 500 for index in range(16)]
    body = {"prompt": [300], "responses": responses, "top_logprobs": 256, "encoding_format": "base64"}
    tracemalloc.start()
    try:
        with api.http.stream("POST", PATH, json=body) as reply:
            size = sum(map(len, reply.iter_raw()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > 8000 * 256 * 8 and peak < 100e6


def test_the_fingerprint_can_be_asserted(api):
    body = {"prompt": PROMPT, "responses": RESPONSES}
    api.post(PATH, tokenizer_sha256=api.http.get("/health").json()["tokenizer_sha256"], **body)
    assert api.refusal(PATH, tokenizer_sha256="0" * 64, **body)["param"] == "tokenizer_sha256"


@pytest.mark.parametrize(
    "change",
    [
        *(
            {"responses": responses}
            for responses in ([], [[49152]], [1], "text", [[300] * 473], [[1]] * 2049)
        ),
        *({"prompt": prompt} for prompt in (None, [], "", [[300]])),
        *(
            {"candidate_ids": ids}
            for ids in ([49152], [[1]], [[[1]]], [[[1], [1, 2], [1]], [[1]]], [1] * 257)
        ),
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"continue_final_message": True},
        {"top_logprobs": 257},
        {"temperature": 0},
        {"encoding_format": "hex"},
    ],
)
def test_bad_input(api, change):
    api.refusal(PATH, **{"prompt": PROMPT, "responses": RESPONSES} | change)
