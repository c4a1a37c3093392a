import random

import pytest

from truestep.text.detokenizer import StopMatcher


def test_a_stop_across_three_pieces_is_held_back():
    matcher = StopMatcher(["STOP"])
    assert [matcher.push(piece) for piece in ("one S", "TO", "P two", "three")] == ["one ", "", "", ""]
    assert (matcher.matched, matcher.flush()) == ("STOP", "")


def test_a_near_miss_is_released():
    matcher = StopMatcher(["STOP"])
    assert [matcher.push(piece) for piece in ("S", "TO", "RM ST")] == ["", "", "STORM "]
    assert (matcher.matched, matcher.flush(), matcher.flush()) == (None, "ST", "")


@pytest.mark.parametrize("stops", [[], [""]])
def test_without_stops_text_passes(stops):
    matcher = StopMatcher(stops)
    assert (matcher.push("abc"), matcher.flush(), matcher.matched) == ("abc", "", None)


@pytest.mark.parametrize(
    ("stops", "sent", "matched"), [(["abcd", "bc"], "xa", "bc"), (["bc", "abc"], "x", "abc")]
)
def test_the_earliest_end_wins_and_then_the_longest(stops, sent, matched):
    matcher = StopMatcher(stops)
    assert (matcher.push("xabcd"), matcher.matched) == (sent, matched)


def test_only_the_end_of_a_match_needs_to_be_armed():
    matcher = StopMatcher(["ab"])
    assert (matcher.push("ab a", armed=False), matcher.matched) == ("ab ", None)
    assert (matcher.push("b"), matcher.matched) == ("", "ab")


def test_less_than_the_longest_stop_is_held():
    matcher = StopMatcher(["a" * 255 + "b"])
    assert sum(len(matcher.push("a")) for _ in range(2000)) == 2000 - 255


def first_stop(text, stops, armed_from):
    for end in range(armed_from + 1, len(text) + 1):
        if stop := max(filter(text[:end].endswith, stops), key=len, default=None):
            return text[: end - len(stop)], stop
    return text, None


def test_any_chunking_gives_the_same_result():
    rng = random.Random(0)

    def word(shortest, longest):
        return "".join(rng.choices("ab🦩", k=rng.randint(shortest, longest)))

    for _ in range(3000):
        stops = [word(1, 5) for _ in range(rng.randint(1, 3))]
        pieces = [word(0, 4) for _ in range(8)]
        unarmed = rng.randint(0, 4)
        matcher = StopMatcher(stops)
        sent = "".join(matcher.push(piece, armed=i >= unarmed) for i, piece in enumerate(pieces))
        expected = first_stop("".join(pieces), stops, len("".join(pieces[:unarmed])))
        assert (sent + matcher.flush(), matcher.matched) == expected
