import socket
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from truestep.config import EngineConfig, Limits
from truestep.declarations import flag
from truestep.errors import ConfigError
from truestep.roster import RosterSettings
from truestep.server.listener import listen, reserve
from truestep.server.settings import ServerSettings
from truestep.tools.cli import servers
from truestep.tools.cli.main import main

SETTINGS = [
    entry for kind in (ServerSettings, RosterSettings, EngineConfig, Limits) for entry in fields(kind)
]
FLAGS = [
    flag(entry.name) for entry in SETTINGS if "help" in entry.metadata and entry.name != "enable_updates"
]


@pytest.fixture
def parse(monkeypatch):
    parsed = []
    monkeypatch.delenv("TRUESTEP_API_KEY", raising=False)
    monkeypatch.setattr(
        servers, "run_server", lambda roster, settings, _: parsed.append((roster[0].config, settings))
    )

    def run(line):
        assert main(["serve", *line.split()]) == 0
        return parsed.pop()

    return run


def test_the_defaults_are_those_of_the_dataclasses(parse):
    assert parse("m") == (EngineConfig(model="m"), ServerSettings())


def test_flags_reach_their_settings(parse, tmp_path):
    config, settings = parse(
        f"m --port 0 --update-root {tmp_path} --no-enable-prefix-caching --max-n 4 --threads 2"
        " --max-cache-size 1GiB --kv-cache-dtype float32 --max-memory-utilization 0.5"
    )
    assert settings == ServerSettings(port=0, update_root=str(tmp_path))
    assert config == EngineConfig(
        model="m",
        enable_updates=True,
        enable_prefix_caching=False,
        limits=Limits(max_n=4),
        threads=2,
        max_cache_size="1GiB",
        kv_cache_dtype="float32",
        max_memory_utilization=0.5,
    )


@pytest.mark.parametrize(
    "line",
    [
        "m --lora-modules a=p b=q=r --port 1",
        "--lora-modules a=p b=q=r m",
        "m --lora-modules=a=p b=q=r",
        "m --lora-modules a=p --api-key k=v --lora-modules b=q=r",
    ],
)
def test_several_adapters_follow_one_flag(parse, line):
    assert parse(line)[0].lora_modules == {"a": "p", "b": "q=r"}


@pytest.mark.parametrize(
    "line",
    [
        "m --allowed-media-domains a b:81 --port 1",
        "--port 1 --debug-anomalies m --allowed-media-domains=a b:81",
        "--allowed-media-domains a --allowed-media-domains b:81 m",
    ],
)
def test_several_hosts_follow_one_flag_or_repeat_it(parse, line):
    config, _ = parse(line)
    assert (config.model, config.allowed_media_domains) == ("m", ("a", "b:81"))


def test_image_flags_reach_their_settings(parse):
    config, settings = parse(
        'm --mm-processor-kwargs {"size":{"longest_edge":512}} --encoder-url a --encoder-url b'
        " --view-order front,left --num-views 1"
    )
    assert config.mm_processor_kwargs == {"size": {"longest_edge": 512}}
    assert (config.encoder_url, settings.view_names, settings.num_views) == (("a", "b"), ["front", "left"], 1)


def test_workers_get_the_server_s_key_unless_they_have_their_own(parse, monkeypatch):
    monkeypatch.setenv("TRUESTEP_API_KEY", "ours")
    assert parse("m")[0].encoder_api_key == "ours"
    assert parse("m --encoder-api-key theirs")[0].encoder_api_key == "theirs"


def test_the_key_may_come_from_the_environment(parse, monkeypatch):
    monkeypatch.setenv("TRUESTEP_API_KEY", "quiet")
    assert (parse("m")[1].api_key, parse("m --api-key loud")[1].api_key) == ("quiet", "loud")
    monkeypatch.setenv("TRUESTEP_API_KEY", "")
    assert main(["serve", "m"]) == 1


def test_variables_set_every_kind_of_flag_and_flags_win(parse, monkeypatch):
    variables = {
        "MODEL": "m",
        "PORT": "1",
        "MAX_N": "2",
        "ENABLE_PREFIX_CACHING": "false",
        "LORA_MODULES": "a=p 'b=my folder'",
        "MM_PROCESSOR_KWARGS": '{"x": 1}',
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"TRUESTEP_{name}", value)
    config, settings = parse("--max-n 3")
    assert settings == ServerSettings(port=1)
    assert config == EngineConfig(
        model="m",
        limits=Limits(max_n=3),
        enable_prefix_caching=False,
        lora_modules={"a": "p", "b": "my folder"},
        mm_processor_kwargs={"x": 1},
    )


