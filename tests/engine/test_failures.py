"""Bad requests, limits, aborts, NaN, and the end of an engine."""

import asyncio
import contextlib
import gc
import math
import os
import random
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest

from tests.engine.helpers import VOCAB, assert_idle, edited_copy, ids, metric, paused, submit
from truestep import ConfigError, EngineStoppedError, InvalidRequestError, NumericalError, OverloadedError

BAD = {
    "prompt": ["", [], [[]], [VOCAB], [-1], [1.5], [True], b"bytes", None, 5, {1: 2}, [[1], "", [2]]],
    "top_k": [0.5, -7, "3"],
    "temperature": [-1, math.nan, math.inf, 10**400, None],
    "top_p": [0, 1.1],
    "min_p": [-0.1, 2],
    "presence_penalty": [2.1],
    "frequency_penalty": [-2.1],
    "repetition_penalty": [0],
    "logit_bias": [{VOCAB: 1}, {1: 101}, {"1": 1}, [1]],
    "n": [0, 129, 1.0],
    "max_tokens": [-1, 1.5],
    "min_tokens": [-1, 5],
    "seed": [2**64, 0.5],
    "stop": ["", [1], ["x"] * 17, "x" * 257],
    "stop_token_ids": [[VOCAB], 5],
    "allowed_token_ids": [[], [VOCAB], 5, "ab"],
    "logprob_token_ids": [[VOCAB], [1] * 257, 5],
    "bad_words": ["word", [""], [[]], [5], [[VOCAB]], ["x"] * 1025, ["x" * 257]],
    "include_stop_str_in_output": ["yes"],
    "logprobs": [-1, 257],
    "prompt_logprobs": [257],
    "priority": ["high"],
    "cache_salt": [5],
}


@pytest.mark.parametrize("name", BAD)
def test_bad_requests_are_refused_by_name_beside_a_live_stream(engine, name):
    stream = engine.stream("Hi", max_tokens=20, ignore_eos=True)
    for value in BAD[name]:
        with pytest.raises(InvalidRequestError) as refusal:
            engine.generate(**{"prompt": "Hi", "max_tokens": 4, name: value})
        assert refusal.value.param == name
    assert len(list(stream)) == 20


@pytest.mark.parametrize("settings", [{"max_model_len": 256}, {"kv_cache_tokens": 256}])
def test_the_context_limit_is_exact(start, settings):
    engine = start(**settings)
    for length, wanted in [(300, 1), (257, 0), (256, 1), (256, None), (255, 2)]:
        with pytest.raises(InvalidRequestError, match=f"{length} tokens.* 256"):
            engine.generate(ids(length), max_tokens=wanted)
    for length, wanted, given in [(256, 0, 0), (255, 1, 1), (250, None, 6)]:
        choices = engine.generate(ids(length), max_tokens=wanted, ignore_eos=True, n=2).choices
        assert [len(choice.token_ids) for choice in choices] == [given] * 2


def test_limits_are_named(start):
    engine = start(max_choices=4, max_score_entries=100, max_waiting_calls=2)
    with pytest.raises(InvalidRequestError, match="--max-choices"):
        engine.generate(["a", "b"], n=3)
    with pytest.raises(InvalidRequestError, match="--max-score-entries"):
        engine.score([1], [ids(11)], top_k=10)
    with paused(engine):
        calls = [submit(engine, [1], max_tokens=1) for _ in range(2)]
        with pytest.raises(OverloadedError, match="--max-waiting-calls"):
            engine.generate([1])
    assert calls[0].result()[0].choices == calls[1].result()[0].choices
    engine.generate([1], max_tokens=1)


def test_500_aborts_return_every_block(start):
    engine, rng = start(kv_cache_tokens=512, max_num_seqs=4, max_num_batched_tokens=24), random.Random(0)
    for _ in range(50):
        calls = [submit(engine, ids(rng.randint(1, 70), rng.randrange(30)), n=2) for _ in range(10)]
        rng.shuffle(calls)
        for call in calls:
            engine._served.core.between_steps(lambda: None).result()
            call.abort()
        for call in calls:
            with contextlib.suppress(EngineStoppedError):
                call.result()
    assert metric(engine, "generation_tokens_total") > 0
    assert_idle(engine)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("debug", [False, True])
