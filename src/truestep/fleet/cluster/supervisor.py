"""Keeps one truestep command running, as a child that never outlives this process."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Literal

from truestep.net.addresses import URL_PIPE_VARIABLE
from truestep.net.http import fetch_blocking
from truestep.net.replies import PeerError

log = logging.getLogger(__name__)

TETHER = Path(__file__).with_name("tether.py")
PREFIX = "TRUESTEP_"
LONGEST_PAUSE_SECONDS = 60.0


@dataclass(frozen=True, kw_only=True)
class Report:
    state: Literal["waiting", "starting", "serving", "failing", "stopped"]
    node: str = ""
    url: str = ""
    pid: int | None = None
    has_served: bool = False
    restarts: int = 0
    problem: str = ""  # why the last process ended
    drain_seconds: float = 0  # if it was given any


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """In seconds."""

    first_pause: float = 0.5  # before a restart; it doubles while the child keeps dying young
    probe_interval: float = 5
    unhealthy: float = 60  # a child that fails every probe for this long is killed


class Supervisor:
    """`may_be_unwell` is for a gateway, whose /health also fails while it has no replica."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        *,
        folder: str,
        api_key: str | None,
        node: str = "",
        may_be_unwell: bool = False,
        drain_seconds: float = 0,
        timeouts: Timeouts | None = None,
    ) -> None:
        self._name = name
        tether = [sys.executable, "-I", "-S", str(TETHER), str(os.getpid())]
        self._command = [*tether, sys.executable, "-P", "-m", "truestep", *arguments]
        self._folder = folder
        # The node's own variables would give one file's servers different settings.
        self._environment = {key: value for key, value in os.environ.items() if not key.startswith(PREFIX)}
        if api_key is not None:
            self._environment[f"{PREFIX}API_KEY"] = api_key
        self._may_be_unwell = may_be_unwell
        self._timeouts = timeouts or Timeouts()
        self._report = Report(state="starting", node=node, drain_seconds=drain_seconds)
        self._last_line = ""
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._child: subprocess.Popen[str] | None = None
        self._thread = threading.Thread(target=self._keep_running, name="truestep-supervise", daemon=True)
        self._thread.start()

    def report(self) -> Report:
        return self._report

    def stop(self) -> None:
        """Returns once the child has drained and ended."""
        with self._lock:
            self._stopping.set()
            if self._child:
                self._child.terminate()
        self._thread.join()

    def _keep_running(self) -> None:
        pause = self._timeouts.first_pause
        while True:
            started = time.monotonic()
            try:
                problem = self._run_once()
            except (OSError, ValueError) as error:
                problem = f"it could not be started: {error}"
            if self._stopping.is_set():
                break
            if self._report.state == "serving" and time.monotonic() - started > LONGEST_PAUSE_SECONDS:
                pause = self._timeouts.first_pause
            log.warning("%s ended, and restarts in %g s: %s", self._name, pause, problem)
            self._report = replace(self._report, state="failing", url="", pid=None, problem=problem)
            if self._stopping.wait(pause):
                break
            self._report = replace(self._report, state="starting", restarts=self._report.restarts + 1)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
        self._report = replace(self._report, state="stopped", url="", pid=None)

    def _run_once(self) -> str:
        """Returns why the child ended."""
        reading, writing = os.pipe()
        with os.fdopen(reading) as urls:
            try:
                child = self._spawn(writing)
            finally:
                os.close(writing)
            if child is None:
                return "it was stopped"
            self._report, self._last_line = replace(self._report, pid=child.pid), ""
            reader = threading.Thread(target=self._read_log, args=(child.stdout,), daemon=True)
            reader.start()
            # Loading may take any time. If the child ends first, the pipe closes.
            if url := urls.readline().strip():
                self._report = replace(self._report, state="serving", url=url, has_served=True)
        hung = self._watch(child)
        reader.join(self._timeouts.probe_interval)  # the child's own children may hold the pipe open
        if hung:
            return f"it failed its health checks for {self._timeouts.unhealthy:g} s"
        if child.returncode < 0:
            return f"it was killed by signal {-child.returncode}"
        if child.returncode == 0 or not self._last_line:
            return f"it exited with status {child.returncode}"
        return self._last_line.removeprefix("error: ")

    def _spawn(self, url_pipe: int) -> subprocess.Popen[str] | None:
        with self._lock:
            if self._stopping.is_set():
                return None
            self._child = subprocess.Popen(
                self._command,
                cwd=self._folder if Path(self._folder).is_dir() else None,  # other nodes may lack it
                env=self._environment | {URL_PIPE_VARIABLE: str(url_pipe)},
                pass_fds=[url_pipe],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
            return self._child

    def _watch(self, child: subprocess.Popen[str]) -> bool:
        """Wait for the child to end. True if it had to be killed."""
        last_well = time.monotonic()
        while True:
            try:
                child.wait(self._timeouts.probe_interval)
                return False
            except subprocess.TimeoutExpired:
                # A server that drains takes no connections.
                if not self._report.url or self._stopping.is_set() or self._is_well(self._report.url):
                    last_well = time.monotonic()
            if time.monotonic() - last_well > self._timeouts.unhealthy:
                child.kill()
                child.wait()
                return True

    def _is_well(self, url: str) -> bool:
        try:
            reply = fetch_blocking(f"{url}/health", self._timeouts.probe_interval)
        except PeerError:
            return False
        return reply.status == 200 or self._may_be_unwell

    def _read_log(self, lines: IO[str]) -> None:
        with lines:
            for line in filter(None, map(str.strip, lines)):
                print(f"[{self._name}] {line}", file=sys.stderr, flush=True)
                self._last_line = line[:1000]
