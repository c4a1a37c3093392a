"""A backend's latency per token: lately, and usually."""

import math
import time
from collections import deque
from statistics import median, median_low

# Against its own baseline. The usual swings of a busy server stay well below it.
SLOWDOWN = 4.0
# A request that is quicker than this shows only the network's jitter.
NOTICEABLE_SECONDS = 0.1
# A backend that looked slow gets no requests, so its measure has to be renewed on purpose.
MEMORY_SECONDS = 30.0


class Pace:
    def __init__(self) -> None:
        self.recent: float | None = None
        self._latest: deque[float] = deque(maxlen=3)
        self._usual: deque[float] = deque(maxlen=32)
        self._measured_at = -math.inf

    @property
    def uncertain(self) -> bool:
        """It takes two measures to trust one: the first may be of a server that is warming up."""
        return len(self._latest) < 2 or time.monotonic() - self._measured_at > MEMORY_SECONDS

    def measure(self, seconds: float, work: float) -> float | None:
        """Returns how many times slower than usual the backend now is, if that is far."""
        if self.uncertain:
            self.doubt()
        self._latest.append(seconds / work)
        self._measured_at = time.monotonic()
        self.recent = median_low(self._latest)
        if len(self._usual) < 3 or seconds < NOTICEABLE_SECONDS:
            return None
        slowdown = self.recent / median(self._usual)
        return slowdown if slowdown > SLOWDOWN else None

    def accept(self) -> None:
        """Make the last measure part of the baseline."""
        self._usual.append(self._latest[-1])

    def doubt(self) -> None:
        """Keep only the last measure, so that the next one decides."""
        while len(self._latest) > 1:
            self._latest.popleft()