@pytest.mark.parametrize("setting", ["PORT=x", "PORT=70000", "BACKEND=gpu", "SSL_CERTFILE=", "ENCODER_URL='"])
def test_a_bad_variable_is_named(parse, monkeypatch, capsys, setting):
    name, value = f"TRUESTEP_{setting}".split("=")
    monkeypatch.setenv(name, value)
    assert main(["serve", "m"]) != 0
    assert name in capsys.readouterr().err


def test_kubernetes_variables_pass_and_a_misspelt_one_gets_a_warning(parse, monkeypatch, capsys):
    monkeypatch.setenv("TRUESTEP_PORT", "tcp://10.0.0.1:80")
    monkeypatch.setenv("TRUESTEP_SERVICE_HOST", "10.0.0.1")
    monkeypatch.setenv("TRUESTEP_APIKEY", "secret")
    assert parse("m")[1] == ServerSettings()
    assert (
        capsys.readouterr().err == "warning: TRUESTEP_APIKEY sets nothing: did you mean TRUESTEP_API_KEY?\n"
    )


def test_the_help_is_grouped_by_topic_and_keeps_the_key_secret(monkeypatch, capsys):
    monkeypatch.setenv("TRUESTEP_API_KEY", "sesame")
    assert main(["serve", "--help"]) == 0
    shown = capsys.readouterr().out
    sections = dict(section.split(":\n", 1) for section in shown.split("\n\n") if ":\n  " in section[:20])
    assert "--ssl-keyfile" in sections["TLS"] and "--block-size" in sections["Cache"]
    assert sections["Options"].split()[0] == "--help", "a flag has no topic"
    assert "sesame" not in shown


def test_the_version_is_the_installed_one(capsys, monkeypatch, tmp_path):
    (tmp_path / "truestep-9.8.dist-info").mkdir()
    (tmp_path / "truestep-9.8.dist-info/METADATA").write_text("Name: truestep\nVersion: 9.8\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == "truestep 9.8\n"


@pytest.mark.parametrize(
    "mistake",
    [
        *("--port 70000", "--port x", "--prot 1", "--backend gpu", "--block-size 10", "--max-n 0"),
        *(
            "--max-body-size big",
            "--max-json-depth 0",
            "--drain-seconds nan",
            "--update-root /no/such/folder",
        ),
        *("--api-key=", "--lora-modules a", "--lora-modules a=p a=q", "--lora-modules m=p"),
        *("--mm-processor-kwargs {", "--mm-processor-kwargs [1]", "--view-order a,,b", "--view-order a,a"),
        *("--num-views 0", "--num-views 3 --view-order a,b"),
        *("--ssl-keyfile k", "--ssl-certfile /no/such/file", f"--ssl-certfile {__file__}"),
        *("--ssl-cert-reqs 3", "--ssl-cert-reqs 2", "--ssl-ca-certs c"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_flag(parse, capsys, mistake):
    assert main(["serve", "m", *mistake.split()]) != 0
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and mistake.split()[0].rstrip("=") in line


@pytest.mark.parametrize("key", ["sesame\n", " sesame", "ses\x1bame"])
def test_a_key_that_no_client_could_send_is_refused(parse, capsys, monkeypatch, key):
    monkeypatch.setenv("TRUESTEP_API_KEY", key)
    assert main(["serve", "m"]) == 1
    error = capsys.readouterr().err
    assert "TRUESTEP_API_KEY" in error and "ame" not in error


def test_every_setting_is_in_the_help_and_the_docs(capsys):
    assert main(["serve", "--help"]) == 0
    shown = capsys.readouterr().out.split()
    documented = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    assert [name for name in FLAGS if name not in shown] == []
    assert [name for name in FLAGS if name.removeprefix("--") not in documented] == []


def test_a_busy_port_fails_before_anything_heavy_is_imported():
    code = "import sys; from truestep.tools.cli.main import main; print(main(), 'numpy' in sys.modules)"
    with socket.create_server(("127.0.0.1", 0)) as busy:
        command = [sys.executable, "-c", code, "serve", "m", "--port", str(busy.getsockname()[1])]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "1 False\n" and "--port" in result.stderr


def test_a_port_is_held_while_its_model_loads():
    with reserve("127.0.0.1", 0) as loading, pytest.raises(ConfigError, match="cannot listen"):
        reserve(*loading.getsockname())


def test_a_server_can_restart_on_its_port_at_once():
    with reserve("127.0.0.1", 0) as first:
        listen(first)
        address = first.getsockname()
        with socket.create_connection(address):
            first.accept()[0].close()  # the side that closes first lingers
    with reserve(*address) as second:
        listen(second)
