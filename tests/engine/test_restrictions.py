"""`allowed_token_ids`, `bad_words`, `logprob_token_ids` and `include_stop_str_in_output`."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engine.helpers import ids, metric
from truestep import InvalidRequestError

PROMPT = ids(6)
FEW = [1000, 1001, 1002, 40_000]
# Bans of each length, among so few tokens that they keep applying.
BANS = [[1001, 1001], [1000, 1000, 1000], [1002, 40_000], [40_000, 40_000, 1000], [1002, 1002, 1002, 1002]]


def test_greedy_tokens_and_their_candidates_equal_those_of_transformers(start, tiny_model):
    reference = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    options = {"max_new_tokens": 24, "output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda *_: FEW
    free = reference.generate(torch.tensor([PROMPT]), **options).sequences[0, len(PROMPT) :].tolist()
    bans = [free[:3], *BANS]
    expected = reference.generate(torch.tensor([PROMPT]), bad_words_ids=bans, **options)
    scored = [7, 1001, 7, 30_000]
    restricted = {"allowed_token_ids": FEW, "bad_words": bans, "logprob_token_ids": scored}
    engine = start(kv_cache_dtype="float32")
    [choice] = engine.generate(PROMPT, max_tokens=24, temperature=0, **restricted).choices
    assert choice.token_ids == expected.sequences[0, len(PROMPT) :].tolist() != free
    logprobs = torch.cat(expected.logits).log_softmax(-1)[:, scored]
    np.testing.assert_allclose(choice.scores.candidate_logprobs, logprobs, atol=1e-3)


@pytest.mark.parametrize("bans", [BANS, [[1001]]], ids=["after other tokens", "always"])
def test_speculation_and_overlap_change_no_bit(start, bans):
    options = {"allowed_token_ids": FEW, "bad_words": bans, "logprob_token_ids": [5, 1000], "logprobs": 2}
    options |= {"n": 3, "seed": 1, "max_tokens": 80, "temperature": 0.3}
    plain = start(speculate="off")
    expected = plain.generate(PROMPT, **options).choices
    for choice in expected:
        tokens = choice.token_ids
        assert set(tokens) <= set(FEW)
        assert not [ban for ban in bans for at in range(80) if tokens[at : at + len(ban)] == ban]
    for speculate in ("ngram", "self"):
        engine = start(speculate=speculate)
        assert engine.generate(PROMPT, **options).choices == expected
        if speculate == "ngram":
            assert engine.generate(PROMPT, **options).choices == expected  # drafted from the first replies
            assert metric(engine, "spec_decode_num_accepted_tokens_total")


def test_a_bad_word_is_banned_with_and_without_a_space(engine):
    encode = engine._served.tokenizer.encode
    [bare], [spaced], [other] = encode("cat"), encode(" cat"), encode(" dog")
    options = {"logit_bias": {bare: 100, spaced: 100, other: 50}, "max_tokens": 4, "temperature": 0}
    assert "cat" in engine.generate(PROMPT, **options).text
    assert engine.generate(PROMPT, bad_words=["cat"], **options).text == " dog" * 4


def test_the_stop_can_be_kept_in_the_text(engine):
    [word] = engine._served.tokenizer.encode(" house")
    options = {"allowed_token_ids": [word], "max_tokens": 4, "include_stop_str_in_output": True}
    assert engine.generate(PROMPT, stop="se ho", **options).text == " house ho"
    assert "".join(delta.text for delta in engine.stream(PROMPT, stop="se ho", **options)) == " house ho"
    assert engine.generate(PROMPT, stop_token_ids=[word], **options).text == " house"


def test_allowed_tokens_are_refused_beside_a_grammar(engine):
    with pytest.raises(InvalidRequestError, match="grammar") as refusal:
        engine.generate(PROMPT, allowed_token_ids=FEW, structured_outputs={"regex": "a+"})
    assert refusal.value.param == "allowed_token_ids"
