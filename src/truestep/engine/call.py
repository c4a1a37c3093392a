"""The caller's end of submitted requests: their output, for a thread or for asyncio."""

import asyncio
import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from itertools import chain

from truestep.request import Choice, Completion, Delta, Request
from truestep.scores import Scores

# A stream's work pauses when this many deltas are unread, until half of them have been read.
BACKLOG = 1024


class Call:
    """Read it once: delta by delta, or whole."""

    def __init__(self, requests: Sequence[Request], abort: Callable[["Call"], None]) -> None:
        self.requests = requests
        self.arrived = time.perf_counter()
        self.done = False
        self._abort = abort
        self._deltas: deque[Delta] = deque()
        self._error: BaseException | None = None
        self._streaming = False  # else the reader sleeps until the end
        self._resume: Callable[[], None] | None = None  # set while the work is paused
        self._changed = threading.Event()
        self._waiter: asyncio.Future[None] | None = None

    def abort(self) -> None:
        """Stop the work within a step. Harmless once the call has ended."""
        if not self.done:
            self._abort(self)

    def __iter__(self) -> Iterator[Delta]:
        self._streaming = True
        while True:
            self._changed.clear()
            if self._deltas:
                yield self._take()
            elif self._exhausted():
                return
            else:
                self._changed.wait()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        self._streaming = True
        while True:
            if self._deltas:
                yield self._take()
            elif self._exhausted():
                return
            else:
                await self._wait(lambda: self.done or bool(self._deltas))

    def result(self) -> list[Completion]:
        while not self.done:
            self._changed.wait()
        return self._assemble()

    async def completions(self) -> list[Completion]:
        while not self.done:
            await self._wait(lambda: self.done)
        return self._assemble()

    # The engine's side. It follows these with `wake_readers`.

    def put(self, delta: Delta) -> None:
        self._deltas.append(delta)

    def end(self, error: BaseException | None = None) -> None:
        self._error, self.done = error, True

    @property
    def lagging(self) -> bool:
        return self._streaming and len(self._deltas) >= BACKLOG

    def when_caught_up(self, resume: Callable[[], None]) -> None:
        """`resume` may be called twice, if the reader catches up at this very moment."""
        self._resume = resume
        self._resume_if_caught_up()

    def _take(self) -> Delta:
        delta = self._deltas.popleft()
        self._resume_if_caught_up()
        return delta

    def _resume_if_caught_up(self) -> None:
        if (resume := self._resume) and len(self._deltas) <= BACKLOG // 2:
            self._resume = None
            resume()

    def _exhausted(self) -> bool:
        if not self.done or self._deltas:  # in this order: the last delta comes before the end
            return False
        if self._error:
            raise self._error
        return True

    async def _wait(self, ready: Callable[[], bool]) -> None:
        self._waiter = asyncio.get_running_loop().create_future()
        if not ready():  # checked after the waiter is set, so that no wake-up is lost
            await self._waiter

    def _assemble(self) -> list[Completion]:
        if self._error:
            raise self._error
        parts: list[dict[int, list[Delta]]] = [{index: [] for index in r.choices} for r in self.requests]
        while self._deltas:
            delta = self._deltas.popleft()
            parts[delta.prompt_index][delta.index].append(delta)
        return [
            Completion(
                prompt_token_ids=list(request.prompt_ids),
                prompt_scores=choices[0][0].prompt_scores,
                choices=[_join(deltas) for deltas in choices],
                cached_tokens=min(deltas[0].cached_tokens for deltas in choices),
                weights_version=choices[0][0].weights_version,
                pooled=choices[0][0].pooled,
            )
            for request, choices in zip(self.requests, ([*part.values()] for part in parts), strict=True)
        ]


def _join(deltas: list[Delta]) -> Choice:
    scores, last = [delta.scores for delta in deltas if delta.scores is not None], deltas[-1]
    assert last.finish_reason
    return Choice(
        text="".join(delta.text for delta in deltas),
        token_ids=list(chain.from_iterable(delta.token_ids for delta in deltas)),
        scores=Scores.concatenate(scores) if scores else None,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
    )


def wake_readers(calls: Iterable[Call]) -> None:
    """Each event loop is woken once, however many of its calls have news."""
    waiters: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for call in calls:
        if call.done or call._streaming:
            call._changed.set()
            if waiter := call._waiter:
                waiters[waiter.get_loop()].append(waiter)
    for loop, futures in waiters.items():
        with contextlib.suppress(RuntimeError):  # the reader's loop has closed
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
