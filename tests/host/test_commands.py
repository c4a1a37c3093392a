"""Naming several models, in flags and in a file; and `pull` and `list`."""

import json
import math

import pytest

from tests.support.models import SMOL
from truestep.tools.cli import models, servers
from truestep.tools.cli.main import main

FILE = """
version = 1

[models.chat]
model = "org/chat"
aliases = ["gpt-4o"]
keep_alive = -1
max_model_len = 4096
max_n = 2
quantization_ignore = ["*.down_proj"]
lora_modules = { sql = "adapters/sql" }

[models."org/embed-v1.5"]
"""


@pytest.fixture
def serve(monkeypatch, tmp_path, capsys):
    """Gives the roster, or the error."""
    rosters = []
    monkeypatch.setattr(servers, "run_server", lambda roster, *_: rosters.append(roster))

    def run(line, file=None):
        (path := tmp_path / "models.toml").write_text(file or "")
        failed = main(["serve", *line.split(), *(["--models-file", str(path)] if file else [])])
        return capsys.readouterr().err if failed else rosters.pop()

    return run


def test_flags_are_every_model_s_and_a_table_overrides_them(serve):
    a, b, chat, embed = serve("a b --allowed-media-domains x y --max-model-len 99 --keep-alive 1h30m", FILE)
    assert [x.name for x in (a, b, chat, embed)] == ["a", "b", "chat", "org/embed-v1.5"]
    assert (b.config.allowed_media_domains, b.config.max_model_len, b.keep_alive) == (("x", "y"), 99, 5400)
    assert (chat.config.model, chat.aliases, chat.keep_alive) == ("org/chat", ("gpt-4o",), math.inf)
    assert (chat.config.max_model_len, chat.config.limits.max_n) == (4096, 2)
    assert chat.config.lora_modules == {"sql": "adapters/sql"} and embed.config.model == "org/embed-v1.5"


@pytest.mark.parametrize(
    "line, said",
    [
        ("", "name a MODEL"),
        ("a a", "'a' is given twice"),
        ("a b --served-model-name c", "for a lone MODEL"),
        ("a b --revision r", "give it as revision in --models-file"),
        ("a --keep-alive soon", "--keep-alive must be seconds"),
    ],
)
def test_a_mistake_in_the_flags_is_named(serve, line, said):
    assert said in serve(line)


@pytest.mark.parametrize(
    "old, new, said",
    [
        ("version = 1", "", "must start with `version = 1`"),
        ("version = 1", "version = 2", "has version 2"),
        ("version = 1", "version = 1\nport = 1", "unknown key 'port'"),
        ("max_n = 2", "max_n = ", "not valid TOML"),
        ("max_model_len", "max_model_length", "did you mean max_model_len?"),
        ("max_n = 2", "max_n = 0", "'chat' in"),
        ("max_n = 2", "threads = 2", "give it as --threads"),
        ("max_n = 2", "block_size = 10", "multiple of 16"),
        ("max_n = 2", "revision = 3", "revision must be a string"),
        ("max_n = 2", "hf_overrides = 3", "hf_overrides must be a table"),
        ('["gpt-4o"]', '"gpt-4o"', "aliases must be a list"),
        ('["gpt-4o"]', '["sql"]', "as an alias of chat, and as an adapter of chat"),
        ("keep_alive = -1", "keep_alive = true", "keep_alive must be seconds"),
        ('"org/embed-v1.5"', "embed-v1.5", "needs quotes"),
    ],
)
def test_a_mistake_in_the_file_is_named(serve, old, new, said):
    assert said in serve("", FILE.replace(old, new))


def test_list_shows_what_can_be_served_from_both_stores(monkeypatch, tmp_path, capsys):
    def cached(repo, *names):
        folder = tmp_path / "hub" / f"models--{repo.replace('/', '--')}" / "snapshots" / ("a" * 40)
        folder.mkdir(parents=True)
        for name in names:
            (folder / name).write_bytes(bytes(1 << 20))

    cached("org/whole", "config.json", "model.safetensors")
    cached("org/only-tokenizer", "config.json", "tokenizer.json")
    cached("org/gguf", "m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf", "mmproj.gguf")
    manifests = tmp_path / "ollama/manifests/registry.ollama.ai/library/qwen3"
    manifests.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:ab"}
    (manifests / "8b").write_text(json.dumps({"layers": [layer]}))
    (manifests / "broken").write_text("{")
    (tmp_path / "ollama/blobs").mkdir()
    (tmp_path / "ollama/blobs/sha256-ab").write_bytes(bytes(3 << 20))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert main(["list"]) == 0
    shown = capsys.readouterr()
    assert [line.split()[:2] for line in shown.out.splitlines()[1:]] == [
        ["org/gguf:m-Q8_0-00001-of-00002.gguf", "2"],
        ["org/whole", "2"],
        ["qwen3:8b", "3"],
    ]
    assert "hf cache rm" in shown.err


@pytest.mark.slow
def test_pull_fetches_and_checks(monkeypatch, capsys):
    monkeypatch.setattr(models, "prepare_process", lambda config: None)
    assert main(["pull", SMOL, "no-such-model:7b"]) == 1
    shown = capsys.readouterr()
    assert shown.out.startswith(f"{SMOL}: generate, 257 MiB") and "ollama pull" in shown.err
