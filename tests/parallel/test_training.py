import pytest

from tests.engine.test_routed_experts import assert_routes
from tests.support.families import load_reference, save_family
from tests.support.training import IDS, trainer_scores
from truestep import Engine


@pytest.mark.slow
def test_ranks_take_weights_from_memory_sleep_and_record_routes(tmp_path):
    model = load_reference(save_family(tmp_path, "qwen3_moe"))
    settings = {"enable_updates": True, "enable_return_routed_experts": True, "kv_cache_dtype": "float32"}
    with Engine(tmp_path, tensor_parallel_size=2, backend="eager", kv_cache_tokens=256, **settings) as engine:
        for level in (1, 2):
            engine.sleep(level)
            for parameter in model.parameters():
                parameter.data *= 1.1
            engine.update_weights(model.state_dict())
            engine.wake_up()
            [scores] = engine.score(IDS[:1], [IDS[1:]])
            assert scores.token_logprobs == pytest.approx(trainer_scores(model), abs=0.001)
            assert_routes(model, engine.generate(IDS, max_tokens=3, return_routed_experts=True))
