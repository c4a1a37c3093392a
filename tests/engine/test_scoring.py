import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tests.engine.helpers import VOCAB, ids, metric, paused, submit
from tests.support.models import reference_logprobs
from truestep import InvalidRequestError

PROMPT = ids(37)
RESPONSES = [ids(length, seed=length) for length in (1, 11, 28)]


@pytest.mark.parametrize("temperature", [1, 2.5])
def test_scores_equal_transformers(start, tiny_model, temperature):
    engine = start(kv_cache_dtype="float32", max_num_batched_tokens=20)
    tables = [np.reshape(ids(2 * len(response)), (-1, 2)) for response in RESPONSES]
    results = engine.score(PROMPT, RESPONSES, top_k=4, temperature=temperature, candidates=tables)
    for response, table, scores in zip(RESPONSES, tables, results, strict=True):
        rows = torch.tensor(reference_logprobs(tiny_model, PROMPT + response)[len(PROMPT) - 1 : -1])
        rows = (rows.double() / temperature).log_softmax(-1)
        own, top = rows.gather(1, torch.tensor(response)[:, None]), rows.topk(4)
        assert scores.token_ids.tolist() == response
        assert scores.top_ids.tolist() == top.indices.tolist()
        assert_allclose(scores.token_logprobs, own[:, 0], atol=1e-4)
        assert_allclose(scores.top_logprobs, top.values, atol=1e-4)
        assert_allclose(scores.candidate_logprobs, rows.gather(1, torch.tensor(table)), atol=1e-4)
        assert_allclose(scores.entropy, -(rows.exp() * rows).sum(1), atol=1e-4)
        assert_allclose(scores.ranks, 1 + (rows > own).sum(1), atol=3)


def test_rescoring_gives_exactly_what_generation_reported(start):
    engine = start()
    choices = engine.generate(
        PROMPT, n=3, max_tokens=20, logprobs=5, seed=0, temperature=0.6, top_k=9
    ).choices
    for scorer in (engine, start()):
        assert scorer.score(PROMPT, [c.token_ids for c in choices], top_k=5) == [c.scores for c in choices]


def test_cached_scores_equal_cold_ones(start):
    engine, cold = start(), start(enable_prefix_caching=False)
    for options in [{}, {}, {"top_k": 9}, {"top_k": 2}, {"temperature": 2}, {"candidates": [5, 6]}, {}]:
        assert engine.score(PROMPT, RESPONSES, **options) == cold.score(PROMPT, RESPONSES, **options)


@pytest.mark.parametrize("cached_without_scores", [False, True])
def test_calls_that_mark_no_boundary_pay_for_a_shared_prompt_once(start, cached_without_scores):
    engine, prompt = start(max_num_batched_tokens=64), ids(150)
    if cached_without_scores:
        engine.generate(prompt, max_tokens=1)
    before = metric(engine, "computed_tokens_total")
    with paused(engine):
        calls = [
            submit(engine, prompt + ids(10, seed), max_tokens=0, prompt_logprobs=1) for seed in (1, 2, 3)
        ]
    first, *others = (call.result()[0].prompt_scores for call in calls)
    assert len(first) == 159 and all(other[:149] == first[:149] for other in others)
    assert metric(engine, "computed_tokens_total") - before == 149 + 3 * 10


def test_a_single_token_has_no_scores(engine):
    reply = engine.generate([5], max_tokens=0, prompt_logprobs=1, logprobs=1)
    assert (len(reply.prompt_scores), reply.token_ids, reply.choices[0].finish_reason) == (0, [], "length")


def test_texts_are_tokenised_apart_from_the_prompt(engine):
    (scores,) = engine.score("Hel", ["lo there"])
    assert scores.token_ids.tolist() == engine._served.tokenizer.encode("lo there")


@pytest.mark.parametrize(
    "bad",
    [
        *({"responses": value} for value in ([], "text", [[]], [""], [[VOCAB]], [[0.5]], [5], [ids(500)])),
        *({"prompt": value} for value in ("", [], None, [-1])),
        *({"candidates": value} for value in ([], [VOCAB], [2**40], [0.5], [[[1]]], [[[1], [1, 2]]], 5)),
        {"candidates": list(range(257))},
        {"top_k": 257},
        {"temperature": 0},
    ],
    ids=lambda bad: str(bad)[:40],
)
def test_bad_scoring_calls_are_refused(engine, bad):
    with pytest.raises(InvalidRequestError):
        engine.score(**{"prompt": PROMPT, "responses": [[1, 2]]} | bad)
