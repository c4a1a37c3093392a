"""The requests of prime-rl and slime, and the parts of the replies that they read."""

import numpy as np
import pytest

from tests.support.models import reference_logprobs
from tests.support.server import NAME

IDS = list(range(300, 320))


@pytest.fixture(scope="module")
def expected(tiny_model):
    return reference_logprobs(tiny_model, IDS)[np.arange(len(IDS) - 1), IDS[1:]]


def test_prime_rl_takes_the_first_entry_of_each_map(api, expected):
    sampling = {"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "prompt_logprobs": 1}
    reply = api.post("/inference/v1/generate", model=NAME, token_ids=IDS, sampling_params=sampling)
    first, *rest = reply["prompt_logprobs"]
    assert first is None
    assert [next(iter(entry.values()))["logprob"] for entry in rest] == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize("start", [0, 5, 19])
def test_slime_scores_with_a_teacher(api, expected, start):
    sampling = {"temperature": 0, "max_new_tokens": 0, "skip_special_tokens": False}
    body = {"sampling_params": sampling, "return_logprob": True, "logprob_start_len": start}
    rows = api.post("/generate", input_ids=IDS, **body)["meta_info"]["input_token_logprobs"]
    assert rows[0] == [None, IDS[start], None] and [row[1] for row in rows] == IDS[start:]
    assert [row[0] for row in rows[1:]] == pytest.approx(expected[start:], abs=0.001)


def test_slime_rolls_out(api):
    def roll(**changes):
        sampling = {"top_k": -1, "max_new_tokens": 5, "stop": None, "sampling_seed": 1, "no_stop_trim": True}
        sampling |= {"spaces_between_special_tokens": False, "skip_special_tokens": False, **changes}
        return api.post("/generate", input_ids=IDS, sampling_params=sampling, return_logprob=True)

    reply = roll()
    meta, ids = reply["meta_info"], reply["output_ids"]
    assert meta["finish_reason"] == {"type": "length", "length": 5}
    assert meta["weight_version"] == api.engine.weights_version
    [rescored] = api.post("/v1/logprobs", prompt=IDS, responses=[ids])["data"]
    assert meta["output_token_logprobs"] == [
        [logprob, token, None] for logprob, token in zip(rescored["token_logprobs"], ids, strict=True)
    ]
    text = api.post("/detokenize", tokens=ids[:3])["prompt"]
    for stop, matched in (({"stop_token_ids": [ids[2]]}, ids[2]), ({"stop": [text[-6:]]}, text[-6:])):
        stopped = roll(**stop)
        assert stopped["text"] == text
        assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": matched}
    assert roll(logit_bias={"2": 100})["text"] == "<|im_end|>"


def test_a_batch_of_texts_with_top_scores(api):
    body = {
        "return_logprob": True,
        "top_logprobs_num": 2,
        "logprob_start_len": 0,
        "return_text_in_logprobs": True,
    }
    replies = api.post("/generate", text=["One two", "Three"], sampling_params={"max_new_tokens": 1}, **body)
    meta = replies[0]["meta_info"]
    assert len(replies) == 2 and [row[2] for row in meta["input_token_logprobs"]] == ["One", " two"]
    assert [top and len(top) for top in meta["input_top_logprobs"] + meta["output_top_logprobs"]] == [
        None,
        2,
        2,
    ]


def test_images_are_refused_by_name(api):
    assert api.refusal("/generate", input_ids=IDS, image_data=["data:"])["param"] == "image_data"
    assert api.refusal("/inference/v1/generate", token_ids=IDS, features={"a": 1})["param"] == "features"
