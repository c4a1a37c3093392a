"""The engine's thread: take in commands, run a step, hand out the results."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from truestep.config import EngineConfig, parse_size
from truestep.engine.adapters import AdapterSlots
from truestep.engine.call import Call, wake_readers
from truestep.engine.encoder_factory import open_encoder
from truestep.engine.inbox import Inbox
from truestep.engine.job import Job
from truestep.engine.stepper import Progress, Stepper
from truestep.errors import (
    CheckpointError,
    EngineStoppedError,
    InvalidRequestError,
    NumericalError,
    TruestepError,
)
from truestep.execution.executor import Executor
from truestep.execution.runner import LoadedModel, Runner
from truestep.metrics import Metrics
from truestep.scheduling.sequence import Sequence
from truestep.scores import Floats
from truestep.text.tokenizer import Tokenizer
from truestep.vision.cache import Claim, EmbeddingCache
from truestep.vision.prompts import ImagePrompts
from truestep.vision.protocol import Encoder, Encoding

T = TypeVar("T")
log = logging.getLogger("truestep")


class Loop:
    """Other threads use only the public methods, which pass their work to this one."""

    def __init__(
        self, config: EngineConfig, runner: Runner, tokenizer: Tokenizer, image_prompts: ImagePrompts | None
    ) -> None:
        self.metrics = Metrics()
        self.weights_version = runner.model.version
        self._config, self._runner, self._tokenizer = config, runner, tokenizer
        self._executor = Executor(runner, self.metrics)
        self.adapters = AdapterSlots(
            lambda *adapter: self._executor.between_steps(
                lambda: runner.backend.set_adapter(*adapter)
            ).result()
        )
        self.encoder: Encoder | None = None
        if image_prompts:
            try:
                self.encoder = open_encoder(
                    config, runner, self._executor, image_prompts, self.metrics.registry
                )
            except BaseException:
                self._executor.close()
                runner.backend.close()
                raise
        self.stepper = Stepper(config, runner, self._executor, self.metrics)
        self.scheduler = self.stepper.scheduler
        self._jobs: dict[Call, Job] = {}
        self._owners: dict[Sequence, Job] = {}  # of the sequences in the scheduler
        self._news: set[Call] = set()
        self._replacement: tuple[LoadedModel, Callable[[], None], Future[None]] | None = None
        self._held: list[Call] = []  # arrived while a replacement waits
        self._inbox = Inbox(config.limits.max_waiting_calls)
        self.embeddings = EmbeddingCache(
            parse_size(config.encoder_cache_size), self._encode, self._inbox.put, self.metrics.record_image
        )
        runner.death.add_done_callback(lambda death: self._inbox.put(death.result))  # which raises
        self._closing = False
        self._watch_load()
        self._thread = threading.Thread(target=self._run, name="truestep-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._inbox.stopped is None

    def require_alive(self) -> None:
        self._inbox.require_alive()

    def submit(self, call: Call) -> None:
        self._inbox.open_call(call)
        self._inbox.put(lambda: self._start(call))

    def abort(self, call: Call) -> None:
        self._inbox.put(lambda: self._end(call, EngineStoppedError("the call was aborted"), "abort"))

    def between_steps(self, action: Callable[[], T]) -> T:
        def run(future: Future[T]) -> None:
            try:
                future.set_result(action())
            except (TruestepError, MemoryError, OSError) as error:  # a failed mmap is an OSError
                future.set_exception(error)

        return self._inbox.ask(run)

    def replace_model(self, model: LoadedModel, accepted: Callable[[], None]) -> None:
        """Returns once the calls already submitted have ended, and `model` serves the later ones."""
        self._inbox.ask(partial(self._await_swap, model, accepted))

    def close(self) -> None:
        self._inbox.put(lambda: setattr(self, "_closing", True))
        self._thread.join()

    def forget_all(self) -> None:
        """Only between steps."""
        self.stepper.forget_all()
        self.embeddings.clear()

    def _run(self) -> None:
        reason = "the engine is closed"
        try:
            while not self._closing:
                self._inbox.read(wait=not self.stepper.busy)
                if self.stepper.busy and not self._closing:
                    self._step()
                if self._replacement and not self._jobs and not self.stepper.busy:
                    self._swap(*self._replacement)
                wake_readers(self._news)
                self._news.clear()
        except BaseException as error:
            log.exception("the engine died")
            reason = f"the engine died: {error!r}"
        self._shut_down(reason)

    def _start(self, call: Call) -> None:
        if self._replacement:
            self._held.append(call)
        elif not call.done:
            try:
                slot = self.adapters.acquire(call.requests[0].adapter)
            except TruestepError as error:  # unloaded since the call was checked
                self._end(call, error)
                return
            self._jobs[call] = Job(call, self._runner.model, slot, self._tokenizer, self.metrics)
            self._feed(self._jobs[call])

    def _feed(self, job: Job) -> None:
        """A large call joins the back of the queue piece by piece, so that later calls get a turn."""
        while job.unstarted and len(job.outputs) < self._config.max_num_seqs:
            self._enter(job, job.start_next())
        if not job.outputs:
            self._end(job.call)

    def _enter(self, job: Job, seq: Sequence) -> None:
        """It joins the scheduler's queue once it has its images' embeddings."""

        def enqueue(embeddings: list[Floats]) -> None:
            seq.media.embeddings = embeddings
            self._owners[seq] = job
            self.scheduler.add(seq)

        if encodings := job.encodings(seq):
            job.claims[seq] = Claim(encodings, enqueue, partial(self._end, job.call, reason="error"))
            self.embeddings.acquire(job.claims[seq])
        else:
            enqueue([])

    def _withdraw(self, job: Job, sequences: list[Sequence]) -> None:
        self.stepper.remove({seq for seq in sequences if self._owners.pop(seq, None)})
        for seq in sequences:
            if claim := job.claims.pop(seq, None):
                seq.media.embeddings = []
                self.embeddings.release(claim)

    def _encode(self, encoding: Encoding) -> Future[Floats]:
        assert self.encoder
        future = self.encoder.submit(encoding)
        if encoding.adapter:  # other calls may wait for this image after the one that brought it has gone
            release = partial(self.adapters.release, self.adapters.pin(encoding.adapter.slot))
            future.add_done_callback(lambda _: self._inbox.put(release))
        return future

    def _step(self) -> None:
        if progress := self.stepper.step():
            started = time.perf_counter()
            for one in progress:
                if one.seq in self._owners:  # else a sibling's failure has just ended its call
                    self._deliver(one)
            for call in self._news:
                if call.lagging and call in self._jobs and not self._replacement:
                    self._pause(self._jobs[call])
            self.metrics.record_stage("deliver", time.perf_counter() - started)

    def _deliver(self, progress: Progress) -> None:
        seq, job = progress.seq, self._owners[progress.seq]
        output, meter = job.outputs[seq]
        meter.stepped(seq, progress.started)
        if progress.anomaly:
            hint = "" if self._config.debug_anomalies else " (--debug-anomalies finds the first op)"
            self._end(job.call, NumericalError(f"NaN or Inf came from {progress.anomaly}{hint}"), "error")
        elif seq.stuck:
            message = f"the grammar cannot go on after {len(seq.output_ids) - len(progress.gained)} tokens"
            self._end(job.call, InvalidRequestError(message, "structured_outputs"), "error")
        elif progress.gained or seq.computed >= seq.goal:
            for delta in output.advance(progress.gained, progress.drawn):
                meter.delivered(delta)
                job.call.put(delta)
            self._news.add(job.call)
            if delta.finish_reason:
                self._withdraw(job, [seq])
                del job.outputs[seq]
                self._feed(job)

    def _pause(self, job: Job) -> None:
        """The sequences give up their blocks and embeddings. As in preemption, they lose nothing."""
        self._withdraw(job, list(job.outputs))
        job.paused = True
        # By its call: a reader that never returns must not keep the job, and so replaced weights, alive.
        job.call.when_caught_up(partial(self._inbox.put, partial(self._resume, job.call)))

    def _resume(self, call: Call) -> None:
        if (job := self._jobs.get(call)) and job.paused:
            job.paused = False
            for seq in job.outputs:
                self._enter(job, seq)

    def _await_swap(self, model: LoadedModel, accepted: Callable[[], None], swapped: Future[None]) -> None:
        self._replacement = (model, accepted, swapped)
        for call in self._jobs:  # no reader may hold up the swap, and so all later calls
            self._resume(call)

    def _end(self, call: Call, error: BaseException | None = None, reason: str = "") -> None:
        if call.done:
            return
        if isinstance(error, NumericalError):
            self.metrics.anomalies.inc()
        if job := self._jobs.pop(call, None):
            if job.outputs:
                self.metrics.finished.labels(reason).inc(len(job.outputs))
            self._withdraw(job, list(job.outputs))
            self.adapters.release(job.slot)
        elif call in self._held:
            self._held.remove(call)
        self._inbox.close_call(call)
        call.end(error)
        self._news.add(call)

    def _swap(self, model: LoadedModel, accepted: Callable[[], None], swapped: Future[None]) -> None:
        old, self._runner.model, self._replacement = self._runner.model, model, None
        if anomaly := self.stepper.probe():
            self._runner.model = old
            swapped.set_exception(CheckpointError(f"the new weights give NaN or Inf in {anomaly}"))
        else:
            accepted()
            self.weights_version = model.version
            self.forget_all()
            if self.encoder:
                self.encoder.expect(model.tower_version)
            swapped.set_result(None)
        held, self._held = self._held, []
        for call in held:
            self._start(call)

    def _watch_load(self) -> None:
        """The gauges are read when scraped, so that they cost a step nothing."""
        scheduler, metrics = self.scheduler, self.metrics
        metrics.running.set_function(lambda: len(scheduler.running))
        metrics.waiting.set_function(
            lambda: (
                sum(len(job.unstarted) + len(job.outputs) for job in list(self._jobs.values()))
                - len(scheduler.running)
                + sum(request.sampling.n for call in list(self._held) for request in call.requests)
            )
        )
        for state in ("free", "used", "cached"):
            metrics.blocks.labels(state).set_function(partial(getattr, scheduler.pool, state))
        metrics.image_bytes.set_function(lambda: self.embeddings.size)

    def _shut_down(self, reason: str) -> None:
        self._inbox.stop(reason)
        wake_readers(self._news)
        self._jobs, self._owners, self._replacement = {}, {}, None  # they refer to the weights
        self.embeddings.clear()
        if self.encoder:
            self.encoder.close()
        self._executor.close()
        self._runner.backend.close()
