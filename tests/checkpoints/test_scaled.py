"""FP8, MXFP4, NVFP4 and compressed-tensors checkpoints."""

import functools
import json
import re
import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file

from tests.checkpoints.compressing import PRESETS, save_compressed
from tests.checkpoints.editing import assert_same_values, edit_json, edit_tensors, load
from tests.models.harness import Chunk, LoadedModel, random_ids
from tests.support.families import load_reference, save_family
from tests.support.models import reference_logprobs
from truestep.backends.native.backend import NativeBackend
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.scaled import ScaledTensor
from truestep.errors import CheckpointError
from truestep.models import bytes_to_load

UP = "model.layers.0.mlp.up_proj"
E4M3 = torch.float8_e4m3fn


@pytest.fixture(scope="module")
def saved(wide, tmp_path_factory):
    return functools.cache(lambda preset: save_compressed(wide, tmp_path_factory.mktemp(preset), preset))


@pytest.fixture
def copy(saved, tmp_path):
    return lambda preset: shutil.copytree(saved(preset)[0], tmp_path / preset)


def rewrite(folder, change):
    """`change` gives each tensor's new name and value."""
    path = folder / "model.safetensors"
    save_file(dict(change(name, tensor.clone()) for name, tensor in load_file(path).items()), path)


@pytest.mark.parametrize("preset", PRESETS)
def test_values_equal_the_packages(saved, preset, odd_spans):
    compressed, plain = saved(preset)
    checkpoint, expected = Checkpoint.open(str(compressed)), load_file(plain / "model.safetensors")
    assert checkpoint.tensors.keys() == expected.keys()
    for name, tensor in checkpoint.tensors.items():
        # It decompresses 4-bit floats in bfloat16.
        tolerance = {"rtol": 2**-7} if preset == "NVFP4" else {"atol": 3e-8}
        assert_allclose(tensor.read(), expected[name].float(), **tolerance)
    assert bytes_to_load(checkpoint) <= 1.1 * (compressed / "model.safetensors").stat().st_size


@pytest.mark.parametrize(("preset", "share"), [("FP8_BLOCK", 1e-4), ("NVFP4", 0.04), ("W4A16_ASYM", 0.04)])
def test_native_scores(saved, preset, share, request):
    backend, ids = NativeBackend(threads=2), random_ids(30)
    request.addfinalizer(backend.close)
    compressed, plain = saved(preset)
    got, expected = LoadedModel(backend, compressed).logprobs(Chunk(ids)), reference_logprobs(plain, ids)
    assert np.abs(got - expected).mean() < share * expected.std()


def test_bfloat16_scales_take_two_bytes(wide, tmp_path):
    compressed, _ = save_compressed(wide, tmp_path, "W4A16", torch.bfloat16, group_size=32)
    assert Checkpoint.open(str(compressed)).tensors[f"{UP}.weight"].loaded_bytes == 512 * 256 * 4.5 / 8


def test_zero_points_of_small_groups_take_a_byte_and_change_no_bit(wide, tmp_path, monkeypatch, request):
    compressed, plain = save_compressed(wide, tmp_path, "W4A16_ASYM", torch.bfloat16, group_size=32)
    stored = load_file(compressed / "model.safetensors")
    file_bytes = sum(tensor.nbytes for name, tensor in stored.items() if name.startswith(UP))
    tensor = Checkpoint.open(str(compressed)).tensors[f"{UP}.weight"]
    assert tensor.loaded_bytes == 512 * 256 * 4.75 / 8 < 1.03 * file_bytes
    assert_allclose(tensor.read(), load_file(plain / "model.safetensors")[f"{UP}.weight"], rtol=2**-8)
    backend, chunk = NativeBackend(threads=2), Chunk(random_ids(30))
    request.addfinalizer(backend.close)
    in_blocks = LoadedModel(backend, compressed).logprobs(chunk)
    monkeypatch.setattr(ScaledTensor, "scheme", property(lambda tensor: tensor._grouping))
    assert_array_equal(in_blocks, LoadedModel(backend, compressed).logprobs(chunk))


