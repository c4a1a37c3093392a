"""Quantised checkpoints take at most 1.1 times their size on the device."""

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints.compressing import PRESETS, save_compressed
from tests.checkpoints.editing import edit_json, edit_tensors
from tests.checkpoints.packers import save_packed
from tests.cuda.support import cuda_backend, save_llama
from tests.models.harness import LoadedModel
from truestep.backends.cuda import weights

AUTO_ROUND = {"auto_round:auto_gptq": "gptq", "auto_round:auto_awq": "awq"}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128, "num_hidden_layers": 1}
    return save_llama(tmp_path_factory.mktemp("plain"), **sizes)


@pytest.fixture
def growth(monkeypatch):
    """Of a checkpoint's quantised matrices, from the file to the device."""
    parts, quantized = [], weights.quantized
    monkeypatch.setattr(weights, "quantized", lambda *x: parts.extend(made := quantized(*x)) or made)

    def measure(folder):
        LoadedModel(cuda_backend("bfloat16"), folder)
        stored = sum(
            x.nbytes for name, x in load_file(folder / "model.safetensors").items() if "_proj" in name
        )
        return sum(x.nbytes for part in parts for x in part.tensors.values()) / stored

    return measure


@pytest.mark.parametrize(
    ("preset", "changes"),
    [*((x, {}) for x in PRESETS), *((x, {"group_size": 32}) for x in ("W4A16", "W4A16_ASYM"))],
    ids=str,
)
def test_compressed_tensors(plain, tmp_path, growth, preset, changes):
    assert 0.95 < growth(save_compressed(plain, tmp_path, preset, torch.bfloat16, **changes)[0]) <= 1.1


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM"])
def test_bfloat16_scales_that_are_too_small_for_float16(plain, tmp_path, growth, preset):
    folder, _ = save_compressed(plain, tmp_path, preset, torch.bfloat16, group_size=32)
    path = folder / "model.safetensors"
    edit_tensors(path, {name: x / 4096 for name, x in load_file(path).items() if name.endswith("_scale")})
    assert 0.95 < growth(folder) <= 1.1


@pytest.mark.parametrize("packing", AUTO_ROUND)
@pytest.mark.parametrize("group", [32, 128])
def test_auto_round_with_zero_points(plain, tmp_path, growth, packing, group):
    config = {"quant_method": AUTO_ROUND[packing], "bits": 4, "group_size": group}
    folder, _ = save_packed(plain, tmp_path, **config)
    config |= {"quant_method": "auto-round", "packing_format": packing, "sym": False}
    edit_json(folder / "config.json", quantization_config=config)
    assert 0.95 < growth(folder) <= 1.1
