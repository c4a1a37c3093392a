"""Speculation saves steps, and changes nothing else."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file

from tests.core.simulation import check_integrity
from tests.engine.helpers import VOCAB, assert_idle, edited_copy, ids, metric, request, submit
from tests.models.harness import Chunk, make_batch
from tests.support.families import save_family
from tests.support.models import save_lora, save_tiny_llama
from tests.support.vision import random_image, save_tiny_vlm
from truestep import CheckpointError, ConfigError, hardware
from truestep.config import EngineConfig
from truestep.engine.speculation.draft_model import SelfDrafter
from truestep.engine.speculation.policy import DraftPlan, StepCosts
from truestep.hardware import room_after_weights

FEW = dict.fromkeys(range(500, 504), 9.0)  # a bias under which replies repeat, and any two models often agree


@pytest.fixture(autouse=True)
def always_worth_it(monkeypatch):
    """Every guess is made and checked, whatever the clock says."""

    def plan(self, chances, rows, spent=0.0):
        lengths = list(map(len, chances))
        return DraftPlan(lengths, 1e3 * (1 + sum(lengths)))

    monkeypatch.setattr(StepCosts, "plan", plan)
    monkeypatch.setattr(StepCosts, "observe", lambda *_: None)
    monkeypatch.setattr("truestep.engine.speculation.draft_model.PAYBACK", 0)
    monkeypatch.setattr(SelfDrafter, "_pays", lambda *_: True)
    monkeypatch.setattr(SelfDrafter, "_worth_another", lambda self, states, *_: states)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Another shape, with a padded vocabulary and a short context."""
    shape = {"num_hidden_layers": 1, "hidden_size": 24, "max_position_embeddings": 48}
    return str(save_tiny_llama(tmp_path_factory.mktemp("draft"), 1, vocab_size=VOCAB + 64, **shape))


def counts(engine):
    return [metric(engine, f"spec_decode_num_{name}_total") for name in ("draft_tokens", "accepted_tokens")]


def steps(engine):
    return metric(engine, "stage_seconds_count", stage="forward")


def answers(engine, requests):
    return [(done.choices, done.prompt_scores) for done in engine._served.submit(requests).result()]


def assert_all_returned(engine):
    assert_idle(engine)
    if cache := getattr(engine._served.core.speculation.drafter, "cache", None):
        assert cache.pool.used == 0
        check_integrity(cache)


def random_requests(seed, adapter):
    rng = random.Random(seed)
    options = [
        {"temperature": 0},
        {"temperature": 0.7, "top_p": 0.9},
        {"top_k": 3, "n": 2},
        {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.1},
        {"stop_token_ids": [501], "min_tokens": 7},
        {"stop": ["ore", "ge"], "min_tokens": 3},
        {"prompt_logprobs": 1},
    ]
    return [
        request(
            ids(rng.choice([0, 16, 21])) + rng.choices(list(FEW), k=rng.randint(1, 20)),
            adapter,
            **{"seed": rng.randrange(99), "max_tokens": rng.randint(7, 24), "logit_bias": FEW}
            | one
            | rng.choice(options),
        )
        for one in options
    ]


@pytest.mark.parametrize("method", ["ngram", "self", "itself", "other"])
@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, {"num_speculative_tokens": 5}),
        (1, {"num_speculative_tokens": 3, "kv_cache_tokens": 96}),
        (2, {"max_num_batched_tokens": 15, "max_num_seqs": 3, "enable_prefix_caching": False}),
    ],
)
def test_answers_keep_their_bits(start, tiny_model, other, tmp_path, method, seed, settings):
    speculate = {"itself": str(tiny_model), "other": other}.get(method, method)
    adapters = {"lora_modules": {"tuned": str(save_lora(tiny_model, tmp_path))}} if seed == 0 else {}
    plain, engine = start(speculate="off", **adapters), start(speculate=speculate, **settings | adapters)
    requests = random_requests(seed, "tuned" if adapters else None)
    if "kv_cache_tokens" in settings:  # these start together, and then outgrow the cache
        requests.insert(0, request(ids(3), n=3, max_tokens=60, logit_bias=FEW))
    expected = answers(plain, requests)
    for _ in ("cold", "cached"):
        assert answers(engine, requests) == expected
    assert counts(engine)[1] > 0
    assert (metric(engine, "num_preemptions_total") > 0) == ("kv_cache_tokens" in settings)
    assert_all_returned(engine)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_always_agrees_with_itself_up_to_the_end_of_the_context(start, tiny_model, temperature):
    engine = start(speculate=str(tiny_model), num_speculative_tokens=4, max_model_len=33)
    (done,) = submit(engine, ids(9), temperature=temperature, repetition_penalty=1.2).result()
    assert len(done.token_ids) == 24
    assert counts(engine) == [18, 18]
    assert (steps(engine), metric(engine, "spec_decode_num_drafts_total")) == (6, 5)
    assert metric(engine, "computed_tokens_total") == 32


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, range(20)),
        ({"speculate": "ngram"}, range(20)),
        ({"num_speculative_tokens": 1}, range(30, 35)),
        ({"speculate": "off"}, [60]),
        ({"backend": "eager"}, [60]),  # where guesses could change the bits
        ({"backend": "eager", "speculate": "ngram"}, range(20)),
    ],
)
def test_ngrams_save_steps_by_default_and_a_stream_does_not_show_it(start, settings, expected):
    engine = start(**settings)
    deltas = engine.stream(ids(5), max_tokens=60, logit_bias={500: 100})
    assert [delta.token_ids for delta in deltas] == [[500]] * 60
    assert steps(engine) in expected


