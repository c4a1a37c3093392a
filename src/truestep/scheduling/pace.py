"""Sizes steps by time, so that a long prompt does not freeze the streams beside it."""

STEP_SECONDS = 0.25
LEAST_TOKENS = 32  # smaller steps wait on memory, and would slow prompts for little gain


class Pace:
    def __init__(self) -> None:
        self._tokens_per_second = LEAST_TOKENS / STEP_SECONDS

    @property
    def tokens(self) -> int:
        return max(LEAST_TOKENS, int(self._tokens_per_second * STEP_SECONDS))

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens >= LEAST_TOKENS and seconds > 0:
            self._tokens_per_second += (tokens / seconds - self._tokens_per_second) / 2
