"""`python tether.py PARENT_PID COMMAND...` becomes COMMAND, which is killed when its parent ends.

It is a script because running Python between fork and exec can deadlock a parent with threads.
"""

import ctypes
import os
import signal
import sys
import time

PR_SET_PDEATHSIG = 1
WATCH_SECONDS = 0.2


def tie_to(parent: int) -> bool:
    if sys.platform == "linux":  # where the signal comes when the parent's thread ends
        if ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL)):
            return False
    else:
        fork_watcher(parent)
    return os.getppid() == parent


def fork_watcher(parent: int) -> None:
    """The watcher kills this process once `parent` is gone, and ends with this process in any case."""
    server = os.getpid()
    if os.fork():
        return
    try:
        os.closerange(0, 3)  # the parent reads the server's output to its end
        while os.getppid() == server:
            os.kill(parent, 0)
            time.sleep(WATCH_SECONDS)
    except (ProcessLookupError, PermissionError):  # the second if another user's process has its id by now
        os.kill(server, signal.SIGKILL)
    finally:
        os._exit(0)


if __name__ == "__main__":
    parent, *command = sys.argv[1:]
    if not tie_to(int(parent)):
        sys.exit("error: cannot tie this server's life to its supervisor's")
    os.execv(command[0], command)
