"""Whole models through the real engine. The plain path is the eager back end: no padding, no overlap."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.cuda.support import ON_GPU, SLOW_ON_CPU, cuda_backend, refusing_to_wait, save_adapter, save_llama
from tests.engine.helpers import assert_idle, edited_copy, metric, paused, request
from tests.engine.test_draft_layer import Reference
from tests.models.harness import Chunk, LoadedModel, make_batch, random_ids
from tests.support import embedders, families
from tests.support.embedders import save_tiny_model
from tests.support.gemma import save_gemma
from tests.support.vision import random_image
from truestep import Engine
from truestep.backends.batch import READOUT, SAMPLE
from truestep.backends.cuda.program import CudaProgram
from truestep.backends.eager.backend import EagerBackend
from truestep.engine.speculation.draft_layer import LayerDrafter
from truestep.engine.speculation.policy import DraftPlan, StepCosts
from truestep.errors import TruestepError

SMALL = {"threads": 1, "kv_cache_tokens": 1024, "max_num_batched_tokens": 8, "max_num_seqs": 4}
SMALL |= {"max_image_patches": 256}
PLAIN = {"device": "cpu", "backend": "eager", "kv_cache_dtype": "float32"}
SAMPLED = {"seed": 0, "logprobs": 2, "ignore_eos": True}


@pytest.fixture
def start(llama):
    with ExitStack() as stack:

        def start(model=llama, **settings):
            return stack.enter_context(
                Engine(model, **SMALL | {"device": "cuda", "dtype": "float32"} | settings)
            )

        yield start


@pytest.fixture(scope="module")
def plain(llama):
    with Engine(llama, **PLAIN, **SMALL) as engine:
        yield engine


@pytest.fixture
def launched(monkeypatch):
    """Every batch that was launched."""
    batches, launch = [], CudaProgram.launch
    monkeypatch.setattr(
        CudaProgram, "launch", lambda self, batch: batches.append(batch) or launch(self, batch)
    )
    return batches


def assert_same(got, expected, tolerance=1e-3):
    assert got.token_ids == expected.token_ids
    ours, theirs = got.choices[0], expected.choices[0]
    assert ours.finish_reason == theirs.finish_reason
    assert_allclose(ours.scores.token_logprobs, theirs.scores.token_logprobs, atol=tolerance)


def on_first_token(call, action):
    """It runs on the engine's thread, when the next step is in flight already."""
    put, actions = call.put, [action]
    call.put = lambda delta: (put(delta), actions and actions.pop()())


def test_padded_graphs_with_two_in_flight_through_a_stop_an_abort_and_preemption(start, plain, launched):
    engine = start(max_num_seqs=2, cudagraph_capture_sizes=[4], enable_prefix_caching=False)

    def ask(length, priority=0, **options):
        requests = [replace(request(random_ids(length, length), **options), priority=priority)]
        return partial(engine._served.submit, requests), plain._served.submit(requests).result()[0]

    stop = ask(3, max_tokens=3)[1].token_ids[2]
    stopping, stopped = ask(3, max_tokens=9, stop_token_ids=[stop])
    aborting, _ = ask(2, max_tokens=9)
    launched.clear()
    with paused(engine):
        kept, aborted = stopping(), aborting()
        on_first_token(aborted, aborted.abort)
    assert_same(kept.result()[0], stopped)
    assert stopped.choices[0].finish_reason == "stop"
    assert metric(engine, "request_success_total", finished_reason="abort") == 1
    assert [-1, -2] in [batch.token_ids.tolist() for batch in launched]

    # An urgent request arrives while two others overlap, and takes the place of one.
    asked = [ask(6, max_tokens=5), ask(7, max_tokens=5), ask(1, max_tokens=2, priority=-1)]
    with paused(engine):
        calls = [asked[0][0](), asked[1][0]()]
        on_first_token(calls[1], lambda: calls.append(asked[2][0]()))
    for index in (1, 0, 2):
        assert_same(calls[index].result()[0], asked[index][1])
    assert metric(engine, "num_preemptions_total") > 0
    assert metric(engine, "steps_total", mode="graph") > metric(engine, "steps_total", mode="eager") > 0
    assert_idle(engine)


