"""Writing GPTQ and AWQ checkpoints, a number at a time, with none of the loader's code."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from tests.checkpoints.editing import edit_json, edit_tensors

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the output at each place of a word


def pack_rows(numbers: np.ndarray, bits: int, order: list[int] | None = None) -> np.ndarray:
    per_word = 32 // bits
    words = np.zeros((len(numbers), numbers.shape[1] // per_word), np.uint32)
    for place, column in enumerate(order or range(per_word)):
        words |= numbers[:, column::per_word].astype(np.uint32) << np.uint32(bits * place)
    return words


def pack_module(weight: np.ndarray, config: dict[str, Any]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Its tensors, and the weights that they stand for."""
    bits, weight = config["bits"], weight.T
    top, size = 2**bits - 1, len(weight) if config["group_size"] == -1 else config["group_size"]
    groups = np.arange(len(weight), dtype=np.int32) // size
    if config.get("desc_act"):
        groups = np.random.default_rng(weight.size).permutation(groups)
    members = [weight[groups == group] for group in range(groups.max() + 1)]
    low, high = np.array([x.min(0) for x in members]), np.array([x.max(0) for x in members])
    if config.get("sym"):
        scales = (2 * np.maximum(high, -low) / top).astype(np.float16)
        zeros = np.full(scales.shape, (top + 1) // 2)
    else:
        scales = ((high - low) / top).astype(np.float16)
        zeros = np.rint(-low / scales).clip(0, top).astype(int)
        zeros[0, :2] = 0, top  # the first format's subtraction borrows at zero
    codes = (np.rint(weight / scales[groups]) + zeros[groups]).clip(0, top)
    values = ((codes - zeros[groups]) * scales[groups]).T.astype(np.float32)
    if config["quant_method"] == "awq":
        words = {"qweight": pack_rows(codes, 4, AWQ_ORDER), "qzeros": pack_rows(zeros, 4, AWQ_ORDER)}
    else:
        words = {"qweight": pack_rows(codes.T, bits).T, "qzeros": pack_rows(zeros, bits), "g_idx": groups}
        if config.get("checkpoint_format") != "gptq_v2":
            words["qzeros"] -= pack_rows(np.ones_like(zeros), bits)
    return {"scales": scales} | {name: x.view(np.int32) for name, x in words.items()}, values


def save_packed(source: Path, folder: Path, **config: Any) -> tuple[Path, Path]:
    """The packed model, and a float32 model with the same values."""
    packed, plain = (shutil.copytree(source, folder / name) for name in ("packed", "plain"))
    packed_tensors, plain_tensors = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        module = name.removesuffix(".weight")
        kept = any(part in name for part in config.get("modules_to_not_convert", ()))
        if module.endswith("_proj") and not kept:
            parts, values = pack_module(tensor.float().numpy(), config)
            packed_tensors |= {f"{module}.{part}": torch.tensor(x).contiguous() for part, x in parts.items()}
            packed_tensors[name], plain_tensors[name] = None, torch.tensor(values).contiguous()
    edit_tensors(packed / "model.safetensors", packed_tensors)
    edit_tensors(plain / "model.safetensors", plain_tensors)
    edit_json(packed / "config.json", quantization_config=config)
    return packed, plain
