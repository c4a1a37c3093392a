"""What was released still holds. Additions pass; never edit data/ to make a removal pass."""

import json
import shutil
import sys

import pytest

from tests.released import surface
from tests.support.vision import save_tiny_vlm
from truestep.config import EngineConfig


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with surface.fleet(save_tiny_vlm(folder / "model", "idefics3"), folder) as servers:
        yield servers


def lost(name, current):
    released = json.loads((surface.DATA / f"{name}.json").read_text())
    gone = [subject for subject in released if subject not in current]
    kept = [subject for subject in released if subject in current]
    return gone + [f"{each}: {fact}" for each in kept for fact in released[each] if fact not in current[each]]


def test_exports_keep_their_signatures_and_fields():
    assert lost("exports", surface.exports()) == []


def test_commands_keep_their_flags_defaults_and_variables():
    # This one's default now follows the device. On a CPU it is what it was.
    assert EngineConfig(model="", device="cpu").max_memory_utilization == 0.8
    gone = lost("commands", surface.commands())
    assert [each for each in gone if not each.endswith("--max-memory-utilization: default 0.8")] == []


def test_routes_keep_their_fields(servers):
    assert lost("routes", surface.routes(servers)) == []


def test_metrics_keep_their_names_and_labels(servers):
    assert lost("metrics", surface.metrics(servers)) == []


def test_a_gateway_follows_its_file(servers):
    listed = {model["id"] for model in servers.gateway.get("/v1/models").json()["data"]}
    assert listed == {"tiny", "teacher", "either", "default"}
    assert len(servers.gateway.get("/health").json()["replicas"]) == 2


def test_a_cluster_file_passes_every_check_that_comes_before_ray(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert surface.run_command("cluster", "up", surface.DATA / "cluster.toml") == 1
    assert "[ray]" in capsys.readouterr().err
    misspelt = tmp_path / "misspelt.toml"
    misspelt.write_text((surface.DATA / "cluster.toml").read_text() + "spare = 1\n")
    assert surface.run_command("cluster", "up", misspelt) == 1
    assert "spare in" in capsys.readouterr().err


def test_a_half_finished_batch_resumes_whole(servers, tmp_path):
    source = surface.DATA / "batch-input.jsonl"
    output = shutil.copy(surface.DATA / "batch-output.jsonl", tmp_path / "out.jsonl")
    finished, _, torn = output.read_bytes().rpartition(b"\n")
    assert torn and surface.run_batch(servers, source, output) == 0
    assert output.read_bytes().startswith(finished + b"\n")
    rows = [json.loads(row) for row in output.read_bytes().splitlines()]
    assert len(rows) == len(source.read_text().splitlines())
    answered = [row["custom_id"] for row in rows if row["error"] is None]
    assert sorted(map(str, answered)) == [
        "7",
        "chat",
        "late chat",
        "late score",
        "late text",
        "naïve",
        "score",
    ]
    assert sorted(row["error"]["line"] for row in rows if row["error"]) == [3, 4, 9]
    assert all(row.keys() >= rows[0].keys() for row in rows)
