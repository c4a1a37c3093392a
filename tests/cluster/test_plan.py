"""What a cluster file means, and how a bad one is refused, before Ray starts."""

import sys
from dataclasses import replace
from unittest.mock import MagicMock

import pytest

from truestep.errors import ConfigError
from truestep.fleet.cluster.actors import Actors, ClusterNode
from truestep.fleet.cluster.rollout import choose_address, shortage
from truestep.fleet.cluster.spec import ActorName, GatewayAddress, members, read_spec
from truestep.fleet.cluster.supervisor import Report
from truestep.tools.cli.main import main

REPLICAS = '[[replicas]]\nmodel = "org/name"\n'
ADDRESS = GatewayAddress("127.0.0.1", 8080, "http://127.0.0.1:8080", worker_host="127.0.0.1")
HEAD, OTHER = ClusterNode("10.0.0.1", True, 4, 0), ClusterNode("10.0.0.2", False, 4, 2)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in ("RAY_ADDRESS", "TRUESTEP_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "fleet.toml"


@pytest.fixture
def read(file):
    def read_text(text, encoding="utf-8"):
        file.write_text(text, encoding)
        return read_spec(file)

    return read_text


def test_keys_become_flags_and_needs_imply_more(read):
    text = f"""[[encoders]]\nmodel = "seer"\nthreads = 3\n{REPLICAS}gpus = 2\ncpus = 2.5
        enable-prefix-caching = false
        quantization_ignore = ["a", "b"]
        lora-modules = {{ sql = "adapters/sql" }}
        mm-processor-kwargs = {{ size = 2 }}"""
    gateway, replica, encoder = members(read(text.replace("\n", "\r\n"), "utf-16"), ADDRESS, "secret")
    joins = ["--port=0", "--register=http://127.0.0.1:8080"]
    assert (gateway.arguments, gateway.cpus) == (["gateway", "--host=127.0.0.1", "--port=8080"], 0)
    assert (encoder.arguments, encoder.cpus) == (
        ["encoder", "seer", "--device=cpu", "--host=127.0.0.1", *joins, "--threads=3"],
        3,
    )
    assert replica.arguments == [
        *(
            "serve",
            "org/name",
            "--device=cuda",
            "--no-enable-prefix-caching",
            "--host=127.0.0.1",
            "--lora-modules=sql=adapters/sql",
        ),
        *(
            '--mm-processor-kwargs={"size": 2}',
            joins[0],
            "--quantization-ignore=a",
            "--quantization-ignore=b",
        ),
        *(joins[1], "--tensor-parallel-size=2", "--threads=2"),
    ]
    assert "secret" not in repr(replica) and ActorName.parse(str(replica.name)) == replica.name


def test_names_survive_a_change_of_count_but_not_of_settings(read):
    def names(text, key=None):
        return {member.name for member in members(read(text), ADDRESS, key) if member.name.model}

    one = names(REPLICAS)
    assert one < names(REPLICAS + "count = 2") == names(REPLICAS * 2)
    assert not one & (names(REPLICAS + "max-num-seqs = 2") | names(REPLICAS, "key"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no [[replicas]]"),
        ("[[replica]]", "has the key replica"),
        ("replicas = 2", "write [[replicas]]"),
        ("[[replicas]]\ncount = 2", "needs a model"),
        (REPLICAS + "count = ", "line 3"),
        (REPLICAS * 2 + 'count = "2"', "count in [[replicas]] 2 of"),
        (REPLICAS + "cpus = nan", "cpus in"),
        (REPLICAS + "gpus = 1.5", "gpus in"),
        (REPLICAS + 'device = "cuda"', "needs gpus"),
        (REPLICAS + 'accelerator-type = "H100"', "needs gpus"),
        (REPLICAS + "label-selector = { zone = 1 }", "label_selector in"),
        (REPLICAS + "resources = { GPU = 1 }", "resources in"),
        (REPLICAS + "resources = { nvme = -1 }", "nvme in resources of"),
        (REPLICAS + "port = 8000", "port in"),
        (REPLICAS + 'api-key = "secret"', "set TRUESTEP_API_KEY"),
        (REPLICAS + "max-model-length = 9", "did you mean max_model_len?"),
        (REPLICAS + 'max-model-len = "long"', "max_model_len in [[replicas]] 1"),
        (REPLICAS + "max-model-len = [1, 2]", "takes one value"),
        (REPLICAS + "max-num-seqs = 1\nmax_num_seqs = 2", "sets max_num_seqs twice"),
        (REPLICAS + 'enforce-eager = "yes"', "enforce_eager in"),
        (REPLICAS + "[gateway]\nport = 70000", "port in [gateway]"),
        (REPLICAS + "[gateway]\nretries = -1", "retries in [gateway]"),
        (REPLICAS + "[gateway]\ngpus = 1", "not a flag of truestep gateway"),
    ],
)
def test_a_bad_file_is_refused_by_key_and_nothing_starts(file, capsys, text, message):
    file.write_text(text)
    assert main(["cluster", "up", str(file)]) == 1
    error = capsys.readouterr().err
    assert message in error and "secret" not in error
    assert not (file.parent / "state").exists()


def test_other_nodes_need_a_reachable_gateway_with_a_key(read):
    spec = read(REPLICAS)
    assert choose_address(spec, [HEAD], {}, None) == replace(ADDRESS, head_only=True)
    address = choose_address(spec, [HEAD, OTHER], {}, "key")
    assert address == GatewayAddress("10.0.0.1", 8080, "http://10.0.0.1:8080", worker_host=None)
    assert [member.on_node_address for member in members(spec, address, "key")] == [False, True]
    everywhere = read(REPLICAS + '[gateway]\nhost = "0.0.0.0"')
    assert choose_address(everywhere, [HEAD, OTHER], {}, "key").url == address.url
    named = read(REPLICAS + '[gateway]\nhost = "10.0.0.1"')
    assert choose_address(named, [ClusterNode("127.0.0.1", True, 4, 0)], {}, "key").worker_host == "10.0.0.1"
    with pytest.raises(ConfigError, match="set TRUESTEP_API_KEY"):
        choose_address(spec, [HEAD, OTHER], {}, None)
    with pytest.raises(ConfigError, match="other nodes cannot reach"):
        choose_address(read(REPLICAS + '[gateway]\nhost = "localhost"'), [HEAD, OTHER], {}, "key")


def test_needs_that_the_nodes_cannot_meet_are_named(read):
    assert shortage(read(REPLICAS + "count = 2\ncpus = 4\ngpus = 1"), [HEAD, OTHER]) is None
    assert "3 gpus in all" in shortage(read(REPLICAS + "count = 3\ngpus = 1"), [HEAD, OTHER])
    assert "no node has the 5 cpus" in shortage(read(REPLICAS + "cpus = 5"), [HEAD, OTHER])


def test_a_cluster_that_has_only_its_head_keeps_servers_there_or_needs_a_key(read):
    fits, too_large = read(REPLICAS), read(REPLICAS + "gpus = 1")
    assert all(member.on_head for member in members(fits, choose_address(fits, [HEAD], {}, None), None))
    with pytest.raises(ConfigError, match=r"nodes that join later .* set TRUESTEP_API_KEY"):
        choose_address(too_large, [HEAD], {}, None)
    _, replica = members(too_large, choose_address(too_large, [HEAD], {}, "key"), "key")
    assert "--register=http://10.0.0.1:8080" in replica.arguments and not replica.on_head


def test_the_gateway_avoids_the_port_that_kuberay_takes(read):
    ray = MagicMock()
    resources = {"CPU": 4, "node:__internal_head__": 1}
    ray.nodes.return_value = [
        {"Alive": True, "NodeManagerAddress": "10.0.0.1", "Resources": resources, "MetricsExportPort": 8080}
    ]
    nodes = Actors(ray).nodes()
    assert choose_address(read(REPLICAS), nodes, {}, "key").port == 8081
    with pytest.raises(ConfigError, match="where Ray has its metrics"):
        choose_address(read(REPLICAS + "[gateway]\nport = 8080"), nodes, {}, "key")


def test_a_file_chooses_nodes_and_divides_a_gpu(read):
    text = (
        REPLICAS + 'gpus = 0.5\naccelerator-type = "H100"\nlabel-selector = { zone = "a", spot = "!yes" }\n'
    )
    spec = read(text + "resources = { nvme = 1 }")
    fit = replace(OTHER, resources={"accelerator_type:H100": 1, "nvme": 2}, labels={"zone": "a"})
    assert shortage(spec, [HEAD, fit]) is None
    for unfit in (replace(fit, labels={}), replace(fit, resources={"accelerator_type:T4": 1, "nvme": 2})):
        assert "no node has the accelerator_type" in shortage(spec, [HEAD, unfit])

    _, replica = members(spec, ADDRESS, None)
    Actors(ray := MagicMock()).start(replica)
    asked = {"num_gpus": 0.5, "accelerator_type": "H100", "label_selector": {"zone": "a", "spot": "!yes"}}
    assert (asked | {"resources": {"nvme": 1}}).items() <= ray.remote().options.call_args.kwargs.items()
    assert "--max-memory-utilization=0.45" in replica.arguments
    assert read(text + "max-memory-utilization = 0.3").workers[0].flags["max_memory_utilization"] == 0.3
    assert replica.name not in {member.name for member in members(read(text), ADDRESS, None)}


def test_a_server_is_not_killed_before_the_drain_that_its_file_gives_it(read):
    _, replica = members(read(REPLICAS + "drain-seconds = 600"), ADDRESS, None)
    ray = MagicMock()
    ray.wait.side_effect = lambda calls, **_: (calls, [])
    ray.get.return_value = Report(state="serving", node="10.0.0.1", drain_seconds=replica.drain_seconds)
    (actors := Actors(ray)).start(replica)
    actors.reports(1)
    actors.stop([replica.name])
    assert ray.wait.call_args.kwargs["timeout"] > 600


def test_with_no_cluster_or_no_ray(file, capsys, monkeypatch):
    assert (main(["cluster", "status"]), main(["cluster", "down"])) == (1, 0)
    assert capsys.readouterr().out == "No fleet is running\n" * 2
    assert main(["cluster", "status", "--address", "no-port"]) == 1
    assert "HOST:PORT" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main(["cluster", "status"]) == 1
    assert "pip install 'truestep[ray]'" in capsys.readouterr().err
