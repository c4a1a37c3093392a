"""What callers get: a sequence's new tokens become deltas with text, which wait in its call to be read."""

import asyncio
import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterator

from truestep.checkpoints.adapter_slots import AdapterSlot
from truestep.core.sequence import Sequence
from truestep.request import Completion, Delta, FinishReason, Request, join_deltas
from truestep.scores import Scores
from truestep.text.detokenizer import Detokenizer, Spelling, StopMatcher

# A stream's work pauses when this many deltas are unread, until half of them have been read.
BACKLOG = 1024


class Call:
    """Submitted requests and their output. A thread or a task reads it once: delta by delta, or whole."""

    def __init__(self, requests: list[Request], abort: Callable[["Call"], None]) -> None:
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
        # Only the engine's thread uses these.
        self.unstarted = deque((index, choice) for index, r in enumerate(requests) for choice in r.choices)
        self.sequences: dict[Sequence, None] = {}  # the choices that have started and not ended, in order
        self.adapter: AdapterSlot | None = None
        self.paused = False  # its sequences are out of the scheduler until the reader catches up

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
        self._streaming, loop = True, asyncio.get_running_loop()
        while True:
            if self._deltas:
                yield self._take()
            elif self.done and self._exhausted():
                return
            else:
                self._waiter = loop.create_future()
                if not (self.done or self._deltas):  # checked after the waiter is set, so no wake-up is lost
                    await self._waiter

    def result(self) -> list[Completion]:
        while not self.done:
            self._changed.wait()
        if self._error:
            raise self._error
        deltas, self._deltas = self._deltas, deque()
        return join_deltas(self.requests, deltas)

    async def completions(self) -> list[Completion]:
        while not self.done:
            self._waiter = asyncio.get_running_loop().create_future()
            if not self.done:  # as in `__aiter__`
                await self._waiter
        return self.result()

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
        if self._resume:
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


def wake_readers(calls: set[Call]) -> None:
    """It empties the set. Each event loop is woken once, however many of its calls have news."""
    waiters: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    while calls:
        call = calls.pop()
        if call.done or call._streaming:
            if waiter := call._waiter:
                waiters[waiter.get_loop()].append(waiter)
            if call.done or not waiter:  # setting it takes a lock, which a task's reader can do without
                call._changed.set()
    for loop, futures in waiters.items():
        with contextlib.suppress(RuntimeError):  # the reader's loop has closed
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class Output:
    """One choice's text, and its end. Both follow from its tokens, so a resumed sequence replays them."""

    def __init__(
        self, call: Call, index: int, seq: Sequence, spelling: Spelling, weights_version: str
    ) -> None:
        self.call = call
        self.finish_reason: FinishReason | None = None if seq.generates else "length"
        self.queued = True  # until its first step
        self.last_token_time: float | None = None
        self._prompt_index, self._seq, self._weights_version = index, seq, weights_version
        request, skip_special = call.requests[index], seq.sampling.skip_special_tokens
        self._detokenizer = Detokenizer(spelling, seq.prompt_ids, skip_special, request.marker_ids)
        stops, kept = seq.sampling.stop, seq.sampling.include_stop_str_in_output
        self._stops = (request.stop_finder or StopMatcher)(stops, kept) if stops else None
        self._stop_reason: str | int | None = None
        self._count = 0
        self._first = True
        self._replayed = "".join(map(self._push, seq.output_ids))

    def deliver(self, token_ids: list[int], scores: Scores, readout: int) -> int:
        """Send a delta for each token, so that speculation does not show. Returns how many were sent.

        Their scores are the rows of `scores` from `readout` on.
        """
        if self.finish_reason:  # it only scores or embeds, or was resumed after its last token
            self._send("", [], scores, readout)
            return 0
        for count, token in enumerate(token_ids):
            self._send(self._push(token), [token], scores, readout + count)
            if self.finish_reason:
                return count + 1
        return len(token_ids)

    def _send(self, text: str, token_ids: list[int], scores: Scores, row: int) -> None:
        seq, own = self._seq, None
        if seq.sampling.logprobs is not None:
            own = Scores.zeros(
                len(token_ids), seq.sampling.logprobs, len(seq.sampling.logprob_token_ids or ())
            )
            if token_ids:
                own[:] = scores[row : row + 1]  # a view would keep the whole step's scores alive
        first, self._first, routes = self._first, False, None
        readout = seq.readout if first else None
        if self.finish_reason and seq.routes is not None:
            computed = len(seq.prompt_ids) + self._count - 1
            routes = seq.routes[seq.sampling.routed_experts_prompt_start : computed].copy()
        delta = Delta(
            prompt_index=self._prompt_index,
            index=seq.choice,
            text=self._replayed + text if first else text,
            token_ids=token_ids,
            scores=own,
            prompt_scores=readout.scores if readout else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            cached_tokens=seq.cached_tokens or 0,
            weights_version=self._weights_version,
            pooled=readout.pooled if readout else None,
            routed_experts=routes,
        )
        self.call.put(delta)

    def _push(self, token: int) -> str:
        sampling, text = self._seq.sampling, ""
        self._count += 1
        if token in self._seq.stop_ids:
            self.finish_reason = "stop"
            self._stop_reason = token if token in sampling.stop_token_ids else None
            if sampling.include_stop_str_in_output:
                text = self._detokenizer.push(token)
        else:
            text = self._detokenizer.push(token)
            if self._count == sampling.max_tokens:
                self.finish_reason = "length"
        if self.finish_reason:
            text += self._detokenizer.flush()
        if self._stops:
            text = self._stops.push(text, armed=self._count > sampling.min_tokens)
            if self.finish_reason:
                text += self._stops.flush()
            if self._stops.matched is not None:
                self.finish_reason, self._stop_reason = "stop", self._stops.matched
        return text