def test_a_prompt_joins_a_penalised_stream_in_one_graph(llama, start, plain, launched, monkeypatch):
    monkeypatch.setattr("truestep.backends.cuda.inputs.SHORT_SEGMENT", 3)  # the interpreter is slow
    engine = start(max_num_seqs=2, cudagraph_capture_sizes=[1, 8])
    penalised = request([5], max_tokens=5, repetition_penalty=9, temperature=0)
    requests = [penalised, request(random_ids(5), max_tokens=2)]
    launched.clear()
    with paused(engine):
        calls = [engine._served.submit(requests[:1])]
        on_first_token(calls[0], lambda: calls.append(engine._served.submit(requests[1:])))
    for index, each in enumerate(requests):
        assert_same(calls[index].result()[0], plain._served.submit([each]).result()[0])
    assert any(batch.segments["rows"].tolist() == [1, 5] and batch.token_ids[0] < 0 for batch in launched)
    assert metric(engine, "steps_total", mode="eager") == 0


@SLOW_ON_CPU
def test_the_checkpoints_draft_layer_drafts(start, tmp_path, monkeypatch):
    monkeypatch.setattr(StepCosts, "plan", lambda self, chances, *_: DraftPlan(list(map(len, chances)), 1))
    monkeypatch.setattr(LayerDrafter, "_pays", lambda *_: True)
    model = Reference(families.save_family(tmp_path, "qwen3_5_text")).save(tmp_path)
    settings = {"speculate": "mtp", "num_speculative_tokens": 2, "max_num_batched_tokens": 4}
    engines = start(model, cudagraph_capture_sizes=[4], **settings), start(model, **PLAIN, **settings)
    options = SAMPLED | {"max_tokens": 5, "logit_bias": dict.fromkeys(range(100, 103), 9.0)}
    assert_same(*(engine.generate([5, 6, 7], **options) for engine in engines))
    assert metric(engines[0], "spec_decode_num_draft_tokens_total") > 0


def test_a_draft_models_guesses_are_checked_in_a_graph(start, plain, llama, launched, monkeypatch):
    # Whatever the clock says.
    monkeypatch.setattr(
        StepCosts, "plan", lambda _, each, *rest: DraftPlan([*map(len, each)], 1e3 * (1 + len(each[0])))
    )
    monkeypatch.setattr(StepCosts, "observe", lambda *_: None)
    monkeypatch.setattr("truestep.engine.speculation.draft_model.PAYBACK", 0)
    prompt, options = random_ids(3), SAMPLED | {"max_tokens": 7}
    engine = start(speculate=str(llama), num_speculative_tokens=2, cudagraph_capture_sizes=[4])
    launched.clear()
    assert_same(engine.generate(prompt, **options), plain.generate(prompt, **options))
    assert metric(engine, "spec_decode_num_accepted_tokens_total") > 0
    assert any(len(batch.readouts) == 3 for batch in launched)
    assert metric(engine, "steps_total", mode="eager") == 0


def test_adapters_and_weights_that_arrive_after_the_graphs(start, llama, tmp_path):
    other = save_llama(tmp_path / "other", seed=1)
    adapters = [save_adapter(tmp_path / f"lora{seed}", seed) for seed in (1, 2)]
    settings = {"enable_updates": True, "cudagraph_capture_sizes": [1]}
    engines = start(**settings), start(**PLAIN, enable_updates=True)
    changes = [lambda engine, path=path: engine.load_adapter("a", path, replace=True) for path in adapters]
    replies = []
    for change in [*changes, lambda engine: engine.update_weights(other)]:
        for engine in engines:
            change(engine)
            replies.append(engine.generate([5], max_tokens=3, adapter="a", **SAMPLED))
        assert_same(*replies[-2:])
    assert len({reply.choices[0].scores.token_logprobs[-1].round(3) for reply in replies[::2]}) == 3
    assert metric(engines[0], "steps_total", mode="graph") >= 6


def test_batch_invariant_bits_do_not_depend_on_neighbours_chunks_or_graphs(start):
    dtype = "bfloat16" if ON_GPU else "float16"
    prompt, options = random_ids(150 if ON_GPU else 9), SAMPLED | {"max_tokens": 3}
    settings = {"dtype": dtype, "batch_invariant": True}
    alone = start(**settings, enforce_eager=True, max_num_batched_tokens=len(prompt)).generate(
        prompt, **options
    )
    engine = start(**settings, cudagraph_capture_sizes=[4], max_num_batched_tokens=5)
    assert engine.generate([random_ids(2, 1), prompt], **options)[1].choices == alone.choices
    assert metric(engine, "steps_total", mode="graph") > 0


