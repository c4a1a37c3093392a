import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
from safetensors.torch import load_file

from tests.checkpoints.editing import edit_json, edit_tensors
from tests.support.models import SMOL
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.safetensors import INDEX
from truestep.engine.model_files import load_tokenizer
from truestep.errors import CheckpointError


def test_stop_tokens_come_from_both_configs(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 9])
    assert Checkpoint.open(str(folder)).eos_token_ids == {2, 7, 9}
    (folder / "generation_config.json").unlink()
    assert Checkpoint.open(str(folder)).eos_token_ids == {2}


def test_the_version_follows_the_content(folder, tiny_model):
    original = Checkpoint.open(str(tiny_model)).version
    edit_json(folder / "config.json", transformers_version="4.0.0")
    assert Checkpoint.open(str(folder)).version == original
    head = load_file(folder / "model.safetensors")["lm_head.weight"]
    head[12345, 6] += 1
    edit_tensors(folder / "model.safetensors", {"lm_head.weight": head})
    one_weight = Checkpoint.open(str(folder)).version
    edit_json(folder / "config.json", rms_norm_eps=0.1)
    assert len({original, one_weight, Checkpoint.open(str(folder)).version}) == 3


def test_a_hub_model_has_the_version_of_its_files_and_opens_offline_without_torch():
    online = Checkpoint.open(SMOL)
    assert online.weight_bytes == 269_030_016
    assert Checkpoint.open(str(online.folder)).version == online.version
    script = (
        "import sys; sys.modules['torch'] = None; from truestep.checkpoints.checkpoint import Checkpoint; "
        f"print(Checkpoint.open({SMOL!r}).version)"
    )
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (online.version, "")


def test_an_uncached_hub_model_offline(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(CheckpointError, match="at revision v9 is not a folder, is not in the cache"):
        Checkpoint.open(SMOL, revision="v9")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("RepositoryNotFoundError", "neither a folder nor on the hub"),
        ("RevisionNotFoundError", "has no revision v9"),
        ("GatedRepoError", "is gated"),
        ("RemoteEntryNotFoundError", r"has no config\.json"),
    ],
)
def test_refusals_from_the_hub(monkeypatch, error, message):
    def refuse(*args, **options):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)  # without the response that its constructor wants

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(SMOL, revision="v9")


def test_paths_that_are_not_checkpoints(folder):
    for path, message in [
        (folder / "absent", "there is no folder"),
        (folder / ("x" * 300), "there is no folder"),
        (folder / "a\0b", "there is no folder"),
        (folder / "model.safetensors", "is a file"),
        (folder.parent, r"has no config\.json"),
        ("", "no folder or hub name"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            Checkpoint.open(str(path))
    with pytest.raises(CheckpointError, match="--revision applies to hub models"):
        Checkpoint.open(str(folder), revision="main")


def test_a_tokenizer_in_mistrals_own_format_is_named(folder):
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "tekken.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"only as tekken\.json.*GGUF"):
        load_tokenizer(Checkpoint.open(str(folder)))


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin"):
        Checkpoint.open(str(folder))


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        ("config.json", {"quantization_config": {"quant_method": "hqq"}}, "quant_method='hqq'"),
        ("config.json", {"model_type": "novel", "auto_map": {"AutoConfig": "a.B"}}, "unsupported.*novel"),
        ("config.json", {"hidden_size": "wide"}, "hidden_size"),
        ("generation_config.json", {"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_bad_settings_are_named(folder, file, fields, message):
    edit_json(folder / file, **fields)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(str(folder))


@pytest.mark.parametrize("text", ["", '{"model_type": "lla', "[]"])
def test_a_config_that_is_not_an_object(folder, text):
    (folder / "config.json").write_text(text)
    with pytest.raises(CheckpointError, match=r"config\.json"):
        Checkpoint.open(str(folder))


@pytest.mark.parametrize(
    ("size", "message"),
    [
        (0, "not a whole safetensors file"),
        (100, "not a whole safetensors file"),
        (10_000, r"lm_head\.weight in model\.safetensors is cut short"),
    ],
)
def test_a_half_written_file(folder, size, message):
    os.truncate(folder / "model.safetensors", size)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(str(folder))


def test_an_index_that_disagrees_with_the_shards(sharded):
    homes = json.loads((sharded / INDEX).read_text())["weight_map"]
    for change, message in [
        ({"extra": "absent.safetensors"}, r"has no absent\.safetensors, where .* puts extra"),
        ({"extra": homes["lm_head.weight"]}, "extra is missing from model-0000"),
        ({"extra": "../model.safetensors"}, "outside its folder"),
        ({"extra": None}, "no weight_map"),
    ]:
        edit_json(sharded / INDEX, weight_map=homes | change)
        with pytest.raises(CheckpointError, match=message):
            Checkpoint.open(str(sharded))


def test_a_root_admits_only_folders_below_it(folder, tiny_model):
    root = folder.parent
    (root / "inside").symlink_to(folder)
    (root / "outside").symlink_to(tiny_model)
    for name in (str(folder), "model", "inside"):
        assert Checkpoint.open(name, root=root).folder == folder
    for name in (str(tiny_model), "..", "outside"):
        with pytest.raises(CheckpointError, match="outside --update-root"):
            Checkpoint.open(name, root=root)
    with pytest.raises(CheckpointError, match="there is no folder"):
        Checkpoint.open(SMOL, root=root)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_root_refuses_a_file_linked_from_outside(folder, tmp_path, file):
    (folder / file).symlink_to(shutil.move(folder / file, tmp_path))
    Checkpoint.open(str(folder))
    with pytest.raises(CheckpointError, match=f"{file} leads outside"):
        Checkpoint.open(str(folder), root=folder.parent)
