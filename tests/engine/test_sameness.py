"""A request's tokens and scores do not depend on how it was run."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.engine.helpers import assert_idle, ids, metric, paused, request, submit
from truestep.backends.cache import Attention, CacheSpec, group_layers
from truestep.backends.native import _core
from truestep.backends.native.cache import slot_bytes

PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2}
REQUESTS = [
    request(ids(shared) + ids(own, seed), seed=seed, max_tokens=24, **PENALTIES, **options)
    for seed, (shared, own, options) in enumerate(
        [
            (0, 1, {}),
            (40, 0, {"n": 2}),
            (40, 9, {"prompt_logprobs": 3}),
            (32, 0, {"temperature": 0}),
            (32, 1, {"prompt_logprobs": 0}),
            (21, 30, {"top_p": 0.7}),
            (5, 12, {"top_k": 5}),
            (40, 9, {"min_p": 0.1, "prompt_logprobs": 1}),
        ]
    )
]


def answers(completions):
    return [(completion.choices, completion.prompt_scores) for completion in completions]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_batched_tokens": 7},
        {"max_num_batched_tokens": 33, "block_size": 48},
        {"max_num_seqs": 2, "threads": 3},
        {"kv_cache_tokens": 160},
        {"kv_cache_tokens": 160, "kv_cache_dtype": "int8"},
        {"kv_cache_tokens": 128, "enable_prefix_caching": False},
    ],
    ids=str,
)
def test_batches_chunks_hits_and_preemption_change_nothing(start, settings):
    solo = start(enable_prefix_caching=False, kv_cache_dtype=settings.get("kv_cache_dtype", "auto"))
    engine = start(**settings)
    expected = [answers(solo._served.submit([one]).result())[0] for one in REQUESTS]
    for _ in ("cold", "cached"):
        assert answers(engine._served.submit(REQUESTS).result()) == expected
    assert (metric(engine, "num_preemptions_total") > 0) == ("kv_cache_tokens" in settings)
    assert (metric(engine, "prefix_cache_hits_total") > 0) == settings.get("enable_prefix_caching", True)
    assert_idle(engine)


def test_every_isa_gives_the_same_bits(start):
    first, *others = (
        submit(start(isa=isa), ids(19), max_tokens=4).result() for isa in _core.supported_isas()
    )
    assert all(other == first for other in others)


def test_a_resumed_choice_goes_on_as_it_would_have(start):
    options = {"max_tokens": 12, "stop": "never said", **PENALTIES}
    whole = list(submit(start(), ids(20), **options))
    for cut in (1, 6, 11):
        done = [delta.token_ids[0] for delta in whole[:cut]]
        rest = submit(start(), ids(20), resumed={0: done}, **options)
        rest = list(rest)
        assert rest[0].text == "".join(delta.text for delta in whole[: cut + 1])
        assert [d.text for d in rest[1:]] == [d.text for d in whole[cut + 1 :]]
        assert [(d.scores, d.finish_reason) for d in rest] == [
            (d.scores, d.finish_reason) for d in whole[cut:]
        ]


def test_calls_that_arrive_together_compute_a_shared_prompt_once(engine):
    with paused(engine):
        calls = [submit(engine, ids(200), max_tokens=1, n=3, seed=seed) for seed in range(3)]
    assert [call.result()[0].cached_tokens for call in calls] == [0, 199, 199]
    assert metric(engine, "computed_tokens_total") == 200 + 8


def test_a_salt_keeps_caches_apart(engine):
    hits = [engine.generate(ids(40), max_tokens=1, cache_salt=salt).cached_tokens for salt in "aba"]
    assert hits == [0, 0, 39]


def test_an_int8_cache_is_about_half_the_size_and_means_the_same_on_both_back_ends(start):
    exact, native, eager = (
        start(backend=name, kv_cache_dtype=dtype).score(ids(9), [ids(60)])[0].token_logprobs
        for name, dtype in [("native", "float32"), ("native", "int8"), ("eager", "int8")]
    )
    assert 0 < 5 * abs(native - eager).mean() < abs(native - exact).mean() < 0.1
    groups = group_layers(Attention(heads=8, kv_heads=8, head_dim=128, scale=1, layer=n) for n in range(32))
    half, byte = (slot_bytes(groups[0], CacheSpec(groups, 16, np.dtype(x))) for x in ("float16", "int8"))
    assert 0.5 < byte / half < 0.52


def test_the_eager_back_end_agrees(start):
    native, eager = (
        start(backend=name, kv_cache_dtype="float32", max_num_batched_tokens=40)._served.submit(REQUESTS[1:3])
        for name in ("native", "eager")
    )
    for ours, theirs in zip(native.result(), eager.result(), strict=True):
        assert ours.token_ids == theirs.token_ids
        assert_allclose(ours.choices[0].scores.top_logprobs, theirs.choices[0].scores.top_logprobs, atol=1e-3)
