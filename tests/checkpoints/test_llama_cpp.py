"""Files from llama.cpp's own tools, against the folders that they were made from.

LLAMA_CPP names a copy of its source, and `llama-quantize` must be on the PATH.
"""

import json
import math
import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from numpy.testing import assert_allclose
from safetensors.torch import load_file

from tests.backends.native_harness import feed, normal
from tests.checkpoints.compressing import save_compressed
from tests.checkpoints.editing import edit_json, edit_tensors
from tests.embeddings.test_reranking import save_judge
from tests.engine.test_draft_layer import Reference as DraftReference
from tests.models.harness import Chunk, LoadedModel, open_cache, random_ids
from tests.support import embedders, families, vision
from tests.support.gemma import KINDS, save_gemma
from truestep import CheckpointError, ConfigError, Engine
from truestep.backends.cache import group_layers
from truestep.backends.eager.backend import EagerBackend
from truestep.backends.native.backend import NativeBackend
from truestep.checkpoints.gguf.file import GgufFile
from truestep.checkpoints.weights import Weights
from truestep.models.draft_layer import load_draft_layer
from truestep.models.opening import open_checkpoint
from truestep.text.tokenizer import Tokenizer

SOURCE = Path(os.environ.get("LLAMA_CPP", ""))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SOURCE.name, reason="LLAMA_CPP is not set")]

