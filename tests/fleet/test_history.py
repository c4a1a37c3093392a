"""One of the simulation's histories, with a real gateway and real replicas, each in its own process."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import httpx
import pytest

from tests.support.models import save_lora, save_tiny_llama
from tests.support.server import NAME, Api, eventually
from truestep.net.ledger import FROM_DISK, FROM_STREAM, LOAD, NUMBER_HEADER
from truestep.server.listener import reserve


class Program(Api):
    """A `truestep` command that comes back on its port."""

    def __init__(self, stack, log, *arguments):
        self._stack, self._log = stack, log
        with reserve("127.0.0.1", 0) as listener:
            self._port = listener.getsockname()[1]
        super().__init__(f"http://127.0.0.1:{self._port}")
        stack.enter_context(closing(self))
        self.arguments = list(map(str, arguments))

    def start(self):
        command = [sys.executable, "-m", "truestep", *self.arguments, f"--port={self._port}"]
        with self._log.open("ab") as output:
            self.process = self._stack.enter_context(subprocess.Popen(command, stderr=output))
        self._stack.callback(self.process.kill)
        eventually(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, self._log.read_text()
        with suppress(httpx.TransportError):
            return self.http.get("/health")
        return None


@pytest.mark.slow
def test_a_fleet_of_processes_never_goes_back(tiny_model, tmp_path):
    for version in (1, 2, 3, 4):
        (save_tiny_llama(tmp_path / f"v{version}", seed=version) / "tokenizer.json").unlink()
    save_lora(tiny_model, tmp_path / "lora")
    acknowledged, served, done = [0], [], threading.Event()

    with ExitStack() as stack:
        flags = ["serve", tiny_model, f"--served-model-name={NAME}", "--threads=1", "--kv-cache-tokens=2048"]
        flags += [f"--update-root={tmp_path}", "--weight-transfer=stream"]
        a, b = (Program(stack, tmp_path / f"{name}.log", *flags) for name in "ab")
        stateless = ["gateway", f"--backend={a.url}", f"--backend={b.url}"]
        gateway = Program(stack, tmp_path / "gateway.log", *stateless, f"--state-dir={tmp_path / 'state'}")
        for program in (a, b, gateway):
            program.start()

        def call_all_the_time():
            while not done.wait(0.2):
                oldest = acknowledged[-1]
                with suppress(httpx.TransportError):
                    reply = gateway.http.post(
                        "/v1/completions", json={"model": NAME, "prompt": "Hi", "max_tokens": 2}
                    )
                    if reply.is_success:
                        label = reply.json()["weights_version"]
                        served.append((int(label[1:]) if label.startswith("v") else 0, oldest))

        def update(version, streamed=False):
            """Returns which replicas took it."""
            label = f"v{version}"
            if streamed:
                weights = (tmp_path / label / "model.safetensors").read_bytes()
                reply = gateway.http.post(
                    FROM_STREAM, params={"weight_version": label}, content=weights
                ).json()
            else:
                reply = gateway.post(FROM_DISK, model_path=label, weight_version=label)
            acknowledged.append(version)
            return {each["url"] for each in reply["replicas"] if each["success"]}

        def wait_for_both(version):
            eventually(lambda: gateway.http.get("/v1/models/tuned").json().get("replicas") == 2)
            replies = [each.complete("Hi", model="tuned", seed=1, logprobs=1) for each in (a, b, gateway)]
            assert all(reply["choices"] == replies[0]["choices"] for reply in replies)
            assert {reply["weights_version"].partition("+")[0] for reply in replies} == {f"v{version}"}

        def refusal():
            return gateway.refusal("/v1/completions", 503, model=NAME, prompt="Hi")["message"]

        caller = stack.enter_context(ThreadPoolExecutor(1)).submit(call_all_the_time)
        stack.callback(done.set)

        # B freezes, and misses two updates and an adapter. The first reaches it after all, late.
        b.process.send_signal(signal.SIGSTOP)
        assert update(1) == {a.url}
        late = {
            NUMBER_HEADER: str(a.http.get("/v1/models").json()["data"][0]["updates"]["held"]["weights"][0])
        }
        assert update(2, streamed=True) == {a.url}
        gateway.post(LOAD, lora_name="tuned", lora_path="lora")
        b.process.send_signal(signal.SIGCONT)
        wait_for_both(2)
        assert b.http.post(FROM_DISK, json={"model_path": "v1"}, headers=late).status_code == 409

        # The gateway is killed, and so is the only replica that has the newest weights.
        b.kill()
        assert update(3, streamed=True) == {a.url}
        (tmp_path / "v3/model.safetensors").unlink()
        a.kill()
        gateway.kill()
        for program in (b, gateway, a):
            program.start()
        wait_for_both(3)

        # It restarts with no state folder, while that replica is frozen.
        b.kill()
        assert update(4) == {a.url}
        a.process.send_signal(signal.SIGSTOP)
        gateway.kill()
        gateway.arguments = stateless
        for program in (b, gateway):
            program.start()
        assert f"{a.url} is frozen" in refusal()
        a.process.send_signal(signal.SIGCONT)
        eventually(lambda: gateway.http.get("/health").is_success)
        assert {gateway.complete("Hi")["weights_version"] for _ in range(4)} == {"v4"}

        # By now B has heard of it, and is the only one left to say so.
        eventually(lambda: "weights" in b.http.get("/v1/models").json()["data"][0]["updates"]["heard"])
        a.kill()
        gateway.kill()
        gateway.start()
        assert "missed an update" in refusal()
        assert update(4) == {b.url} and gateway.complete("Hi")["weights_version"] == "v4"
        done.set()
        caller.result()

    assert served and all(version >= oldest for version, oldest in served)
    assert "Traceback" not in (tmp_path / "gateway.log").read_text()
