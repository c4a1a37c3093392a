"""Adapters, and replacing the weights while serving."""

import errno
import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.engine.helpers import assert_idle, edited_copy, ids, metric, paused, submit
from tests.support.models import reference_logprobs, save_lora, save_tiny_llama
from tests.support.server import eventually
from truestep import CheckpointError, InvalidRequestError
from truestep.errors import EngineStoppedError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = ids(40)


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    return {
        name: str(save_lora(tiny_model, tmp_path_factory.mktemp(name), seed, use_rslora=bool(seed)))
        for seed, name in enumerate("ab")
    }


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("other"), seed=1)


def answer(engine, max_tokens=5, **options):
    return submit(engine, PROMPT, max_tokens=max_tokens, prompt_logprobs=0, **options)


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_adapters_in_one_batch_equal_peft(start, tiny_model, adapters, backend):
    engine = start(lora_modules=adapters, backend=backend, kv_cache_dtype="float32")
    with paused(engine):
        calls = {name: answer(engine, adapter=name) for name in ("b", None, "a")}
    replies = {name: call.result()[0] for name, call in calls.items()}
    for name, reply in replies.items():
        tokens = PROMPT + reply.token_ids
        expected = reference_logprobs(tiny_model, tokens, adapters.get(name))[np.arange(44), tokens[1:]]
        got = [*reply.prompt_scores.token_logprobs, *reply.choices[0].scores.token_logprobs]
        assert_allclose(got, expected, atol=1e-4)
    assert len({reply.weights_version for reply in replies.values()}) == 3


def test_no_hit_crosses_adapters(start, adapters):
    engine = start(lora_modules=adapters)
    hits = [answer(engine, adapter=name).result()[0].cached_tokens for name in ("a", "b", None, "a")]
    assert hits == [0, 0, 0, 39]


def test_a_running_call_keeps_its_adapter_when_the_name_is_reloaded(start, adapters):
    engine = start(lora_modules={"x": adapters["a"]})
    running = answer(engine, 400, adapter="x")
    engine.load_adapter("x", adapters["b"], replace=True)
    assert answer(engine, adapter="x").result() == answer(start(adapter_path=adapters["b"])).result()
    engine.unload_adapter("x")
    assert running.result() == answer(start(adapter_path=adapters["a"]), 400).result()
    assert_idle(engine)
    assert not engine._served.core.adapters.taken


def test_adapter_mistakes_leave_the_engine_serving(start, adapters, tmp_path, monkeypatch):
    engine = start(lora_modules=adapters)
    for mistake in (
        lambda: answer(engine, adapter="c"),
        lambda: answer(engine, adapter=["a"]),
        lambda: engine.unload_adapter("c"),
        lambda: engine.unload_adapter(None),
        lambda: engine.unload_adapter(["a"]),
        lambda: engine.load_adapter(None, adapters["b"]),
        lambda: engine.load_adapter("a", adapters["b"]),
    ):
        with pytest.raises(InvalidRequestError):
            mistake()
    with pytest.raises(CheckpointError):
        engine.load_adapter("a", tmp_path, replace=True)
    with pytest.raises(CheckpointError, match="max-lora-rank"):
        start(max_lora_rank=2, lora_modules=adapters)

    def no_memory(size):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Cannot allocate"):
        patch.setattr("truestep.backends.native.memory.reserve", no_memory)
        engine.load_adapter("a", adapters["b"], replace=True)
    assert answer(engine, adapter="a").result() == answer(start(adapter_path=adapters["a"])).result()


def test_each_call_sees_one_version_and_names_it(start, other_model):
    engine = start(enable_updates=True)
    expected = {
        reply.weights_version: reply for m in ((), [other_model]) for reply in answer(start(*m), 60).result()
    }
    with ThreadPoolExecutor(1) as thread:
        calls, update = [answer(engine, 60)], thread.submit(engine.update_weights, other_model)
        while not update.done():
            calls.append(answer(engine, 60))
            metric(engine, "num_requests_waiting")  # lets a step pass
            if len(calls) > 20:
                update.result()
    replies = [call.result()[0] for call in (*calls, answer(engine, 60))]
    assert all(reply.choices == expected[reply.weights_version].choices for reply in replies)
    assert [replies[0].weights_version, replies[-1].weights_version] == list(expected)
    assert replies[-1].weights_version == update.result()


