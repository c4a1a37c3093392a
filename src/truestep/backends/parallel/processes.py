"""The worker processes, as their parent sees them. They live and die together."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import Any

from truestep import errors
from truestep.backends.parallel.messages import FailureReply, Held, Incoming, Outgoing, WorkerCommand
from truestep.errors import EngineStoppedError

Arguments = Sequence[Sequence[Any]]  # for each rank

# Collectives have no authentication, so nothing of theirs may listen beyond this machine.
_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
LOOPBACK = {"GLOO_SOCKET_IFNAME": _INTERFACE, "NCCL_SOCKET_IFNAME": f"={_INTERFACE}", "NCCL_IB_DISABLE": "1"}
_EXPECTED_ERRORS = {"MemoryError": MemoryError} | {
    name: kind for name, kind in vars(errors).items() if isinstance(kind, type)
}


class _Worker:
    def __init__(self, rank: int, meeting_place: int) -> None:
        self.rank = rank
        # Replies that are due, in order, each with whether the group can survive its failure.
        self.awaited: deque[tuple[Future[Any], bool]] = deque()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            files = (theirs.fileno(), meeting_place)
            program = [sys.executable, "-P", "-m", "truestep.backends.parallel.worker"]
            self.process = subprocess.Popen(
                [*program, *map(str, (rank, os.getpid(), *files))],
                stdin=subprocess.DEVNULL,
                stdout=2,  # libraries print there, and the parent's may be carrying results
                pass_fds=files,
                env=os.environ | LOOPBACK | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent, which drains first
            )
            self.commands, self.replies = ours.makefile("wb"), ours.makefile("rb")

    def exit_reason(self) -> str:
        status = self.process.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"tensor-parallel worker {self.rank} died ({cause})"


class Workers:
    """For any thread. Every worker gets the same commands in the same order, as collectives need."""

    def __init__(self, ranks: int) -> None:
        self.count = ranks
        self.on_death: Callable[[BaseException], None] = lambda error: None
        self._workers: list[_Worker] = []
        self._readers: list[threading.Thread] = []
        self._numbers = count()
        self._dropped: deque[int] = deque()
        self._sending = threading.Lock()
        self._ending = threading.Lock()  # guards `_ended`, and appending to a worker's `awaited`
        self._ended: str | None = None  # why the workers were ended
        try:
            # The ranks find each other through a file with no name, which no crash can leave behind.
            with tempfile.TemporaryFile() as meeting_place:
                for rank in range(ranks):
                    self._workers.append(worker := _Worker(rank, meeting_place.fileno()))
                    name = f"truestep-rank-{rank}"
                    reader = threading.Thread(target=self._read, args=[worker], name=name, daemon=True)
                    reader.start()
                    self._readers.append(reader)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, arguments: Arguments) -> list[Any]:
        """Each rank's result, for a command that needs no other rank, and so may fail alone."""
        return [reply.result() for reply in self._send(method, arguments, survivable=True)]

    def make(self, method: str, arguments: Arguments) -> Held:
        """Like `call`, but the results stay with the workers for as long as the handle lives."""
        held = Held(next(self._numbers))
        weakref.finalize(held, self._dropped.append, held.number).atexit = False
        for reply in self._send(method, arguments, survivable=True, keep_as=held.number):
            reply.result()
        return held

    def start(self, method: str, *arguments: object) -> list[Future[Any]]:
        """Does not wait. A rank that fails would leave the others stuck or out of step, so all end."""
        return self._send(method, [arguments] * self.count, survivable=False)

    def close(self) -> None:
        self._end("the back end is closed")
        for reader in self._readers:
            reader.join()
        with self._sending:
            for worker in self._workers:
                worker.process.wait()
                worker.replies.close()
                with suppress(OSError):  # closing flushes, into a dead socket
                    worker.commands.close()

    def _send(
        self, method: str, arguments: Arguments, survivable: bool, keep_as: int | None = None
    ) -> list[Future[Any]]:
        replies: list[Future[Any]] = [Future() for _ in self._workers]
        with self._sending:
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            distinct = {id(own): own for own in arguments}  # a batch is encoded once
            messages = {
                key: Outgoing(WorkerCommand(method, x, keep_as, dropped)) for key, x in distinct.items()
            }
            with self._ending:
                if self._ended:
                    raise EngineStoppedError(self._ended)
                for worker, reply in zip(self._workers, replies, strict=True):
                    worker.awaited.append((reply, survivable))
            try:
                for worker, own in zip(self._workers, arguments, strict=True):
                    with suppress(ConnectionError):  # its reader finds out why, and fails the replies
                        messages[id(own)].write(worker.commands)
            except BaseException as error:
                self._die(f"a command to the tensor-parallel workers was cut short by {error!r}")
                raise
        return replies

    def _read(self, worker: _Worker) -> None:
        try:
            while True:
                self._settle(worker, Incoming.read(worker.replies).decode({}))
        except (EOFError, ConnectionError):
            self._die(worker.exit_reason())
        except Exception as error:
            self._die(f"a reply of tensor-parallel worker {worker.rank} could not be read: {error!r}")
        while worker.awaited:
            worker.awaited.popleft()[0].set_exception(EngineStoppedError(self._ended))

    def _settle(self, worker: _Worker, result: object) -> None:
        reply, survivable = worker.awaited.popleft()
        if not isinstance(result, FailureReply):
            reply.set_result(result)
            return
        problem = f"tensor-parallel worker {worker.rank} failed: {result.kind}: {result.message}"
        if not survivable:
            # When one dies, the others' collectives fail.
            dead = [other for other in self._workers if other.process.poll() is not None]
            self._die(dead[0].exit_reason() if dead else problem)
            reply.set_exception(EngineStoppedError(self._ended))
        elif result.kind in _EXPECTED_ERRORS:
            reply.set_exception(_EXPECTED_ERRORS[result.kind](result.message))
        else:
            reply.set_exception(RuntimeError(problem))

    def _die(self, reason: str) -> None:
        if self._end(reason):
            self.on_death(EngineStoppedError(reason))

    def _end(self, reason: str) -> bool:
        """Kills the workers, which may be stuck and have nothing to save. True for the first call."""
        with self._ending:
            first = self._ended is None
            self._ended = self._ended or reason
        for worker in self._workers:
            worker.process.kill()
        return first
