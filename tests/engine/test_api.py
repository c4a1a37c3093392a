"""The Python interface: sync, async and streaming."""

import asyncio
import gc
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from transformers import AutoTokenizer

import truestep
from tests.engine.helpers import assert_idle, metric

PARAMS = truestep.SamplingParams(max_tokens=6, seed=1, logprobs=1)
MESSAGES = [{"role": "user", "content": "Hello"}]


def test_every_public_name_exists():
    assert all(getattr(truestep, name) for name in truestep.__all__)


def test_texts_ids_lists_and_threads_agree(engine):
    one = engine.generate("Once upon", PARAMS)
    tokens = one.prompt_token_ids
    replies = [engine.generate(tuple(tokens), PARAMS), engine.generate(np.array(tokens), PARAMS)]
    replies += engine.generate(["Once upon", tokens], PARAMS)
    with ThreadPoolExecutor(4) as threads:
        replies += threads.map(lambda _: engine.generate(tokens, PARAMS), range(8))
    assert [reply.choices for reply in replies] == [one.choices] * 12
    assert engine.generate(tokens, PARAMS, max_tokens=2).token_ids == one.token_ids[:2]


def test_chat_uses_the_ids_of_the_template(engine, tiny_model):
    reference = AutoTokenizer.from_pretrained(tiny_model)
    reply = engine.chat(MESSAGES, PARAMS)
    assert (
        reply.prompt_token_ids
        == reference.apply_chat_template(MESSAGES, add_generation_prompt=True).input_ids
    )
    assert [other.text for other in engine.chat([MESSAGES, MESSAGES], PARAMS)] == [reply.text] * 2
    assert "".join(delta.text for delta in engine.stream_chat(MESSAGES, PARAMS)) == reply.text
    assert engine.tokenizer_sha256 == truestep.tokenizer_fingerprint(reference)


def test_a_stream_of_many_choices_joins_to_the_plain_replies(start):
    engine = start(max_num_seqs=2)
    deltas = list(engine.stream(["a", "b"], PARAMS, n=3))
    for prompt, reply in enumerate(engine.generate(["a", "b"], PARAMS, n=3)):
        for index, choice in enumerate(reply.choices):
            own = [delta for delta in deltas if (delta.prompt_index, delta.index) == (prompt, index)]
            assert "".join(delta.text for delta in own) == choice.text
            assert [delta.finish_reason for delta in own] == [None] * 5 + ["length"]


def test_async_calls_equal_sync_ones(engine):
    async def streamed():
        return "".join([delta.text async for delta in engine.stream("a", PARAMS)])

    async def main():
        calls = engine.agenerate("a", PARAMS), engine.achat(MESSAGES, PARAMS), engine.ascore("a", ["b c"])
        return await asyncio.gather(*calls, streamed())

    generated, chatted, scored, text = asyncio.run(main())
    assert generated.text == text == engine.generate("a", PARAMS).text
    assert chatted.choices == engine.chat(MESSAGES, PARAMS).choices
    assert scored == engine.score("a", ["b c"])


def leave(engine):
    for _ in engine.stream("a", n=64, ignore_eos=True):
        break


async def leave_async(engine):
    async for _ in engine.stream("a", n=64, ignore_eos=True):
        break


async def cancel(engine):
    task = asyncio.create_task(engine.agenerate("a", n=64, ignore_eos=True))
    while not metric(engine, "num_requests_running"):
        await asyncio.sleep(0.001)
    task.cancel()


@pytest.mark.parametrize("give_up", [leave, leave_async, cancel])
def test_giving_up_stops_the_work(engine, give_up):
    if coroutine := give_up(engine):
        asyncio.run(coroutine)
    assert_idle(engine)
    assert metric(engine, "request_success_total", finished_reason="abort") == 64


FORKING = """
import os, signal, sys
sys.modules["torch"] = None
from truestep import Engine, EngineStoppedError
closed, left_open = (Engine(sys.argv[1], threads=2, kv_cache_tokens=64) for _ in range(2))
stream = closed.stream([5], max_tokens=9)
if not os.fork():
    signal.alarm(20)
    for use in (lambda: left_open.generate([5]), lambda: list(stream)):
        try:
            use()
            sys.exit(1)
        except EngineStoppedError:
            closed.close()
    sys.exit(0)
assert os.wait()[1] == 0 and list(stream)
"""


def test_a_forked_process_is_refused_and_can_exit(tiny_model):
    subprocess.run([sys.executable, "-c", FORKING, tiny_model], check=True, timeout=120)


def test_a_dropped_engine_is_freed_after_its_streams(tiny_model):
    stream = truestep.Engine(tiny_model, threads=1, kv_cache_tokens=64).stream([5], PARAMS)
    gc.collect()
    assert len(list(stream)) == 6
    core, streams = stream._served, [stream]
    del stream
    core.core.post(streams.clear)  # the last reference goes on the engine's own thread
    deadline = time.monotonic() + 10
    while hasattr(core.loader, "model"):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_closed_stream_ends(engine):
    async def read(stream):
        return [delta async for delta in stream]

    stream = engine.stream("a", ignore_eos=True)
    for _ in stream:
        break
    assert_idle(engine)
    assert isinstance(stream, truestep.Stream)
    while stream._call._deltas:  # each read finds one unread delta, and the last finds the abort
        assert list(stream) == []
    assert list(stream) == asyncio.run(read(stream)) == []


def test_mistaken_options_are_named(start, engine):
    for name in ("max_token", "ignore_eos", "skip_special_tokens", "params"):
        with pytest.raises(truestep.InvalidRequestError) as caught:
            engine.generate("a", **{name: "false"})
        assert caught.value.param == name
    with pytest.raises(truestep.InvalidRequestError, match="topk"):
        engine.score("a", ["b"], topk=3)
    with pytest.raises(truestep.UnknownModelError):
        engine.generate("a", adapter="absent")
    with pytest.raises(truestep.ConfigError, match="enable-prefix-caching"):
        start(enable_prefix_caching="false")
