"""Prompts on disk: another engine finds them, with the same bits, and no bad file fails a request."""

import errno
import os
import random
import shutil
import threading
from dataclasses import replace

import pytest

from tests.engine.helpers import assert_idle, metric, paused, request, submit
from tests.support.families import save_family
from tests.support.models import save_lora
from tests.support.server import eventually
from tests.support.vision import random_image, save_tiny_vlm
from truestep import ConfigError
from truestep.engine import prompt_cache
from truestep.request import Scoring
from truestep.store import Store

FAMILIES = {"dense": "llama", "windowed": "gemma3_text", "hybrid": "qwen3_5_text"}


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 259), k=count)


PROMPT = tokens(150)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        kind: save_family(tmp_path_factory.mktemp(kind), family, max_position_embeddings=2048)
        for kind, family in FAMILIES.items()
    }


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "prompts"


@pytest.fixture
def serve(start, models, folder, monkeypatch, caplog):
    monkeypatch.setattr(prompt_cache, "BATCH_BYTES", 100_000)  # so that a prompt takes several batches
    yield lambda kind="dense", **settings: start(models.get(kind, kind), prompt_cache_dir=folder, **settings)
    assert not [record for record in caplog.get_records("call") if record.exc_info]


def reply(engine, prompt=PROMPT, **options):
    defaults = {"max_tokens": 20, "seed": 1, "logprobs": 3, "ignore_eos": True}
    return engine.generate(prompt, **defaults | options)


def saved(engine, prompt=PROMPT, **options):
    completion = reply(engine, prompt, **options)
    flush(engine)
    return completion


def flush(engine):
    assert_idle(engine)
    engine._served.prompt_cache.flush()


def files(folder):
    return sorted(folder.glob("*.truestep"))


@pytest.mark.parametrize(("kind", "cached"), [("dense", 144), ("windowed", 144), ("hybrid", 128)])
def test_a_new_engine_goes_on_from_disk_with_the_same_bits(serve, start, models, kind, cached):
    with serve(kind) as first:  # closing flushes
        cold = reply(first)
    second = serve(kind)
    warm = reply(second, n=3)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, cached)
    assert warm.choices[0] == cold.choices[0]
    assert metric(second, "prompt_cache_bytes_total", direction="read") > 0
    assert_idle(second)

    next_turn = PROMPT + cold.choices[0].token_ids + tokens(30, seed=1)
    longer = reply(serve(kind), next_turn)
    assert longer.cached_tokens == 160
    assert longer.choices == reply(start(models[kind], enable_prefix_caching=False), next_turn).choices


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_prompt_that_parts_earlier_still_hits(serve, start, models, kind):
    settings = {"max_num_batched_tokens": 64}
    saved(serve(kind, **settings), tokens(700))
    other = tokens(600) + tokens(20, seed=1)
    warm = reply(serve(kind, **settings), other)
    assert warm.cached_tokens == (592 if kind == "dense" else 512)
    assert warm.choices == reply(start(models[kind]), other).choices


@pytest.mark.parametrize("kind", FAMILIES)
def test_evicted_blocks_come_back(serve, kind):
    engine = serve(kind, kv_cache_tokens=208)
    cold = saved(engine)
    saved(engine, tokens(180, seed=1))
    warm = reply(engine)
    assert warm.cached_tokens >= 128 and warm.choices == cold.choices
    assert_idle(engine)


@pytest.mark.parametrize("kind", FAMILIES)
def test_more_prompts_than_memory_holds_arrive_together(serve, kind):
    prompts = [tokens(100, seed) for seed in range(6)]
    with serve(kind) as first:
        cold = [submit(first, prompt, max_tokens=8).result()[0] for prompt in prompts]
    engine = serve(kind, kv_cache_tokens=256)
    with paused(engine):
        calls = [submit(engine, prompt, max_tokens=8) for prompt in prompts]
    warm = [call.result()[0] for call in calls]
    assert [own.choices for own in warm] == [own.choices for own in cold]
    assert min(own.cached_tokens for own in warm) >= 80
    assert_idle(engine)


@pytest.mark.parametrize("kind", FAMILIES)
def test_scores_are_kept(serve, start, models, kind):
    def score(engine, **options):
        before = metric(engine, "computed_tokens_total")
        scores = engine.score(PROMPT[:20], [PROMPT[20:]], **options)
        flush(engine)
        return scores, metric(engine, "computed_tokens_total") - before

    cold, _ = score(serve(kind), top_k=4)
    engine, plain = serve(kind), start(models[kind])
    warm, computed = score(engine, top_k=4)
    assert warm == cold and computed < 32
    for options in ({"top_k": 2}, {"top_k": 6}, {"temperature": 0.5}):
        assert score(engine, **options)[0] == plain.score(PROMPT[:20], [PROMPT[20:]], **options)
    fresh = serve(kind)
    assert score(fresh, top_k=6)[1] < 32 and score(fresh, temperature=0.5)[1] < 32


