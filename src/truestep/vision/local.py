"""Encodes images in this process, a slice at a time, in turn with the executor's other work."""

import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from truestep.backends.batch import NO_ADAPTER
from truestep.errors import EngineStoppedError, InvalidRequestError
from truestep.hardware import usable_cpus
from truestep.images import Image
from truestep.scores import Floats
from truestep.vision.protocol import Encoding

Pixels = Mapping[str, NDArray[Any]]
Slices = Generator[None, None, list[Floats]]
Task = tuple[Encoding, Future[Floats]]

# A batch holds at most this many tokens: larger images gain nothing from batching, and
# their pixels take much memory.
_BATCH_TOKENS = 1024


class LocalEncoder:
    def __init__(
        self,
        preprocess: Callable[[Image], Pixels],
        encode: Callable[[Sequence[Pixels], int], Slices],
        execute: Callable[[Callable[[], list[Floats] | None]], Future[list[Floats] | None]],
        max_batch: int,
    ) -> None:
        """`execute` runs a job on the thread that owns the back end."""
        self._preprocess, self._encode, self._execute = preprocess, encode, execute
        self._max_batch = max_batch
        self._queue: list[Task] = []
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="truestep-encoder", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def states(self) -> None:
        return None

    def set_workers(self, urls: Sequence[str]) -> None:
        raise InvalidRequestError("this engine has its own vision tower, so it takes no encoder workers")

    def expect(self, weights: str) -> None:
        """The local tower is replaced together with the decoder."""

    def check_available(self) -> None:
        if self._closed:
            raise EngineStoppedError("the encoder is closed")

    def submit(self, encoding: Encoding) -> Future[Floats]:
        future: Future[Floats] = Future()
        with self._changed:
            self.check_available()
            self._queue.append((encoding, future))
            self._changed.notify()
        return future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        _fail(self._queue, EngineStoppedError("the encoder is closed"))

    def _serve(self) -> None:
        while batch := self._next_batch():
            try:
                self._run(batch)
            except Exception as error:
                _fail(batch, error)

    def _next_batch(self) -> list[Task]:
        """The oldest image, and the next ones that have the same adapter."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            if self._closed:
                return []
            slot = _slot(self._queue[0][0])
            batch = [task for task in self._queue if _slot(task[0]) == slot][: self._max_batch]
            while len(batch) > 1 and sum(encoding.shape[0] for encoding, _ in batch) > _BATCH_TOKENS:
                batch.pop()
            self._queue = [task for task in self._queue if task not in batch]
            return batch

    def _run(self, batch: list[Task]) -> None:
        wanted = [task for task in batch if not task[1].cancelled()]
        with ThreadPoolExecutor(usable_cpus(), "truestep-preprocess") as pool:  # resizing releases the GIL
            outcomes = [pool.submit(self._preprocess, encoding.image) for encoding, _ in wanted]
        pixels, futures = [], []
        for task, outcome in zip(wanted, outcomes, strict=True):
            if error := outcome.exception():  # one bad image fails alone
                _fail([task], error)
            else:
                pixels.append(outcome.result())
                futures.append(task[1])
        slices = self._encode(pixels, _slot(batch[0][0]))
        while not all(future.done() for future in futures):
            if self._closed:
                raise EngineStoppedError("the encoder is closed")
            results = self._execute(lambda: _advance(slices)).result()
            for future, embeddings in zip(futures, results or (), strict=False):
                with suppress(InvalidStateError):  # cancelled meanwhile
                    future.set_result(embeddings)


def _advance(slices: Slices) -> list[Floats] | None:
    try:
        return next(slices)
    except StopIteration as end:
        return list(end.value)


def _slot(encoding: Encoding) -> int:
    return encoding.adapter.slot if encoding.adapter else NO_ADAPTER


def _fail(tasks: list[Task], error: BaseException) -> None:
    for _, future in tasks:
        with suppress(InvalidStateError):
            future.set_exception(error)
