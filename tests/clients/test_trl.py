"""TRL's real client for a vLLM server."""

import numpy as np
import pytest
from trl.generation import vllm_client

from tests.support.models import reference_logprobs

PROMPT = list(range(300, 340))


@pytest.fixture
def client(api, monkeypatch):
    # It insists on vllm being installed, though it only speaks HTTP.
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    client = vllm_client.VLLMClient(base_url=api.url)
    yield client
    client.session.close()


def test_it_reads_a_teachers_scores(client, tiny_model):
    responses = [[500, 501, 502], [600, 601]]
    sequences = [PROMPT + response for response in responses]
    scores = client.get_sequence_logprobs(sequences, [len(PROMPT)] * 2, top_logprobs=5, temperature=0.5)
    for index, response in enumerate(responses):
        table = reference_logprobs(tiny_model, sequences[index])[len(PROMPT) - 1 : -1]
        actual = np.take_along_axis(table, np.array(response)[:, None], 1)
        assert scores["logprob_token_ids"][index] == np.argsort(-table)[:, :5].tolist()
        np.testing.assert_allclose(scores["logprobs"][index], -np.sort(-table)[:, :5], atol=0.001)
        np.testing.assert_allclose(scores["actual_logprobs"][index], actual, atol=0.001)


@pytest.mark.parametrize("newer_vllm", [False, True])
def test_its_rollouts_agree_on_both_routes_and_with_its_rescoring(client, monkeypatch, newer_vllm):
    monkeypatch.setattr(vllm_client, "_HAS_GENERATE_LOGPROBS", newer_vllm)
    options = {"n": 2, "max_tokens": 6, "generation_kwargs": {"seed": 3}}
    rollouts = client.generate([PROMPT], **options)
    assert rollouts["prompt_ids"] == [PROMPT]
    assert client.generate([PROMPT], features=[None], **options) == rollouts
    sequences = [PROMPT + ids for ids in rollouts["completion_ids"]]
    rescored = client.get_sequence_logprobs(sequences, [len(PROMPT)] * 2, top_logprobs=1)
    assert rescored["actual_logprobs"] == rollouts["logprobs"]


def test_it_chats_and_resets_the_cache(client, api):
    messages = [{"role": "user", "content": "Hello"}]
    reply = client.chat([messages], max_tokens=4)
    assert reply["prompt_ids"] == [api.post("/tokenize", messages=messages)["tokens"]]
    assert reply["logprob_token_ids"] == [[[token] for token in reply["completion_ids"][0]]]
    client.reset_prefix_cache()
    assert api.post("/reset_encoder_cache")["success"]
