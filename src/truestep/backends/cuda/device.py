"""Every call that only a GPU can answer (streams, events, pinned memory and graphs), and uploads."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.errors import ConfigError

AMPERE = 8
ALIGNMENT = 4  # words: Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes
POOLED_STREAMS = 32  # of each priority. PyTorch makes no others, and deals these out in turn

_capturing = threading.RLock()  # PyTorch allows a process one capture at a time
_pools: "weakref.WeakSet[_GraphPool]" = weakref.WeakSet()


class CaptureError(RuntimeError):
    """A CUDA graph could not be captured. Work can go on without it."""


class Gpu:
    """All work goes to one stream, and so runs in order. Uploads have another, and pass the running step."""

    def __init__(self, index: int) -> None:
        properties = _find(index)
        self.device = torch.device("cuda", index)
        self.name: str = properties.name
        self.processors: int = properties.multi_processor_count
        self.capability: int = 10 * properties.major + properties.minor
        self.capturing = threading.RLock()  # held for a capture, and to change what one would record
        self._work, self._uploads = _new_stream(index), _new_stream(index)
        self._pool: _GraphPool | None = None
        self._room: int | None = None

    @contextmanager
    def working(self) -> Iterator[None]:
        """For any thread. The other methods, and whatever touches this GPU's tensors, run inside."""
        with torch.cuda.device(self.device), torch.cuda.stream(self._work):
            yield

    def staging(self, words: int) -> Tensor:
        """PyTorch keeps a pool of pinned memory, and reuses a buffer only after its copy is done."""
        return torch.empty(words, dtype=torch.int32, pin_memory=True)

    def upload(self, staged: Tensor) -> Tensor:
        with torch.cuda.stream(self._uploads):
            uploaded = staged.to(self.device, non_blocking=True)
        self._work.wait_event(self._uploads.record_event())
        uploaded.record_stream(self._work)
        return uploaded

    def download(self, source: Tensor) -> Callable[[], NDArray[Any]]:
        """What the tensor holds after the work so far. Only calling the result waits, on any thread."""
        staged = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
        staged.copy_(source, non_blocking=True)
        copied = self._work.record_event()

        def wait() -> NDArray[Any]:
            copied.synchronize()
            return staged.numpy().copy()

        return wait

    def capture(self, step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Record the step's work without doing it: a function that does it, and the tensor that it fills.

        Graphs share their memory, so the tensor is good only until any graph is replayed again.
        """
        with _capturing:
            pool = self._pool = self._pool or _GraphPool(self.device)
            try:
                return pool.capture(step)
            except RuntimeError as error:  # a synchronisation of the whole device, by any thread, is enough
                self._pool = None
                pool.abandon()
                raise CaptureError(str(error).partition("\n")[0]) from error

    def free_memory(self) -> int:
        """What was free at the first call, less what this process has reserved since.

        So another process that loads at the same time is not mistaken for our own need. What PyTorch keeps
        for later steps' activations counts as taken.
        """
        if self._room is None:
            self.release_memory()
            self._room = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        return self._room - torch.cuda.memory_reserved(self.device)

    def close(self) -> None:
        self._work.synchronize()
        self._pool = None

    @staticmethod
    def release_memory() -> None:
        with _capturing:  # freeing synchronises the device
            torch.cuda.empty_cache()


class _GraphPool:
    """The memory that graphs share, and the stream that they are captured on."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = self._unshared_stream()
        self._handle = torch.cuda.graph_pool_handle()
        self._anchor: object = None
        _pools.add(self)

    def capture(self, step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        if self._anchor is None:  # a pool cannot be reused once its last graph is gone, so one is kept
            self._anchor = self._record(lambda: torch.ones(1, device=self._device))
        return self._record(step)

    def abandon(self) -> None:
        """PyTorch counts a failed capture as still under way, and so would hold back freed memory."""
        with suppress(RuntimeError, AttributeError):  # it had ended after all; or the private call has gone
            torch._C._cuda_endAllocateToPool(self._device.index, self._handle)

    def _unshared_stream(self) -> "torch.cuda.Stream":
        """A capture takes in all that any thread puts on its stream, so no step's stream has this priority.

        cuBLAS has a workspace for each stream, so two models' graphs must not share one either.
        """
        taken = [pool._stream for pool in _pools]
        for _ in range(POOLED_STREAMS):
            if (stream := _new_stream(self._device.index, priority=-1)) not in taken:
                return stream
        raise CaptureError(f"{POOLED_STREAMS} other models have graphs on {self._device}")

    def _record(self, step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        graph = torch.cuda.CUDAGraph()
        # Other threads may go on running steps, loading weights and waiting for events.
        with torch.cuda.stream(self._stream), _without_collection():
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()
        return graph.replay, result


def _new_stream(index: int, priority: int = 0) -> "torch.cuda.Stream":
    return torch.cuda.Stream(index, priority)  # type: ignore[no-untyped-call]


def _find(index: int) -> Any:
    if not torch.cuda.is_available():
        cause = "it finds no NVIDIA GPU and driver" if torch.version.cuda else "it was built without CUDA"
        raise ConfigError(f"PyTorch {torch.__version__} cannot use a GPU: {cause}. --device cpu needs none")
    if index >= (count := torch.cuda.device_count()):
        raise ConfigError(
            f"--device and --tensor-parallel-size ask for cuda:{index}, but the last GPU is cuda:{count - 1}"
        )
    properties = torch.cuda.get_device_properties(index)
    if properties.major < AMPERE:
        raise ConfigError(
            f"cuda:{index} ({properties.name}) has compute capability {properties.major}.{properties.minor}, "
            f"but truestep needs {AMPERE}.0 (Ampere) or newer. --device cpu needs no GPU"
        )
    return properties


@contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying an old graph, as a collection may, would spoil the capture of a new one."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@dataclass(frozen=True)
class Upload:
    """Arrays that went to the device together, as one buffer of 32-bit words."""

    buffer: Tensor
    places: dict[str, tuple[slice, tuple[int, ...]]]

    def views(self, buffer: Tensor | None = None) -> dict[str, Tensor]:
        """Each array, in this buffer or in a copy of it."""
        buffer = self.buffer if buffer is None else buffer
        return {name: buffer[span].view(shape) for name, (span, shape) in self.places.items()}


def upload_arrays(gpu: Gpu, arrays: Mapping[str, NDArray[Any]]) -> Upload:
    """An array's place depends only on the sizes of those before it."""
    places, end = {}, 0
    words = [*map(_as_words, arrays.values())]
    for name, array in zip(arrays, words, strict=True):
        places[name] = slice(end, end + array.size), array.shape
        end += array.size + -array.size % ALIGNMENT
    staged = gpu.staging(end)
    destination = staged.numpy()
    for (span, _), array in zip(places.values(), words, strict=True):
        destination[span] = array.ravel()
    return Upload(gpu.upload(staged), places)


def _as_words(array: NDArray[Any]) -> NDArray[Any]:
    """Floats keep their bits, and a record becomes a row."""
    if array.dtype.kind == "i":
        return array
    shape = (len(array), array.itemsize // 4) if array.dtype.names else array.shape
    return np.ascontiguousarray(array).reshape(-1).view(np.int32).reshape(shape)
