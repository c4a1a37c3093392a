import math
import os

import pytest
import torch

from tests.checkpoints.editing import edit_json, edit_tensors, load
from tests.support.families import save_family
from truestep.backends.eager.backend import EagerBackend
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.tensors import GROUP_BYTES
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models import bytes_to_load, check_supported, load_parts

KEYS = "model.layers.1.self_attn.k_proj"


def test_progress_comes_in_small_steps_that_add_up(folder):
    edit_tensors(
        folder / "model.safetensors", {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(12)}
    )
    steps = []
    load(folder, steps.append)
    assert sum(steps) == Checkpoint.open(str(folder)).weight_bytes
    assert max(steps) <= GROUP_BYTES


def test_sites_say_where_a_module_went(sharded):
    site = load(sharded).sites[KEYS]
    assert site.matrix == "model.layers.1.self_attn.q_proj+k_proj+v_proj"
    assert (site.outputs, site.matrix_outputs, site.inputs) == (range(144, 192), 240, 72)


def test_parts_of_different_types_are_fused_without_loss(folder):
    keys = torch.rand(48, 72, generator=torch.Generator().manual_seed(0))
    edit_tensors(folder / "model.safetensors", {f"{KEYS}.weight": keys})
    fused = load(folder).matrix({KEYS.replace("k_proj", "q_proj"): 144, KEYS: 48}, 72)
    assert torch.equal(fused.values[144:], keys)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("weight", None, r"k_proj\.weight is missing from model\.safetensors"),
        (
            "weight",
            torch.ones(72, 48),
            r"k_proj\.weight in model\.safetensors has shape \[72, 48\].*\[48, 72\]",
        ),
        ("weight", torch.ones(48, 72, dtype=torch.int8), r"k_proj\.weight in model\.safetensors has type I8"),
        ("bias", torch.ones(48), r"no use for: .*k_proj\.bias in model\.safetensors"),
    ],
)
def test_a_bad_tensor_is_named(folder, name, tensor, message):
    edit_tensors(folder / "model.safetensors", {f"{KEYS}.{name}": tensor})
    with pytest.raises(CheckpointError, match=message):
        load(folder)


def test_a_file_truncated_while_loading_is_an_error(folder):
    with pytest.raises(CheckpointError, match=r"weight in model\.safetensors is cut short"):
        load(folder, lambda count: os.truncate(folder / "model.safetensors", 10_000))


def test_a_file_rewritten_while_loading_is_an_error(folder):
    with pytest.raises(CheckpointError, match=r"weight from model\.safetensors: the file has changed"):
        load(folder, lambda count: os.utime(folder / "model.safetensors", (1, 1)))


def test_an_unsupported_architecture_is_named(folder):
    (folder / "config.json").write_text('{"model_type": "t5", "architectures": ["T5Model"]}')
    with pytest.raises(CheckpointError, match=r"T5Model .* not supported; supported: .*llama"):
        check_supported(Checkpoint.open(str(folder)).config)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("rope_interleaved", True),
        ("sliding_window", 64),
        ("partial_rotary_factor", 0.5),
        ("hidden_act", "mish"),
        ("num_key_value_heads", 4),
        ("num_hidden_layers", 0),
        ("head_dim", 23),
    ],
)
def test_an_unsupported_option_is_named(folder, field, value):
    edit_json(folder / "config.json", **{field: value})
    with pytest.raises(CheckpointError, match=field):
        load(folder)


def test_the_budget_counts_latent_matrices_as_they_are_held(tmp_path, monkeypatch):
    checkpoint = Checkpoint.open(str(save_family(tmp_path, "deepseek_v3")))
    backend, held, steps = EagerBackend(threads=1), {}, []

    def matrix(name, shape, dtype, rows):
        held[name] = math.prod(shape) * dtype.itemsize
        return EagerBackend.matrix(backend, name, shape, dtype, rows)

    monkeypatch.setattr(backend, "matrix", matrix)
    load_parts(checkpoint.config, Weights(checkpoint, backend, steps.append))
    vectors = sum(tensor.nbytes for tensor in checkpoint.tensors.values() if len(tensor.shape) == 1)
    assert sum(steps) == bytes_to_load(checkpoint) == sum(held.values()) + vectors > checkpoint.weight_bytes
