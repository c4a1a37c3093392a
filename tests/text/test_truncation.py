"""Cutting a long text costs what the kept tokens do, and gives the ids that tokenising all of it would."""

import random

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models, normalizers, pre_tokenizers, processors

from truestep.text.tokenizer import Tokenizer

KEEP = 100
CHEAP = 20_000  # characters, a fraction of any text here


def mixed(*pieces, count=30_000):
    return "".join(random.Random(0).choices(pieces, k=count))


PROSE = mixed(
    "hello ", "world", ", ", "it's ", "\n\n", "  ", "12345", "é🦩", "<|im_end|>", "</s>", "...", "\x04"
)
EASY = {
    "prose": PROSE,
    "no spaces": mixed("龘", "你好", "世界", "。", "、", count=60_000),
    "base64": mixed(*"abcdehlorwABC0123+/", count=100_000),
}
# Their tokens depend on a count from far away.
AWKWARD = {
    "one letter": "hello " + "l" * 20_001,
    "one number": "1234567" * 3001 + " a",
    "spaces": "a" + " " * 20_001 + "b",
    "mixed controls": "hello" + "\x04\x06" * 5000 + "world\x04" + "\x04 " * 20 + "\x00" * 5000 + "!",
}


class Counting:
    """Stands between a tokenizer and its back end, and counts the characters that pass."""

    def __init__(self, tokenizer, monkeypatch):
        self.characters, self._backend = 0, tokenizer._backend
        monkeypatch.setattr(tokenizer, "_backend", self)

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def encode_batch_fast(self, texts, **options):
        self.characters += sum(map(len, texts))
        return self._backend.encode_batch_fast(texts, **options)


@pytest.fixture(scope="module")
def wordpiece():
    from transformers import PreTrainedTokenizerFast

    tokens = ["[UNK]", "[CLS]", "[SEP]", "hello", "world", "##world", "l", "##l", "a", "b", "##b", ",", "你"]
    backend = Backend(
        models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]")
    )
    backend.normalizer, backend.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return [
        Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend)),
        PreTrainedTokenizerFast(tokenizer_object=backend),
    ]


@pytest.fixture(params=["smollm", "legacy_llama", "wordpiece"])
def pair(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("name", [*EASY, *AWKWARD])
def test_either_end_of_a_text_has_the_tokens_of_the_whole(pair, name, monkeypatch):
    (tokenizer, reference), text = pair, (EASY | AWKWARD)[name]
    whole, counting = reference.encode(text), Counting(tokenizer, monkeypatch)
    assert tokenizer.encode(text, keep_last=KEEP)[-KEEP:] == whole[-KEEP:]
    for side in ("left", "right"):
        monkeypatch.setattr(tokenizer.transformers, "truncation_side", side)
        [ids] = tokenizer.encode_batch([text], KEEP, "input")
        if len(whole) > KEEP:
            assert tokenizer.truncate(ids, KEEP) == tokenizer.truncate(whole, KEEP)
        else:
            assert ids == whole
    if name in EASY:
        assert counting.characters < 4 * CHEAP


def test_the_end_of_a_chat_has_the_tokens_of_the_whole(both, monkeypatch):
    tokenizer, _ = both
    messages = [{"role": "user", "content": PROSE}]
    whole, counting = tokenizer.encode_chat(messages), Counting(tokenizer, monkeypatch)
    assert tokenizer.encode_chat(messages, keep_last=KEEP)[-KEEP:] == whole[-KEEP:]
    assert counting.characters < CHEAP


@pytest.mark.parametrize(
    ("kind", "dropped"), [("smollm", "\x04"), ("wordpiece", "\x04"), ("wordpiece", " \n")]
)
def test_characters_that_give_no_tokens_cost_nothing(request, kind, dropped, monkeypatch):
    tokenizer, reference = request.getfixturevalue(kind)
    expected, counting = reference.encode(f"hello{dropped * 5000}world"), Counting(tokenizer, monkeypatch)
    text = f"hello{dropped * 1_000_000}world"
    assert tokenizer.encode(text, max_tokens=KEEP) == tokenizer.encode(text, keep_last=KEEP) == expected
    assert tokenizer.encode_batch([text], KEEP, "input") == [expected]
    assert counting.characters < CHEAP
