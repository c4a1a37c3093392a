import codecs
import os
import shutil

import pytest
import torch

from tests.checkpoints.editing import edit_json, edit_tensors, load
from tests.support.models import save_lora
from truestep.checkpoints.adapters import CONFIG, WEIGHTS, load_adapter
from truestep.errors import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def sites(tiny_model):
    return load(tiny_model).sites


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    return save_lora(tiny_model, tmp_path_factory.mktemp("lora"), target_modules=["q_proj", "v_proj"])


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "root" / "adapter")


def test_the_digest_follows_content_and_scale(adapter, saved, sites):
    def digest(folder):
        return load_adapter(str(folder), sites, 4).digest

    text = (adapter / CONFIG).read_text().replace("\n", "\r\n")
    (adapter / CONFIG).write_bytes(codecs.BOM_UTF8 + text.encode())
    assert digest(adapter) == digest(saved)
    (adapter / CONFIG).write_text(text)
    edit_json(adapter / CONFIG, lora_alpha=9, a_future_option=None)
    scaled = digest(adapter)
    edit_tensors(adapter / WEIGHTS, {f"{QUERIES}.lora_A.weight": torch.ones(4, 72, dtype=torch.bfloat16)})
    assert len({digest(saved), scaled, digest(adapter)}) == 3


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("use_dora", True),
        ("use_qalora", True),
        ("use_bdlora", {"nblocks": 2}),
        ("modules_to_save", ["lm_head"]),
        ("bias", "lora_only"),
        ("lora_bias", True),
        ("alora_invocation_tokens", [0]),
        ("layer_replication", [[0, 2], [1, 3]]),
        ("trainable_token_indices", [0]),
        ("target_parameters", ["mlp.down_proj.weight"]),
        *((f"{variant}_config", {"k": 1}) for variant in ("arrow", "kasa", "velora", "monteclora")),
        *(("init_lora_weights", init) for init in ("pissa_niter_4", "olora", "corda", "loftq", "lora_ga")),
        ("a_future_option", 3),
        # These disagree with the tensors.
        ("target_modules", ["q_proj"]),
        ("target_modules", "all-linear"),
        ("exclude_modules", ["v_proj"]),
        ("layers_to_transform", 0),
        # These are malformed.
        ("r", 0),
        ("lora_alpha", "8"),
        ("lora_alpha", float("nan")),
        ("target_modules", "("),
        ("target_modules", [1]),
        ("rank_pattern", ["q_proj"]),
        ("alpha_pattern", {"q_proj": None}),
        ("layers_to_transform", "first"),
    ],
)
def test_a_field_is_refused_by_name(adapter, sites, field, value):
    edit_json(adapter / CONFIG, **{field: value})
    with pytest.raises(CheckpointError, match=rf"adapter_config.json describes: .*\b{field}\b"):
        load_adapter(str(adapter), sites, 4)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{QUERIES}.lora_B.weight", None, r"q_proj\.lora_B\.weight is missing"),
        (f"{QUERIES}.lora_A.weight", torch.ones(5, 72), r"lora_A\.weight .* has shape \[5, 72\]"),
        (f"{QUERIES}.lora_A.weight", torch.ones(4, 72, dtype=torch.int32), "has type I32"),
        (f"{QUERIES}.lora_A.weight", torch.full((4, 72), torch.nan), r"lora_A\.weight .* NaN or Inf"),
        (f"{QUERIES}.lora_B.weight", torch.full((144, 4), 3e38), r"lora_B\.weight .* NaN or Inf"),
        (f"{QUERIES}.lora_magnitude_vector", torch.ones(144), "lora_magnitude_vector is not a LoRA matrix"),
        (f"{QUERIES}.base_layer.weight", torch.ones(144, 72), "replaces the base model's weights"),
        ("base_model.model.vision.fc.lora_A.weight", torch.ones(4, 72), r"vision\.fc.* is not a LoRA matrix"),
        ("base_model.model.model.embed_tokens.lora_embedding_A", torch.ones(4, 9), "embedding table"),
    ],
)
def test_a_tensor_is_never_skipped(adapter, sites, name, tensor, message):
    edit_tensors(adapter / WEIGHTS, {name: tensor})
    with pytest.raises(CheckpointError, match=message):
        load_adapter(str(adapter), sites, 4)


def test_the_rank_is_limited(saved, sites):
    with pytest.raises(CheckpointError, match="rank 4, but --max-lora-rank is 3"):
        load_adapter(str(saved), sites, 3)


def test_half_written_and_pickled_weights_are_refused(adapter, sites):
    os.truncate(adapter / WEIGHTS, (adapter / WEIGHTS).stat().st_size - 1)
    with pytest.raises(CheckpointError, match="is cut short"):
        load_adapter(str(adapter), sites, 4)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="Pickled"):
        load_adapter(str(adapter), sites, 4)


@pytest.mark.parametrize("file", [CONFIG, WEIGHTS])
def test_a_root_refuses_a_file_linked_from_outside(adapter, sites, tmp_path, file):
    load_adapter("adapter", sites, 4, root=adapter.parent)
    (adapter / file).symlink_to(shutil.move(adapter / file, tmp_path))
    with pytest.raises(CheckpointError, match=f"{file} leads outside"):
        load_adapter("adapter", sites, 4, root=adapter.parent)
