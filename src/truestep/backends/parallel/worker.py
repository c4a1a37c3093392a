"""A worker process: `python -m truestep.backends.parallel.worker RANK PARENT SOCKET MEETING_PLACE`."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from io import BufferedIOBase
from queue import SimpleQueue
from typing import NoReturn

from setproctitle import setproctitle

from truestep.backends.parallel.messages import FailureReply, Incoming, Outgoing
from truestep.errors import TruestepError

PARENT_POLL_SECONDS = 0.25


def main(rank: int, parent: int, channel: int, meeting_place: int) -> None:
    setproctitle(f"truestep rank {rank}")
    # A service manager sends SIGTERM to every process at once, but the parent needs us while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _in_thread(partial(_wait_for_parent_exit, parent))
    from truestep.backends.parallel.rank import Rank  # late, as importing PyTorch takes seconds

    state = Rank(rank, f"/dev/fd/{meeting_place}")
    connection = socket.socket(fileno=channel)
    commands = connection.makefile("rb")
    # Another thread waits for each result, so that the next batch can be launched meanwhile.
    results: SimpleQueue[Callable[[], object]] = SimpleQueue()
    _in_thread(partial(_reply, results, connection.makefile("wb")))
    while True:
        results.put(_attempt(state.execute, Incoming.read(commands)))


def _attempt(execute: Callable[[Incoming], Callable[[], object]], command: Incoming) -> Callable[[], object]:
    try:
        return execute(command)
    except Exception as error:
        failure = _failure(error)
        return lambda: failure


def _reply(results: SimpleQueue[Callable[[], object]], stream: BufferedIOBase) -> NoReturn:
    while True:
        try:
            message = Outgoing(results.get()())
        except Exception as error:
            message = Outgoing(_failure(error))
        message.write(stream)


def _failure(error: Exception) -> FailureReply:
    kind = type(error).__name__
    if isinstance(error, MemoryError) or kind == "OutOfMemoryError":  # PyTorch's
        return FailureReply("MemoryError", str(error))
    if not isinstance(error, TruestepError):
        traceback.print_exception(error)
    return FailureReply(kind, str(error))


def _wait_for_parent_exit(parent: int) -> None:
    """Polls, as we may miss the socket closing inside a collective, or a fork may keep it open."""
    while os.getppid() == parent:
        time.sleep(PARENT_POLL_SECONDS)


def _in_thread(job: Callable[[], None]) -> None:
    threading.Thread(target=_exit_after, args=[job], daemon=True).start()


def _exit_after(job: Callable[[], None]) -> NoReturn:
    """Exits without clean-up, because PyTorch's may wait for ranks that have gone."""
    try:
        job()
    except (EOFError, ConnectionError):  # the parent has gone
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    _exit_after(partial(main, *map(int, sys.argv[1:])))
