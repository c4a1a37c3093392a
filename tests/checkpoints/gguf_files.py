"""GGUF files written by the gguf package."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from tests.checkpoints.editing import edit_tensors

SMALL_FACTOR = {0: 5e-4}
# The package cannot quantise to these, so they are random but for these float16 factors, by offset.
K_FACTORS = {
    "Q2_K": {80: 4e-3, 82: 6e-3},
    "Q3_K": {108: 1e-3},
    "Q4_K": {0: 2e-4, 2: 1.5e-3},
    "Q5_K": {0: 1e-4, 2: 1.5e-3},
    "Q6_K": {208: 5e-5},
    "IQ4_NL": {0: 7e-4},
    "IQ4_XS": {0: 4e-5},
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S"), SMALL_FACTOR),
    "IQ1_M": {54: 1e-2},  # the top four bits of its factor, whose others are scattered
    "NVFP4": {},
}
VOCABULARY = {
    "model": "gpt2",
    "pre": "gpt-2",
    "tokens": ["a", "b", "ab"],
    "merges": ["a b"],
    "eos_token_id": 2,
}


def encode(values: np.ndarray, type_name: str) -> np.ndarray:
    kind = gguf.GGMLQuantizationType[type_name]
    if type_name not in K_FACTORS:
        return gguf.quantize(values, kind).view(np.uint8)
    random = np.random.default_rng(values.view(np.uint32)[0, 0])
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (values.size // weights, size), np.uint8)
    if type_name == "NVFP4":
        blocks[:, :4] %= 32  # its scales
    for at, size in K_FACTORS[type_name].items():
        factors = size * random.uniform(0.8, 1.2, (len(blocks), 1))
        blocks[:, at : at + 2] = factors.astype(np.float16).view(np.uint8)
    return blocks.reshape(len(values), -1)


def save_gguf(
    source: Path,
    folder: Path,
    types: Mapping[str, str],
    vocabulary: Mapping[str, Any] = VOCABULARY,
    keys: Mapping[str, Any] = {},
    extra: Mapping[str, np.ndarray] = {},
    **options: Any,
) -> tuple[Path, Path]:
    """The file, and a float32 model with the same values. `types` is by module, with "*" for the rest."""
    plain, path = shutil.copytree(source, folder / "plain"), folder / "model.gguf"
    config = json.loads((source / "config.json").read_text())
    metadata = {
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.block_count": config["num_hidden_layers"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.key_length": config["head_dim"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": config["rope_parameters"]["rope_theta"],
        **{f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()},
        **keys,
    }
    stored = {}
    names, values = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]), {}
    for name, tensor in load_file(source / "model.safetensors").items():
        target, rows = names.get_name(name, (".weight", ".bias")), np.arange(len(tensor))
        module = target.split(".")[-2]
        if module in ("attn_q", "attn_k"):
            rows = rows.reshape(-1, 2, config["head_dim"] // 2).swapaxes(1, 2).ravel()
        if tensor.ndim == 1:
            stored[target] = tensor.float().numpy()[rows]
            continue
        kind = gguf.GGMLQuantizationType[types.get(module, types["*"])]
        data = encode(tensor.float().numpy(), kind.name)
        stored[target] = (data[rows], kind)
        values[name] = torch.tensor(gguf.dequantize(data, kind))
    write_gguf(path, {"general.architecture": "llama"} | metadata, stored | dict(extra), **options)
    edit_tensors(plain / "model.safetensors", values)
    return path, plain


def write_gguf(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Any], **options: Any) -> Path:
    """A tensor is an array, or its bytes and their type."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
