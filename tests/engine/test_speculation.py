"""Speculation saves steps, and changes nothing else."""

import json
import random
import shutil

import pytest

from tests.engine.helpers import VOCAB, assert_idle, edited_copy, ids, metric, request, submit
from tests.support.models import save_lora, save_tiny_llama
from tests.support.vision import random_image, save_tiny_vlm
from truestep import CheckpointError, ConfigError
from truestep.execution import host
from truestep.scheduling.speculation.costs import Plan, StepCosts

FEW = dict.fromkeys(range(500, 504), 9.0)  # a bias under which replies repeat, and any two models often agree


@pytest.fixture(autouse=True)
def always_worth_it(monkeypatch):
    """Every guess is made and checked, whatever the clock says."""

    def plan(self, chances, rows, spent=0.0):
        lengths = list(map(len, chances))
        return Plan(lengths, 1e3 * (1 + sum(lengths)))

    monkeypatch.setattr(StepCosts, "plan", plan)
    monkeypatch.setattr(StepCosts, "observe", lambda *_: None)
    monkeypatch.setattr("truestep.scheduling.speculation.model.PAYBACK", 0)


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
    return [(done.choices, done.prompt_scores) for done in engine._core.submit(requests).result()]


def assert_all_returned(engine):
    assert_idle(engine)
    if pool := getattr(engine._core._loop.stepper.speculator.drafter, "pool", None):
        pool.check_integrity([])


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


@pytest.mark.parametrize("method", ["ngram", "itself", "other"])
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
    plain, engine = start(**adapters), start(speculate=speculate, **settings | adapters)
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


def test_ngram_saves_steps_on_a_reply_that_repeats(start):
    engine = start(speculate="ngram")
    assert submit(engine, ids(5), max_tokens=60, logit_bias={500: 100}).result()[0].token_ids == [500] * 60
    assert steps(engine) < 20


def test_images_and_a_larger_vocabulary_than_the_drafts(start, tiny_model, other, tmp_path):
    options = {"max_tokens": 12, "seed": 0, "logprobs": 1, "ignore_eos": True}
    padded = {"logit_bias": FEW | {VOCAB + 9: 9.0}, **options}
    plain, engine = start(other), start(other, speculate=str(tiny_model))
    assert engine.generate([VOCAB + 9, 7], **padded) == plain.generate([VOCAB + 9, 7], **padded)

    folder = save_tiny_vlm(tmp_path, "qwen3_vl")
    chat = [{"role": "user", "content": [{"type": "image", "image": random_image(40, 70, 2)}]}]
    plain, engine = start(folder), start(folder, speculate=str(folder))
    assert engine.chat(chat, **options) == plain.chat(chat, **options)
    assert counts(engine)[0] > 0


def test_a_draft_that_gives_nan_only_stops_drafting(start, tiny_model, tmp_path):
    broken = edited_copy(tiny_model, tmp_path / "nan", "model.norm.weight", 0, float("nan"))
    engine, requests = start(speculate=str(broken)), [request(ids(20), max_tokens=8)]
    assert answers(engine, requests) == answers(start(), requests)
    assert counts(engine) == [0, 0]
    assert_all_returned(engine)


def test_nan_from_a_wrong_guess_does_not_fail_the_request(start, tiny_model, tmp_path, monkeypatch):
    broken = edited_copy(tiny_model, tmp_path / "nan", "model.embed_tokens.weight", 77, float("nan"))
    engine, requests = start(broken, speculate="ngram"), [request(ids(20), max_tokens=8)]
    drafter = engine._core._loop.stepper.speculator.drafter
    monkeypatch.setattr(drafter, "propose", lambda rooms, _: [[77] * room for room in rooms.values()])
    assert answers(engine, requests) == answers(start(broken), requests)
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
    assert engine._core._runner.blocks == plain._core._runner.blocks // 2
    monkeypatch.setattr(host, "available_memory", lambda: 30 << 20)
    with pytest.raises(ConfigError, match="and the draft model"):
        start(speculate=str(tiny_model))


def test_refusals(start, other, tmp_path):
    with pytest.raises(ConfigError, match="--num-speculative-tokens needs --speculate"):
        start(num_speculative_tokens=3)
    with pytest.raises(ConfigError, match="at least 1"):
        start(speculate="ngram", num_speculative_tokens=0)
    with pytest.raises(ConfigError, match="--speculate takes"):
        start(speculate="")
    with pytest.raises(CheckpointError, match="--speculate takes ngram or a draft model"):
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
