"""Loading a vision-language model: one part at a time, under either set of names, with adapters."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.checkpoints.editing import edit_json, edit_tensors
from tests.support.vision import SMOL_VLM, save_tiny_vlm, save_vlm_lora
from truestep.backends.eager.backend import EagerBackend
from truestep.checkpoints.adapters import load_adapter
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.tensors import StoredTensor
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models import bytes_to_load, has_tower, load_parts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    families = ("idefics3", "qwen2_5_vl", "qwen3_vl")
    return {family: save_tiny_vlm(tmp_path_factory.mktemp(family), family) for family in families}


@pytest.fixture
def qwen(saved, tmp_path):
    """Saved with the published names: `visual.*` and `model.layers.*`."""
    return shutil.copytree(saved["qwen2_5_vl"], tmp_path / "qwen")


def load(folder, progress=None, **parts):
    checkpoint = Checkpoint.open(str(folder))
    weights = Weights(checkpoint, EagerBackend(threads=1), progress)
    return load_parts(checkpoint.config, weights, **parts), weights.sites


def rename(path, change):
    save_file({change(name): tensor.clone() for name, tensor in load_file(path).items()}, path)


@pytest.mark.parametrize("left_out", ["decoder", "tower"])
@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl"])
def test_a_part_left_out_is_listed_but_not_read(saved, monkeypatch, family, left_out):
    folder, parts = saved[family], {left_out: False}
    _, every_site = load(folder)
    read, steps, row_groups = set(), [], StoredTensor.row_groups
    monkeypatch.setattr(StoredTensor, "row_groups", lambda self: read.add(self) or row_groups(self))
    model, sites = load(folder, steps.append, **parts)
    assert (model.decoder is None, model.tower is None) == (left_out == "decoder", left_out == "tower")
    assert sites.keys() == every_site.keys()
    assert {bool(re.search("visual|vision|connector", x.name)) for x in read} == {left_out == "decoder"}
    expected = bytes_to_load(Checkpoint.open(str(folder)), **parts)
    assert sum(steps) == sum(tensor.nbytes for tensor in read) == expected


def test_a_part_left_out_is_still_checked(qwen):
    edit_tensors(qwen / "model.safetensors", {"visual.merger.ln_q.weight": None})
    with pytest.raises(CheckpointError, match=r"visual\.merger\.ln_q\.weight is missing"):
        load(qwen, tower=False)


def test_a_text_model_has_no_tower(tiny_model):
    assert not has_tower(Checkpoint.open(str(tiny_model)).config)
    assert load(tiny_model)[0].tower is None


def test_a_hub_model_brings_its_processor_and_its_own_end_token():
    checkpoint = Checkpoint.open(SMOL_VLM)
    assert has_tower(checkpoint.config)
    assert (checkpoint.folder / "preprocessor_config.json").exists()
    assert checkpoint.eos_token_ids == {49279}


def test_tensors_may_have_their_current_names(qwen):
    _, before = load(qwen)
    rename(qwen / "model.safetensors", lambda name: re.sub(r"^model\.", "model.language_model.", name))
    rename(qwen / "model.safetensors", lambda name: re.sub(r"^visual\.", "model.visual.", name))
    assert load(qwen)[1].keys() == before.keys()


def test_a_tensor_under_both_names_is_refused(qwen):
    norm = load_file(qwen / "model.safetensors")["model.norm.weight"]
    edit_tensors(qwen / "model.safetensors", {"model.language_model.norm.weight": norm})
    with pytest.raises(CheckpointError, match="two names for one tensor"):
        load(qwen)


def test_the_published_form_of_the_config_loads(qwen):
    config = json.loads((qwen / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    del config["vision_config"]["rope_parameters"]
    old = {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [2, 4, 6]}}
    (qwen / "config.json").write_text(json.dumps(text | config | old))
    assert load(qwen)[0].decoder.layers[0].rope.axes.tolist() == [0] * 2 + [1] * 4 + [2] * 6


def test_an_adapter_may_use_the_former_names(qwen, tmp_path):
    _, sites = load(qwen, tower=False)
    folder = save_vlm_lora(qwen, tmp_path / "lora", target_modules=r"model\.(visual|lang).*\.(qkv|up_proj)")
    expected = load_adapter(str(folder), sites, 16)
    edit_json(folder / "adapter_config.json", target_modules=r"(visual|model\.layers).*\.(qkv|up_proj)")
    rename(folder / "adapter_model.safetensors", lambda name: name.replace("model.visual", "visual"))
    rename(folder / "adapter_model.safetensors", lambda name: name.replace("language_model.", ""))
    adapter = load_adapter(str(folder), sites, 16)
    assert (adapter.digest, adapter.tower_digest) == (expected.digest, expected.tower_digest)


def test_the_tower_digest_covers_only_the_tower_and_connector(saved, tmp_path):
    base = saved["idefics3"]
    _, sites = load(base, decoder=False)
    folder = save_vlm_lora(base, tmp_path / "both")

    def after_doubling(word):
        path = folder / "adapter_model.safetensors"
        edit_tensors(path, {name: 2 * x for name, x in load_file(path).items() if word in name})
        return load_adapter(str(folder), sites, 16)

    first, text, connector, tower = map(
        after_doubling, ["nothing", "text_model", "connector", "vision_model"]
    )
    assert first.digest != text.digest
    assert first.tower_digest == text.tower_digest != connector.tower_digest != tower.tower_digest
    text_only = save_vlm_lora(base, tmp_path / "text", target_modules=["o_proj"])
    assert load_adapter(str(text_only), sites, 16).tower_digest is None


@pytest.mark.parametrize(
    ("family", "part", "field", "value", "message"),
    [
        ("idefics3", "text_config", "model_type", "mistral", "model_type 'mistral'"),
        ("idefics3", "vision_config", "patch_size", [4, 4], "patch_size"),
        ("idefics3", "vision_config", "hidden_act", "quick_gelu", "hidden_act"),
        ("qwen2_5_vl", "vision_config", "window_size", 4, "window_size"),
        ("qwen2_5_vl", "vision_config", "out_hidden_size", 64, "out_hidden_size"),
        ("qwen2_5_vl", "text_config", "rope_parameters", {"mrope_section": [1, 2, 3]}, "mrope_section"),
        ("qwen2_5_vl", "text_config", "layer_types", ["sliding_attention"] * 3, "sliding_window"),
        ("qwen3_vl", "text_config", "rope_parameters", {"mrope_interleaved": False}, "mrope_interleaved"),
        ("qwen3_vl", "vision_config", "deepstack_visual_indexes", [1, 0], "deepstack_visual_indexes"),
    ],
)
def test_an_unsupported_option_is_named(saved, tmp_path, family, part, field, value, message):
    folder = shutil.copytree(saved[family], tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())[part]
    edit_json(folder / "config.json", **{part: settings | {field: value}})
    with pytest.raises(CheckpointError, match=message):
        load(folder)
