"""A damaged model is refused with a `CheckpointError`, or else it runs. `make fuzz` adds the sanitizers."""

import json
import shutil
from contextlib import suppress

import gguf
import numpy as np
import pytest

from tests.checkpoints import mutations
from tests.checkpoints.gguf_files import write_gguf
from tests.fuzz.damage import COUNT, scribble, survive
from tests.golden import files
from tests.golden.families import DECODERS, llama
from tests.golden.model_cases import PACKINGS, load, text
from truestep import CheckpointError, InvalidRequestError
from truestep.checkpoints.gguf.file import GgufFile
from truestep.checkpoints.gguf.tensors import TENSOR_TYPES
from truestep.checkpoints.inventory import stored_models
from truestep.named_tensors import StreamMemory, StreamReader

pytestmark = pytest.mark.slow

# K-quants need inputs in multiples of 256.
MODEL = llama(width=256, inner=256, heads=4, head_dim=64)
SAFETENSORS = (
    mutations.edit_safetensors_header,
    scribble,
    mutations.edit_safetensors_header,
    mutations.truncate,
)


def run(model, **settings):
    with load(model, 128, max_num_seqs=1, weight_cache="off", **settings) as engine:
        if engine._served.prompter.takes_images:
            image = engine._served.tokenizer.encode("<image>")
            engine.generate([5, *image], images=[np.zeros((20, 20, 3), np.uint8)], max_tokens=2, seed=0)
        else:
            engine.generate(text("prompt", 20), max_tokens=2, seed=0)


def survive_in(file, changes, model, count=COUNT):
    def use(data):
        file.unlink()
        file.write_bytes(data)
        with suppress(InvalidRequestError):  # sizes that are odd but valid may leave no room for the prompt
            run(model)

    whole = file.read_bytes()
    run(model)
    survive(whole, changes, use, CheckpointError, count)
    file.write_bytes(whole)


def gguf_edits(path):
    """Changes that reach past the vocabulary: a byte of a key's or a tensor's entry."""
    reader, whole = gguf.GGUFReader(path), path.read_bytes()
    keys = [field for name, field in reader.fields.items() if not name.startswith("GGUF.")]
    entries = [*keys, *(tensor.field for tensor in reader.tensors)]

    def edit_entry(data, rng):
        entry = rng.choice(entries)
        size = sum(part.nbytes for part in entry.parts)
        place = entry.offset + rng.randrange(8 + len(entry.name), min(size, 8 + len(entry.name) + 32))
        value = rng.choice([0, 1, 2, 8, 12, 128, 255, whole[place] ^ 1])
        return data[:place] + bytes([value]) + data[place + 1 :], f"{entry.name}: byte {place} = {value}"

    return edit_entry, scribble, edit_entry, mutations.truncate


