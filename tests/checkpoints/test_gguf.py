"""GGUF files: their tensors, their names on the hub, and what is refused."""

import hashlib
import json
import re
import shutil

import gguf
import huggingface_hub
import numpy as np
import pytest
from safetensors.torch import load_file

from tests.checkpoints.editing import assert_same_values, load
from tests.checkpoints.gguf_files import VOCABULARY, save_gguf, write_gguf
from tests.support import families
from truestep.checkpoints.gguf.tensors import TENSOR_TYPES
from truestep.checkpoints.quantization import OnlineQuantization
from truestep.checkpoints.sentence import read_recipe
from truestep.errors import CheckpointError, ConfigError
from truestep.models.opening import open_checkpoint


@pytest.fixture
def path(wide, tmp_path):
    return save_gguf(wide, tmp_path, {"*": "Q8_0"})[0]


@pytest.fixture
def parts(wide, tmp_path):
    save_gguf(wide, tmp_path / "split", {"*": "Q8_0"}, split_max_tensors=8)
    return sorted((tmp_path / "split").glob("*.gguf"))


@pytest.mark.parametrize("kind", TENSOR_TYPES)
def test_values_are_exact(wide, tmp_path, odd_spans, kind):
    assert_same_values(*save_gguf(wide, tmp_path, {"*": kind}))


def test_widening_is_announced(wide, tmp_path, caplog):
    open_checkpoint(str(save_gguf(wide, tmp_path, {"*": "Q4_K", "ffn_up": "IQ3_S"})[0]))
    assert "model.gguf has IQ3_S weights, which have no kernel" in caplog.text


def test_a_split_model_by_any_part_or_its_folder(parts):
    folder = parts[0].parent
    for name in (parts[1], folder):
        assert_same_values(name, folder / "plain")
    shutil.copy(parts[2], parts[1])
    with pytest.raises(CheckpointError, match=f"{parts[1].name} is not part 2 of 3"):
        load(parts[0])
    parts[1].unlink()
    with pytest.raises(CheckpointError, match=f"needs {parts[1].name}, which is missing"):
        load(parts[0])


def test_a_model_in_ollamas_store_is_read_in_place(path, tmp_path, monkeypatch):
    store, digest = tmp_path / "ollama", hashlib.sha256(path.read_bytes()).hexdigest()
    manifest = store / "manifests" / "registry.example" / "library" / "tiny1.5" / "3b"
    for folder in (manifest.parent, store / "blobs"):
        folder.mkdir(parents=True)
    blob = shutil.copy(path, store / "blobs" / f"sha256-{digest}")
    kinds = {"template": "0" * 64, "model": digest}
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{x}", "digest": f"sha256:{kinds[x]}"} for x in kinds
    ]
    manifest.write_text(json.dumps({"layers": layers}))
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    checkpoint = open_checkpoint("tiny1.5:3b")
    assert checkpoint.version == open_checkpoint(str(path)).version
    assert checkpoint.tensors["model.norm.weight"].file.path == blob
    with pytest.raises(CheckpointError, match=r"ollama pull tiny1\.5:8b"):
        open_checkpoint("tiny1.5:8b")
    for content, message in [("{", "Ollama's manifest of"), ('{"layers": []}', "lists 0 GGUF models")]:
        manifest.write_text(content)
        with pytest.raises(CheckpointError, match=message):
            open_checkpoint("tiny1.5:3b")


