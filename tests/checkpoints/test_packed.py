"""GPTQ and AWQ checkpoints."""

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints.editing import assert_same_values, edit_json, edit_tensors, load
from tests.checkpoints.packers import save_packed
from tests.support.models import save_tiny_llama
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.quantization import OnlineQuantization
from truestep.config import EngineConfig
from truestep.engine.loading import four_bit_copy
from truestep.errors import CheckpointError, ConfigError

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "data_type": "int", "sym": True}
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def packed(wide, tmp_path):
    return save_packed(wide, tmp_path, **GPTQ)[0]


@pytest.mark.parametrize(
    "config",
    [
        GPTQ,
        GPTQ | {"sym": True, "desc_act": True},
        GPTQ | {"checkpoint_format": "gptq_v2", "group_size": 16},
        GPTQ | {"bits": 8, "desc_act": True, "group_size": 96},
        GPTQ | {"bits": 8, "sym": True, "group_size": -1, "checkpoint_format": "gptq_v2"},
        AWQ,
        AWQ | {"modules_to_not_convert": ["k_proj", "layers.1.mlp"]},
    ],
    ids=str,
)
def test_values_are_exact(wide, tmp_path, odd_spans, config):
    packed, plain = save_packed(wide, tmp_path, **config)
    assert_same_values(packed, plain)
    assert Checkpoint.open(str(packed)).tensors[f"{UP}.weight"].scheme.has_offsets != config.get("sym", False)


def test_a_symmetric_zero_point_may_be_stored_whole(wide, tmp_path):
    """As in Qwen's files, whose config does not say so."""
    packed, plain = save_packed(wide, tmp_path, **GPTQ, sym=True, checkpoint_format="gptq_v2")
    rules = {"lm_head": {}, "model.embed_tokens": {}, "-:.*visual.*": {}}
    edit_json(packed / "config.json", quantization_config=GPTQ | {"sym": True, "dynamic": rules})
    assert_same_values(packed, plain)


@pytest.mark.parametrize(
    ("packing_format", "stored_as"),
    [
        ("auto_round:auto_gptq", GPTQ),
        ("auto_round", GPTQ | {"checkpoint_format": "gptq_v2"}),
        ("auto_round:auto_awq", AWQ | {"group_size": 128}),
    ],
)
def test_auto_round(wide, tmp_path, packing_format, stored_as):
    packed, plain = save_packed(wide, tmp_path, **stored_as)
    config = AUTO_ROUND | {"packing_format": packing_format, "sym": False}
    edit_json(packed / "config.json", quantization_config=config)
    assert_same_values(packed, plain)


def test_a_rule_gives_a_module_other_settings(wide, tmp_path):
    packed, plain = save_packed(wide, tmp_path, **GPTQ)
    rule = {"bits": 8, "group_size": 32}
    for ours, other in zip(
        (packed, plain), save_packed(wide, tmp_path / "other", **GPTQ | rule), strict=True
    ):
        tensors = load_file(other / "model.safetensors")
        edit_tensors(ours / "model.safetensors", {name: tensors[name] for name in tensors if UP in name})
    edit_json(packed / "config.json", quantization_config=AUTO_ROUND | {"extra_config": {UP: rule}})
    assert_same_values(packed, plain)


def test_a_whole_row_as_one_group_is_padded(tmp_path):
    source = save_tiny_llama(tmp_path / "source", vocab_size=100, intermediate_size=104)
    assert_same_values(*save_packed(source, tmp_path, **GPTQ | {"group_size": -1}))


def test_a_spare_bias_is_accepted_only_if_it_is_zero(packed):
    edit_tensors(packed / "model.safetensors", {f"{UP}.bias": torch.zeros(512)})
    load(packed)
    edit_tensors(packed / "model.safetensors", {f"{UP}.bias": torch.ones(512)})
    with pytest.raises(CheckpointError, match=f"no use for: {UP}.bias"):
        load(packed)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        (GPTQ | {"bits": 3}, "gptq with bits=3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        (GPTQ | {"group_size": 8}, "group_size=8"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "gptq with bits=2"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "auto-round with data_type='mx_fp'"),
        ({"bits": 4, "group_size": 64}, "such as MLX's.* use a GGUF file"),
        (AWQ | {"version": "gemv"}, "awq with version='gemv'"),
        (AWQ | {"bits": 8}, "awq with bits=8"),
        (AWQ | {"zero_point": False}, "zero_point=False"),
    ],
)
def test_other_schemes_are_refused_by_name(folder, config, message):
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(str(folder))


@pytest.mark.parametrize(
    ("part", "tensor", "message"),
    [
        ("qzeros", None, "in model.safetensors needs both"),
        ("scales", torch.ones(4, 512), r"scales in model.safetensors has shape \[4, 512\]"),
        ("qweight", torch.ones(32, 512), "in model.safetensors has type F32"),
        ("qweight", torch.ones(32, dtype=torch.int32), "a matrix is expected"),
        ("g_idx", torch.zeros(256, dtype=torch.int32), "does not put 128 inputs in each group"),
        ("weight", torch.ones(512, 256), "two forms of one tensor"),
    ],
)
def test_inconsistent_tensors_are_named(packed, part, tensor, message):
    edit_tensors(packed / "model.safetensors", {f"{UP}.{part}": tensor})
    with pytest.raises(CheckpointError, match=message):
        load(packed)


def test_it_is_not_quantised_twice(packed):
    with pytest.raises(ConfigError, match=r"--quantization needs .* is gptq"):
        Checkpoint.open(str(packed), quantization=OnlineQuantization(8))
    with pytest.raises(ConfigError, match=r"--speculate self drafts for .* is gptq"):
        four_bit_copy(Checkpoint.open(str(packed)), EngineConfig(model=str(packed)))


def test_a_quantised_draft_loads_as_it_is(packed):
    draft = Checkpoint.open(str(packed), quantization=OnlineQuantization(8, strict=False))
    assert draft.version == Checkpoint.open(str(packed)).version
