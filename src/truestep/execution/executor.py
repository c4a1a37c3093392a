"""The thread that touches the back end, fed by a queue."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from truestep.batch import Chunk, ChunkResult, Step
from truestep.execution.packing import pack, unpack
from truestep.execution.runner import Runner

T = TypeVar("T")


class Executor:
    def __init__(self, runner: Runner, record_stage: Callable[[str, float], None]) -> None:
        self._runner = runner
        self._record_stage = record_stage
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="truestep-executor", daemon=True)
        self._thread.start()

    def submit(self, step: Step) -> Future[list[ChunkResult]]:
        return self.between_steps(partial(self._run, step))

    def submit_draft(self, chunks: list[Chunk]) -> Future[tuple[list[ChunkResult], float]]:
        assert self._runner.draft
        return self.between_steps(partial(self._runner.draft.run, chunks))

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

    def _run(self, step: Step) -> list[ChunkResult]:
        started = time.perf_counter()
        for source, destination in step.block_copies:
            self._runner.cache.copy_block(source, destination)
        batch = pack(step.chunks, self._runner.model.decoder.vocab_size)
        prepared = time.perf_counter()
        result = self._runner.model.program.run(batch)
        computed = time.perf_counter()
        results = unpack(step.chunks, result)
        self._record_stage("prepare", prepared - started)
        self._record_stage("forward", computed - prepared)
        self._record_stage("finish", time.perf_counter() - computed)
        return results
