"""What trainers ask of a GPU's engine. Without a GPU, kernels are interpreted, and memory is modelled."""

import numpy as np
import pytest

from tests.cuda.support import SLOW_ON_CPU
from tests.engine.test_routed_experts import assert_routes
from tests.null_gpu import LLAMA_3_8B, null_gpu, save_hollow
from tests.support.families import load_reference, save_family
from tests.support.training import IDS, trainer_scores
from truestep import Engine

pytestmark = SLOW_ON_CPU

SMALL = {"device": "cuda", "max_num_batched_tokens": 16, "max_num_seqs": 2, "cudagraph_capture_sizes": [1]}


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_gives_the_driver_the_weights_and_the_cache(tmp_path, level):
    folder = save_hollow(tmp_path, LLAMA_3_8B, num_hidden_layers=2)
    with null_gpu() as gpu, Engine(folder, **SMALL) as engine:
        awake = gpu.memory_reserved(0)
        engine.sleep(level)
        assert gpu.memory_reserved(0) < 0.01 * awake
        engine.wake_up()
        assert gpu.memory_reserved(0) == pytest.approx(awake, rel=0.02)
        engine.generate([5, 6], max_tokens=2)


def test_weights_from_memory_outlast_sleep_and_routes_are_those_of_transformers(tmp_path):
    model = load_reference(save_family(tmp_path, "qwen3_moe"))
    settings = {"enable_updates": True, "enable_return_routed_experts": True, "kv_cache_tokens": 128}
    with Engine(tmp_path, dtype="float32", **SMALL, **settings) as engine:
        for parameter in model.parameters():
            parameter.data *= 1.1
        engine.update_weights(model.state_dict())
        engine.sleep(1)
        engine.wake_up()
        [scores] = engine.score(IDS[:1], [IDS[1:6]])
        np.testing.assert_allclose(scores.token_logprobs, trainer_scores(model)[:5], atol=0.001)
        completion = engine.generate(IDS[:7], max_tokens=3, ignore_eos=True, return_routed_experts=True)
        assert completion.cached_tokens == 5
        assert_routes(model, completion)