def test_experts_are_cut_from_their_stacks(tmp_path):
    folder = families.save_family(tmp_path / "plain", "qwen3_moe", mlp_only_layers=[])
    names, stacks = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, 3), {}
    for name, tensor in sorted(load_file(folder / "model.safetensors").items()):
        stored_as = names.get_name(re.sub(r"experts\.\d+", "experts", name), (".weight",))
        stacks.setdefault(stored_as, []).append(tensor.float().numpy())
    tensors = {name: np.stack(stack) if "exps" in name else stack[0] for name, stack in stacks.items()}
    sizes = {"embedding_length": 72, "context_length": 512, "block_count": 3, "attention.key_length": 24}
    sizes |= {
        "attention.head_count": 6,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    sizes |= {"expert_count": 7, "expert_used_count": 3, "expert_feed_forward_length": 44}
    keys = {f"qwen3moe.{key}": value for key, value in sizes.items()}
    keys |= {"general.architecture": "qwen3moe", "tokenizer.ggml.tokens": ["a"]}
    assert_same_values(path := write_gguf(tmp_path / "model.gguf", keys, tensors), folder)
    load(path)
    with pytest.raises(CheckpointError, match=r"exps.weight in model.gguf has shape .* not a stack of 8"):
        load(write_gguf(path, keys | {"qwen3moe.expert_count": 8}, tensors))


def test_a_tower_is_used_only_if_it_is_this_models(wide, tmp_path, caplog):
    path, _ = save_gguf(wide, tmp_path, {"*": "F16"}, VOCABULARY | {"tokens": ["a", "b", "ab", "<image>"]})
    keys = {"general.architecture": "clip", "general.name": "other", "clip.projector_type": "idefics3"}
    tower = write_gguf(tmp_path / "mmproj.gguf", keys | {"clip.vision.projection_dim": 256}, {})
    with pytest.raises(CheckpointError, match=r"embedding_length in mmproj\.gguf must be"):
        load(path)
    shutil.copy(path, tmp_path / "other.gguf")
    load(path)
    assert "mmproj.gguf is another model's tower" in caplog.text
    tower.write_bytes(tower.read_bytes()[:50])
    with pytest.raises(CheckpointError, match=r"mmproj\.gguf is not a whole GGUF file"):
        load(path)


def test_a_pooling_type_makes_an_embedder(wide, tmp_path):
    path, _ = save_gguf(wide, tmp_path, {"*": "F16"}, keys={"llama.pooling_type": 3})
    recipe = read_recipe(open_checkpoint(str(path)))
    assert (recipe.modes, recipe.normalize) == (("lasttoken",), True)


def test_end_tokens(wide, tmp_path):
    vocabulary = VOCABULARY | {"tokens": ["a", "b", "ab", "<|eot_id|>", "c"], "eom_token_id": 4}
    path, _ = save_gguf(wide, tmp_path, {"*": "F16"}, vocabulary)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0}')  # some other model's
    assert open_checkpoint(str(path)).eos_token_ids == {2, 3, 4}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"extra": {"counts": np.ones(4, "i4")}}, "counts in model.gguf has type I32"),
        ({"keys": {"general.architecture": "clip"}}, "model.gguf is a vision tower alone"),
        ({"keys": {"llama.final_logit_softcapping": 30.0}}, "softcapping=30.0"),
        ({"keys": {"llama.block_count": 2**30}}, "block_count in model.gguf must be"),
        ({"extra": {"blk.0.attn_qkv.weight": np.ones((512, 256), "f4")}}, "two forms of one tensor"),
        ({"extra": {"blk.0.attn_qkv.bias": np.ones(200, "f4")}}, "attn_qkv.bias in model.gguf has shape"),
        ({"keys": {"general.architecture": "mamba"}}, "model.gguf has the GGUF architecture 'mamba'"),
        ({"keys": {"split.count": 2}}, "model.gguf is one part of a split"),
        ({"keys": {"llama.expert_count": 8}}, "expert_used_count in model.gguf must be"),
        ({"keys": {"llama.rope.dimension_count": 32}}, "dimension_count=32"),
        ({"keys": {"llama.attention.sliding_window": 8}}, "sliding_window=8"),
        ({"keys": {"llama.rope.scaling.type": "longrope"}}, "type='longrope'"),
        ({"keys": {"llama.rope.scaling.attn_factor": 2.0}}, "attn_factor=2.0"),
        ({"keys": {"llama.attention.rope_pattern": [True, False]}}, "rope_pattern="),
        ({"keys": {"llama.classifier_free_guidance": True}}, "classifier_free_guidance=True"),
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


