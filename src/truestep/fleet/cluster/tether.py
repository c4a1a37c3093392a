"""`python tether.py PARENT_PID COMMAND...` becomes COMMAND, which Linux kills when the parent's thread ends.

It is a script because running Python between fork and exec can deadlock a parent with threads.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    parent, *command = sys.argv[1:]
    if ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL)) or os.getppid() != int(parent):
        sys.exit("error: cannot tie this server's life to its supervisor's")
    os.execv(command[0], command)
