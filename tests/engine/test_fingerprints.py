"""Fingerprints and encoder identities follow all that the bits depend on, and nothing else."""

import json
import shutil
from importlib import metadata
from pathlib import Path

import pytest

from tests.golden.families import DECODERS
from tests.golden.files import save_model, save_pooling
from truestep import version
from truestep.config import EngineConfig
from truestep.engine.served import ServedModel
from truestep.vision.worker import EncoderWorker


def fingerprint(model, **settings):
    core = ServedModel(EngineConfig(model=str(model), **{"threads": 1, "kv_cache_tokens": 256} | settings))
    try:
        return core.fingerprint()
    finally:
        core.close()


def identity(model):
    worker = EncoderWorker(EngineConfig(model=str(model), threads=1))
    worker.close()
    return worker.identity


@pytest.fixture
def text(tmp_path):
    return save_model(tmp_path / "text", DECODERS["llama"])


@pytest.fixture
def vision(tmp_path):
    return save_model(tmp_path / "vision", DECODERS["qwen3_vl"])


@pytest.mark.parametrize(
    ("upgraded", "changes"),
    [
        ("arithmetic", [True, True, True]),
        ("transformers", [True, True, True]),
        ("Pillow", [False, True, True]),
        ("llguidance", [True, True, False]),
        ("truestep", [False, False, False]),
    ],
)
def test_what_an_upgrade_changes(text, vision, monkeypatch, upgraded, changes):
    def names():
        return fingerprint(text), fingerprint(vision), identity(vision)

    before, installed = names(), metadata.version
    if upgraded == "arithmetic":
        monkeypatch.setattr("truestep.version.ARITHMETIC_VERSION", "99-0")
    monkeypatch.setattr(metadata, "version", lambda name: "99.0" if name == upgraded else installed(name))
    assert [old != new for old, new in zip(before, names(), strict=True)] == changes


def test_the_image_processor_counts_but_not_its_folder(vision, tmp_path):
    copy = shutil.copytree(vision, tmp_path / "copy")
    assert fingerprint(copy, isa="portable", threads=2) == fingerprint(vision)
    assert identity(copy) == identity(vision)
    file = copy / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": [0.5] * 3}))
    assert fingerprint(copy) != fingerprint(vision)
    assert "image processor" in identity(copy).difference(identity(vision))


def test_pooling_counts(text):
    assert fingerprint(save_pooling(text, ["mean"])) != fingerprint(save_pooling(text, ["max"]))


def test_an_edit_to_a_gpu_kernel_changes_the_hash_of_the_sources(tmp_path, monkeypatch):
    before = version.source_hash("backends/cuda")
    copy = shutil.copytree(Path(version.__file__).parent / "backends/cuda", tmp_path / "backends/cuda")
    monkeypatch.setattr(version, "__file__", str(tmp_path / "version.py"))
    assert version.source_hash("backends/cuda") == before
    with (copy / "kernels/linear.py").open("a") as kernel:
        kernel.write("\n")
    assert version.source_hash("backends/cuda") != before