def test_the_default_is_on_for_a_hybrid_and_off_where_steps_overlap(start, tmp_path, monkeypatch):
    hybrid = start(save_family(tmp_path, "qwen3_5_text"))
    hybrid.generate([5, 6], max_tokens=20, logit_bias={7: 100})
    assert steps(hybrid) < 10
    monkeypatch.setattr("truestep.backends.native.backend.NativeBackend.overlaps", True)
    assert start()._served.core.speculation is None


def test_scoring_pays_nothing_for_drafts(engine):
    engine.score(ids(40), [ids(9, 1), ids(9, 2)])
    engine.generate(ids(40), max_tokens=1)
    assert metric(engine, "stage_seconds_count", stage="draft") == 0
    assert engine._served.core.speculation.drafter.replies.nbytes == 0


@pytest.mark.parametrize("caching", [True, False])
def test_replies_are_shared_as_cached_prompts_are(start, caching):
    engine = start(enable_prefix_caching=caching)

    def steps_for(salt):
        before = steps(engine)
        answers(engine, [replace(request(ids(9), max_tokens=40), cache_salt=salt)])
        return steps(engine) - before

    assert [steps_for(salt) for salt in ("a", "b", None)] == [40] * 3
    assert steps_for("a") < 10 if caching else steps_for("a") == 40
    engine._served.reset_prefix_cache()
    assert steps_for("a") == 40


def agreement(engine, adapter=None):
    """The share of first guesses that are right, of a random model. Unrelated weights get none."""
    before = counts(engine)
    answers(engine, [request(ids(30, seed), adapter, max_tokens=30, temperature=0.02) for seed in range(3)])
    drafted, accepted = (now - then for now, then in zip(counts(engine), before, strict=True))
    return accepted / drafted


def test_the_copy_follows_adapters_and_updates(start, tiny_model, tmp_path):
    adapters = {"tuned": str(save_lora(tiny_model, tmp_path / "lora"))}
    engine = start(speculate="self", num_speculative_tokens=1, enable_updates=True, lora_modules=adapters)
    assert agreement(engine) > 0.25 and agreement(engine, "tuned") > 0.25
    newer = save_tiny_llama(tmp_path / "newer", 1)
    engine.update_weights(newer)
    assert agreement(engine) > 0.25
    requests = [request(ids(20), max_tokens=20)]
    assert answers(engine, requests) == answers(start(newer, speculate="off"), requests)


def test_the_copy_is_closer_to_the_model_for_reading_its_cache(start, tiny_model, tmp_path):
    """It would not be, if the quantiser evened out these columns by rescaling the values."""
    name = "model.layers.0.self_attn.o_proj.weight"
    columns = load_file(tiny_model / "model.safetensors")[name][:, ::2]
    uneven = edited_copy(tiny_model, tmp_path / "uneven", name, np.s_[:, ::2], 4 * columns)
    model, tokens = start(uneven, speculate="self")._served.loader.model, ids(64)

    def logprobs(program, position, rows):
        batch = make_batch(Chunk(tokens[position : position + rows], position))
        return program.run(batch).scores.candidate_logprobs

    exact, alone = (logprobs(own.runner.program, 0, 64) for own in (model, model.draft))
    logprobs(model.runner.program, 0, 64)
    # From the end, since each row writes over what the served model left at its position.
    reading = np.vstack([logprobs(model.draft.runner.program, row, 1) for row in reversed(range(64))][::-1])
    assert 0 < abs(reading - exact).mean() < abs(alone - exact).mean()