SEPARATOR = "\n__ggml_vocab_test__\n"
IDS = random_ids(80)
DEFAULT_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
NO_WINDOW = {"sliding_window": None}
QWEN = NO_WINDOW | {"use_sliding_window": False}
GEMMA3 = {"query_pre_attn_scalar": 24, "num_hidden_layers": 6, "layer_types": None, "vocab_size": 301}
YARN = families.MINISTRAL3["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 1.0}
# What each family's tiny config must change, since GGUF has no key for it.
TEXT = {
    "llama": {},
    "mistral": NO_WINDOW,
    "mixtral": NO_WINDOW,
    "qwen2": QWEN,
    "qwen3": QWEN,
    "qwen3_moe": QWEN | {"mlp_only_layers": []},
    "qwen3_5_text": {},
    "qwen3_5_moe_text": {},
    "qwen3_next": {"norm_topk_prob": True, "mlp_only_layers": []},
    "gemma": {},
    "gemma2": {"query_pre_attn_scalar": 24},
    "gemma3_text": GEMMA3,
    "phi": {"intermediate_size": 4 * 72, "num_key_value_heads": 6},
    "phi3": {},
    "gpt2": {"n_ctx": 512},
    "smollm3": QWEN | {"mlp_bias": False},
    "olmo2": {},
    "olmo3": {},
    "granite": {},
    "ministral3": NO_WINDOW | {"rope_parameters": YARN},
    "gemma4_text": {},
    "gemma4": {},
    "gpt_oss": {"swiglu_limit": 7.0},
    "deepseek_v3": {"rope_parameters": families.YARN | {"mscale": 0.8, "mscale_all_dim": 0.8}},
    "glm4_moe_lite": {"rope_interleave": True, "first_k_dense_replace": 1},
    "glm4_moe": {},
    "minimax_m2": {},
    "nemotron_h": {"hybrid_override_pattern": "M*EME", "mamba_head_dim": 32, "num_hidden_layers": 5},
    "granitemoehybrid": {},
    "lfm2": {},
}
EMBEDDER_FIELDS = {
    "roberta": {"hidden_act": "gelu"},
    "gemma3_text": {"layer_types": ["sliding_attention"] * 2},
    # The converter reads the fields of the checkpoint's own code.
    "nomic_bert": {
        "n_positions": 2048,
        "activation_function": "swiglu",
        "causal": False,
        "prenorm": False,
    }
    | dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved"), False)
    | {"rotary_emb_fraction": 1.0, "rotary_emb_base": 1000, "rotary_emb_scale_base": None},
}
NO_DRAFT = ("qwen3_5", "qwen3_next")
WIDE = {"hidden_size": 256, "head_dim": 64, "num_attention_heads": 4, "intermediate_size": 256}
WIDE_DELTA = WIDE | {"linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
WIDE_DELTA |= {"rope_parameters": vision.HYBRID["rope_parameters"] | {"mrope_section": [6, 5, 5]}}
WIDE_EXPERTS = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}


@pytest.fixture(scope="module")
def convert():
    command = [sys.executable, Path(__file__).with_name("run_converter.py"), SOURCE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(folder, path, *options, kind="f32", drafts=False):
            path.parent.mkdir(exist_ok=True)
            family = json.loads((folder / "config.json").read_text())["model_type"]
            if family.startswith(NO_DRAFT) and "--mmproj" not in options and not drafts:
                options += ("--no-mtp",)
            arguments = [str(folder), "--outfile", str(path), "--outtype", kind, *options]
            print(json.dumps(arguments), file=process.stdin, flush=True)
            failure = json.loads(process.stdout.readline())
            assert failure is None, failure
            return path

        yield run


@pytest.fixture(scope="module")
def native():
    backend = NativeBackend(threads=2)
    yield backend
    backend.close()


def scores(backend, model):
    return LoadedModel(backend, model).logprobs(Chunk(IDS))


def quantize(source, path, kind):
    subprocess.run(
        ["llama-quantize", "--allow-requantize", source, path, kind], check=True, capture_output=True
    )
    return path


def assert_damage_is_named(path, load):
    """With one key or one tensor of the file spoilt, the model loads, or is refused by that file's name."""
    parse, generator, faults = GgufFile._parse, random.Random(0), []

    def spoil(file, fields):
        tensors = parse(file, fields)
        if file.path != path:
            return tensors
        if generator.random() < 0.7:
            key = generator.choice(
                [key for key in file.metadata if not key.startswith(("general", "tokenizer"))]
            )
            file.metadata[key] = generator.choice([None, 0, -1, 1, 3, 2**30, 0.5, "x", [], [1, "x"], [2] * 9])
            damage[:] = key, file.metadata[key]
        else:
            name, tensor = generator.choice(list(tensors.items()))
            shapes = [None, tensor.shape[::-1], (1, *tensor.shape), (math.prod(tensor.shape),)]
            damage[:] = name, (shape := generator.choice(shapes))
            tensors = {**tensors, name: shape and replace(tensor, shape=shape)}
        return {name: tensor for name, tensor in tensors.items() if tensor}

    with mock.patch.object(GgufFile, "_parse", spoil):
        for _ in range(30):
            damage = []
            try:
                load()
            except Exception as error:
                if not isinstance(error, CheckpointError) or path.name not in str(error):
                    faults.append(f"{damage}: {error!r}")
    assert not faults, "\n".join(faults)


def save(folder, family, **config):
    families.save_family(folder, family, **TEXT[family] | config)
    if family.startswith(("gemma3", "gemma4")):  # the converter cuts the table to the tokenizer's size
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        tokenizer["model"]["vocab"] |= {f"x{id}": id for id in range(259, families.VOCAB)}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    if family == "granitemoehybrid":  # the converter knows only the published names
        edit_json(folder / "config.json", layer_types=["mamba", "attention", "mamba"])
    return folder


@pytest.mark.parametrize("family", TEXT)
def test_a_file_scores_as_its_folder(convert, native, tmp_path, family):
    folder = save(tmp_path / "folder", family)
    assert_allclose(
        scores(native, convert(folder, tmp_path / "model.gguf")), scores(native, folder), atol=2e-4
    )
    assert_damage_is_named(tmp_path / "model.gguf", lambda: LoadedModel(native, tmp_path / "model.gguf"))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_moe_text"])
def test_fused_and_split_files(convert, native, tmp_path, family):
    folder, options = save(tmp_path / "folder", family), ["--fuse-qkv"]
    if family == "qwen3_5_moe_text":
        options.append("--fuse-gate-up-exps")
    convert(folder, tmp_path / "parts" / "model.gguf", *options, "--split-max-tensors", "9")
    assert len(list((tmp_path / "parts").iterdir())) > 2
    assert_allclose(scores(native, tmp_path / "parts"), scores(native, folder), atol=2e-4)


@pytest.mark.parametrize(
    ("family", "config", "kind"),
    [
        ("qwen3_moe", WIDE | WIDE_EXPERTS, "Q4_K_M"),
        ("qwen3_5_text", WIDE_DELTA, "Q4_K_M"),
        ("qwen3_5_text", WIDE_DELTA, "IQ3_S"),
        ("qwen3_5_moe_text", WIDE_DELTA | WIDE_EXPERTS, "IQ4_XS"),
        ("qwen3_next", WIDE_DELTA | WIDE_EXPERTS, "Q5_K_M"),
        ("gemma3_text", WIDE | {"query_pre_attn_scalar": 64}, "Q3_K_M"),
        (
            "phi3",
            {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 256} | DEFAULT_ROPE,
            "Q6_K",
        ),
        ("gpt2", {"hidden_size": 256, "num_attention_heads": 4}, "Q4_0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_quantised_file_scores_as_its_values(convert, native, tmp_path, family, config, kind):
    if not shutil.which("llama-quantize"):
        pytest.skip("llama-quantize is not on the PATH")
    floats = convert(save(tmp_path / "folder", family, **config), tmp_path / "floats.gguf")
    quantized = quantize(floats, tmp_path / "quantized.gguf", kind)
    expected = scores(native, quantize(quantized, tmp_path / "values.gguf", "F32"))
    assert open_checkpoint(str(quantized)).quantized_as()
    assert_allclose(scores(EagerBackend(threads=1), quantized), expected, atol=5e-4)
    assert np.median(np.abs(scores(native, quantized) - expected)) < 0.08 * expected.std()


def test_gpt_oss_in_mxfp4_from_both_kinds_of_file(convert, native, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = save(tmp_path / "plain", "gpt_oss", hidden_size=96, intermediate_size=64)
    packed, generator = shutil.copytree(plain, tmp_path / "packed"), torch.Generator().manual_seed(0)
    for name, tensor in load_file(plain / "model.safetensors").items():
        if tensor.ndim == 3:
            shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
            blocks = torch.randint(256, (*shape, 16), generator=generator).byte()
            scales = torch.randint(121, 124, shape, generator=generator).byte()
            edit_tensors(
                packed / "model.safetensors", {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            )
            edit_tensors(plain / "model.safetensors", {name: convert_moe_packed_tensors(blocks, scales)})
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    expected = families.logprobs(families.load_reference(plain), IDS)
    assert_allclose(scores(EagerBackend(threads=1), packed), expected, atol=5e-4)
    assert_allclose(
        scores(native, convert(packed, tmp_path / "model.gguf")), scores(native, packed), atol=0.02
    )


def test_a_reranker_gives_the_folders_scores(convert, tmp_path):
    folder, results = embedders.save_cross_encoder(tmp_path / "folder", "xlm-roberta"), []
    # As RoBERTa, for which the converter needs no sentencepiece model.
    edit_json(
        folder / "config.json", model_type="roberta", architectures=["RobertaForSequenceClassification"]
    )
    for model in (folder, convert(folder, tmp_path / "model.gguf")):
        with Engine(model, threads=2) as engine:
            results.append(engine.rerank("Cats", embedders.TEXTS[1:3]))
    assert_allclose(results[1], results[0], atol=1e-5)


@pytest.mark.parametrize("tied", [True, False])
def test_qwen3_reranker_gives_the_folders_scores(convert, native, tmp_path, tied):
    # The converter knows it by the folder's name.
    folder = save_judge(tmp_path / "Qwen3-Reranker", tie_word_embeddings=tied, **QWEN)
    path, results = convert(folder, tmp_path / "model.gguf"), []
    assert "cls.output.weight" in GgufFile(path, path.name).tensors
    for model, task in ((folder, "rerank"), (path, "rerank"), (path, "auto")):
        with Engine(model, threads=2, task=task) as engine:
            results.append(engine.rerank("Cats", embedders.TEXTS[1:3]))
    assert_allclose(results[1:], [results[0]] * 2, atol=1e-5)
    with pytest.raises(ConfigError, match="can only rerank"):
        Engine(path, task="generate")
    assert_damage_is_named(path, lambda: LoadedModel(native, path))


def test_nvfp4_keeps_its_factors(convert, tmp_path):
    compressed, _ = save_compressed(save(tmp_path / "folder", "qwen3", **WIDE), tmp_path, "NVFP4")
    path, eager = convert(compressed, tmp_path / "model.gguf"), EagerBackend(threads=1)
    assert open_checkpoint(str(path)).quantized_as() == "NVFP4"
    assert_allclose(scores(eager, path), scores(eager, compressed), atol=5e-4)


@pytest.mark.parametrize("family", vision.CONFIGS)
def test_a_tower_gives_the_folders_reply(convert, native, tmp_path, family):
    tower = {"qwen2_5_vl": {"window_size": 112}, "qwen2_vl": {"depth": 3}}.get(family, {})
    text = {"mlp_only_layers": []} if family == "qwen3_vl_moe" else {}
    if not family.startswith("qwen"):
        text = {"architectures": ["LlamaForCausalLM"]}
    folder = vision.save_tiny_vlm(tmp_path / "folder", family, vision_config=tower, text_config=text)
    published = shutil.copytree(folder, tmp_path / "published")
    if family == "qwen3_vl_moe":  # whose experts were published as [experts, inputs, outputs]
        tensors = load_file(folder / "model.safetensors")
        turned = {name: x.mT.contiguous() for name, x in tensors.items() if ".experts." in name}
        edit_tensors(published / "model.safetensors", turned)
    path = convert(published, tmp_path / "files" / "model.gguf")
    convert(folder, tmp_path / "files" / "mmproj-model.gguf", "--mmproj")
    content = [{"type": "image", "image": vision.random_image(70, 45)}, {"type": "text", "text": "What?"}]
    # The file does not hold the range of sizes for Qwen's towers.
    sizes = {"min_pixels": 256, "max_pixels": 6400} if family.startswith("qwen") else {}
    replies = []
    for model in (folder, path):
        with Engine(model, threads=2, kv_cache_tokens=1024, mm_processor_kwargs=sizes) as engine:
            replies.append(
                engine.chat([{"role": "user", "content": content}], max_tokens=4, seed=0, logprobs=0)
            )
    assert replies[0].token_ids == replies[1].token_ids
    assert_allclose(*(reply.choices[0].scores.token_logprobs for reply in replies), atol=3e-3)
    assert_damage_is_named(path.with_name("mmproj-model.gguf"), lambda: LoadedModel(native, path))


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "glm4_moe", "glm4_moe_lite"]
)
def test_a_draft_layer_computes_as_the_folders(convert, native, tmp_path, family):
    folder = save(tmp_path / "folder", family)
    DraftReference(folder).save(folder)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    path = convert(folder, tmp_path / "files" / "model.gguf", drafts=True)
    assert_allclose(scores(native, path), scores(native, folder), atol=2e-4)
    states = []
    for model in (folder, path):
        checkpoint = open_checkpoint(str(model))
        layer = load_draft_layer(checkpoint.config, Weights(checkpoint, native))
        cache = open_cache(native, group_layers([layer.layer.attention.spec]), "float32")
        rows = feed(normal(9, 2 * layer.width), blocks=np.zeros((2, 1), np.int32))
        states.append(native.compile(layer.forward, None, cache).run(rows).hidden)
    assert_allclose(*states, atol=2e-4)


def test_gemma3s_tower_gives_the_folders_reply(convert, native, tmp_path):
    tower = {"image_size": 48, "patch_size": 4, "vision_use_head": False} | vision.SIGLIP
    text = families.SHARED | families.TEXT_CONFIGS["gemma3"] | GEMMA3 | {"vocab_size": 270}
    # The converter takes only the published pooling, over 4 × 4 patches.
    folder = save_gemma(
        tmp_path / "folder", "gemma3", text_config=text, vision_config=tower, mm_tokens_per_image=9
    )
    half = [0.5] * 3
    edit_json(folder / "preprocessor_config.json", image_seq_length=9, image_mean=half, image_std=half)
    path = convert(folder, tmp_path / "files" / "model.gguf")
    convert(folder, path.with_name("mmproj-model.gguf"), "--mmproj")
    chat, replies = (
        [{"role": "user", "content": [{"type": "image", "image": vision.random_image(70, 45)}]}],
        [],
    )
    for model in (folder, path):
        with Engine(model, threads=2, kv_cache_tokens=1024) as engine:
            replies.append(engine.chat(chat, max_tokens=4, seed=0, logprobs=0))
    assert replies[0].prompt_token_ids == replies[1].prompt_token_ids
    assert_allclose(*(reply.choices[0].scores.token_logprobs for reply in replies), atol=3e-3)
    assert_damage_is_named(path.with_name("mmproj-model.gguf"), lambda: LoadedModel(native, path))


@pytest.mark.parametrize("kind", ["gemma4", "gemma4 E", "gemma4 unified"])
def test_gemma4s_tower_gives_the_folders_reply(convert, native, tmp_path, kind):
    small = kind == "gemma4 E"
    text = families.SHARED | KINDS[kind][1] | {"pad_token_id": 0, "vocab_size": 270, "sliding_window": 24}
    text["use_bidirectional_attention"] = None if small else "vision"
    if small:
        text["vocab_size_per_layer_input"] = 270
    sound = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
    sound = {"gemma4": None, "gemma4 E": sound, "gemma4 unified": {"audio_embed_dim": 32}}[kind]
    folder = save_gemma(tmp_path / "folder", kind, text_config=text, audio_config=sound)
    published = {
        "<start_of_image>": "<|image>",
        "<end_of_image>": "<image|>",
        "<image_soft_token>": "<|image|>",
    }
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        for ours, theirs in published.items():
            (folder / name).write_text((folder / name).read_text().replace(ours, theirs))
    images = {"patch_size": 2, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    edit_json(folder / "processor_config.json", image_processor=images)
    path = convert(folder, tmp_path / "files" / "model.gguf")
    tower = convert(folder, path.with_name("mmproj-model.gguf"), "--mmproj")
    assert any(name.startswith("a.") for name in GgufFile(tower, tower.name).tensors) == small
    chat = [{"role": "user", "content": [{"type": "image", "image": vision.random_image(70, 45)}]}]
    replies = []
    for model in (folder, path):
        with Engine(model, threads=2, kv_cache_tokens=1024) as engine:
            replies.append(engine.chat(chat, max_tokens=4, seed=0, logprobs=0))
    assert replies[0].prompt_token_ids == replies[1].prompt_token_ids
    assert_allclose(*(reply.choices[0].scores.token_logprobs for reply in replies), atol=3e-3)
    assert_damage_is_named(tower, lambda: LoadedModel(native, path))


@pytest.mark.parametrize("family", ["MiniLM", "roberta", "nomic_bert", "modernbert", "gemma3_text", "qwen3"])
def test_an_embedder_gives_the_folders_vectors(convert, tmp_path, family):
    minilm = Path(
        snapshot_download(embedders.MINILM, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    )
    if family == "MiniLM":
        folder = minilm
    elif family == "nomic_bert":  # the converter wants a WordPiece tokenizer
        folder = embedders.save_tiny_model(tmp_path / "folder", family, vocab_size=30522)
        for name in ("tokenizer.json", "tokenizer_config.json", "modules.json"):
            shutil.copyfile(minilm / name, folder / name)
        shutil.copytree(minilm / "1_Pooling", folder / "1_Pooling")
    elif family == "gemma3_text":
        folder = embedders.save_tiny_embedder(tmp_path / "folder", family, ["mean"], dense=True)
        # GGUF holds no bias and no activation for these.
        edit_json(
            folder / "3_Dense/config.json", bias=False, activation_function="torch.nn.modules.linear.Identity"
        )
        edit_tensors(folder / "3_Dense/model.safetensors", {"linear.bias": None})
    else:
        folder = embedders.save_tiny_embedder(
            tmp_path / "folder", family, ["lasttoken" if family == "qwen3" else "cls"]
        )
    if family in EMBEDDER_FIELDS:
        edit_json(folder / "config.json", **EMBEDDER_FIELDS[family])
    texts, vectors = [text for text in embedders.TEXTS if "<pad>" not in text], []
    for model in (folder, convert(folder, tmp_path / "model.gguf", "--sentence-transformers-dense-modules")):
        with Engine(model, threads=2) as engine:
            vectors.append(engine.embed(texts))
    assert_allclose(vectors[1], vectors[0], atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        *("bert-bge", "deepseek-coder", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "mpt"),
        *("phi-3", "qwen2", "qwen35", "refact", "starcoder", "command-r", "deepseek-llm", "falcon"),
    ],
)
def test_vocabularies(name):
    path = SOURCE / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.from_gguf(GgufFile(path, name).metadata, name)
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split())), text
