import pickle
import random

import pytest

from truestep.text.detokenizer import Detokenizer


def stream(tokenizer, prompt, reply, skip=True):
    detokenizer = Detokenizer(tokenizer.spelling, prompt, skip)
    return [*map(detokenizer.push, reply), detokenizer.flush()]


def test_byte_tokens_cut_at_every_length(both):
    tokenizer, _ = both
    ids = tokenizer.encode("🦩龘", False)
    assert len(ids) >= 6
    for length in range(len(ids) + 1):
        *pieces, last = stream(tokenizer, [], ids[:length])
        assert "🦩龘".startswith("".join(pieces))
        assert "".join(pieces) + last == tokenizer.decode(ids[:length])
    assert ("".join(pieces), last) == ("🦩龘", "")


@pytest.mark.parametrize("skip", [True, False])
def test_the_reply_continues_the_prompt_as_in_transformers(both, skip):
    tokenizer, reference = both
    ids = tokenizer.encode(f"hello  a world.{tokenizer.eos_token} hello é \n a")
    whole = reference.decode(ids, skip_special_tokens=skip)
    for cut in range(len(ids) + 1):
        prompt = reference.decode(ids[:cut], skip_special_tokens=skip)
        assert prompt + "".join(stream(tokenizer, ids[:cut], ids[cut:], skip)) == whole


def test_the_leading_space_is_dropped_only_at_the_start_of_a_text(llama):
    tokenizer, _ = llama
    bos, hello = tokenizer.encode("hello")
    assert stream(tokenizer, [], [hello, hello]) == ["hello", " hello", ""]
    assert stream(tokenizer, [bos], [hello]) == ["hello", ""]
    assert stream(tokenizer, [hello, *[bos] * 20], [hello]) == [" hello", ""]


def test_a_character_that_the_prompt_starts(both):
    tokenizer, _ = both
    *start, end = tokenizer.encode("a🦩", False)
    assert stream(tokenizer, start, [end]) == ["🦩", ""]
    assert stream(tokenizer, start, []) == [""]
    assert stream(tokenizer, start, tokenizer.encode("a.", False)[-1:]) == [".", ""]


@pytest.mark.parametrize("skip", [True, False])
def test_any_tokens_join_to_the_plain_decode(both, skip):
    tokenizer, _ = both
    rng = random.Random(0)
    # The lowest ids are special tokens and single bytes.
    choices = [*range(280), *[0, 1, 2, tokenizer.size] * 10]
    for _ in range(500):
        prompt = rng.choice([[], tokenizer.encode("hello 龘")])
        reply = rng.choices(choices, k=10)
        text = tokenizer.decode(prompt, skip) + "".join(stream(tokenizer, prompt, reply, skip))
        assert text == tokenizer.decode(prompt + reply, skip)


@pytest.mark.parametrize("token", ["<0xF0>", "<0x80>", "</s>"])
def test_a_long_run_without_text_piles_nothing_up(llama, token):
    tokenizer, reference = llama
    token_id = reference.convert_tokens_to_ids(token)
    detokenizer = Detokenizer(tokenizer.spelling, [], True)
    detokenizer.push(token_id)
    size = len(pickle.dumps(detokenizer))
    for _ in range(1000):
        detokenizer.push(token_id)
    assert len(pickle.dumps(detokenizer)) < size + 100
