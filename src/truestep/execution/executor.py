"""The thread that touches the back end, fed by a queue."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol, TypeVar

from truestep.backends.batch import Chunk, ChunkResult, Step, StepResult
from truestep.execution.packing import pack, unpack
from truestep.execution.runner import Runner

T = TypeVar("T")


class Launched(NamedTuple):
    chunks: list[Chunk]
    wait: Callable[[], StepResult]
    seconds: float


class Recorder(Protocol):
    def record_stage(self, stage: str, seconds: float) -> None: ...

    def record_step(self, graphed: bool) -> None: ...


class Executor:
    def __init__(self, runner: Runner, metrics: Recorder) -> None:
        self._runner = runner
        self._record_stage = metrics.record_stage
        self._record_step = metrics.record_step
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="truestep-executor", daemon=True)
        self._thread.start()

    def launch(self, step: Step) -> Future[Launched]:
        return self.between_steps(partial(self._launch, step))

    def finish(self, launched: Future[Launched]) -> Future[list[ChunkResult]]:
        """A step launched before this call runs on a device while this one's results are cut apart."""
        return self.between_steps(lambda: self._finish(launched.result()))

    def submit_draft(self, chunks: list[Chunk]) -> Future[tuple[list[ChunkResult], float]]:
        assert self._runner.model.draft
        return self.between_steps(partial(self._runner.model.draft.run, chunks))

    def between_steps(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _serve(self) -> None:
        for job, future in iter(self._jobs.get, None):
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

    def _launch(self, step: Step) -> Launched:
        started = time.perf_counter()
        for source, destination in step.block_copies:
            self._runner.cache.copy_block(source, destination)
        for source, destination in step.state_copies:
            self._runner.cache.copy_state(source, destination)
        batch = pack(step.chunks, self._runner.model.decoder.vocab_size)
        prepared = time.perf_counter()
        self._record_stage("prepare", prepared - started)
        wait = self._runner.model.program.launch(batch)
        return Launched(step.chunks, wait, time.perf_counter() - prepared)

    def _finish(self, launched: Launched) -> list[ChunkResult]:
        started = time.perf_counter()
        result = launched.wait()
        computed = time.perf_counter()
        results = unpack(launched.chunks, result)
        self._record_stage("forward", launched.seconds + computed - started)
        self._record_stage("finish", time.perf_counter() - computed)
        self._record_step(result.graphed)
        return results
