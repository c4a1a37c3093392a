"""The Ray cluster that `up` starts when it is given none: one for each user of a machine."""

import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Self

from truestep.errors import ConfigError

LOOPBACK = "127.0.0.1"
NO_STATISTICS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Despite its name this holds on Linux. Without it, Ray replaces a loopback address with the one that it
# would use to reach the internet.
STAY_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
HEAD_SETTINGS = {
    "RAY_worker_niceness": "0",  # Ray lowers its workers' priority, and the servers would inherit that
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
START_SECONDS, STOP_SECONDS = 180, 30


@dataclass(frozen=True)
class HeadState:
    ray_folder: str
    pid: int | None = None
    address: str | None = None


class LocalCluster:
    """Its head process holds a lock for as long as it lives, so a recorded pid is never a stranger's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._state_file, self._token_file = folder / "state.json", folder / "token"

    @classmethod
    def of_user(cls) -> Self:
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        return cls(home.absolute() / "truestep" / f"cluster-{socket.gethostname()}")  # homes may be shared

    @property
    def environment(self) -> dict[str, str]:
        """What its processes and its clients need. Whoever can talk to Ray can run code, hence the token."""
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self._token_file.read_text()}
        return NO_STATISTICS | STAY_ON_LOOPBACK | token

    @property
    def logs(self) -> Path:
        return Path(self.state().ray_folder, "session_latest", "logs")

    def state(self) -> HeadState:
        return HeadState(**json.loads(self._state_file.read_bytes()))

    def announce(self, pid: int, address: str) -> None:
        self._write(replace(self.state(), pid=pid, address=address))

    def find(self) -> str | None:
        """Its address, if it runs. One that is starting is waited for."""
        deadline = time.monotonic() + START_SECONDS
        while self._runs():
            with suppress(FileNotFoundError):
                if address := self.state().address:
                    return address
            if time.monotonic() > deadline:
                raise ConfigError(f"the local Ray cluster has not started: see {self.folder / 'head.log'}")
            time.sleep(0.05)
        return None

    def start(self) -> str:
        """Its address. It outlives this process."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (self.folder / "lock").open("a") as lock:
                if _take(lock):
                    self._spawn(lock)
        except OSError as error:
            raise ConfigError(f"cannot start a local Ray cluster from {self.folder}: {error}") from None
        if (address := self.find()) is None:
            log = self.folder / "head.log"
            cause = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise ConfigError(f"the local Ray cluster did not start: {cause} (see {log})")
        return address

    def stop(self) -> None:
        """Every process of the cluster dies with its head."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self.find() and (pid := self.state().pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
            deadline = time.monotonic() + STOP_SECONDS
            while self._runs() and time.monotonic() < deadline:
                time.sleep(0.05)
        self._forget()

    def _spawn(self, lock: IO[str]) -> None:
        self._forget()
        self._token_file.touch(mode=0o600)
        self._token_file.write_text(secrets.token_hex(32))
        # Not beside the state: the path of a Unix socket has about 100 bytes, and Ray takes 70 of them.
        self._write(HeadState(tempfile.mkdtemp(prefix="truestep-", dir="/tmp")))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TRUESTEP_")}
        with (self.folder / "head.log").open("wb") as log:
            subprocess.Popen(
                [sys.executable, "-P", "-m", "truestep.fleet.cluster.head", str(self.folder)],
                env=HEAD_SETTINGS | inherited | self.environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )

    def _runs(self) -> bool:
        try:
            with (self.folder / "lock").open() as lock:
                return not _take(lock, fcntl.LOCK_SH)
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _write(self, state: HeadState) -> None:
        draft = self._state_file.with_suffix(".new")
        draft.write_text(json.dumps(asdict(state)))
        draft.replace(self._state_file)

    def _forget(self) -> None:
        with suppress(OSError, ValueError, TypeError):
            shutil.rmtree(self.state().ray_folder)
        for file in (self._state_file, self._token_file):
            file.unlink(missing_ok=True)


def _take(lock: IO[str], kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
