"""The n-gram index against searching the text, and the bounds on shared replies."""

import random

import pytest

from truestep.engine.speculation import ngram
from truestep.engine.speculation.ngram import NO_MATCH, NgramIndex, SharedReplies


def guess(tokens, count):
    index = NgramIndex()
    index.extend(tokens)
    return index.continuation(index.find(tokens), count)


def test_the_longest_match_wins_over_the_latest():
    assert guess([1, 2, 3, 4, 5, 9, 3, 7, 1, 2, 3], 2) == [4, 5]
    assert guess([1, 2, 3], 4) == []
    assert guess([9, 1, 2, 1, 2], 5) == [1, 2, 1, 2, 1]


@pytest.mark.parametrize("pieces", [(1,), (1, 3, 40), (500,)])
def test_a_match_is_real_and_short_ones_are_the_longest(pieces, monkeypatch):
    monkeypatch.setattr(ngram, "LEAST_SLOTS", 1 << 18)  # so that nothing collides
    rng, index = random.Random(0), NgramIndex()
    for _ in range(60):
        index.extend(rng.choices(range(5), k=rng.choice(pieces)))
        text = bytes(index.tokens.tolist())
        end, length, token = index.find(list(text[-12:]))
        assert text[:end].endswith(text[len(text) - length :]) and (not length or text[end] == token)
        assert length >= max((n for n in (1, 2, 3, 6) if text[-n:] in text[:-1]), default=0)


def test_the_start_of_a_long_text_is_found_after_the_table_has_grown():
    text, index = random.Random(0).choices(range(50_000), k=100_000), NgramIndex()
    for start, stop in ((0, 100), (100, 5000), (5000, 100_000)):
        index.extend(text[start:stop])
    assert sum(index.find(text[end - 12 : end]).end == end for end in range(12, 1012)) > 500
    assert index.nbytes < 2 << 20


def test_a_guess_ends_with_its_reply():
    replies = SharedReplies()
    for reply in ([1, 2, 3, 4], [5, 6]):
        replies.add(b"a", reply)
    index = replies.get(b"a")
    assert index.continuation(index.find([1, 2]), 8) == [3, 4]
    assert index.find([3, 4]) == NO_MATCH


def test_one_salt_keeps_its_newest_replies():
    replies, rng = SharedReplies(), random.Random(0)
    texts = [rng.choices(range(50_000), k=5000) for _ in range(40)]
    for text in texts:
        replies.add(b"a", text)
    index = replies.get(b"a")
    assert len(index.tokens) <= ngram.REPLY_TOKENS and replies.nbytes == index.nbytes
    assert [index.find(text[100:112]).length == 12 for text in (texts[0], texts[-1])] == [False, True]


def test_any_number_of_salts_fit_one_budget():
    replies = SharedReplies()
    for salt in range(10_000):
        replies.add(b"%d" % salt, [1, 2])
    kept = [index for salt in range(10_000) if (index := replies.get(b"%d" % salt))]
    assert sum(index.nbytes for index in kept) == replies.nbytes <= ngram.REPLY_BYTES
    assert replies.get(b"9999") and not replies.get(b"0")
