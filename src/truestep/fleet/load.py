"""The work that a backend has been given, so that being busy is not taken for being slow."""

import math
import re
import time
from typing import NamedTuple

# Prompt tokens are computed together, so this many take about as long as generating one.
PROMPT_TOKENS_PER_STEP = 8

_COUNT = re.compile(rb"\s*(\d{1,12})")


class Reading(NamedTuple):
    time: float
    choice_seconds: float
    prompt_tokens_done: int


class Load:
    def __init__(self) -> None:
        self.choices = 0  # in flight
        # Running totals of the prompt tokens that it had to compute, as far as we can tell.
        self.prompt_tokens_sent = self.prompt_tokens_done = 0
        self._choice_seconds = self._summed_at = 0.0

    def add(self, choices: int) -> None:
        self.read()
        self.choices += choices

    def read(self) -> Reading:
        now = time.monotonic()
        self._choice_seconds += self.choices * (now - self._summed_at)
        self._summed_at = now
        return Reading(now, self._choice_seconds, self.prompt_tokens_done)

    def since(self, start: Reading, steps: float) -> tuple[float, float]:
        """The seconds in which a request gained `steps` tokens, and all the work in them, in lone tokens."""
        now = self.read()
        seconds = max(now.time - start.time, 1e-6)
        batch = max((now.choice_seconds - start.choice_seconds) / seconds, 1)
        prompts = (self.prompt_tokens_sent - start.prompt_tokens_done) / PROMPT_TOKENS_PER_STEP
        # In a batch of 16, a token takes about 4 times as long on a CPU.
        return seconds, max(steps, 1) * math.sqrt(batch) + prompts


def steps_in(reply: bytes, choices: int, expected_prompt: int) -> float:
    """The work behind a whole reply, beyond the prompt. It may be huge, so it is searched, not parsed."""

    def count(key: bytes) -> int:
        found = _COUNT.match(reply, at + len(key)) if (at := reply.rfind(key)) >= 0 else None
        return int(found[1]) if found else 0

    unexpected = max(count(b'"prompt_tokens":') - count(b'"cached_tokens":') - expected_prompt, 0)
    scored = count(b'"response_tokens":')
    return count(b'"completion_tokens":') / choices + (unexpected + scored) / PROMPT_TOKENS_PER_STEP
