"""Checkpoints written by the compressed-tensors package, and what it reads back from them."""

import shutil
from pathlib import Path
from typing import Any

import torch

from tests.checkpoints.editing import edit_tensors

PRESETS = [
    "W4A16",
    "W4A16_ASYM",
    "W8A16",
    "W8A8",
    "FP8",
    "FP8_DYNAMIC",
    "FP8_BLOCK",
    "MXFP8",
    "MXFP4",
    "NVFP4",
]


def save_compressed(source: Path, folder: Path, preset: str, dtype=torch.float32, **weights: Any):
    """The compressed model, and one with the same values. `weights` changes fields of the preset."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from transformers import AutoModelForCausalLM

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weights)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for layer in layers.values():
        _calibrate(layer, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressed, plain = (shutil.copytree(source, folder / name) for name in ("compressed", "plain"))
    model.save_pretrained(compressed)
    compressor.update_config(str(compressed))
    compressor.decompress_model(model)
    values = {f"{name}.weight": layer.weight.data.float().contiguous() for name, layer in layers.items()}
    edit_tensors(plain / "model.safetensors", values)
    return compressed, plain


def _calibrate(layer, arguments) -> None:
    """From each group's least and greatest weight. The package leaves this to llm-compressor."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, factor = layer.weight.data, None
    down, across = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
    groups = weight.reshape(down, -1, across, weight.shape[1] // across)
    if hasattr(layer, "weight_global_scale"):
        factor = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), arguments, factor)
    layer.weight_scale.data.copy_(scales.reshape(layer.weight_scale.shape))
    if not arguments.symmetric:
        layer.weight_zero_point.data.copy_(zeros)
