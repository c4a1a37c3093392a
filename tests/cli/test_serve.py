"""The real command, in its own process."""

import json
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.models import SMOL, save_lora
from tests.support.server import ENDLESS, Api, eventually, serving_command


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    log = tmp_path_factory.mktemp("serve") / "log"
    with serving_command([SMOL, "--api-key", "k"], log) as (process, url), closing(Api(url, "k")) as api:
        yield process, api


def test_a_real_model_answers_the_openai_client(smol):
    _, api = smol
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"model": SMOL, "messages": messages, "temperature": 0, "max_tokens": 100}
    [choice] = api.openai.chat.completions.create(**body).choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    chunks = api.openai.chat.completions.create(stream=True, **body)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_server_never_loads_torch(smol):
    process, api = smol
    api.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
    libraries = Path(f"/proc/{process.pid}/maps").read_text()
    assert "tokenizers" in libraries and "libtorch" not in libraries


def test_sigterm_lets_a_stream_finish_and_a_second_one_does_not_wait(tiny_model, tmp_path):
    adapters = [f"{name}={save_lora(tiny_model, tmp_path / name)}" for name in "ab"]
    arguments = [str(tiny_model), "--lora-modules", *adapters, "--drain-seconds", "600", "--threads", "1"]
    log = tmp_path / "log"
    with serving_command(arguments, log) as (process, url), closing(Api(url)) as api:
        assert [model.id for model in api.openai.models.list()] == [str(tiny_model), "a", "b"]
        short = {"prompt": "Hi", "max_tokens": 30, "ignore_eos": True, "priority": -1, "stream": True}
        with (
            api.http.stream(
                "POST", "/v1/completions", json=ENDLESS | {"max_tokens": 60, "stream": True}
            ) as endless,
            api.http.stream("POST", "/v1/completions", json=short) as finishing,
        ):
            process.send_signal(signal.SIGTERM)
            eventually(lambda: "Stopping" in log.read_text())
            assert last_event(finishing)["choices"][0]["finish_reason"] == "length"
            process.send_signal(signal.SIGTERM)
            assert last_event(endless)["error"]["code"] == "engine_stopped"
        assert process.wait(60) == 0
    assert "Traceback" not in log.read_text()


def last_event(reply):
    *_, last, _done = filter(None, reply.iter_lines())
    return json.loads(last.removeprefix("data: "))


def test_a_folder_that_is_no_model_is_one_line(tmp_path):
    command = [sys.executable, "-m", "truestep", "serve", str(tmp_path), "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("error: ") and "config.json" in line
