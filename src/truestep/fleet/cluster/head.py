"""`python -m truestep.fleet.cluster.head FOLDER`: a one-node Ray cluster on loopback, until SIGTERM."""

import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from ray._private.node import Node
from ray._private.parameter import RayParams

from truestep.fleet.cluster.local import LOOPBACK, LocalCluster

OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray takes: nothing of ours goes through it


class QuietNode(Node):
    """`ray.init` and `ray start` run the dashboard's process even with the dashboard and usage statistics
    off, and it then asks cloud metadata services where it is. Only a `Node` can leave it out."""

    def start_api_server(self, *arguments: Any, **options: Any) -> None:
        pass


def start_node(**options: Any) -> Node:
    """It dies with this process. With a `gcs_address` it joins that cluster; without, it is the head."""
    if not hasattr(Node, "start_api_server"):
        sys.exit("this version of Ray cannot be started without its usage statistics: give --address")
    usual: dict[str, Any] = {
        "node_ip_address": LOOPBACK,
        "object_store_memory": OBJECT_STORE_BYTES,
        "include_dashboard": False,
        "include_log_monitor": False,
        "no_monitor": True,
        **dict.fromkeys(("min_worker_port", "max_worker_port", "dashboard_agent_listen_port"), 0),
    }
    return QuietNode(RayParams(**usual | options), head="gcs_address" not in options, shutdown_at_exit=False)


def _has_broken(node: Any) -> bool:
    return any(kind in ("gcs_server", "raylet") for kind, _ in node.dead_processes())


def main(folder: Path) -> None:
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    cluster = LocalCluster(folder)
    node = start_node(temp_dir=str(cluster.state().ray_folder))
    try:
        cluster.announce(os.getpid(), node.gcs_address)
        while not stopping.wait(1) and not _has_broken(node):
            pass
    finally:
        node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)  # one of Ray's agents would linger for a minute


if __name__ == "__main__":
    main(Path(sys.argv[1]))