def test_activation_order(saved, copy):
    """Older versions of the package scattered a group's inputs."""
    folder, order = copy("W4A16"), torch.randperm(256, generator=torch.Generator().manual_seed(0))
    groups, scales = (order // 128).int(), load_file(folder / "model.safetensors")[f"{UP}.weight_scale"]
    edit_tensors(folder / "model.safetensors", {f"{UP}.weight_g_idx": groups})
    codes = load_file(saved("W4A16")[1] / "model.safetensors")[f"{UP}.weight"] / scales.repeat_interleave(
        128, 1
    )
    ours = Checkpoint.open(str(folder)).tensors[f"{UP}.weight"].read()
    assert_array_equal(ours, codes.round() * scales[:, groups])


def test_fp8_blocks_that_overhang_as_transformers_names_them(folder):
    tensors = load_file(folder / "model.safetensors")
    codes, scales = (tensors[f"{UP}.weight"] * 100).to(E4M3), torch.rand(4, 3)  # of 100 outputs and 72 inputs
    edit_tensors(folder / "model.safetensors", {f"{UP}.weight": codes, f"{UP}.weight_scale_inv": scales})
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}
    edit_json(folder / "config.json", quantization_config=config)
    expected = codes.float() * torch.kron(scales, torch.ones(32, 32))[:100, :72]
    assert_array_equal(load(folder).sites[UP].stored.read(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text", "deepseek_v3", "minimax_m2", "nemotron_h"])
def test_a_family_in_fp8_has_the_bits_of_its_values_in_float32(tmp_path, family, request):
    plain = save_family(tmp_path / "plain", family)
    packed, values, codes = shutil.copytree(plain, tmp_path / "packed"), {}, {}
    for name, tensor in load_file(plain / "model.safetensors").items():
        if tensor.ndim == 2 and re.search(r"(_proj(_qkv|_z|_with_mqa)?|\.w\d)\.weight", name):
            scales = torch.rand([-(-size // 32) for size in tensor.shape]) / 400 + 1 / 400
            spread = torch.kron(scales, torch.ones(32, 32))[: len(tensor), : tensor.shape[1]]
            codes |= {name: (tensor / spread).clamp(-448, 448).to(E4M3), f"{name}_scale_inv": scales}
            values[name] = codes[name].float() * spread
    edit_tensors(plain / "model.safetensors", values)
    edit_tensors(packed / "model.safetensors", codes)
    edit_json(
        packed / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]}
    )
    backend = NativeBackend(threads=2)
    request.addfinalizer(backend.close)
    assert_array_equal(*(LoadedModel(backend, x).logprobs(Chunk(random_ids(30))) for x in (packed, plain)))


@pytest.mark.parametrize("by_inputs", [False, True])
def test_fp8_experts_in_one_tensor(tmp_path, by_inputs, request):
    """Qwen3-VL's mixtures have them as `[experts, inputs, outputs]`, and their scales too."""
    plain = save_family(tmp_path / "plain", "qwen3_moe")
    packed, values, codes = shutil.copytree(plain, tmp_path / "packed"), {}, {}
    apart = {name: None for name in load_file(plain / "model.safetensors") if ".experts." in name}
    for name, tensor in load_reference(plain).state_dict().items():
        if ".experts." in name:
            scales = torch.rand(len(tensor), *(-(-size // 32) for size in tensor.shape[1:])) / 400 + 1 / 400
            spread = torch.kron(scales, torch.ones(1, 32, 32))[:, : tensor.shape[1], : tensor.shape[2]]
            own = {name: (tensor / spread).clamp(-448, 448).to(E4M3), f"{name}_scale_inv": scales}
            values[name] = own[name].float() * spread
            codes |= {key: x.mT.contiguous() if by_inputs else x for key, x in own.items()}
    edit_tensors(plain / "model.safetensors", apart | values)
    edit_tensors(packed / "model.safetensors", apart | codes)
    edit_json(
        packed / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]}
    )
    backend = NativeBackend(threads=2)
    request.addfinalizer(backend.close)
    assert_array_equal(*(LoadedModel(backend, x).logprobs(Chunk(random_ids(30))) for x in (packed, plain)))
    name = f"{next(iter(values))}_scale_inv"
    for wrong in (codes[name][1:], codes[name].repeat(1, 5, 5)):
        edit_tensors(packed / "model.safetensors", {name: wrong})
        with pytest.raises(CheckpointError, match=f"{name} in model.safetensors has shape"):
            load(packed)


def test_modelopt_multiplies_by_its_factor(saved, copy):
    def as_modelopt(name, tensor):
        if name.endswith("weight_global_scale"):
            return name.replace("weight_global_scale", "weight_scale_2"), 1 / tensor[0]
        return name.replace("weight_packed", "weight").replace("input_global_scale", "input_scale"), tensor

    rewrite(folder := copy("NVFP4"), as_modelopt)
    edit_json(folder / "config.json", quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    expected = Checkpoint.open(str(saved("NVFP4")[0])).tensors[f"{UP}.weight"].read()
    assert_allclose(load(folder).sites[UP].stored.read(), expected, rtol=1e-6)


def test_older_modelopt_has_a_file_of_its_own(saved, copy):
    folder = copy("FP8")
    edit_json(folder / "config.json", quantization_config=None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert_same_values(folder, saved("FP8")[1])


def test_mxfp4_experts_equal_those_of_transformers(folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    name = "model.layers.0.mlp.experts.gate_up_proj"
    blocks, scales = torch.randint(256, (3, 10, 2, 16)).byte(), torch.randint(118, 128, (3, 10, 2)).byte()
    edit_tensors(folder / "model.safetensors", {f"{name}_blocks": blocks, f"{name}_scales": scales})
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[1].T[1::2]
    assert_array_equal(Checkpoint.open(str(folder)).tensors[name].take(range(11, 20, 2)).read(), expected)


@pytest.mark.parametrize(
    ("preset", "part", "tensor", "message"),
    [
        ("FP8", "weight_scale", None, "needs .*weight_scale"),
        ("FP8", "weight", torch.full((512, 256), torch.nan).to(E4M3), "has NaN"),
        ("FP8", "weight", torch.ones(512, 256).to(torch.float8_e5m2), "has type F8_E5M2"),
        ("FP8", "weight", torch.ones(512).to(E4M3), "a matrix is expected"),
        ("FP8", "weight_scale", torch.ones(512, 32), "is for groups of 8 inputs"),
        ("FP8", "weight_scale", torch.ones(1).int(), "has type I32"),
        ("FP8_BLOCK", "weight_scale", torch.ones(2, 4), "does not fit"),
        ("W4A16", "weight_shape", torch.tensor([512, 300]), "does not fit"),
        ("W4A16", "weight", torch.ones(512, 256), "two forms of one tensor"),
        ("W4A16", "weight_g_idx", torch.zeros(256).int(), "does not put 128 inputs"),
        ("W4A16_ASYM", "weight_zero_point", torch.ones(8, 2).int(), "has shape"),
        ("NVFP4", "weight_scale", torch.ones(512, 8).to(E4M3), "has shape"),
        ("NVFP4", "weight_scale", torch.full((512, 16), torch.nan).to(E4M3), "has NaN"),
        ("NVFP4", "weight_global_scale", torch.zeros(1), "must be a number above 0"),
        ("NVFP4", "pre_quant_scale", torch.ones(256), "no use for"),
        ("MXFP4", "weight_packed", torch.ones(512, 100).byte(), "needs a multiple of 32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inconsistent_tensors_are_named(copy, preset, part, tensor, message):
    folder = copy(preset)
    edit_tensors(folder / "model.safetensors", {f"{UP}.{part}": tensor})
    with pytest.raises(CheckpointError, match=message) as refusal:
        load(folder)
    assert UP in str(refusal.value) and "in model.safetensors" in str(refusal.value)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 with fmt='e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "a block must be two sizes"),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "quant_algo='INT4_AWQ'"),
        ({"format": "marlin-24"}, "format='marlin-24'"),
        ({"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config="),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config with format="),
        ({"config_groups": {"group_0": {"weights": {"num_bits": 3}}}}, "num_bits=3"),
        ({"config_groups": ["group_0"]}, "config_groups must be an object"),
    ],
)
def test_other_schemes_are_refused_by_name(folder, config, message):
    edit_json(folder / "config.json", quantization_config={"quant_method": "compressed-tensors"} | config)
    with pytest.raises(CheckpointError, match=f"config.json, .*{message}"):
        Checkpoint.open(str(folder))
