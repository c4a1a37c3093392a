"""Any number of ranks gives one rank's scores."""

import threading
from contextlib import ExitStack, closing
from unittest import mock

import numpy as np
import pytest

from tests.checkpoints.compressing import save_compressed
from tests.checkpoints.gguf_files import save_gguf
from tests.checkpoints.packers import save_packed
from tests.models.harness import WIDE, Chunk, LoadedModel, random_ids
from tests.models.test_quantized import GGUF_TYPES, PACKINGS
from tests.parallel.comparing import IDS, assert_matches_one_rank, image_scores, text_scores
from tests.parallel.threads import ThreadCollectives, threaded_backend, through_the_wire
from tests.support.models import save_lora, save_tiny_llama
from truestep.backends.cache import CacheSpec
from truestep.backends.eager.weights import EagerMatrix
from truestep.backends.parallel import shares
from truestep.backends.parallel.messages import Incoming
from truestep.checkpoints.adapters import load_adapter
from truestep.checkpoints.quantization import OnlineQuantization
from truestep.errors import CheckpointError, ConfigError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture
def ranks():
    with ExitStack() as stack:
        yield lambda count: stack.enter_context(closing(threaded_backend(count)))


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    model = save_tiny_llama(folder / "model", **WIDE)
    return model, save_lora(model, folder / "adapter")


@pytest.mark.parametrize("count", [2, 3, 4, 7])  # the last is more than the heads
def test_biases_residuals_and_adapters_are_added_once(ranks, biased_model, count):
    assert_matches_one_rank(ranks(count), text_scores, *biased_model)


@pytest.mark.parametrize(("family", "count"), [("qwen2_5_vl", 3), ("qwen3_vl", 2)])
def test_towers(ranks, vision_model, family, count):
    assert_matches_one_rank(ranks(count), image_scores, *vision_model(family))


def test_rounded_weights(ranks, biased_model):
    """Heads of 24 columns end inside groups of 32, and the stack of q, k and v has two formats."""
    assert_matches_one_rank(ranks(3), text_scores, *biased_model, OnlineQuantization(4, ("*.k_proj",)))


@pytest.mark.parametrize("case", [*PACKINGS, *GGUF_TYPES])
def test_quantised_checkpoints(ranks, wide_model, tmp_path, case):
    source, adapter = wide_model
    if case in PACKINGS:
        model, _ = save_packed(source, tmp_path, **PACKINGS[case])
    else:
        model, _ = save_gguf(source, tmp_path, GGUF_TYPES[case])
    assert_matches_one_rank(ranks(2), text_scores, model, adapter)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["FP8_BLOCK", "FP8_DYNAMIC", "NVFP4", "W4A16_ASYM"])
def test_compressed_checkpoints(ranks, wide_model, tmp_path, preset):
    source, adapter = wide_model
    assert_matches_one_rank(ranks(2), text_scores, save_compressed(source, tmp_path, preset)[0], adapter)


def test_an_update_that_cannot_be_cut_alike_is_refused(ranks, wide_model, tmp_path):
    backend = ranks(2)
    served = LoadedModel(backend, wide_model[0])
    before = served.logprobs(Chunk(IDS))
    with pytest.raises(CheckpointError, match="down_proj is quantised in other groups"):
        LoadedModel(backend, save_packed(wide_model[0], tmp_path, **PACKINGS["gptq"])[0])
    assert np.array_equal(served.logprobs(Chunk(IDS)), before)


def test_an_adapter_that_one_rank_cannot_take_is_left_on_none(ranks, biased_model):
    backend = ranks(2)
    model = LoadedModel(backend, biased_model[0])
    changes = load_adapter(str(biased_model[1]), model.sites, max_rank=16).changes
    last = backend._workers.ranks[1]._backend
    with mock.patch.object(last, "set_adapter", side_effect=[MemoryError, None]), pytest.raises(MemoryError):
        backend.set_adapter(0, changes)
    backend._workers.table.barrier.reset()
    assert np.array_equal(model.logprobs(Chunk(IDS, adapter=0)), model.logprobs(Chunk(IDS)))


def test_many_readouts_from_an_uneven_vocabulary(ranks, tmp_path):
    """The ranks must cut the readouts into the same tiles, although their shares of the head differ."""
    folder, ids = save_tiny_llama(tmp_path, vocab_size=40_001, num_hidden_layers=1), random_ids(330)
    assert_matches_one_rank(ranks(3), lambda backend: LoadedModel(backend, folder).logprobs(Chunk(ids)))


def test_a_rank_holds_its_share_and_sums_twice_a_layer(ranks, wide_model):
    backend = ranks(2)
    model, threads = LoadedModel(backend, wide_model[0]), backend._workers
    whole = {site.matrix: site.matrix_outputs * site.inputs for site in model.sites.values()}
    for rank in threads.ranks:
        held = {x.name: x.values.numel() for x in rank._held.values() if isinstance(x, EagerMatrix)}
        assert held == pytest.approx({name: size / 2 for name, size in whole.items()}, rel=0.07)
    threads.table.gathers = 0
    model.logprobs(Chunk(IDS))
    assert threads.table.gathers == 2 * WIDE["num_hidden_layers"] + 2  # and the table, and the head


def test_kv_heads_are_replicated_only_when_fewer_than_ranks(ranks, biased_model):
    sizes = []
    for count in (2, 4):
        groups = LoadedModel(backend := ranks(count), biased_model[0]).decoder.cache_groups
        sizes.extend(backend.slot_bytes(CacheSpec(groups, 16, np.dtype(np.float32))))
    assert sizes == [16 * 3 * 2 * 24 * 4 * kv_heads for kv_heads in (2, 4)]


@pytest.mark.parametrize(("heads", "groups"), [(9, 3), (32, 8), (28, 4), (8, 1), (16, 16)])
def test_each_head_runs_once_beside_its_keys(heads, groups):
    for count in range(1, heads + 1):
        own, keys = shares.grouped_heads(heads, groups, count)
        assert (own.sum(axis=0) == 1).all() and own.any(axis=1).all()
        assert np.array_equal(own.reshape(count, groups, -1).any(axis=2), keys)


def test_a_wrong_or_hanging_collective_stops_the_start(monkeypatch):
    class Wrong(ThreadCollectives):
        def sum(self, x):
            return x

    class Hanging(ThreadCollectives):
        def self_test(self):
            if self._rank:
                with pytest.raises(threading.BrokenBarrierError):
                    super().self_test()

    with pytest.raises(ConfigError, match="self-test of the 2 ranks failed"):
        threaded_backend(2, Wrong)
    monkeypatch.setattr("truestep.backends.parallel.backend.SELF_TEST_SECONDS", 0.05)
    with pytest.raises(ConfigError, match=r"did not finish in 0\.05 s"):
        threaded_backend(2, Hanging)


def test_messages_hold_only_plain_data():
    for value in (print, threading.Lock(), {1, 2}):
        with pytest.raises(TypeError, match="cannot be sent"):
            through_the_wire(value)
    with pytest.raises(KeyError):
        Incoming(b'{"Path": []}', np.zeros(0, np.uint8)).decode({})
