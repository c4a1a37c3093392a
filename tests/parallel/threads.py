"""Ranks as threads of this process, because a process for each would spend seconds importing PyTorch."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from unittest import mock

import torch

from truestep.backends.parallel import backend, rank
from truestep.backends.parallel.messages import Held, Incoming, Outgoing, WorkerCommand
from truestep.backends.parallel.rank import Collectives
from truestep.config import EngineConfig


def through_the_wire(value) -> Incoming:
    stream = io.BytesIO()
    Outgoing(value).write(stream)
    stream.seek(0)
    return Incoming.read(stream)


class Table:
    """Where the threads lay their tensors."""

    def __init__(self, ranks):
        self.tensors, self.barrier, self.gathers = [None] * ranks, threading.Barrier(ranks), 0


class ThreadCollectives(Collectives):
    def __init__(self, rank, ranks, table, device, in_order):
        self._rank, self._ranks, self._device, self._in_order, self._table = rank, ranks, device, True, table

    def _gather(self, x):
        self._table.tensors[self._rank] = x
        self._table.gathers += self._rank == 0
        self._table.barrier.wait(120)
        gathered = torch.stack(self._table.tensors)
        self._table.barrier.wait(120)
        return gathered


class Threads:
    """In place of `Workers`."""

    def __init__(self, ranks):
        self.count, self.table = ranks, Table(ranks)
        self.ranks = [rank.Rank(index, self.table) for index in range(ranks)]
        self._threads = [ThreadPoolExecutor(1) for _ in range(ranks)]
        self._numbers = count()

    def call(self, method, arguments, keep_as=None):
        return [reply.result() for reply in self._send(method, arguments, keep_as)]

    def make(self, method, arguments):
        self.call(method, arguments, number := next(self._numbers))
        return Held(number)

    def start(self, method, *arguments):
        return self._send(method, [arguments] * self.count, None)

    def close(self):
        self.table.barrier.abort()
        for thread in self._threads:
            thread.shutdown()

    def _send(self, method, arguments, keep_as):
        def execute(state, message):
            try:
                return through_the_wire(state.execute(message)()).decode({})
            except BaseException:
                self.table.barrier.abort()
                raise

        return [
            thread.submit(execute, state, through_the_wire(WorkerCommand(method, own, keep_as, [])))
            for thread, state, own in zip(self._threads, self.ranks, arguments, strict=True)
        ]


@contextmanager
def as_threads(collectives=ThreadCollectives):
    with mock.patch.object(backend, "Workers", Threads), mock.patch.object(rank, "Collectives", collectives):
        yield


def threaded_backend(ranks, collectives=ThreadCollectives):
    config = EngineConfig(model="unused", backend="eager", threads=1, tensor_parallel_size=ranks)
    with as_threads(collectives):
        return backend.ParallelBackend(config, lambda error: None)
