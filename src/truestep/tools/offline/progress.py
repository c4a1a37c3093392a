"""A batch's progress: one line that changes on a terminal, and a line now and then in a log."""

import shutil
import sys
import time
from datetime import timedelta

from truestep.tools.offline.results import Results

_LOG_SECONDS = 10
_ERASE_LINE = "\r\x1b[K"


class Progress:
    def __init__(self, results: Results, total: int) -> None:
        self.tokens = 0
        self._results = results
        self._total = total
        self._rows_before = results.rows
        self._started = self._logged = time.monotonic()
        self._live = sys.stderr.isatty()

    def tick(self) -> None:
        if self._live:
            width = shutil.get_terminal_size().columns - 1  # a line that wraps cannot be erased
            print(_ERASE_LINE + self._status()[:width], end="", file=sys.stderr, flush=True)
        elif time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            self.say(self._status())

    def say(self, message: str) -> None:
        print(_ERASE_LINE * self._live + message, file=sys.stderr, flush=True)

    def finish(self) -> None:
        self.say(self._status(finished=True))

    def _status(self, finished: bool = False) -> str:
        rows, seconds = self._results.rows, max(time.monotonic() - self._started, 1e-6)
        rate = (rows - self._rows_before) / seconds
        parts = [
            f"{rows:,}/{self._total:,} lines ({100 * rows // self._total}%)",
            f"{self._results.errors:,} failed",
            f"{rate:,.{1 if rate >= 1 else 3}f} lines/s",
            f"{self.tokens / seconds:,.0f} tokens/s",
        ]
        if finished:
            parts.append(f"took {_duration(seconds)}")
        elif rate:
            parts.append(f"{_duration((self._total - rows) / rate)} left")
        return ", ".join(parts)


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
