"""The engine's thread: take in calls, run a step, hand out the results. `EngineCore.step` is the heart."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar

from truestep.backends.batch import NO_ADAPTER
from truestep.checkpoints.adapter_slots import AdapterSlot, AdapterSlots, version_with
from truestep.config import EngineConfig
from truestep.core.output import Call, Output, wake_readers
from truestep.core.sampling import MASK_SECONDS, GrammarMasks
from truestep.core.scheduler import Scheduler
from truestep.core.sequence import PromptReadout, Sequence
from truestep.core.step import Runner, Step
from truestep.errors import EngineStoppedError, NumericalError, OverloadedError, TruestepError
from truestep.images import PromptImages
from truestep.metrics import Metrics
from truestep.request import Request
from truestep.text.detokenizer import Spelling

T = TypeVar("T")
log = logging.getLogger("truestep")


class Speculation(Protocol):
    def propose(self) -> bool:
        """Set `draft_ids` for the next step to check. False if the step in flight should end first."""

    def review(self, step: Step) -> None:
        """Learn from a finished step, before the scheduler takes it in."""

    def release(self, seq: Sequence) -> None: ...

    def forget_all(self) -> None: ...


class ImageEncoding(Protocol):
    def acquire(
        self,
        seq: Sequence,
        adapter: AdapterSlot | None,
        on_ready: Callable[[], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        """Get the embeddings of the sequence's images. One callback follows, on the engine's thread."""

    def release(self, seq: Sequence) -> None: ...

    def forget_all(self) -> None: ...


class EngineCore:
    """Other threads may call `submit`, `abort`, `post`, `between_steps`, `when_idle` and `close`."""

    def __init__(
        self,
        config: EngineConfig,
        scheduler: Scheduler,
        runner: Runner,
        adapters: AdapterSlots,
        open_readout: Callable[[Request], PromptReadout | None],
        spelling: Spelling,
        eos_token_ids: frozenset[int],
        weights_version: str,
        metrics: Metrics,
    ) -> None:
        self.scheduler, self.runner, self.adapters, self.metrics = scheduler, runner, adapters, metrics
        self.weights_version = weights_version
        self.speculation: Speculation | None = None
        self.images: ImageEncoding | None = None
        self.overlaps = False  # whether a step is launched before the last one's result is in
        self.stopped: str | None = None  # the reason, once the engine has closed or died
        self._config, self._spelling, self._eos_token_ids = config, spelling, eos_token_ids
        self._open_readout = open_readout
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.Lock()  # guards `stopped`, `_calls` and `_futures`
        self._calls: set[Call] = set()  # submitted, and not yet ended
        self._futures: set[Future[Any]] = set()
        self._started: dict[Call, None] = {}  # the calls that have sequences, as an ordered set
        self._outputs: dict[Sequence, Output] = {}
        self._news: set[Call] = set()  # calls with new deltas or an end, whose readers to wake
        self._idle_job: tuple[Future[Any], Callable[[], Any]] | None = None  # see `when_idle`
        self._mask_threads = ThreadPoolExecutor(config.max_num_seqs, "truestep-mask")
        self._early_mask_thread = ThreadPoolExecutor(1, "truestep-early-mask")  # for waiting sequences
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="truestep-engine", daemon=True)

    def step(self) -> bool:
        """Launch a step's layers, complete the step before it, then sample. False if there was neither."""
        previous = self.scheduler.in_flight[0] if self.scheduler.in_flight else None
        if step := self._schedule():
            self.runner.launch_layers(step)
        if previous:
            self._complete(previous)
        if step:
            self._await_masks(step)
            self.runner.sample(step)
            if not self.overlaps:
                self._complete(step)
        return bool(step or previous)

    def start(self, on_stopped: Callable[[], None]) -> None:
        """`on_stopped` is the last thing that the thread does, whether it was closed or died."""
        self._on_stopped = on_stopped
        self._thread.start()

    def require_alive(self) -> None:
        if self.stopped:
            raise EngineStoppedError(self.stopped)

    def submit(self, call: Call) -> None:
        with self._lock:
            self.require_alive()
            if len(self._calls) >= (most := self._config.limits.max_waiting_calls):
                raise OverloadedError(f"{most} calls are waiting already (--max-waiting-calls)")
            self._calls.add(call)
        self.post(partial(self._start, call))

    def abort(self, call: Call) -> None:
        self.post(partial(self._end, call, EngineStoppedError("the call was aborted"), "abort"))

    def post(self, action: Callable[[], None]) -> None:
        """Run an action on the engine's thread, between steps. If it raises, the engine dies."""
        self._inbox.put(action)

    def between_steps(self, action: Callable[[], T]) -> Future[T]:
        """Like `post`, but the result or error goes to a future, which fails if the engine stops first."""
        future: Future[T] = self._new_future()
        self.post(partial(_resolve, future, action))
        return future

    def when_idle(self, action: Callable[[], T]) -> Future[T]:
        """Run an action once no call is left, unless it is cancelled. The caller holds new ones back."""
        future: Future[T] = self._new_future()
        self.post(partial(self._await_idle, future, action))
        future.add_done_callback(lambda done: self.post(partial(self._drop_idle_job, done)))
        return future

    def close(self) -> None:
        self.post(self._begin_closing)
        if self._thread.is_alive():
            self._thread.join()

    @property
    def started_calls(self) -> int:
        return len(self._started)

    @property
    def waiting_choices(self) -> int:
        unfinished = sum(len(call.unstarted) + len(call.sequences) for call in self._started)
        return unfinished - len(self.scheduler.running)

    def forget_all(self) -> None:
        """Drop all that is cached from earlier requests. Only on the engine's thread."""
        for part in (self.scheduler.cache, self.speculation, self.images):
            if part is not None:
                part.forget_all()

    def prepare_masks(self, sequences: Iterable[Sequence]) -> None:
        """Have their grammars' masks computed, and wait a moment for those that are usually quick."""
        alone = len(self.scheduler.running) == 1
        jobs = [seq.grammar.request(seq.output_ids, seq.draft_ids, alone) for seq in sequences if seq.grammar]
        if quick := [job for job in jobs if job]:
            wait(quick, MASK_SECONDS)

    def _run(self) -> None:
        reason, worked = "the engine is closed", False
        try:
            while not self._closing:
                self._read_inbox(block=not worked)
                worked = not self._closing and self.scheduler.busy and self.step()
                if self._idle_job and not self._started and not self.scheduler.busy:
                    _resolve(*self._idle_job)
                if not self.scheduler.in_flight:
                    wake_readers(self._news)
        except BaseException as error:
            log.exception("the engine died")
            reason = f"the engine died: {error!r}"
        self._shut_down(reason)

    def _read_inbox(self, block: bool) -> None:
        try:
            action = self._inbox.get(block)
        except Empty:
            return
        action()
        for _ in range(self._inbox.qsize()):  # no more, so that a flood cannot hold up the step
            self._inbox.get()()

    def _schedule(self) -> Step | None:
        if self.speculation and not self.speculation.propose():
            return None
        if constrained := [seq for seq in self.scheduler.running if seq.grammar]:
            self.prepare_masks(constrained)
            for seq in constrained:
                if seq.grammar and seq.grammar.error and seq in self._outputs:
                    self._end(self._outputs[seq].call, seq.grammar.error)
        started, preemptions = time.perf_counter(), self.scheduler.preemptions
        step = self.scheduler.schedule()
        if self.scheduler.preemptions > preemptions:
            self.metrics.preemptions.inc(self.scheduler.preemptions - preemptions)
        self.metrics.record_stage("schedule", time.perf_counter() - started)
        if not step and any(seq.grammar and not seq.grammar.busy for seq in self.scheduler.running):
            self._wake()  # a newcomer lacks its mask, and no mask job is left to wake this thread
        return step

    def _await_masks(self, step: Step) -> None:
        """For rows launched before their token was known. One whose mask is late is undone."""
        ahead = [seq for seq in step.samples if seq.grammar and seq in step.rows]
        self.prepare_masks(ahead)
        for seq in ahead:
            if seq.grammar and not seq.grammar.ready(seq.output_ids, []):
                self.scheduler.discard(seq)

    def _complete(self, step: Step) -> None:
        wake_readers(self._news)  # only now, so that they take the interpreter while this thread waits
        self.runner.finish(step)
        if self.speculation:
            self.speculation.review(step)
        self._deliver(step, self.scheduler.update(step))

    def _deliver(self, step: Step, gained: dict[Sequence, list[int]]) -> None:
        now, generated = time.perf_counter(), 0
        for seq in step.rows:
            if seq not in self._outputs:  # a sibling's failure has just ended its call
                continue
            output = self._outputs[seq]
            try:
                if seq in step.errors:
                    raise step.errors[seq]
                generated += self._deliver_one(seq, output, gained[seq], step, now)
            except Exception as error:
                self._end(output.call, error)
        for call in self._news:
            if call.lagging and call in self._started and not call.paused and not self._idle_job:
                self._pause(call)
        self.metrics.record_progress(step.rows.items(), generated)
        self.metrics.record_stage("deliver", time.perf_counter() - now)

    def _deliver_one(self, seq: Sequence, output: Output, tokens: list[int], step: Step, now: float) -> int:
        call, metrics = output.call, self.metrics
        if output.queued:
            output.queued = False
            metrics.record_start(step.started - call.arrived, len(seq.prompt_ids), seq.cached_tokens or 0)
        if not tokens and seq.computed < seq.goal:
            return 0
        count = output.deliver(tokens, step.result.scores, step.samples[seq].start if tokens else 0)
        self._news.add(call)
        if count:
            metrics.record_tokens(
                count, now - call.arrived, output.last_token_time and now - output.last_token_time
            )
            output.last_token_time = now
        if output.finish_reason:
            metrics.record_end(now - call.arrived, output.finish_reason)
            self._withdraw([seq])
            del self._outputs[seq], call.sequences[seq]
            self._feed(call)
        return count

    def _start(self, call: Call) -> None:
        if call.done:
            return
        try:
            call.adapter = self.adapters.acquire(self.adapters.find(call.requests[0].adapter))
            self._started[call] = None
            self._feed(call)
        except Exception as error:  # such as an adapter that was unloaded since the call was checked
            self._end(call, error)

    def _feed(self, call: Call) -> None:
        """A large call joins the back of the queue piece by piece, so that later calls get a turn."""
        while call.unstarted and len(call.sequences) < self._config.max_num_seqs:
            index, choice = call.unstarted.popleft()
            seq = self._new_sequence(call, index, choice)
            version = version_with(self.weights_version, call.adapter)
            self._outputs[seq] = Output(call, index, seq, self._spelling, version)
            call.sequences[seq] = None
            self._enqueue(call, seq)
        if not call.sequences:
            self._end(call)

    def _new_sequence(self, call: Call, index: int, choice: int) -> Sequence:
        request, slot = call.requests[index], call.adapter
        sampling, prompt_ids = request.sampling, request.prompt_ids
        assert isinstance(prompt_ids, list) and sampling.seed is not None, "not validated"
        eos_ids = frozenset() if sampling.ignore_eos else self._eos_token_ids
        has_images = request.images or request.rope_positions is not None
        grammar = request.grammar if sampling.max_tokens != 0 else None
        return Sequence(
            prompt_ids=prompt_ids,
            output_ids=list(request.resumed[choice]) if request.resumed else [],
            sampling=sampling,
            choice=choice,
            stop_ids=eos_ids.union(sampling.stop_token_ids),
            priority=request.priority,
            adapter_slot=slot.index if slot else NO_ADAPTER,
            namespace=(self.weights_version, slot.adapter.digest if slot else None, request.cache_salt),
            images=PromptImages(request.images, request.rope_positions) if has_images else None,
            readout=self._open_readout(request),
            grammar=GrammarMasks(grammar, self._mask_threads, self._wake) if grammar else None,
        )

    def _wake(self) -> None:
        self.post(lambda: None)

    def _enqueue(self, call: Call, seq: Sequence) -> None:
        """The sequence joins the scheduler's queue once it has its images' embeddings."""
        if self.images and seq.images and seq.images.placed:
            self.images.acquire(seq, call.adapter, partial(self.scheduler.add, seq), partial(self._end, call))
        else:
            self.scheduler.add(seq)
        if seq.grammar:  # its first mask is then ready when its prompt is
            seq.grammar.request_early(seq.output_ids, self._early_mask_thread)

    def _withdraw(self, sequences: Collection[Sequence]) -> None:
        self.scheduler.remove(sequences)
        for seq in sequences:
            if seq.grammar:
                seq.grammar.cancel()
            if self.images:
                self.images.release(seq)
            if self.speculation:
                self.speculation.release(seq)

    def _pause(self, call: Call) -> None:
        """For a slow reader: its sequences give up their blocks and embeddings, but keep their tokens."""
        self._withdraw(call.sequences)
        call.paused = True
        call.when_caught_up(partial(self.post, partial(self._resume, call)))

    def _resume(self, call: Call) -> None:
        if call.paused and not call.done:
            call.paused = False
            for seq in call.sequences:
                self._enqueue(call, seq)

    def _end(self, call: Call, error: BaseException | None = None, reason: str = "error") -> None:
        if call.done:
            return
        if isinstance(error, NumericalError):
            self.metrics.anomalies.inc()
        elif error and not isinstance(error, TruestepError):
            log.error("a call failed", exc_info=error)
        if call.sequences:
            self.metrics.finished.labels(reason).inc(len(call.sequences))
        self._withdraw(call.sequences)
        while call.sequences:
            del self._outputs[call.sequences.popitem()[0]]
        self.adapters.release(call.adapter)
        self._started.pop(call, None)
        with self._lock:
            self._calls.discard(call)
        call.end(error)
        self._news.add(call)

    def _await_idle(self, future: Future[T], action: Callable[[], T]) -> None:
        self._idle_job = future, action
        for call in self._started:  # no slow reader may hold up the job, and so all later calls
            self._resume(call)

    def _drop_idle_job(self, future: Future[Any]) -> None:
        if self._idle_job and self._idle_job[0] is future:
            self._idle_job = None

    def _new_future(self) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            self.require_alive()
            self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        return future

    def _begin_closing(self) -> None:
        self._closing = True

    def _shut_down(self, reason: str) -> None:
        with self._lock:
            self.stopped = reason
            calls, futures = list(self._calls), list(self._futures)
        for call in calls:
            call.end(EngineStoppedError(reason))
        wake_readers({*calls, *self._news})
        for future in futures:
            _resolve(future, self.require_alive)
        for threads in (self._mask_threads, self._early_mask_thread):
            threads.shutdown(cancel_futures=True)
        self._on_stopped()
        del self.runner  # it holds the weights and the cache
        self._idle_job, self._inbox = None, SimpleQueue()  # either may hold an update's weights
        self.adapters.close()


def _resolve(future: Future[T], action: Callable[[], T]) -> None:
    if not future.done() and future.set_running_or_notify_cancel():
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)
