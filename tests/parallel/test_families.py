"""Every family is cut without knowing of it."""

from contextlib import closing

import numpy as np
import pytest

from tests.models.harness import Chunk, LoadedModel
from tests.parallel.comparing import IDS, assert_matches_one_rank
from tests.parallel.threads import as_threads, threaded_backend
from tests.support.embedders import TEXTS, save_tiny_model
from tests.support.families import TEXT_CONFIGS, marked, save_family
from truestep import Engine
from truestep.backends.protocol import LowRank
from truestep.checkpoints.quantization import OnlineQuantization

# A shared expert takes one, and so does an E size's embedding for a layer. A convolution alone is not cut.
FURTHER_SUMS = {"qwen3_5_moe_text": 4, "qwen3_next": 3, "glm4_moe": 2, "glm4_moe_lite": 2, "deepseek_v3": 2}
FURTHER_SUMS |= {"gemma4_text": 5, "gemma4": 4, "nemotron_h": 2, "lfm2": -2}
FURTHER_SUMS["granitemoehybrid"] = 5  # two are to normalise all of a Mamba layer's heads together


def adapted_scores(backend, folder, quantization=None):
    """With a change to every matrix, experts included. The second step reads the cache and the states."""
    model = LoadedModel(backend, folder, quantization=quantization)
    generator = np.random.default_rng(0)

    def random(*shape):
        return generator.normal(0, 0.08, shape).astype(np.float32)

    sites = [site for site in model.sites.values() if not site.is_embedding]
    backend.set_adapter(
        0, {x.matrix: LowRank(random(2, x.inputs), random(x.matrix_outputs, 2)) for x in sites}
    )
    prompts = model.logprobs(Chunk(IDS[:16], adapter=0), Chunk(IDS[:16], sequence=1))
    model.cache.copy(len(model.decoder.cache_groups) - 1, 1, 2)
    steps = (Chunk(IDS[16:], 16, adapter=0), Chunk(IDS[16:], 16, sequence=1))
    return np.vstack([prompts, model.logprobs(*steps, state_slots=np.array([0, 2], np.int32))])


@pytest.mark.parametrize("family", marked(TEXT_CONFIGS))
def test_three_ranks_match_one_and_need_no_gather_between_layers(tmp_path, family):
    folder = save_family(tmp_path, family)
    with closing(threaded_backend(3)) as backend:
        assert_matches_one_rank(backend, adapted_scores, folder)
        model, table = LoadedModel(backend, folder), backend._workers.table
        table.gathers = 0
        model.logprobs(Chunk(IDS))
        # Two sums in each layer, and the table, and the head.
        assert table.gathers == 2 * len(model.decoder.layers) + 2 + FURTHER_SUMS.get(family, 0)


@pytest.mark.parametrize(
    "family",
    [
        "bert",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("mpnet", "modernbert", "nomic_bert", "gemma3_text")
        ),
    ],
)
def test_an_embedding_model(tmp_path, family):
    folder = save_tiny_model(tmp_path, family)
    with Engine(folder, task="embed", backend="eager", threads=1) as engine:
        expected = engine.embed(TEXTS[:3])
    with as_threads(), Engine(folder, task="embed", backend="eager", tensor_parallel_size=2) as engine:
        np.testing.assert_allclose(engine.embed(TEXTS[:3]), expected, atol=1e-3)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe_text"])
def test_rounded_experts_and_delta_nets(tmp_path, family):
    with closing(threaded_backend(2)) as backend:
        assert_matches_one_rank(backend, adapted_scores, save_family(tmp_path, family), OnlineQuantization(8))
