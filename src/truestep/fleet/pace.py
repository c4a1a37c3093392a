"""A backend's latency per token: lately, and usually."""

import math
import re
import time
from collections import deque
from statistics import median, median_low

# Prompt tokens are computed together, so this many take about as long as generating one.
PROMPT_TOKENS_PER_STEP = 16
# Against its own baseline. The usual swings of a busy server stay well below it.
SLOWDOWN = 4.0
# A request that is quicker than this shows only the network's jitter.
NOTICEABLE_SECONDS = 0.1
# A backend that looked slow gets no requests, so its measure has to be renewed on purpose.
MEMORY_SECONDS = 30.0

_COUNT = re.compile(rb'":\s*(\d{1,12})')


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

    def measure(self, seconds: float, steps: float, load: float) -> float | None:
        """Count a request. Returns how many times slower than usual the backend is, if that is far."""
        if self.uncertain:
            self.doubt()
        # A batch of 16 makes each token take about 4 times as long on a CPU.
        self._latest.append(max(seconds, 1e-6) / steps / math.sqrt(max(load, 1)))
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


def steps_in(reply: bytes, choices: int, estimated_prompt: int) -> float:
    """The work behind a whole reply, in generated tokens. It may be huge, so it is searched, not parsed."""

    def count(name: bytes, default: int = 0) -> int:
        at = reply.rfind(b'"' + name + b'":')
        found = _COUNT.match(reply, at + 1 + len(name)) if at >= 0 else None
        return int(found[1]) if found else default

    computed = max(count(b"prompt_tokens", estimated_prompt) - count(b"cached_tokens"), 0)
    prompt_steps = (computed + count(b"response_tokens")) / PROMPT_TOKENS_PER_STEP
    return max(count(b"completion_tokens") / choices + prompt_steps, 1)
