import shutil
import weakref

import pytest

from tests.support.families import save_family
from tests.support.models import save_lora
from tests.support.training import IDS, slow, trained
from truestep import CheckpointError, EngineStoppedError, InvalidRequestError
from truestep.hardware import resident_memory


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("small"), "llama")


def reply(engine, **options):
    completion = engine.generate(IDS, seed=1, max_tokens=12, ignore_eos=True, logprobs=0, **options)
    return completion.weights_version, completion.choices[0].scores.token_logprobs.tolist()


@pytest.mark.parametrize("speculate", ["ngram", *slow("self", "model")])
def test_the_bits_and_the_adapters_outlast_sleep(start, small, tmp_path, speculate):
    engine = start(small, speculate=str(small) if speculate == "model" else speculate)
    engine.load_adapter("a", save_lora(small, tmp_path))
    before = reply(engine), reply(engine, adapter="a")
    for level in (1, 2):
        cache, decoder = map(
            weakref.ref, (engine._served.core.runner.cache, engine._served.loader.model.decoder)
        )
        engine.sleep(level)
        assert cache() is None and (decoder() is None) == (level == 2)
        engine.wake_up(["weights"])
        with pytest.raises(EngineStoppedError, match="asleep"):
            reply(engine)
        engine.wake_up(["kv_cache"])
        assert (reply(engine), reply(engine, adapter="a")) == before


def test_weights_from_memory_are_kept_or_asked_for(start, small):
    engine, weights = start(small, enable_updates=True), trained(small).state_dict()
    engine.update_weights(weights, "step 1")
    before = reply(engine)
    engine.sleep(1)
    engine.wake_up()
    assert reply(engine) == before
    engine.sleep(2)
    with pytest.raises(InvalidRequestError, match="came from memory"):
        engine.wake_up()
    engine.update_weights(weights, "step 1")
    with pytest.raises(EngineStoppedError, match="asleep"):
        reply(engine)
    engine.wake_up()
    assert reply(engine) == before


def test_where_weights_are_on_a_device_level_1_brings_them_back_from_the_host(start, small):
    engine = start(small, enable_updates=True)
    engine._served.updates._on_device = True
    engine.update_weights(trained(small).state_dict())
    before = reply(engine)
    for _ in range(2):
        engine.sleep(1)
        assert not engine._served.loader.has_weights
        engine.wake_up()
        assert reply(engine) == before


def test_it_never_wakes_with_files_that_have_changed(start, small, tmp_path):
    engine = start(shutil.copytree(small, tmp_path / "model"), enable_updates=True)
    before = reply(engine)
    engine.sleep(2)
    trained(small).save_pretrained(tmp_path / "model")
    with pytest.raises(CheckpointError, match=r"sleeps on.*has changed"):
        engine.wake_up()
    engine.update_weights(small)
    engine.wake_up()
    assert reply(engine) == before


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "eager"])
def test_resident_memory_falls(start, tmp_path, backend):
    """The weights take 190 MB, and the prompts' keys and values 124 MB."""
    sizes = {"vocab_size": 650_000, "num_attention_heads": 72, "num_key_value_heads": 72, "head_dim": 80}
    engine = start(save_family(tmp_path, "llama", **sizes), backend=backend)
    engine.generate([[token] * 450 for token in range(4)], max_tokens=1)
    awake = resident_memory()
    engine.sleep(1)
    without_cache = resident_memory()
    engine.sleep(2)
    assert awake - without_cache > 100e6 and without_cache - resident_memory() > 120e6