def test_a_label_given_twice_makes_no_stale_hit(start, tiny_model, other_model, adapters):
    engine = start(enable_updates=True, lora_modules=adapters)
    for model in (other_model, tiny_model):
        assert engine.update_weights(model, version="latest") == "latest"
        for name in (None, "a"):
            (got,) = answer(engine, adapter=name).result()
            (cold,) = answer(start(model, lora_modules=adapters), adapter=name).result()
            assert (got.choices, got.prompt_scores, got.cached_tokens) == (
                cold.choices,
                cold.prompt_scores,
                0,
            )
            assert got.weights_version.startswith("latest")


def test_a_bad_checkpoint_leaves_the_old_one_serving(start, other_model, tmp_path):
    engine = start(enable_updates=True, enable_prefix_caching=False)
    before = answer(engine).result()
    half_written = shutil.copytree(other_model, tmp_path / "half")
    with (half_written / "model.safetensors").open("r+b") as file:
        file.truncate(5_000_000)
    shallower = save_tiny_llama(tmp_path / "shallower", num_hidden_layers=2)
    diverged = edited_copy(other_model, tmp_path / "diverged", "model.norm.weight", 0, float("nan"))
    for folder in (half_written, shallower, diverged, tmp_path):
        with pytest.raises(CheckpointError):
            engine.update_weights(folder)
        assert answer(engine).result() == before
    with pytest.raises(InvalidRequestError, match="enable_updates"):
        start().update_weights(other_model)


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_one_bad_number_refuses_an_update(start, other_model, tmp_path, quantization):
    engine, table = start(enable_updates=True, quantization=quantization), "model.embed_tokens.weight"
    for name, index, value, message in (
        (table, (500, 3), float("nan"), table),
        (table, (500, 3), -float("inf"), table),
        ("model.norm.weight", slice(None), 3e38, "give NaN or Inf"),
    ):
        with pytest.raises(CheckpointError, match=message):
            engine.update_weights(edited_copy(other_model, tmp_path / str(value), name, index, value))


def test_an_update_keeps_the_stop_tokens(start, tiny_model, other_model, tmp_path):
    served = shutil.copytree(tiny_model, tmp_path / "served")
    (served / "generation_config.json").write_text('{"eos_token_id": [2, 77]}')
    engine = start(served, enable_updates=True)
    engine.update_weights(other_model)
    assert engine.generate(PROMPT, max_tokens=4, logit_bias={77: 100}).token_ids == [77]


def test_old_weights_are_freed_at_once(start, other_model):
    engine = start(enable_updates=True)
    answer(engine).result()
    old = weakref.ref(engine._served.loader.model.decoder.head.weight)
    gc.disable()
    try:
        engine.update_weights(other_model)
        answer(engine).result()
        assert old() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("ending", ["replaced again", "refused", "closed"])
def test_an_update_leaves_no_weights_behind(start, other_model, tmp_path, monkeypatch, ending):
    engine, loaded = start(enable_updates=True), []
    served = engine._served
    load = served.loader.load_replacement

    def watched(checkpoint):
        if ending == "refused":
            assert not any(weights() for weights in loaded), "there is no room for a third copy"
        model = load(checkpoint)
        loaded.append(weakref.ref(model.decoder.head.weight))
        return model

    monkeypatch.setattr(served.loader, "load_replacement", watched)
    gc.disable()
    try:
        if ending == "closed":
            monkeypatch.setattr(served.core, "step", lambda: False)  # so that the call never ends
            answer(engine)
            with ThreadPoolExecutor(1) as thread:
                update = thread.submit(engine.update_weights, other_model)
                eventually(lambda: served.core._idle_job)
                served.close()
            assert isinstance(update.exception(), EngineStoppedError)
            del update
            gc.collect()
        else:
            if ending == "refused":
                overflows = edited_copy(other_model, tmp_path / "big", "model.norm.weight", slice(None), 3e38)
                with suppress(CheckpointError):
                    engine.update_weights(overflows)
            else:
                engine.update_weights(other_model)
            engine.update_weights(other_model)
            answer(engine).result()
        assert loaded[0]() is None
    finally:
        gc.enable()
