"""Features hold together: any mix of them gives the bits of a plain run of that request alone."""

from dataclasses import replace
from itertools import combinations, cycle

import pytest

from tests.engine.helpers import assert_idle, metric, paused
from tests.engine.test_speculation import always_worth_it  # noqa: F401
from tests.support.families import save_family
from tests.support.vision import random_image, save_vlm_lora
from truestep import SamplingParams
from truestep.request import Request

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

FEATURES = ("adapter", "image", "scoring", "grammar")
MIXES = [mix for count in range(len(FEATURES) + 1) for mix in combinations(FEATURES, count)]
ATTENTION, HYBRID = "qwen3_vl", "qwen3_5_moe"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: save_family(tmp_path_factory.mktemp(name), name) for name in (ATTENTION, HYBRID)}
    return {name: (folder, save_vlm_lora(folder, folder / "lora")) for name, folder in folders.items()}


def make_request(engine, mix):
    content = [{"type": "text", "text": "The same words to begin with."}]
    content += [{"type": "image", "image": random_image(30, 20)}] * ("image" in mix)
    sampling = SamplingParams(
        max_tokens=40,
        seed=len(mix),
        logprobs=2,
        frequency_penalty=0.05,
        logit_bias=dict.fromkeys((67, 68, 69), 12.0),  # a, b and c: replies repeat, so guesses come true
        prompt_logprobs=1 if "scoring" in mix else None,
        structured_outputs={"regex": "(a[bc]){17}[0-9]"} if "grammar" in mix else None,
        ignore_eos="grammar" not in mix,
    )
    prompt = engine._served.prompter.chat([{"role": "user", "content": content}])
    return Request.from_prompt(prompt, sampling=sampling, adapter="lora" if "adapter" in mix else None)


def preempt_now_and_then(engine):
    """Whether the small cache runs out depends on when each image is ready."""
    scheduler, turns = engine._served.core.scheduler, cycle(range(11))
    schedule = scheduler.schedule

    def preempt_and_schedule():
        if not next(turns) and scheduler.running:
            scheduler.preempt()
        return schedule()

    scheduler.schedule = preempt_and_schedule


def together(engine, requests):
    with paused(engine):
        calls = [engine._served.submit([request]) for request in requests]
    return [call.result()[0] for call in calls]


@pytest.mark.parametrize(
    ("family", "quantization", "speculate"),
    [
        (ATTENTION, "none", "self"),
        (ATTENTION, "int8", "model"),
        (ATTENTION, "int4", "ngram"),
        (HYBRID, "none", "self"),
        (HYBRID, "int4", "model"),
    ],
)
def test_every_mix_survives_preemption_and_failover(start, models, family, quantization, speculate):
    folder, adapter = models[family]
    same = {"quantization": quantization, "lora_modules": {"lora": str(adapter)}}
    solo = start(folder, **same, speculate="off", enable_prefix_caching=False)
    requests = [make_request(solo, mix) for mix in MIXES]
    alone = [together(solo, [request])[0] for request in requests]

    speculate = str(folder) if speculate == "model" else speculate
    busy = start(folder, **same, speculate=speculate, kv_cache_tokens=256, max_num_batched_tokens=29)
    preempt_now_and_then(busy)
    for cut in (0, 13):  # from the start, and as the replica that takes over a broken stream
        resumed = [replace(r, resumed={0: a.token_ids[:cut]}) for r, a in zip(requests, alone, strict=True)]
        for mix, got, whole in zip(MIXES, together(busy, resumed if cut else requests), alone, strict=True):
            (choice,) = whole.choices
            rest = replace(choice, token_ids=choice.token_ids[cut:], scores=choice.scores[cut:])
            assert (got.choices, got.prompt_scores) == ([rest], whole.prompt_scores), mix

    assert metric(busy, "num_preemptions_total") and metric(busy, "prefix_cache_hits_total")
    assert metric(busy, "spec_decode_num_accepted_tokens_total")
    assert_idle(busy)
