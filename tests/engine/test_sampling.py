"""Every sampling field, and how choices end."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.engine.helpers import VOCAB, ids
from tests.support.models import reference_logprobs

PROMPT = ids(6)
WORDS = dict.fromkeys(range(1000, 1003), 100)  # so few tokens that they repeat


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.15},
        {"temperature": 2.0, "top_k": 6},
        {"temperature": 0.2, "top_p": 0.7},
        {"temperature": 0.5, "min_p": 0.3},
        {"temperature": 0.4, "top_k": 20, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
def test_samples_follow_the_distribution_of_transformers(start, tiny_model, options):
    logits = torch.tensor(reference_logprobs(tiny_model, PROMPT)[-1:])
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    for name, value in options.items():
        logits = getattr(transformers, f"{warpers[name]}LogitsWarper")(value)(None, logits)
    draws = 600
    expected = draws * logits.softmax(-1)[0].numpy()
    engine = start(max_n=draws, kv_cache_dtype="float32")
    choices = engine.generate(PROMPT, n=draws, max_tokens=1, seed=0, **options).choices
    counts = np.bincount([choice.token_ids[0] for choice in choices], minlength=VOCAB)
    assert not counts[expected == 0].any()
    common = expected >= 5
    assert common.sum() > 1
    observed, expected = (np.append(x[common], x[~common].sum()) for x in (counts, expected))
    chi_squared = ((observed - expected) ** 2 / np.maximum(expected, 1)).sum()
    assert chi_squared < common.sum() + 5 * (2 * common.sum()) ** 0.5


@pytest.mark.parametrize(
    "options", [{"presence_penalty": 2}, {"frequency_penalty": 0.7}, {"repetition_penalty": 5}], ids=str
)
def test_penalties_follow_their_definitions(start, tiny_model, options):
    engine, prompt = start(kv_cache_dtype="float32"), [*PROMPT, 1000]
    plain, got = (
        engine.generate(prompt, temperature=0, max_tokens=20, logit_bias=WORDS, **extra).token_ids
        for extra in ({}, options)
    )
    assert got != plain
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    rows = model(torch.tensor([prompt + got])).logits[0, len(prompt) - 1 :].detach().numpy()
    for index, token in enumerate(got):
        logits, seen = rows[index], list({*prompt, *got[:index]})
        logits[seen] *= float(options.get("repetition_penalty", 1)) ** -np.sign(logits[seen])
        counts = np.bincount(np.int64(got[:index]), minlength=VOCAB)
        logits -= options.get("frequency_penalty", 0) * counts + options.get("presence_penalty", 0) * (
            counts > 0
        )
        assert token == max(WORDS, key=logits.__getitem__)


def test_extreme_but_legal_values_give_finite_scores(engine):
    extremes = {
        "temperature": [5e-324, 1e-5, 1e308],
        "top_k": [-1, 1, 10**9, 2**63 - 1],
        "top_p": [5e-324, 1 - 1e-16],
        "min_p": [5e-324, 1],
        "repetition_penalty": [5e-324, 1e308],
        "presence_penalty": [-2, 2],
        "frequency_penalty": [-2, 2],
        "logit_bias": [{0: 100, VOCAB - 1: -100}],
        "seed": [-(2**63), 2**64 - 1],
        "priority": [-(2**62), 2**62],
    }
    for name, values in extremes.items():
        for value in values:
            options = {"seed": 0, name: value}
            (choice,) = engine.generate(PROMPT, max_tokens=3, min_tokens=3, logprobs=256, **options).choices
            assert len(choice.token_ids) == 3 and np.isfinite(choice.scores.token_logprobs).all()


def test_choices_are_distinct_and_repeatable(engine):
    def choices(**options):
        return [tuple(c.token_ids) for c in engine.generate(PROMPT, max_tokens=5, **options).choices]

    four = choices(n=4, seed=11)
    assert len(set(four)) == 4 and choices(n=4, seed=11) == four and choices(seed=11) == four[:1]
    assert not set(choices(n=4, seed=12)) & set(four)
    assert choices() != choices()


def test_a_stop_string_across_tokens_is_held_back_and_a_near_miss_is_flushed(engine):
    options = {"max_tokens": 10, "seed": 3}
    pieces = [delta.text for delta in engine.stream(PROMPT, **options)]
    stop = pieces[3][-1] + pieces[4] + pieces[5][0]
    stopped = list(engine.stream(PROMPT, stop=stop, **options))
    assert "".join(delta.text for delta in stopped) == "".join(pieces[:4])[:-1]
    assert (len(stopped), stopped[-1].finish_reason, stopped[-1].stop_reason) == (6, "stop", stop)
    missed = [delta.text for delta in engine.stream(PROMPT, stop=[stop + "\0", pieces[-1] + "\0"], **options)]
    assert missed[4] == "" and "".join(missed) == "".join(pieces)
    assert engine.generate(PROMPT, stop=stop, min_tokens=7, **options).text == "".join(pieces)


def test_stop_ids_min_tokens_and_ignore_eos(engine):
    def end(token, **options):
        (choice,) = engine.generate(PROMPT, max_tokens=6, seed=0, logit_bias={token: 100}, **options).choices
        return len(choice.token_ids), choice.finish_reason, choice.stop_reason

    assert end(2) == (1, "stop", None)
    assert end(2, min_tokens=3) == (4, "stop", None)
    assert end(2, ignore_eos=True) == (6, "length", None)
    assert end(500, stop_token_ids=[500], ignore_eos=True, min_tokens=2) == (3, "stop", 500)


def test_special_tokens_are_spelled_on_request(engine):
    options = {"max_tokens": 1, "logit_bias": {1: 100}}
    assert engine.generate(PROMPT, **options).text == ""
    assert engine.generate(PROMPT, skip_special_tokens=False, **options).text == "<|im_start|>"


def test_streamed_bytes_join_to_the_plain_reply(engine):
    tokenizer = engine._served.tokenizer
    bias = dict.fromkeys(tokenizer.encode("🦩龘"), 100)
    for seed in range(12):
        options = {"max_tokens": seed + 1, "seed": seed, "logit_bias": bias, "temperature": 3}
        reply = engine.generate("Hi", **options)
        assert "".join(d.text for d in engine.stream("Hi", **options)) == reply.text
        assert reply.text == tokenizer.decode(reply.token_ids)


def test_a_checkpoints_stop_tokens_hold_but_its_sampling_defaults_do_not(start, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    defaults = {"eos_token_id": [7, 8], "temperature": 0.1, "top_k": 1, "repetition_penalty": 2}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    engine, options = start(folder), {"max_tokens": 5, "seed": 0}
    for token in (2, 7, 8):
        assert engine.generate(PROMPT, logit_bias={token: 100}, **options).token_ids == [token]
    assert engine.generate(PROMPT, **options).choices == start().generate(PROMPT, **options).choices