def test_granite_without_rope_is_refused(tmp_path):
    sizes = ("embedding_length", "context_length", "feed_forward_length", "attention.key_length")
    keys = dict.fromkeys(sizes, 32) | {"block_count": 1, "attention.head_count": 1}
    metadata = {f"granite.{key}": value for key, value in (keys | {"rope.scaling.finetuned": False}).items()}
    metadata |= {"general.architecture": "granite", "tokenizer.ggml.tokens": ["a"]}
    path = write_gguf(tmp_path / "model.gguf", metadata, {"token_embd.weight": np.ones((1, 32), "f4")})
    with pytest.raises(CheckpointError, match="finetuned=False"):
        load(path)


def test_a_count_of_parts_must_be_whole(wide, tmp_path):
    path, _ = save_gguf(wide, tmp_path, {"*": "F16"}, keys={"split.count": 2.0})
    with pytest.raises(CheckpointError, match="is one part of a split"):
        load(path.rename(tmp_path / "model-00001-of-00002.gguf"))


def test_a_damaged_file_is_named(path):
    whole = path.read_bytes()
    huge = b"\xff" * 8
    damaged = [whole[:length] for length in (0, 3, 20, 100, 900, 5000, len(whole) - 40)]
    damaged += [b"version https://git-lfs", whole[:8] + huge + whole[16:], whole[:24] + huge + whole[32:]]
    damaged += [b"GGUF" + version + whole[8:] for version in (b"\1\0\0\0", b"\0\0\0\3")]
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match=r"model\.gguf"):
            open_checkpoint(str(path))


def test_paths(path, tmp_path):
    assert open_checkpoint("model.gguf", root=tmp_path).version == open_checkpoint(str(path)).version
    (tmp_path / "plain" / "link.gguf").symlink_to(path)
    for name, options, message in [
        ("link.gguf", {"root": tmp_path / "plain"}, "leads outside"),
        ("../model.gguf", {"root": tmp_path / "plain"}, "leads outside"),
        ("absent.gguf", {}, "there is no file"),
        (str(path), {"revision": "main"}, "is a file"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            open_checkpoint(name, **options)


def test_hub_names_resolve_from_the_cache(path, parts, tmp_path, monkeypatch):
    repo, commit = tmp_path / "hub" / "models--org--repo", "a" * 40
    snapshot = repo / "snapshots" / commit
    (snapshot / "sub").mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    for name in ("m-q8_0.gguf", "sub/m.Q4_K_M.gguf"):
        shutil.copy(path, snapshot / name)
    for name in ("mmproj-Q8_0.gguf", "m-BF16.gguf", "a-Q4_0.gguf", "b-Q4_0.gguf"):
        (snapshot / name).touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repo.parent))
    for file in ("Q8_0", "Q4_K_M", "m-q8_0.gguf", "sub/m.Q4_K_M.gguf"):
        assert open_checkpoint(f"org/repo:{file}").version == open_checkpoint(str(path)).version
    for name in ("hf.co/org/repo:q8_0", "hf.co/org/repo"):
        assert open_checkpoint(name).version == open_checkpoint(str(path)).version
    for part in parts:
        shutil.copy(part, snapshot / "sub" / part.name.replace("model", "m-UD-Q6_K"))
    assert open_checkpoint("org/repo:Q6_K").version == open_checkpoint(str(parts[0])).version
    for kind, message in {"F16": "0 GGUF files", "Q4_0": "a-Q4_0.gguf, b-Q4_0.gguf"}.items():
        with pytest.raises(CheckpointError, match=message):
            open_checkpoint(f"org/repo:{kind}")


def test_only_a_file_of_floats_can_be_quantised(wide, path, tmp_path):
    with pytest.raises(ConfigError, match=r"--quantization needs .* is Q8_0"):
        open_checkpoint(str(path), quantization=OnlineQuantization(8))
    open_checkpoint(
        str(save_gguf(wide, tmp_path / "floats", {"*": "F16"})[0]), quantization=OnlineQuantization(4)
    )
