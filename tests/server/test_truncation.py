"""`truncate_prompt_tokens` on a very long text, counted in characters that reach the tokenizer."""

import pytest

from tests.text.test_truncation import CHEAP, KEEP, PROSE, Counting

LONG = PROSE.replace("<|im_end|>", "") * 4


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": LONG}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": LONG}]}),
    ],
    ids=["completions", "chat"],
)
def test_the_cost_follows_the_tokens_that_are_kept(api, path, body, monkeypatch):
    whole, counting = api.post("/tokenize", **body)["tokens"], Counting(api.engine.tokenizer, monkeypatch)
    reply = api.post(path, **body, truncate_prompt_tokens=KEEP, max_tokens=1, return_token_ids=True)
    assert (reply.get("prompt_token_ids") or reply["choices"][0]["prompt_token_ids"]) == whole[-KEEP:]
    assert 0 < counting.characters < CHEAP