def test_debugging_names_the_first_bad_op(start, llama, tmp_path):
    broken = edited_copy(llama, tmp_path / "broken", "model.layers.1.mlp.up_proj.weight", (0, 0), np.nan)
    with pytest.raises(TruestepError, match="linear in layer 1"):
        start(broken, debug_anomalies=True, max_num_batched_tokens=4).generate([5, 6])


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name == "gemma2" else SLOW_ON_CPU) for name in families.FAMILIES],
)
def test_a_family_matches_transformers(start, tmp_path, family):
    families.save_family(tmp_path, family)
    prompt = random_ids(100 if ON_GPU else 3, 3)
    settings = {"max_model_len": len(prompt) + 2, "max_num_batched_tokens": 64 if ON_GPU else 4}
    engine = start(tmp_path, cudagraph_capture_sizes=[1], **settings)
    reply = engine.generate(prompt, max_tokens=2, **SAMPLED)
    expected = families.logprobs(families.load_reference(tmp_path), prompt + reply.token_ids)
    wanted = expected[np.arange(2) + len(prompt) - 1, reply.token_ids]
    assert_allclose(reply.choices[0].scores.token_logprobs, wanted, atol=1e-3)


@SLOW_ON_CPU
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_an_image(start, tmp_path, family):
    families.save_family(tmp_path, family)
    content = [{"type": "image", "image": random_image(40, 30)}, {"type": "text", "text": "?"}]
    got, expected = (
        start(tmp_path, max_num_batched_tokens=64 if ON_GPU else 16, **settings).chat(
            [{"role": "user", "content": content}], max_tokens=2, **SAMPLED
        )
        for settings in ({"cudagraph_capture_sizes": [1]}, PLAIN)
    )
    assert_same(got, expected)


@SLOW_ON_CPU
@pytest.mark.parametrize(
    ("kind", "attention"), [("gemma3", "triton"), ("gemma3", "sdpa"), ("gemma4 E", "sdpa")]
)
def test_an_image_whose_tokens_look_ahead(start, tmp_path, kind, attention):
    save_gemma(tmp_path, kind)
    chat = [{"role": "user", "content": [{"type": "image", "image": random_image(40, 30)}]}]
    sizes = {"max_num_batched_tokens": 70, "max_image_patches": 640}
    got, expected = (
        start(tmp_path, **sizes, **settings).chat(chat, max_tokens=2, **SAMPLED)
        for settings in ({"attention_backend": attention}, PLAIN)
    )
    assert_same(got, expected)


@pytest.mark.parametrize(
    "family",
    ["bert", *(pytest.param(name, marks=SLOW_ON_CPU) for name in embedders.FAMILIES if name != "bert")],
)
def test_embeddings(start, tmp_path, family):
    save_tiny_model(tmp_path, family)
    settings = {"task": "embed", "kv_cache_tokens": None, "max_cache_size": "1MiB", "max_model_len": 4}
    settings |= {"max_num_batched_tokens": 4, "max_num_seqs": 2}
    got, expected = (
        start(tmp_path, **settings | own).embed([[5, 6, 7], [9]])
        for own in ({"cudagraph_capture_sizes": [4]}, PLAIN)
    )
    assert_allclose(got, expected, atol=1e-3)


def test_a_steady_step_never_waits_for_the_device(llama):
    backend = cuda_backend(cudagraph_capture_sizes=[2])
    program = LoadedModel(backend, llama).program
    program.warm_up(2, adapters=False)
    readouts = np.zeros(1, READOUT)
    readouts[["target", "score_temperature", "top_logprobs", "temperature", "top_p"]] = (SAMPLE, 1, 2, 1, 1)
    steps = [make_batch(Chunk([token], at), readouts=readouts) for at, token in enumerate([5, -1, -1])]
    waits = [program.launch(steps[0])]
    with refusing_to_wait():
        waits += [program.launch(step) for step in steps[1:]]
    results = [wait() for wait in waits]
    assert [result.graphed for result in results] == [True] * 3

    tokens = [5, *(int(result.scores.token_ids[0]) for result in results[:2])]
    expected = LoadedModel(EagerBackend(1), llama).logprobs(Chunk(tokens))
    assert_allclose([result.scores.candidate_logprobs[0] for result in results], expected, atol=1e-3)