def test_images_are_told_apart(serve, tmp_path):
    def ask(engine, seed):
        parts = [
            {"type": "image", "image": random_image(90, 50, seed)},
            {"type": "text", "text": "Why? " * 20},
        ]
        return engine.chat([{"role": "user", "content": parts}], max_tokens=4, seed=0, logprobs=2)

    model = save_tiny_vlm(tmp_path / "model", "qwen3_vl")
    with serve(model) as first:
        cold = ask(first, 1)
    second = serve(model)
    assert ask(second, 2).cached_tokens == 0
    warm = ask(second, 1)
    assert warm.cached_tokens >= 32 and warm.choices == cold.choices


def test_no_hit_crosses_salts_or_adapters(serve, models, tmp_path):
    a, b = (str(save_lora(models["dense"], tmp_path / str(seed), seed)) for seed in range(2))
    with serve(lora_modules={"x": a}) as first:
        adapted = reply(first, adapter="x")
        reply(first, cache_salt="mine")
    engine = serve(lora_modules={"x": b, "y": a})
    for options in ({"adapter": "x"}, {"cache_salt": "yours"}, {}):
        assert saved(engine, **options).cached_tokens == 0
    assert reply(engine, cache_salt="mine").cached_tokens == 144
    renamed = reply(engine, adapter="y")
    assert renamed.cached_tokens == 144 and renamed.choices == adapted.choices


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_cache_dtype": "int8"},
        {"block_size": 32},
        pytest.param({"quantization": "int8"}, marks=pytest.mark.slow),
        pytest.param({"backend": "eager"}, marks=pytest.mark.slow),
        pytest.param({"backend": "eager", "tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_other_settings_have_files_of_their_own(serve, settings):
    saved(serve("windowed"))
    cold = saved(serve("windowed", **settings), temperature=0)
    warm = reply(serve("windowed", **settings), temperature=0)
    assert cold.cached_tokens == 0 and warm.cached_tokens >= 128
    assert warm.choices[0].token_ids == cold.choices[0].token_ids


def test_weights_are_known_by_content_not_by_name(serve, models, tmp_path):
    other = save_family(tmp_path / "other", "llama", seed=1, max_position_embeddings=2048)
    engine = serve(enable_updates=True)
    engine.update_weights(models["dense"], "latest")
    cold = saved(engine)
    engine.update_weights(other, "latest")
    assert saved(engine).cached_tokens == 0
    engine.update_weights(models["dense"], "restored")
    warm = reply(engine)
    assert warm.cached_tokens == 144 and warm.choices == cold.choices


def test_files_outlast_sleep_and_unwritten_blocks_are_dropped(serve):
    engine = serve(enable_updates=True)
    cold = saved(engine)
    with engine._served.prompt_cache._writer.disk_lock:
        reply(engine, tokens(50, seed=1))
        engine.sleep(level=2)
    flush(engine)
    engine.wake_up()
    warm = reply(engine)
    assert warm.cached_tokens == 144 and warm.choices == cold.choices
    assert reply(engine, tokens(50, seed=1)).cached_tokens == 0


def test_a_reset_removes_this_models_files_only(serve, folder):
    saved(serve("windowed"))
    others, engine = files(folder), serve()
    reply(engine)  # its files may still be on their way
    assert_idle(engine)
    engine._served.reset_prefix_cache()
    flush(engine)
    assert files(folder) == others
    assert reply(engine).cached_tokens == 0


def truncate(paths):
    for path in paths:
        os.truncate(path, path.stat().st_size // 2)


def corrupt(paths):
    for path in paths:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)


def swap(paths):
    """Each is a sound file, made for another block."""
    contents = [path.read_bytes() for path in paths]
    for path, data in zip(paths, [*contents[1:], contents[0]], strict=True):
        path.write_bytes(data)


@pytest.mark.parametrize(
    ("kind", "damage", "every"), [("dense", truncate, 1), ("windowed", corrupt, 3), ("hybrid", swap, 1)]
)
def test_damaged_files_are_replaced(serve, folder, kind, damage, every):
    cold = saved(serve(kind))
    damage(files(folder)[::every])
    (folder / "notes.txt").write_text("not ours")
    assert saved(serve(kind)).choices == cold.choices
    warm = reply(serve(kind))
    assert warm.cached_tokens >= 128 and warm.choices == cold.choices
    assert (folder / "notes.txt").read_text() == "not ours"


def test_a_full_disk_and_a_lost_folder_fail_no_request(serve, folder, monkeypatch, caplog):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    engine = serve()
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", no_space)
        cold = saved(engine)
        saved(engine, tokens(50, seed=1))
    assert not files(folder) and caplog.text.count("No space left") == 1
    shutil.rmtree(folder)
    assert saved(engine).choices == cold.choices  # a hit in memory, which is written now
    assert reply(serve()).cached_tokens == 144


def test_replicas_write_at_once_and_see_each_others_files(serve):
    replicas, late = [serve("hybrid") for _ in range(2)], serve("hybrid")
    prompts = [PROMPT[:70] + tokens(60, seed) for seed in range(1, 5)]
    calls = [[submit(replica, prompt, max_tokens=4) for prompt in prompts] for replica in replicas]
    cold = [[call.result()[0].choices for call in own] for own in calls]
    for replica in replicas:
        flush(replica)
    warm = [submit(late, prompt, max_tokens=4).result()[0] for prompt in prompts]
    assert cold[0] == cold[1] == [own.choices for own in warm]
    assert [own.cached_tokens for own in warm] == [112] * 4


def test_a_prompt_larger_than_the_folder_keeps_its_start(serve, folder):
    saved(serve(), tokens(16), max_tokens=1)
    limit = 12 * files(folder)[0].stat().st_size
    saved(serve(prompt_cache_size=limit), tokens(400, seed=1))
    assert sum(path.stat().st_size for path in files(folder)) <= limit
    assert reply(serve(), tokens(400, seed=1)).cached_tokens >= 96


def test_a_slow_disk_holds_up_only_the_request_that_reads_it(serve, monkeypatch):
    cold = saved(serve())
    engine, get = serve(), Store.get
    reading, go_on = threading.Event(), threading.Event()

    def slow_get(*arguments):
        reading.set()
        go_on.wait()
        return get(*arguments)

    monkeypatch.setattr(Store, "get", slow_get)
    try:
        aborted = submit(engine, PROMPT, max_tokens=4)
        reading.wait()
        waiting = submit(engine, PROMPT, max_tokens=20, seed=1, logprobs=3)
        assert reply(engine, tokens(60, seed=1)).cached_tokens == 0
        aborted.abort()
    finally:
        go_on.set()
    warm = waiting.result()[0]
    assert warm.cached_tokens == 144 and warm.choices == cold.choices
    assert_idle(engine)


def test_a_prompt_is_written_while_its_reply_goes_on_if_there_is_time(serve, folder, monkeypatch):
    monkeypatch.setattr(prompt_cache, "WRITING_SHARE", 1000)
    engine, put = serve(), Store.put
    scheduler, running = engine._served.core.scheduler, []
    monkeypatch.setattr(Store, "put", lambda *given: running.append(len(scheduler.running)) or put(*given))
    monkeypatch.setattr(
        scheduler, "_rows_ready", lambda seq: 0 if seq.output_ids else seq.goal - seq.computed
    )
    call = submit(engine, PROMPT, max_tokens=9)  # it stalls after its first token
    eventually(lambda: len(files(folder)) == 9)
    call.abort()
    assert running == [1] * 9


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_random_traffic_in_a_tight_cache_keeps_its_bits(serve, start, models, folder, kind):
    """With aborts, priorities, drafts, resets and lost files."""
    rng, plain = random.Random(0), start(models[kind], enable_prefix_caching=False)
    tight = {"kv_cache_tokens": 400, "max_num_seqs": 4, "max_num_batched_tokens": 40}
    engines = [serve(kind, **tight), serve(kind, speculate="self", **tight)]
    for _ in range(40):
        calls = []
        for _ in range(6):
            prompt = tokens(rng.randrange(20, 200), rng.randrange(4)) + tokens(rng.choice([0, 9, 40]), 9)
            scoring = rng.choice([None, None, Scoring(start=rng.choice([1, 17]), top_k=rng.choice([0, 3]))])
            asked = request(prompt, max_tokens=rng.choice([1, 30]), n=rng.choice([1, 2]))
            asked = replace(asked, scoring=scoring, priority=rng.randrange(2))
            calls.append((asked, rng.choice(engines)._served.submit([asked])))
        calls.pop(rng.randrange(6))[1].abort()
        if rng.random() < 0.1:
            engines[0]._served.reset_prefix_cache()
        for path in files(folder):
            if rng.random() < 0.01:
                path.unlink(missing_ok=True)
        for asked, call in calls:
            got, expected = call.result()[0], plain._served.submit([asked]).result()[0]
            assert (got.choices, got.prompt_scores) == (expected.choices, expected.prompt_scores)
        flush(rng.choice(engines))
    assert all(metric(engine, "prompt_cache_bytes_total", direction="read") for engine in engines)


@pytest.mark.parametrize(
    "setting", [{"enable_prefix_caching": False}, {"enable_return_routed_experts": True}]
)
def test_settings_that_it_cannot_serve_are_refused(serve, setting):
    with pytest.raises(ConfigError, match="--prompt-cache-dir"):
        serve(**setting)
