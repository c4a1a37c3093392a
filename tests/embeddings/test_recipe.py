import json
import shutil

import pytest

from tests.support.embedders import PROMPTS, edit_json
from truestep import CheckpointError
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.sentence import Recipe, read_recipe

POOLING, TEXT, MODEL = (
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)


@pytest.fixture
def folder(tiny_embedder, tmp_path):
    return shutil.copytree(tiny_embedder, tmp_path / "model")


def read(folder):
    return read_recipe(Checkpoint.open(str(folder)))


def list_modules(folder, *modules):
    listed = [{"type": kind, "path": path} for kind, path in modules]
    (folder / "modules.json").write_text(json.dumps(listed), encoding="utf-8-sig")


OLD = ("sentence_transformers.models.Transformer", ""), ("sentence_transformers.models.Pooling", "1_Pooling")


def test_the_newest_format(folder):
    assert read(folder) == Recipe(
        modes=("mean",), normalize=True, prompts=PROMPTS, max_length=100, position_padding=1
    )
    (folder / "modules.json").unlink()
    assert read(folder) is None


def test_the_old_format_joins_modes_in_a_fixed_order(folder):
    list_modules(folder, *OLD)
    switches = {"lasttoken": True, "max_tokens": False, "mean_tokens": True, "cls_token": True}
    (folder / POOLING).write_text(json.dumps({f"pooling_mode_{key}": on for key, on in switches.items()}))
    (folder / TEXT).write_text('{"max_seq_length": 64, "do_lower_case": true}')
    (folder / MODEL).unlink()
    assert read(folder) == Recipe(
        modes=("cls", "mean", "lasttoken"), max_length=64, lower_case=True, position_padding=1
    )


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (("sentence_transformers.models.LSTM", "2_LSTM"), "lists Transformer, Pooling, LSTM; supported"),
        (("sentence_transformers.cross_encoder.LogitScore", "2_LogitScore"), "pass --task rerank"),
        (("custom_code.Normalize", "2_Normalize"), "custom_code.Normalize"),
        (("sentence_transformers.models.Normalize", "../other"), "not to a folder below it"),
    ],
)
def test_other_modules_are_refused_by_name(folder, module, message):
    list_modules(folder, *OLD, module)
    with pytest.raises(CheckpointError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        (POOLING, "pooling_mode", "median"),
        (POOLING, "pooling_mode", []),
        (POOLING, "include_prompt", "no"),
        (TEXT, "max_seq_length", 0),
        (TEXT, "tokenizer_args", {"add_eos_token": True}),
        (TEXT, "modality_config", {"message": {"method": "forward"}}),
        (MODEL, "model_type", "SparseEncoder"),
        (MODEL, "prompts", {"query": 3}),
        (MODEL, "default_prompt_name", "absent"),
        ("2_Normalize/config.json", "module_input_name", "token_embeddings"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named_with_its_file(folder, file, key, value):
    edit_json(folder / file, **{key: value})
    with pytest.raises(CheckpointError, match=f"{key}=.* in {file}"):
        read(folder)


@pytest.mark.parametrize(("file", "content"), [(POOLING, None), ("modules.json", "[1]"), (TEXT, "{")])
def test_a_missing_or_broken_file_is_named(folder, file, content):
    (folder / file).unlink()
    if content:
        (folder / file).write_text(content)
    with pytest.raises(CheckpointError, match=file):
        read(folder)
