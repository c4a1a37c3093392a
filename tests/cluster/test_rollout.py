"""The order in which a second `up` starts and stops servers, against a stand-in for Ray."""

import pytest

from truestep.errors import ConfigError
from truestep.fleet.cluster import rollout
from truestep.fleet.cluster.actors import ClusterNode
from truestep.fleet.cluster.spec import read_spec
from truestep.fleet.cluster.supervisor import Report


class OneNode:
    """Two CPUs. A member serves as soon as it has its share."""

    def __init__(self):
        self.members, self.placed, self.events = {}, set(), []

    @property
    def names(self):
        return sorted(self.members)

    def nodes(self):
        return [ClusterNode("127.0.0.1", True, 2, 0)]

    def start(self, member):
        self.members[member.name] = member

    def stop(self, names):
        for name in names:
            del self.members[name]
            self.placed.discard(name)
            self.events.append(f"-{name.model or name.role}")

    def reports(self, seconds):
        for name, member in self.members.items():
            if name not in self.placed and member.cpus + sum(self.members[x].cpus for x in self.placed) <= 2:
                self.placed.add(name)
                self.events.append(f"+{name.model or name.role}")
        serving = Report(state="serving", url="http://127.0.0.1:8080")
        return {name: serving if name in self.placed else Report(state="waiting") for name in self.members}


@pytest.fixture
def up(tmp_path, monkeypatch):
    monkeypatch.setattr(rollout, "POLL_SECONDS", 0)
    monkeypatch.setattr(rollout._Rollout, "_joined", lambda _: {"http://127.0.0.1:8080"})
    ray, file = OneNode(), tmp_path / "fleet.toml"

    def run(model, more="", seconds=60):
        file.write_text(f'[[replicas]]\nmodel = "{model}"\n{more}')
        ray.events.clear()
        rollout.roll_out(ray, read_spec(file), None, seconds, say=print, room_seconds=0)
        return " ".join(ray.events)

    return run


def test_old_servers_make_way_only_as_needed(up):
    assert up("a") == "+gateway +a"
    assert up("b") == "+b -a"
    assert up("b", "count = 2") == "+b"
    assert up("c", "count = 2") == "-b +c -b +c"
    assert up("c", "count = 2\n[gateway]\nretries = 1") == "-gateway +gateway"


def test_a_plan_that_cannot_fit_stops_nothing(up):
    up("a")
    with pytest.raises(ConfigError, match="replica 1 of b is waiting for a node"):
        up("b", "cpus = 3", seconds=0.1)
    assert up("a") == "-b"
