"""What every family must pass, on a tiny random checkpoint that transformers saved."""

import functools
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from peft import PeftModel

from tests.engine.helpers import assert_idle, metric, request
from tests.models.harness import Chunk, LoadedModel
from tests.support.families import FAMILIES, load_reference, logprobs, marked, save_family
from tests.support.models import save_random_lora
from tests.support.rounding import RoundedInputs, round_in_place
from truestep import Engine, models
from truestep.backends.eager.backend import EagerBackend
from truestep.checkpoints.adapters import load_adapter
from truestep.checkpoints.quantization import OnlineQuantization

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def byte_ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, 259, count).tolist()


IDS = byte_ids(270)  # beyond the window, the rope's original length, and a span of native attention
SHORT = IDS[:70]
NEVER_ROUNDED = re.compile(
    r"\.(wpe|gate|shared_expert_gate|router|router.proj|conv|conv1d|in_proj_(a|b|ba)|kv_b_proj)\.weight|_bias$"
)


class Saved:
    """A checkpoint, with transformers' scores. The rest is made when a test first asks for it."""

    def __init__(self, folder, name):
        self.folder, self.name = save_family(folder, name), name
        self.plain = logprobs(load_reference(folder), IDS)

    @functools.cached_property
    def adapter(self):
        # PEFT refuses Mamba's output matrix, and latent attention takes its own matrix apart.
        excluded = r".*(kv_b_proj|mixer\.out_proj)"
        return save_random_lora(
            load_reference(self.folder), self.folder / "lora", seed=0, exclude_modules=excluded
        )

    @functools.cached_property
    def adapted(self):
        return logprobs(PeftModel.from_pretrained(load_reference(self.folder), self.adapter), SHORT)

    @functools.cached_property
    def int8(self):
        return logprobs(round_to_int8(load_reference(self.folder)), SHORT)

    @functools.cached_property
    def int8_with_rounded_inputs(self):
        model = round_to_int8(load_reference(self.folder))
        model.set_experts_implementation("eager")  # one product for each expert
        matrices = [x for name, x in model.named_parameters() if not NEVER_ROUNDED.search(name)]
        with RoundedInputs(matrices, model.get_output_embeddings().weight):
            return logprobs(model, SHORT)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: Saved(tmp_path_factory.mktemp(name), name))


@pytest.fixture(params=marked(FAMILIES))
def family(request, saved):
    return saved(request.param)


def round_to_int8(model):
    matrices, by_inputs = {}, model.config.model_type == "gpt_oss"
    for name, parameter in model.named_parameters():
        experts = parameter.data.mT if by_inputs and parameter.ndim == 3 else parameter.data
        if name.endswith("experts.gate_up_proj"):
            for index, expert in enumerate(experts):
                gate, up = (expert[::2], expert[1::2]) if by_inputs else expert.chunk(2)
                matrices |= {f"{name}.{index}.gate_proj.": gate, f"{name}.{index}.up_proj.": up}
        elif name.endswith(("experts.down_proj", "experts.up_proj")):
            matrices |= {f"{name}.{index}": expert for index, expert in enumerate(experts)}
        elif parameter.ndim > 1 and not NEVER_ROUNDED.search(name):
            matrices[name] = parameter.data.T if ".c_" in name else parameter.data.flatten(1)
    round_in_place(matrices, lambda name: 8)
    return model


def test_every_family_that_generates_is_here():
    assert set(FAMILIES) == {name for name, family in models.FAMILIES.items() if family.generates}


@pytest.mark.parametrize("name", FAMILIES)
def test_scores_equal_transformers(backend, saved, name):
    family = saved(name)
    model = LoadedModel(backend, family.folder)
    got = [model.logprobs(Chunk(IDS[start:stop], start)) for start, stop in ((0, 50), (50, 51), (51, 270))]
    assert_allclose(np.vstack(got), family.plain, atol=2e-4, rtol=0)


def test_an_adapter_equals_peft(backend, family):
    model = LoadedModel(backend, family.folder)
    backend.set_adapter(0, load_adapter(str(family.adapter), model.sites, max_rank=8).changes)
    got = model.logprobs(Chunk(SHORT, adapter=0), Chunk(SHORT, sequence=1))
    assert_allclose(got, np.vstack([family.adapted, family.plain[: len(SHORT)]]), atol=2e-4, rtol=0)
    assert np.abs(family.adapted - family.plain[: len(SHORT)]).mean() > 0.1


def test_int8_equals_transformers_on_rounded_weights(backend, family):
    got = LoadedModel(backend, family.folder, quantization=OnlineQuantization(8)).logprobs(Chunk(SHORT))
    if isinstance(backend, EagerBackend):
        assert_allclose(got, family.int8, atol=2e-4, rtol=0)
    else:  # the integer kernels round the activations too; a tie that rounds the other way spreads
        cost = np.median(np.abs(family.int8 - family.plain[: len(SHORT)]))
        assert np.median(np.abs(got - family.int8_with_rounded_inputs)) < 2 * cost
        assert cost < 0.1 * family.plain.std()


def test_batches_chunks_hits_and_preemption_change_no_bit(family):
    requests = [
        request(IDS[:shared] + byte_ids(own, seed), seed=seed, max_tokens=40, **options)
        for seed, (shared, own, options) in enumerate(
            [(70, 0, {"prompt_logprobs": 1}), (70, 5, {"n": 2}), (40, 9, {}), (0, 1, {}), (0, 30, {})], 1
        )
    ]

    def answers(engine, requests):
        return [(done.choices, done.prompt_scores) for done in engine._served.submit(requests).result()]

    settings = {"threads": 1, "kv_cache_dtype": "float32"}
    with Engine(family.folder, **settings, kv_cache_tokens=512, enable_prefix_caching=False) as solo:
        expected = [answers(solo, [one])[0] for one in requests]
    targets = family.plain[np.arange(69), IDS[1:70]]
    assert_allclose(expected[0][1].token_logprobs[-69:], targets, atol=2e-4, rtol=0)
    with Engine(family.folder, **settings, kv_cache_tokens=192, max_num_batched_tokens=23) as busy:
        for _ in ("cold", "cached"):
            assert answers(busy, requests) == expected
        assert metric(busy, "num_preemptions_total") > 0
        assert metric(busy, "prefix_cache_hits_total") > 0
        assert_idle(busy)
