"""GGUF files: their tensors, their names on the hub, and what is refused."""

import shutil

import huggingface_hub
import numpy as np
import pytest

from tests.checkpoints.editing import assert_same_values, load
from tests.checkpoints.gguf_files import VOCABULARY, save_gguf
from truestep.backends.formats import BLOCK_FORMATS
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.quantization import OnlineQuantization
from truestep.errors import CheckpointError, ConfigError


@pytest.fixture
def path(wide, tmp_path):
    return save_gguf(wide, tmp_path, {"*": "Q8_0"})[0]


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *BLOCK_FORMATS])
def test_values_are_exact(wide, tmp_path, odd_spans, kind):
    assert_same_values(*save_gguf(wide, tmp_path, {"*": kind}))


def test_end_tokens(wide, tmp_path):
    vocabulary = VOCABULARY | {"tokens": ["a", "b", "ab", "<|eot_id|>", "c"], "eom_token_id": 4}
    path, _ = save_gguf(wide, tmp_path, {"*": "F16"}, vocabulary)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0}')  # some other model's
    assert Checkpoint.open(str(path)).eos_token_ids == {2, 3, 4}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"types": {"*": "Q8_0", "ffn_up": "TQ2_0"}}, "ffn_up.weight in model.gguf has type TQ2_0"),
        ({"keys": {"general.architecture": "mamba"}}, "model.gguf has the GGUF architecture 'mamba'"),
        ({"keys": {"split.count": 2}}, "model.gguf is one part of a split"),
        ({"keys": {"llama.expert_count": 8}}, "expert_count=8 in model.gguf"),
        ({"keys": {"llama.rope.dimension_count": 32}}, "dimension_count=32"),
        ({"keys": {"llama.attention.sliding_window": 8}}, "sliding_window=8"),
        ({"keys": {"llama.rope.scaling.type": "longrope"}}, "type='longrope'"),
        ({"keys": {"llama.rope.scaling.attn_factor": 2.0}}, "attn_factor=2.0"),
        ({"keys": {"llama.block_count": None}}, "block_count in model.gguf must be a whole number"),
        ({"keys": {"llama.block_count": 3}}, "layers.2.* is missing from model.gguf"),
        ({"keys": {"llama.feed_forward_length": 256}}, "ffn_gate.weight in model.gguf has shape"),
        ({"keys": {"tokenizer.ggml.tokens": None}}, "model.gguf has no list of"),
        ({"keys": {"tokenizer.ggml.eos_token_id": 9}}, "eos_token_id in model.gguf is not a token"),
        ({"extra": {"blk.0.attn_q_norm.weight": np.ones(4, "f4")}}, "no use for: blk.0.attn_q_norm"),
        ({"extra": {"rope_freqs.weight": np.ones(4, "f4")}}, "rope_freqs.weight in model.gguf has shape"),
    ],
)
def test_refusals(wide, tmp_path, changes, message):
    path, _ = save_gguf(wide, tmp_path, **{"types": {"*": "F16"}} | changes)
    with pytest.raises(CheckpointError, match=message):
        load(path)


def test_a_damaged_file_is_named(path):
    whole = path.read_bytes()
    huge = b"\xff" * 8
    damaged = [whole[:length] for length in (0, 3, 20, 100, 900, 5000, len(whole) - 40)]
    damaged += [b"version https://git-lfs", whole[:8] + huge + whole[16:], whole[:24] + huge + whole[32:]]
    damaged += [b"GGUF" + version + whole[8:] for version in (b"\1\0\0\0", b"\0\0\0\3")]
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match=r"model\.gguf"):
            Checkpoint.open(str(path))


def test_paths(path, tmp_path):
    assert Checkpoint.open("model.gguf", root=tmp_path).version == Checkpoint.open(str(path)).version
    (tmp_path / "plain" / "link.gguf").symlink_to(path)
    for name, options, message in [
        ("link.gguf", {"root": tmp_path / "plain"}, "leads outside"),
        ("../model.gguf", {"root": tmp_path / "plain"}, "leads outside"),
        ("absent.gguf", {}, "there is no file"),
        (str(path), {"revision": "main"}, "is a file"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            Checkpoint.open(name, **options)


def test_hub_names_resolve_from_the_cache(path, tmp_path, monkeypatch):
    repo, commit = tmp_path / "hub" / "models--org--repo", "a" * 40
    snapshot = repo / "snapshots" / commit
    (snapshot / "sub").mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    for name in ("m-q8_0.gguf", "sub/m.Q4_K_M.gguf"):
        shutil.copy(path, snapshot / name)
    for name in (
        "mmproj-Q8_0.gguf",
        "m-BF16.gguf",
        "a-Q4_0.gguf",
        "b-Q4_0.gguf",
        "m-Q6_K-00001-of-00002.gguf",
    ):
        (snapshot / name).touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repo.parent))
    for file in ("Q8_0", "Q4_K_M", "m-q8_0.gguf", "sub/m.Q4_K_M.gguf"):
        assert Checkpoint.open(f"org/repo:{file}").version == Checkpoint.open(str(path)).version
    for kind, message in {"F16": "0 GGUF files", "Q4_0": "a-Q4_0.gguf, b-Q4_0.gguf", "Q6_K": "split"}.items():
        with pytest.raises(CheckpointError, match=message):
            Checkpoint.open(f"org/repo:{kind}")


def test_only_a_file_of_floats_can_be_quantised(wide, path, tmp_path):
    with pytest.raises(ConfigError, match=r"--quantization needs .* is Q8_0"):
        Checkpoint.open(str(path), quantization=OnlineQuantization(8))
    Checkpoint.open(
        str(save_gguf(wide, tmp_path / "floats", {"*": "F16"})[0]), quantization=OnlineQuantization(4)
    )