@pytest.mark.parametrize("type_name", TENSOR_TYPES)
def test_a_gguf_file(tmp_path, type_name):
    path = files.save_gguf(tmp_path, MODEL, type_name)
    survive_in(path, gguf_edits(path), path, max(COUNT // 3, 4))


def save_with_tower(folder):
    """A Llama, and an `mmproj` file of Idefics3's kind beside it."""
    path = files.save_gguf(folder, MODEL, "Q8_0")
    reader, width, inner = gguf.GGUFReader(path), 32, 64
    keys = GgufFile(path, path.name).metadata
    keys["tokenizer.ggml.token_type"] = [
        3 if x[0] == "<" != x[-1] else 1 for x in keys["tokenizer.ggml.tokens"]
    ]
    tensors = {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}
    path.unlink()
    write_gguf(path, keys, tensors)

    shapes = {"v.patch_embd": (width, 3, 4, 4), "v.post_ln": (width,)}
    shapes |= {f"v.blk.0.attn_{part}": (width, width) for part in ("q", "k", "v", "out")}
    shapes |= {"v.blk.0.ln1": (width,), "v.blk.0.ln2": (width,)}
    shapes |= {"v.blk.0.ffn_up": (inner, width), "v.blk.0.ffn_down": (width, inner)}
    shapes = {f"{name}.weight": x for name, x in shapes.items()} | {
        f"{x}.bias": shapes[x][:1] for x in shapes
    }
    shapes |= {"v.position_embd.weight": (16, width), "mm.model.fc.weight": (256, 4 * width)}
    sizes = {"embedding_length": width, "feed_forward_length": inner, "patch_size": 4, "image_size": 16}
    sizes |= {"block_count": 1, "attention.head_count": 2, "projector.scale_factor": 2}
    sizes |= {
        "preproc_image_size": 16,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "projection_dim": 256,
    }
    keys = {
        "general.architecture": "clip",
        "clip.projector_type": "idefics3",
        "clip.has_vision_encoder": True,
    }
    keys |= {"clip.use_gelu": True} | {f"clip.vision.{name}": value for name, value in sizes.items()}
    tensors = {name: files.weights(name, shape) for name, shape in shapes.items()}
    return path, write_gguf(folder / "mmproj.gguf", keys, tensors)


def test_an_mmproj_file(tmp_path):
    path, tower = save_with_tower(tmp_path)
    with load(path) as engine:
        assert engine._served.prompter.takes_images
    survive_in(tower, gguf_edits(tower), path, 2 * COUNT)


def test_a_part_of_a_split_gguf_file(tmp_path):
    whole = files.save_gguf(tmp_path, MODEL, "Q4_0")
    tensors = {x.name: (x.data, x.tensor_type) for x in gguf.GGUFReader(whole).tensors}
    (folder := tmp_path / "parts").mkdir()
    write_gguf(folder / "model.gguf", GgufFile(whole, whole.name).metadata, tensors, split_max_tensors=8)
    first, second, *_ = sorted(folder.iterdir())
    survive_in(second, gguf_edits(second), first)


@pytest.mark.parametrize("form", ["fp8", "nvfp4", "gptq, reordered", "awq"])
def test_a_quantised_checkpoint(tmp_path, form):
    if form in PACKINGS:
        files.save_packed(tmp_path, MODEL, **PACKINGS[form])
    else:
        files.save_scaled(tmp_path, MODEL, form)
    survive_in(tmp_path / "model.safetensors", SAFETENSORS, tmp_path)
    survive_in(tmp_path / "config.json", (mutations.truncate, *[edit_quantization] * 9), tmp_path, COUNT // 2)


def edit_quantization(data, rng):
    config = json.loads(data)
    damaged, what = mutations.edit_json(json.dumps(config["quantization_config"]).encode(), rng)
    return json.dumps(config | {"quantization_config": json.loads(damaged)}).encode(), what


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "W8A16", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4"])
def test_a_compressed_tensors_checkpoint(tmp_path, preset):
    from tests.checkpoints.compressing import save_compressed  # it imports torch

    folder, _ = save_compressed(files.save_model(tmp_path / "source", MODEL), tmp_path, preset)
    survive_in(folder / "model.safetensors", SAFETENSORS, folder, COUNT // 2)
    survive_in(folder / "config.json", (mutations.truncate, *[edit_quantization] * 9), folder)


def test_an_ollama_manifest(tmp_path, monkeypatch):
    blobs, manifest = tmp_path / "blobs", tmp_path / "manifests/registry.example/library/tiny/1b"
    for folder in (blobs, manifest.parent):
        folder.mkdir(parents=True)
    layers = []
    for kind, path in zip(("model", "projector"), save_with_tower(tmp_path), strict=True):
        digest = kind[0].encode().hex() * 32
        shutil.move(path, blobs / f"sha256-{digest}")
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def odd_digest(data, rng):
        digest = rng.choice(["", ".", "..", "sha256:\0", "x" * 5000, "\ud83e", "../blobs"])
        changed = json.loads(data)
        rng.choice(changed["layers"])["digest"] = digest
        return json.dumps(changed).encode(), f"digest = {digest!r:.40}"

    def use(data):
        manifest.write_bytes(data)
        stored_models()
        run("tiny:1b")

    changes = (mutations.edit_json, odd_digest, scribble, mutations.truncate)
    survive(json.dumps({"layers": layers}).encode(), changes, use, CheckpointError, 3 * COUNT)


def test_a_stream_of_weights(tmp_path):
    whole = (files.save_model(tmp_path, DECODERS["llama"]) / "model.safetensors").read_bytes()
    with load(tmp_path, enable_updates=True) as engine:
        updates, memory = engine._served.updates, StreamMemory()

        def use(data):
            reader, start = StreamReader(updates.max_bytes, memory), 0
            for size in (3, 6, 1, 900, 70_000, len(data)):
                reader.feed(data[start : start + size])
                start += size
            updates.update_weights(reader.finish(), None, None)
            engine.generate(text("prompt", 20), max_tokens=2, seed=0)

        survive(whole, SAFETENSORS, use, CheckpointError, 3 * COUNT)
        use(whole)
