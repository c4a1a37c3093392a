"""Starts two workers, prints their pids, and waits to be killed."""

import os
import sys
import time

import numpy as np

from truestep.backends.batch import SEGMENT, Batch
from truestep.backends.graph import Graph, Node, Rows
from truestep.backends.parallel.messages import AllReduce
from truestep.backends.parallel.processes import Workers
from truestep.config import EngineConfig


def strand_the_first_in_a_collective(workers):
    workers.call("open", [[EngineConfig(model="unused", backend="eager", tensor_parallel_size=2)]] * 2)
    for reply in workers.start("join"):
        reply.result()
    x, total = Rows(0, 1), Rows(1, 1)
    read, add = Node("inputs", {"width": 1}, [x]), Node("reshard", {"x": x, "select": AllReduce()}, [total])
    graphs = Graph([read, add], total), Graph([read], x)
    program = workers.make("compile_graph", [(graph, None, None) for graph in graphs])
    row = np.zeros(1, np.int32)
    fields = dict.fromkeys(("token_ids", "rope_positions", "adapter_slots", "blocks", "readout_rows"), row)
    batch = Batch(**fields, segments=np.zeros(1, SEGMENT), embeddings=np.ones((1, 1), np.float32))
    workers.start("launch", program, batch)[1].result()


if __name__ == "__main__":
    workers = Workers(2)
    if sys.argv[1] == "in a collective":
        strand_the_first_in_a_collective(workers)
    if not os.fork():  # like a trainer's data loader, this copy keeps the workers' sockets open
        sys.stdin.read()
        os._exit(0)
    print(*(worker.process.pid for worker in workers._workers), flush=True)
    time.sleep(600)
