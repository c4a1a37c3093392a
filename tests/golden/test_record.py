"""The command that records hashes never lets a changed one keep its version."""

import shutil

import pytest

from tests.golden import record


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "HASHES", shutil.copytree(record.HASHES, tmp_path / "hashes"))
    monkeypatch.setattr(record, "VERSION_FILE", tmp_path / "version.py")
    record.VERSION_FILE.write_text(f'ARITHMETIC_VERSION = "4-{record.digest()}"\n')


def version():
    return record.VERSION_FILE.read_text().split('"')[1]


def test_a_new_case_keeps_the_version_and_is_then_pinned():
    before, results = version(), record.recorded("float") | {"new: result": "1"}
    record.record({"float": results}, step=None)
    assert version() == before == f"4-{record.digest()}" and record.recorded("float") == results
    with pytest.raises(SystemExit, match="--raise"):
        record.record({"float": results | {"new: result": "2"}}, step=None)
    assert record.recorded("float") == results


@pytest.mark.parametrize("step", [0, 1], ids=["amend", "raise"])
def test_a_changed_result_changes_the_version(step, capsys):
    before, floats = record.digest(), record.recorded("float")
    results = record.recorded("quantized") | {"awq: scoring": "other"}
    record.record({"quantized": results}, step)
    assert version() == f"{4 + step}-{record.digest()}" and record.digest() != before
    assert record.recorded("quantized") == results and record.recorded("float") == floats
    assert capsys.readouterr().out.splitlines()[:-1] == ["changed quantized: awq: scoring"]
