"""The threads that make prompts. Slow kinds have their own, so that ordinary text never waits for them."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from truestep.errors import OverloadedError

T = TypeVar("T")

# Decoding takes cores from the engine, and hundreds of megabytes for the largest images.
DECODING_THREADS = 2
# So does tokenising this many bytes, which is therefore done on the same threads.
HUGE_TEXT = 1 << 20
# These mostly wait. They are apart so that a slow host holds up only prompts with URLs.
FETCHING_THREADS = 8
# Several, so that a cached or simple grammar can pass one that takes a second.
COMPILING_THREADS = 4


class PromptThreads:
    def __init__(self, max_waiting: int) -> None:
        self._decoding = ThreadPoolExecutor(DECODING_THREADS, "truestep-decode")
        self._fetching = ThreadPoolExecutor(FETCHING_THREADS, "truestep-fetch")
        self._compiling = ThreadPoolExecutor(COMPILING_THREADS, "truestep-grammar")
        self._max_waiting = max_waiting
        self.waiting = 0

    async def run(self, make: Callable[[], T], images: Sequence[object], body_bytes: int) -> T:
        """Run `make`, which reads `images`. If the caller is cancelled first, it never starts."""
        if not images and body_bytes < HUGE_TEXT:
            return await asyncio.to_thread(make)
        pool = self._fetching if any(map(_is_remote, images)) else self._decoding
        return await self._queue(pool, make)

    async def compile(self, make: Callable[[], T]) -> T:
        return await self._queue(self._compiling, make)

    async def _queue(self, pool: ThreadPoolExecutor, make: Callable[[], T]) -> T:
        # The engine cannot count these calls yet, and each holds its body in memory.
        if self.waiting >= self._max_waiting:
            raise OverloadedError(
                f"{self.waiting} calls are waiting for their prompts or grammars (--max-waiting-calls)"
            )
        self.waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, make)
        finally:
            self.waiting -= 1


def _is_remote(image: object) -> bool:
    return isinstance(image, str) and image[:8].lower().startswith(("http://", "https://"))