def test_an_anomaly_fails_one_call_alone(start, tiny_model, tmp_path, value, debug):
    broken = edited_copy(tiny_model, tmp_path / "broken", "model.embed_tokens.weight", 50, value)
    engine = start(broken, debug_anomalies=debug, max_num_batched_tokens=24, kv_cache_tokens=256)
    prompts = [ids(21), ids(30), ids(40, seed=1)]
    expected = [submit(start(), prompt, max_tokens=20).result()[0].choices for prompt in prompts]
    with paused(engine):
        bad = submit(engine, [*ids(21), 50, *ids(60)], max_tokens=5)
        good = [submit(engine, prompt, max_tokens=20) for prompt in prompts]
    with pytest.raises(NumericalError, match="embed in the embedding" if debug else "--debug-anomalies"):
        bad.result()
    good += [submit(engine, prompt, max_tokens=20) for prompt in prompts]
    assert [call.result()[0].choices for call in good] == expected * 2
    assert metric(engine, "anomalies_total") == 1
    assert_idle(engine)


def test_the_first_bad_op_and_layer_are_named(start, tiny_model, tmp_path):
    broken = edited_copy(tiny_model, tmp_path / "broken", "model.layers.1.mlp.up_proj.weight", 3, math.inf)
    with pytest.raises(NumericalError, match="linear in layer 1"):
        start(broken, debug_anomalies=True).generate("Hi")


def test_a_dead_engine_fails_its_calls(engine, monkeypatch):
    monkeypatch.setattr(engine._served.core.runner.program, "run", lambda batch: 1 / 0)
    with paused(engine):
        whole, streamed, awaited = (submit(engine, [1]) for _ in range(3))
    for use in (
        whole.result,
        lambda: list(streamed),
        lambda: asyncio.run(awaited.completions()),
        lambda: engine.generate([1]),
        engine._served.reset_prefix_cache,
    ):
        with pytest.raises(EngineStoppedError, match="died: ZeroDivisionError"):
            use()
    assert not engine._served.alive


def test_closing_fails_calls_and_leaves_no_threads_or_memory(start, tiny_model):
    def threads():
        return {*threading.enumerate(), *Path("/proc/self/task").glob("*")}

    start().generate("Starts the tokenizer's own threads", max_tokens=1)
    before, engine = threads(), start(threads=3, enable_updates=True)
    core = engine._served
    memory = [weakref.ref(core.core.runner.cache), weakref.ref(core.loader.model.decoder.head.weight)]
    call = submit(engine, [1], n=128)
    next(iter(call))
    gc.disable()
    try:
        engine.close()
        assert [reference() for reference in memory] == [None, None]
    finally:
        gc.enable()
    for use in (
        call.result,
        lambda: engine.generate([1]),
        lambda: core.updates.update_weights(str(tiny_model)),
    ):
        with pytest.raises(EngineStoppedError, match="closed"):
            use()
    for _ in range(1000):  # the kernel may list a joined thread a moment longer
        if threads() - before:
            time.sleep(0.01)
    assert threads() <= before and core.weights_version


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_killed_process_leaves_nothing(tiny_model, tmp_path):
    script = (
        "import sys, truestep\n"
        "sys.modules['torch'] = None\n"  # as in the default install
        "stream = iter(truestep.Engine(sys.argv[1], threads=2).stream('Hi', n=128))\n"
        "print(next(stream).index, flush=True)\n"
        "input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, tiny_model],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        start_new_session=True,
    ) as child:
        try:
            assert child.stdout.readline() == b"0\n"
            assert "/dev/shm" not in Path(f"/proc/{child.pid}/maps").read_text()
        finally:
            child.kill()
    with pytest.raises(ProcessLookupError):
        os.killpg(child.pid, 0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "settings",
    [{"block_size": 24}, {"threads": 0}, {"backend": "gpu"}, {"max_model_len": 513}, {"colour": "red"}],
    ids=str,
)
def test_bad_settings_are_refused(start, settings):
    before = threading.active_count()
    with pytest.raises(ConfigError, match=next(iter(settings)).replace("_", "-")):
        start(**settings)
    assert threading.active_count() <= before
