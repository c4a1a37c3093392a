"""A supervised gateway, which is the command that starts soonest."""

import os
import signal

from tests.support.server import eventually
from truestep.fleet.cluster.supervisor import Supervisor, Timeouts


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
