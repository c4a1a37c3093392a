"""`truestep cluster` on a real Ray cluster with two nodes, all on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from tests.support.server import Api, eventually
from truestep.fleet.cluster.local import HEAD_SETTINGS, LocalCluster

KEY = "the-fleets-key"
JOIN = """
import sys
from truestep.fleet.cluster.head import start_node
node = start_node(gcs_address=sys.argv[1])
print("joined", flush=True)
sys.stdin.read()
"""


def switch_off(node):
    """Only Ray's own processes. The servers must follow by themselves."""
    if node.poll() is None:
        os.killpg(node.pid, signal.SIGKILL)


class Fleet:
    """Each node has one CPU, and so room for one replica."""

    def __init__(self, folder, model, exits):
        self.folder, self.model, self.exits = folder, model, exits
        self.local = LocalCluster.of_user()

    def run(self, *arguments, status=0, environment=None):
        command = [sys.executable, "-m", "truestep", "cluster", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=400, env=environment)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def up(self, count, more="", status=0):
        replicas = (
            f'model = "{self.model}"\nserved-model-name = "tiny"\nkv-cache-tokens = 512\ncount = {count}'
        )
        replicas += '\nlabel-selector = { spot = "!yes" }'
        file = self.folder / "fleet.toml"
        file.write_text(f"[gateway]\nport = 0\n[[replicas]]\n{replicas}\n{more}")
        return self.run("up", str(file), "--timeout=300", status=status)

    def add_node(self):
        command, pipe = [sys.executable, "-c", JOIN, self.local.find()], subprocess.PIPE
        environment = os.environ | HEAD_SETTINGS | self.local.environment
        node = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, start_new_session=True)
        self.exits.enter_context(node)
        self.exits.callback(switch_off, node)
        assert node.stdout.readline() == b"joined\n"
        return node

    def processes(self, containing=""):
        """The command lines, by pid, of the processes that this test has led to."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if f"XDG_STATE_HOME={self.folder}\0".encode() in (process / "environ").read_bytes():
                    found[int(process.name)] = (process / "cmdline").read_text().replace("\0", " ")
        return {pid: command for pid, command in found.items() if containing in command}

    def replicas(self):
        return set(self.processes("-m truestep serve"))


@pytest.fixture
def fleet(tiny_model, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("TRUESTEP_API_KEY", KEY)
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 1}')
    with ExitStack() as exits:
        made = Fleet(tmp_path, tiny_model, exits)
        exits.callback(made.local.stop)
        yield made


def test_a_cluster_serves_grows_loses_a_node_recovers_and_shrinks(fleet):
    url = fleet.up(count=1).split("Serving on ")[1].strip()
    api, (first,) = fleet.exits.enter_context(closing(Api(url, KEY))), fleet.replicas()

    def reply():
        return api.complete("Hello", model="tiny", seed=1, max_tokens=8)["choices"][0]["text"]

    def live_replicas():
        return api.http.get("/health").json()["live_replicas"]

    expected = reply()
    assert not fleet.processes(KEY)
    assert fleet.processes("gcs_server") and not fleet.processes("dashboard.py")  # it reports usage

    node = fleet.add_node()
    assert fleet.up(count=2).endswith(f"Serving on {url}\n")
    (second,) = fleet.replicas() - {first}
    assert live_replicas() == 2

    switch_off(node)
    eventually(lambda: second not in fleet.replicas())
    assert [reply() for _ in range(4)] == [expected] * 4
    eventually(lambda: live_replicas() == 1)
    fleet.add_node()
    eventually(lambda: live_replicas() == 2)
    (third,) = fleet.replicas() - {first}

    assert "no node has the accelerator_type" in fleet.up(count=1, more="resources = { nvme = 1 }", status=1)
    failed = fleet.up(count=1, more='[[replicas]]\nmodel = "./absent"\ncpus = 0', status=1)
    assert "cannot start: there is no folder ./absent" in failed and fleet.replicas() == {first, third}
    fleet.up(count=1)
    assert fleet.replicas() == {first} and reply() == expected

    # To these commands the cluster is somebody else's.
    given = {"environment": os.environ | fleet.local.environment | {"RAY_ADDRESS": fleet.local.find()}}
    assert f" {first} " in fleet.run("status", **given)
    assert "Stopped 2 servers" in fleet.run("down", **given)
    assert not fleet.processes("-m truestep ") and fleet.local.find()
    fleet.run("down")
    fleet.exits.close()
    eventually(lambda: not fleet.processes())
