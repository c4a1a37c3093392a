"""Starts two workers, prints their pids, and waits to be killed."""

import os
import sys
import time

import numpy as np

from truestep.backends.batch import SEGMENT, Batch
from truestep.backends.parallel.messages import Instruction, Sum
from truestep.backends.parallel.processes import Workers
from truestep.config import EngineConfig


def strand_the_first_in_a_collective(workers):
    workers.call("open", [[EngineConfig(model="unused", backend="eager", tensor_parallel_size=2)]] * 2)
    for reply in workers.start("join"):
        reply.result()
    read = Instruction(op="inputs", scope="", rows={}, constants={"width": 1}, outputs=[0])
    add = Instruction(op="apply", scope="", rows={"x": 0}, constants={"function": Sum()}, outputs=[1])
    program = workers.make("compile", [([read, add], 1, None, None), ([read], 0, None, None)])
    row = np.zeros(1, np.int32)
    fields = dict.fromkeys(("token_ids", "rope_positions", "adapter_slots", "blocks", "readout_rows"), row)
    batch = Batch(**fields, segments=np.zeros(1, SEGMENT), embeddings=np.ones((1, 1), np.float32))
    workers.start("run", program, batch)[1].result()


if __name__ == "__main__":
    workers = Workers(2)
    if sys.argv[1] == "in a collective":
        strand_the_first_in_a_collective(workers)
    if not os.fork():  # like a trainer's data loader, this copy keeps the workers' sockets open
        sys.stdin.read()
        os._exit(0)
    print(*(worker.process.pid for worker in workers._workers), flush=True)
    time.sleep(600)