def test_the_copy_needs_no_cache_but_room_for_updates(start, tiny_model):
    sized = {"kv_cache_tokens": None, "max_cache_size": "1MiB"}
    assert (
        start(speculate="self", **sized)._served.loader.capacities[0]
        == start(**sized)._served.loader.capacities[0]
    )
    updated = {"model": str(tiny_model), "enable_updates": True, "max_memory_utilization": 1}
    assert room_after_weights(EngineConfig(speculate="self", **updated), 1000, 100, 30) == 740
    assert room_after_weights(EngineConfig(speculate="small", **updated), 1000, 100, 30) == 770


def test_images_and_a_larger_vocabulary_than_the_drafts(start, tiny_model, other, tmp_path):
    options = {"max_tokens": 12, "seed": 0, "logprobs": 1, "ignore_eos": True}
    padded = {"logit_bias": FEW | {VOCAB + 9: 9.0}, **options}
    plain, engine = start(other, speculate="off"), start(other, speculate=str(tiny_model))
    assert engine.generate([VOCAB + 9, 7], **padded) == plain.generate([VOCAB + 9, 7], **padded)

    folder = save_tiny_vlm(tmp_path, "qwen3_vl")
    chat = [{"role": "user", "content": [{"type": "image", "image": random_image(40, 70, 2)}]}]
    plain, engine = start(folder, speculate="off"), start(folder, speculate=str(folder))
    assert engine.chat(chat, **options) == plain.chat(chat, **options)
    assert counts(engine)[0] > 0


def test_a_draft_that_gives_nan_only_stops_drafting(start, tiny_model, tmp_path):
    broken = edited_copy(tiny_model, tmp_path / "nan", "model.norm.weight", 0, float("nan"))
    engine, requests = start(speculate=str(broken)), [request(ids(20), max_tokens=8)]
    assert answers(engine, requests) == answers(start(speculate="off"), requests)
    assert counts(engine) == [0, 0]
    assert_all_returned(engine)


def test_nan_from_a_wrong_guess_does_not_fail_the_request(start, tiny_model, tmp_path, monkeypatch):
    broken = edited_copy(tiny_model, tmp_path / "nan", "model.embed_tokens.weight", 77, float("nan"))
    engine, requests = start(broken, speculate="ngram"), [request(ids(20), max_tokens=8)]
    drafter = engine._served.core.speculation.drafter
    monkeypatch.setattr(drafter, "propose", lambda budgets, _: [[77] * budget for budget in budgets.values()])
    assert answers(engine, requests) == answers(start(broken, speculate="off"), requests)
    assert steps(engine) == 9


def test_an_abort_returns_the_drafts_blocks(start, tiny_model):
    engine = start(speculate=str(tiny_model))
    for count, _ in enumerate(engine.stream(ids(20), max_tokens=400, ignore_eos=True)):
        if count == 2:
            break
    assert_all_returned(engine)


def test_the_draft_is_counted_in_memory(start, tiny_model, monkeypatch):
    sized = {"kv_cache_tokens": None, "max_cache_size": "1MiB", "enable_prefix_caching": False}
    plain, engine = start(**sized), start(speculate=str(tiny_model), **sized)
    assert engine._served.loader.capacities[0] == plain._served.loader.capacities[0] // 2
    monkeypatch.setattr(hardware, "available_memory", lambda: 30 << 20)
    with pytest.raises(ConfigError, match="and the draft model"):
        start(speculate=str(tiny_model))


def test_refusals(start, other, tmp_path):
    with pytest.raises(ConfigError, match="--num-speculative-tokens has no use with --speculate off"):
        start(speculate="off", num_speculative_tokens=3)
    with pytest.raises(ConfigError, match=r"--speculate self drafts for 16- .* not --quantization int8"):
        start(speculate="self", quantization="int8")
    with pytest.raises(ConfigError, match="at least 1"):
        start(speculate="ngram", num_speculative_tokens=0)
    with pytest.raises(ConfigError, match="--speculate takes"):
        start(speculate="")
    with pytest.raises(CheckpointError, match="--speculate takes ngram, self, mtp, off or a draft model"):
        start(speculate=str(tmp_path))

    file = shutil.copytree(other, tmp_path / "draft") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(CheckpointError, match="another tokenizer"):
        start(speculate=str(file.parent))


def test_ignore_patterns_need_not_match_the_draft(start, other):
    engine = start(speculate=other, quantization="int8", quantization_ignore=["model.layers.2.*"])
    assert len(engine.generate(ids(5), max_tokens=4, ignore_eos=True).token_ids) == 4
