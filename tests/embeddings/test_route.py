"""`/v1/embeddings`, with a real model."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.embedders import MINILM, TEXTS, assert_alike, reference
from tests.support.server import NAME, serving

ROUTE, LIMIT, WIDTH = "/v1/embeddings", 256, 384
CLS, SEP, WORD = 101, 102, 2773


@pytest.fixture(scope="module")
def api():
    with serving(MINILM, kv_cache_tokens=None) as served:
        yield served


@pytest.fixture(scope="module")
def theirs():
    return reference(MINILM)


def embed(api, inputs, **body):
    return np.array([item["embedding"] for item in api.post(ROUTE, input=inputs, **body)["data"]], np.float32)


def test_the_openai_client_gets_sentence_transformers_vectors(api, theirs):
    reply = api.openai.embeddings.create(model=NAME, input=TEXTS, user="someone")
    assert_alike([item.embedding for item in reply.data], theirs.encode(TEXTS))
    assert [item.index for item in reply.data] == list(range(len(TEXTS)))
    tokens = sum(map(len, theirs.tokenizer(TEXTS)["input_ids"]))
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (NAME, tokens, tokens)


def test_the_bits_depend_on_neither_company_nor_format(api, theirs):
    together, ids = embed(api, TEXTS), theirs.tokenizer(TEXTS)["input_ids"]
    with ThreadPoolExecutor(len(TEXTS)) as pool:
        assert np.array_equal(np.concatenate(list(pool.map(lambda text: embed(api, text), TEXTS))), together)
    assert np.array_equal(embed(api, ids[:2]), together[:2])
    assert np.array_equal(embed(api, ids[0]), together[:1])
    (item,) = api.post(ROUTE, input=TEXTS[0], encoding_format="base64")["data"]
    assert base64.b64decode(item["embedding"]) == together[0].astype("<f4").tobytes()


def test_fewer_dimensions_are_normalised_again(api, theirs):
    expected = theirs.encode(TEXTS[:2], truncate_dim=32, normalize_embeddings=True)
    assert_alike(embed(api, TEXTS[:2], dimensions=32), expected)


def test_one_token_too_many_is_refused_unless_truncation_is_asked_for(api, theirs):
    fits = "word " * (LIMIT - 2)
    whole = embed(api, fits)
    assert_alike(whole, theirs.encode([fits + "more"]))
    message = api.refusal(ROUTE, input=["short", fits + "more"])["message"]
    assert message.startswith(f"input 1 has {LIMIT + 1} tokens, but the limit is {LIMIT}")
    book = fits + "and so on " * 500_000
    assert "has more than" in api.refusal(ROUTE, input=book)["message"]
    assert np.array_equal(embed(api, book, truncate_prompt_tokens=-1), whole)


def test_truncation_keeps_the_special_tokens(api):
    expected = embed(api, [[CLS, WORD, WORD, SEP]])
    for given in ("word word word", [CLS, WORD, WORD, WORD, SEP], [CLS, WORD, WORD, SEP, WORD]):
        assert np.array_equal(embed(api, given, truncate_prompt_tokens=4), expected)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("input", "", "input 0 is empty"),
        ("input", [], "no input"),
        ("input", [[]], "input 0 is empty"),
        ("input", ["a", ""], "input 1 is empty"),
        ("input", ["a", [1]], "must be a string"),
        ("input", [CLS, 10**6], "outside the vocabulary"),
        ("input", [CLS, -1], "outside the vocabulary"),
        ("input", ["a"] * 2049, "2048 (--max-embedding-inputs)"),
        ("dimensions", 0, f"from 1 to {WIDTH}"),
        ("dimensions", WIDTH + 1, f"from 1 to {WIDTH}"),
        ("truncate_prompt_tokens", 2, f"from 3 to {LIMIT}"),
        ("truncate_prompt_tokens", LIMIT + 1, f"from 3 to {LIMIT}"),
        ("prompt_name", "query", "this model has none"),
        ("encoding_format", "int8", "base64"),
        ("add_special_tokens", False, "not supported"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_is_refused_by_name(api, field, value, message):
    error = api.refusal(ROUTE, **{"input": "a"} | {field: value})
    assert error["param"] == field and message in error["message"]


def test_a_model_says_what_it_can_do(api, tiny_model):
    assert "embed" in api.refusal("/v1/completions", prompt="a")["message"]
    assert (
        "embed" in api.refusal("/v1/chat/completions", messages=[{"role": "user", "content": "a"}])["message"]
    )
    api.refusal(ROUTE, 404, input="a", model="other")
    with serving(tiny_model) as generator:
        assert "generat" in generator.refusal(ROUTE, input="a")["message"]
