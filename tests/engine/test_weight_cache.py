"""Quick starts: what one start keeps on disk must give the next the same bits, whatever happens to it."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.golden import files
from tests.golden.families import DECODERS
from tests.golden.model_cases import PACKINGS, WIDE, load, text
from truestep import CheckpointError, ConfigError, hardware, store
from truestep.backends.native import backend, memory
from truestep.backends.native.weights import Packer
from truestep.checkpoints import tensors, weight_cache
from truestep.checkpoints.gguf.file import COMMON_TYPES
from truestep.engine import packing
from truestep.models.opening import open_checkpoint
from truestep.store import Store

CHAT = [{"role": "user", "content": "Héllo <|im_end|> there"}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The default one. Even tiny models are kept in it, and files count as settled at once."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(weight_cache, "SMALLEST", 0)
    monkeypatch.setattr(weight_cache, "SPARE_DISK", 0)
    monkeypatch.setattr(tensors, "SETTLED_NANOSECONDS", 0)
    return tmp_path / "home/truestep/weights"


@pytest.fixture
def model(tmp_path):
    return files.save_model(tmp_path / "model", DECODERS["llama"])


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.fixture
def packed(monkeypatch):
    return count_calls(monkeypatch, Packer, "_pack")


def reply(engine):
    completion = engine.generate(text("prompt", 30), seed=1, max_tokens=4, ignore_eos=True, logprobs=3)
    return completion.weights_version, completion.choices[0].scores.top_logprobs.tobytes()


def start(model, **settings):
    with load(model, **settings) as engine:
        return reply(engine)


def largest(folder):
    return max(folder.glob("*.truestep"), key=lambda path: path.stat().st_size)


SAVED = {
    "bfloat16": (lambda at: files.save_model(at, DECODERS["llama"]), {}),
    "int4": (lambda at: files.save_model(at, WIDE), {"quantization": "int4"}),
    "self-drafted": (lambda at: files.save_model(at, WIDE), {"speculate": "self"}),
    "reordered": (lambda at: files.save_packed(at, WIDE, **PACKINGS["gptq, reordered"]), {}),
    "gguf": (lambda at: files.save_gguf(at.parent, WIDE, "Q4_K", attn_v="Q6_K"), {"weight_cache": "mapped"}),
    "mixture": (lambda at: files.save_model(at, DECODERS["qwen3_moe"]), {}),
}


@pytest.mark.parametrize("kind", SAVED)
def test_a_second_start_packs_and_hashes_nothing_and_gives_the_same_bits(kind, tmp_path, folder, monkeypatch):
    save, settings = SAVED[kind]
    model = save(tmp_path / "model")
    expected = start(model, **settings | {"weight_cache": "off"})
    assert not folder.exists()
    assert start(model, **settings) == expected
    work = [count_calls(monkeypatch, *place) for place in ((Packer, "_pack"), (tensors.TensorFile, "sha256"))]
    assert start(model, **settings) == expected
    assert work == [[], []]


@pytest.mark.slow
@pytest.mark.parametrize("family", DECODERS)
def test_every_family_starts_again_with_the_same_bits(family, tmp_path, caplog):
    model = files.save_model(tmp_path / "model", DECODERS[family])
    caplog.set_level("INFO", "truestep")
    assert start(model, weight_cache="off") == start(model) == start(model)
    assert caplog.text.count("Mapped the packed weights") == 1


def test_other_settings_get_a_file_of_their_own(model):
    for settings in (
        {},
        {"quantization": "int8"},
        {"quantization": "int8", "quantization_ignore": ["*.o_*"]},
    ):
        assert start(model, **settings) == start(model, weight_cache="off", **settings)


def test_files_that_change_in_place_are_noticed(model):
    before = start(model)
    weights = model / "model.safetensors"
    status = weights.stat()
    while weights.stat().st_ctime_ns == status.st_ctime_ns:  # until the file system's clock has ticked
        with weights.open("r+b") as file:
            file.seek(status.st_size // 4 * 2)
            file.write(bytes(2000))
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert before != start(model) == start(model, weight_cache="off")
    (model / "chat_template.jinja").write_text("x")
    with load(model) as engine:
        assert len(engine.chat(CHAT, max_tokens=1).prompt_token_ids) == 1


def test_a_blob_that_is_mended_under_its_name_is_packed_again(tmp_path):
    """Its name is taken for its hash, so the version cannot tell."""
    good = Path(files.save_gguf(tmp_path, WIDE, "Q4_K"))
    (tmp_path / "blobs").mkdir()
    blob, link = tmp_path / f"blobs/sha256-{'0' * 64}", tmp_path / "blobs/link.gguf"
    link.symlink_to(blob)
    tensor = next(x for x in gguf.GGUFReader(good).tensors if "ffn_down" in x.name)
    data = bytearray(good.read_bytes())
    data[tensor.data_offset : tensor.data_offset + tensor.n_bytes] = bytes(tensor.n_bytes)
    blob.write_bytes(data)
    os.utime(blob, (1, 1))
    damaged = start(link)
    blob.write_bytes(good.read_bytes())
    assert damaged != start(link) == start(link, weight_cache="off")


def test_the_hash_of_a_file_that_was_just_written_is_not_remembered(model, folder, monkeypatch):
    monkeypatch.setattr(tensors, "SETTLED_NANOSECONDS", 10**12)
    hashed = count_calls(monkeypatch, tensors.TensorFile, "sha256")
    assert len({open_checkpoint(str(model), store=Store(folder, 10**9)).version for _ in range(2)}) == 1
    assert len(hashed) == 2


DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "corrupted": lambda data: data[:100] + bytes([data[100] ^ 1]) + data[101:],
    "foreign": lambda data: b"GGUF" + bytes(len(data)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_files_are_made_again(damage, model, folder, packed, caplog):
    expected = start(model)
    for paths in ([largest(folder)], list(folder.glob("*.truestep"))):
        for path in paths:
            path.write_bytes(DAMAGE[damage](path.read_bytes()))
        assert start(model) == start(model) == expected
    assert "will be made again" in caplog.text
    packed.clear()
    assert start(model) == expected
    assert not packed


def test_a_cache_that_cannot_be_written_fails_nothing(model, folder, monkeypatch, caplog):
    expected = start(model, weight_cache="off")
    assert start(model, weight_cache_dir=str(model / "config.json")) == expected
    assert start(model, weight_cache_size="64KiB") == expected
    assert "more than --weight-cache-size" in caplog.text

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(store.os, "pwrite", full)
    assert start(model) == expected
    assert caplog.text.count("No space left") == 1
    monkeypatch.setattr(weight_cache, "SPARE_DISK", 2**60)
    assert start(model) == expected
    assert "the disk has only" in caplog.text


def test_two_first_starts_at_once_leave_one_good_file(model, folder, packed):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(start, [model] * 2)
    packed.clear()
    with load(model, weight_cache="mapped") as engine:
        shutil.rmtree(folder)  # under a running engine
        assert reply(engine) == first == second
    assert not packed


def test_an_update_writes_nothing(model, tmp_path, folder):
    start(model)
    before = set(folder.iterdir())
    with load(model, enable_updates=True) as engine:
        engine.update_weights(files.save_model(tmp_path / "next", DECODERS["llama"], np.float32))
    assert set(folder.iterdir()) == before


def mapped_files():
    return Path("/proc/self/maps").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="needs mremap")
def test_weights_leave_the_file_while_requests_run(tmp_path, folder, monkeypatch):
    model = files.save_model(tmp_path / "model", WIDE)
    expected, moved = start(model), threading.Event()
    with load(model, weight_cache="mapped"):
        assert str(largest(folder)) in mapped_files()
    monkeypatch.setattr(memory, "_MOVED_AT_ONCE", 1 << 16)
    monkeypatch.setattr(backend, "_MOVE_AFTER_SECONDS", 0)
    may_move = threading.Event()

    def move(*args):
        may_move.wait()
        memory.move_to_huge_pages(*args)
        moved.set()

    monkeypatch.setattr(backend, "move_to_huge_pages", move)
    with load(model, enable_prefix_caching=False) as engine:
        may_move.set()
        while not moved.is_set():
            assert reply(engine) == expected
        largest(folder).write_bytes(b"")  # reading a page that is still mapped would now end the process
        assert reply(engine) == expected


def test_a_mixture_larger_than_memory_runs_from_the_file(tmp_path, model, folder, monkeypatch, caplog):
    mixture = files.save_model(tmp_path / "mixture", DECODERS["qwen3_moe"])
    expected, size = start(mixture, weight_cache="off"), open_checkpoint(str(mixture)).weight_bytes
    monkeypatch.setattr(store, "_WINDOW", 1 << 15)
    monkeypatch.setattr(packing, "LEAST_ROOM", 0)
    monkeypatch.setattr("truestep.engine.memory.working_bytes", lambda *_: -(1 << 30))
    monkeypatch.setattr(hardware, "available_memory", lambda: size)
    with pytest.raises(ConfigError, match="the weights need"):
        start(mixture, weight_cache="off")
    with pytest.raises(ConfigError, match=r"do not fit in memory.* --weight-cache-size"):
        start(mixture, weight_cache_size="64KiB")
    for _ in range(2):
        with load(mixture) as engine:
            assert reply(engine) == expected
            assert sys.platform != "linux" or str(largest(folder)) in mapped_files()
    assert "experts are read from" in caplog.text
    monkeypatch.setattr(hardware, "available_memory", lambda: open_checkpoint(str(model)).weight_bytes)
    with pytest.raises(ConfigError, match="the weights need"):  # every token reads all of a dense model
        start(model)


def test_a_stored_tokenizer_and_config_are_those_of_transformers(model):
    def facts(**settings):
        with load(model, **settings) as engine:
            completion = engine.chat(CHAT, seed=1, max_tokens=8)
            return completion.prompt_token_ids, completion.text, engine._served.fingerprint()

    assert facts(weight_cache="off") == facts() == facts()
    with pytest.raises(CheckpointError, match="is not valid"):
        load(model, hf_overrides={"hidden_size": "wide"})


def test_a_second_start_imports_no_slow_library(tmp_path, model):
    models = [str(model), str(files.save_gguf(tmp_path, WIDE, "Q4_K"))]
    for each in models:
        start(each)
    script = f"""
import sys, truestep
for model in {models}:
    with truestep.Engine(model, device="cpu", threads=1, kv_cache_tokens=1024) as engine:
        engine.generate("a", max_tokens=1)
        if model == {models[0]!r}:
            engine.chat({CHAT}, max_tokens=1)
print(*sys.modules)"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "tokenizers" in loaded and not {"transformers", "torch", "gguf", "huggingface_hub"} & {*loaded}


def test_the_common_gguf_types_are_those_of_the_gguf_package():
    for id, entry in COMMON_TYPES.items():
        assert entry == (gguf.GGMLQuantizationType(id).name, *gguf.GGML_QUANT_SIZES[id])
