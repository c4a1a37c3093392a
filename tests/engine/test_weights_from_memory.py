import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support.families import load_reference, save_family
from tests.support.training import IDS, slow, trained, trainer_scores
from truestep import CheckpointError, InvalidRequestError
from truestep.named_tensors import StreamMemory, StreamReader, as_arrays, stream_of

NORM, TABLE = "model.norm.weight", "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("tied"), "llama", tie_word_embeddings=True)


def scores(engine):
    return engine.score(IDS[:1], [IDS[1:]])[0].token_logprobs.tolist()


@pytest.mark.parametrize("settings", [{}, {"quantization": "int4"}, {"backend": "eager"}])
def test_tensors_give_the_bits_and_the_version_of_their_folder(start, tied, tmp_path, settings):
    engine, model = start(tied, enable_updates=True, **settings), trained(tied)
    first = scores(engine)
    model.save_pretrained(tmp_path)
    shutil.copy(tied / "config.json", tmp_path)
    expected = engine.update_weights(tmp_path), scores(engine)
    assert expected[1] != first
    for given in (model.state_dict(), model.named_parameters(), as_arrays(model.state_dict())):
        engine.update_weights(tied)
        assert (engine.update_weights(given), scores(engine)) == expected
    for parameter in model.parameters():
        parameter.data.zero_()
    assert scores(engine) == pytest.approx(expected[1], abs=1e-4)  # eager rounds a cache hit otherwise


@pytest.mark.parametrize(
    "family", ["mixtral", "deepseek_v3", *slow("gpt_oss", "gpt2", "nemotron_h", "qwen3_5_moe")]
)
def test_a_trainers_parameters_serve_whatever_the_files_call_them(start, tmp_path, family):
    """Its experts are fused, and it lacks buffers such as a router's bias."""
    engine = start(save_family(tmp_path, family), enable_updates=True, kv_cache_dtype="float32")
    before, model = scores(engine), load_reference(tmp_path)
    for parameter in model.parameters():
        parameter.data *= 1.1
    engine.update_weights(model.named_parameters())
    assert scores(engine) == pytest.approx(trainer_scores(model), abs=0.001)
    assert scores(engine) != pytest.approx(before, abs=0.01)


def test_tensors_that_are_left_out_keep_their_values_or_are_named(start, tied):
    engine, model = start(tied, enable_updates=True, kv_cache_dtype="float32"), load_reference(tied)
    weights = model.state_dict()
    for name in (NORM, TABLE):
        weights[name] *= 1.5
    engine.update_weights({NORM: weights[NORM], TABLE: weights[TABLE]})
    served = scores(engine)
    assert served == pytest.approx(trainer_scores(model), abs=0.001)
    with pytest.raises(CheckpointError, match=f"{NORM} is missing, and cannot come from disk"):
        engine.update_weights({TABLE: weights[TABLE]})
    assert scores(engine) == served


def test_an_iterator_may_reuse_its_memory(start, tied):
    engine, model = start(tied, enable_updates=True), trained(tied)
    version, buffer = engine.update_weights(model.state_dict()), torch.empty(1 << 16, dtype=torch.bfloat16)
    reused = ((name, buffer[: x.numel()].view(x.shape).copy_(x.data)) for name, x in model.named_parameters())
    assert engine.update_weights(reused) == version


@pytest.mark.parametrize("copy", [False, True])
def test_a_tied_head_is_left_out_as_in_a_saved_model(copy):
    table = np.ones((4, 2), np.float32)
    for head in (table, table[:]):
        arrays = as_arrays({TABLE: table, "lm_head.weight": head}, copy)
        assert list(arrays) == [TABLE]
        assert np.shares_memory(arrays[TABLE], table) != copy
    assert len(as_arrays({TABLE: table, "lm_head.weight": table.copy()}, copy)) == 2


def test_bad_tensors_change_nothing(start, tied):
    engine, ones = start(tied, enable_updates=True), np.ones(72, np.float32)
    before = scores(engine)
    for given, cause in [
        ({}, "no tensors"),
        (3, "named tensors, not int"),
        ([ones], "needs its name"),
        ([(NORM, ones)] * 2, "given twice"),
        ({NORM: [1.0]}, "is a list"),
        ({NORM: ones.astype(np.float64)}, "has type float64"),
        ({NORM: torch.ones(72, device="meta")}, "cannot be read"),
        ({NORM: ones[1:]}, r"has shape \[71\]"),
        ({NORM: ones * np.nan}, "NaN"),
        ({"module.norm.weight": ones}, "no use for: module.norm.weight"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            engine.update_weights(given)
    assert scores(engine) == before
    with pytest.raises(InvalidRequestError, match="enable_updates"):
        start(tied).update_weights({NORM: ones})


@pytest.mark.parametrize("chunk", [1, 7, 1 << 20])
def test_streams_are_those_of_the_safetensors_library(chunk):
    tensors = {"b": torch.randn(3, 5).bfloat16(), "c": torch.tensor(2.0), "a": torch.randn(7, 2).half().T}
    data = safetensors.torch.save({name: x.contiguous() for name, x in tensors.items()}, {"format": "pt"})
    assert b"".join(stream_of(as_arrays(tensors))) == data
    reader = StreamReader(62, StreamMemory())
    for start in range(0, len(data), chunk):
        reader.feed(data[start : start + chunk])
    assert {name: x.tolist() for name, x in reader.finish().items()} == {
        name: x.tolist() for name, x in tensors.items()
    }


def test_a_stream_s_memory_is_used_again_only_once_no_view_of_it_is_left():
    memory = StreamMemory()
    view = memory.take(8192)[64:].view("f4").reshape(-1, 2)
    address, other = view.ctypes.data - 64, memory.take(8192)
    assert other.ctypes.data != address
    del view
    assert memory.take(100).ctypes.data == address
    assert len(memory.take(8193)) == 8193
