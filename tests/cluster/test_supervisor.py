"""A supervised gateway, which is the command that starts soonest."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.server import eventually
from truestep.fleet.cluster.supervisor import TETHER, Supervisor, Timeouts


def test_a_frozen_server_is_killed_and_restarted(tmp_path):
    timeouts = Timeouts(first_pause=0.01, probe_interval=0.5, unhealthy=3)
    supervisor = Supervisor(
        "the gateway",
        ["gateway", "--port=0"],
        folder=str(tmp_path),
        api_key=None,
        may_be_unwell=True,
        timeouts=timeouts,
    )
    try:
        eventually(lambda: supervisor.report().state == "serving")
        frozen = supervisor.report().pid
        os.kill(frozen, signal.SIGSTOP)
        eventually(lambda: supervisor.report().restarts and supervisor.report().state == "serving")
        assert "health checks" in supervisor.report().problem and supervisor.report().pid != frozen
    finally:
        supervisor.stop()
    assert supervisor.report().state == "stopped"


@pytest.mark.parametrize("platform", [sys.platform, "darwin"])
def test_a_server_dies_with_its_supervisor(platform):
    tether = f"import ctypes, sys; sys.platform = {platform!r}; exec(open({str(TETHER)!r}).read())"
    server = [
        sys.executable,
        "-S",
        "-c",
        "import time; print('up', flush=True); time.sleep(120); print('lived')",
    ]
    parent = "import os, subprocess, sys; subprocess.run([*sys.argv[1:4], str(os.getpid()), *sys.argv[4:]])"
    command = [sys.executable, "-S", "-c", parent, sys.executable, "-c", tether, *server]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as supervisor:
        assert supervisor.stdout.readline() == b"up\n"
        supervisor.kill()
        supervisor.wait()
        assert supervisor.stdout.read() == b""
