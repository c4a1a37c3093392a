"""The fake `torch.cuda` that `device.py` sees, and the fake driver that Triton sees."""

import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count, cycle
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction

from tests.null_gpu.tracker import HOST, Tracker, Watch, tensors_in
from truestep.backends.cuda import device, weights
from truestep.backends.cuda.kernels.codes import Stored
from truestep.checkpoints.checkpoint import Checkpoint

H100_BYTES, H100_FREE_BYTES = 81559 << 20, 80500 << 20


class NullGpu:
    """What has been asked of it so far. Whatever is downloaded from it is all ones."""

    def __init__(self, tracked, checks_order, capability, step_seconds):
        self.compiles = []  # each a kernel's name, and Triton's key for the variant
        self.launches = []  # names; a replay adds none. PyTorch's ops, such as `aten::mm`, only if tracked
        self.graphs = []  # for each capture, the names of its launches
        self.capturing_threads = set()  # by name
        self.replays = self.uploaded_bytes = self.downloaded_bytes = 0
        self.taken_by_others = 0  # bytes, of other processes
        self.spoils_captures = False  # as a synchronisation by another thread does
        self.abandoned_pools = set()
        self.capability, self.step_seconds = capability, step_seconds
        self.device = torch.device("meta" if tracked else "cpu")
        self.tracker = Tracker(H100_FREE_BYTES, checks_order) if tracked else None
        self.order = self.tracker.order if tracked else None
        self.busy_until = 0.0
        self.thread = _ThreadState()
        self._numbers, self._streams = count(1), {}
        self._lock = threading.RLock()

    @property
    def races(self):
        self.tracker.settle()
        return self.tracker.races

    def buffer(self, tensor):
        with self._lock:
            return self.tracker.buffer(tensor, self.thread.stream, self.thread.graph is not None)

    def launch(self, name, reads, writes):
        graph = self.thread.graph
        (graph.names if graph else self.launches).append(name)
        if self.tracker:
            reads, writes = [*map(self.buffer, reads)], [*map(self.buffer, writes)]
            if graph:
                graph.buffers += reads + writes
            else:
                self.access(self.thread.stream, name, reads, writes)

    def access(self, stream, name, reads, writes):
        with self._lock:
            self.tracker.access(stream, name, reads, writes)

    # The functions of `torch.cuda`.

    def Stream(self, index, priority=0):  # noqa: N802
        """As in PyTorch, the 33rd of a priority is the first again."""
        if priority not in self._streams:
            self._streams[priority] = cycle([Stream(self, next(self._numbers)) for _ in range(32)])
        return next(self._streams[priority])

    def CUDAGraph(self):  # noqa: N802
        return Graph(self)

    def is_available(self):
        return True

    def device_count(self):
        return 1

    def get_device_properties(self, index):
        major, minor = divmod(self.capability, 10)
        return SimpleNamespace(
            name="null GPU", major=major, minor=minor, multi_processor_count=132, total_memory=H100_BYTES
        )

    def graph_pool_handle(self):
        return next(self._numbers)

    def _cuda_endAllocateToPool(self, index, pool):  # noqa: N802
        self.abandoned_pools.add(pool)

    def empty_cache(self):
        if self.tracker:
            with self._lock:
                self.tracker.settle()
                self.tracker.allocator.empty_cache()

    def memory_reserved(self, device):
        return self.tracker.allocator.reserved if self.tracker else 0

    def mem_get_info(self, device):
        return H100_FREE_BYTES - self.taken_by_others - self.memory_reserved(device), H100_BYTES

    @contextmanager
    def on_device(self, device):
        outermost = self.tracker and not self.thread.depth
        self.thread.depth += 1
        try:
            with Watch(self) if outermost else nullcontext():
                yield
        finally:
            self.thread.depth -= 1

    @contextmanager
    def stream(self, stream):
        outer, self.thread.stream = self.thread.stream, stream.number
        try:
            yield
        finally:
            self.thread.stream = outer


class _ThreadState(threading.local):
    stream, graph, depth = HOST, None, 0


class Stream:
    def __init__(self, gpu, number):
        self._gpu, self.number = gpu, number
        if gpu.order:
            gpu.order._handle_stream_creation(number)

    def record_event(self):
        return Event(self._gpu, self.number)

    def wait_event(self, event):
        if self._gpu.order:
            self._gpu.order._handle_event_wait(event.number, self.number)

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, gpu, stream):
        self._gpu, self.number, self._due = gpu, next(gpu._numbers), gpu.busy_until
        if gpu.order:
            gpu.order._handle_event_creation(self.number)
            gpu.order._handle_event_record(self.number, stream)

    def synchronize(self):
        if (left := self._due - time.perf_counter()) > 0:
            time.sleep(left)
        if self._gpu.order:
            self._gpu.order._handle_event_synchronization(self.number)


class Graph:
    def __init__(self, gpu):
        self._gpu, self.names, self.buffers = gpu, [], []

    def capture_begin(self, pool, capture_error_mode):
        assert self._gpu.thread.stream != HOST, "the default stream cannot be captured"
        assert pool not in self._gpu.abandoned_pools
        self._gpu.thread.graph = self

    def capture_end(self):
        self._gpu.thread.graph = None
        if self._gpu.spoils_captures:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._gpu.graphs.append(self.names)
        self._gpu.capturing_threads.add(threading.current_thread().name)

    def replay(self):
        self._gpu.replays += 1
        if self._gpu.tracker:
            self._gpu.access(self._gpu.thread.stream, "a replay", [], self.buffers)


class Pinned(torch.Tensor):
    """Host memory that copies go through."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def to(self, device, non_blocking):
        assert not self.gpu.thread.graph, "a replay would upload from memory that has been reused"
        self.gpu.uploaded_bytes += self.nbytes
        return super().to(device, copy=True)

    def copy_(self, source, non_blocking):
        gpu = self.gpu
        gpu.downloaded_bytes += self.nbytes
        gpu.busy_until = max(gpu.busy_until, time.perf_counter()) + gpu.step_seconds
        gpu.launch("a download", [source], [self])
        super().numpy().fill(1)

    def numpy(self):
        if self.gpu.order:
            self.gpu.access(HOST, "the host", [self.gpu.buffer(self)], [])
        return super().numpy()


class _Module:
    """Another object, with some of its names replaced."""

    def __init__(self, real, **replaced):
        self._real = real
        vars(self).update(replaced)

    def __getattr__(self, name):
        return getattr(self._real, name)


def _fake_torch(gpu):
    def empty(*shape, pin_memory=False, **options):
        tensor = torch.empty(*shape, **options)
        if pin_memory:
            tensor = torch.Tensor._make_subclass(Pinned, tensor)
            tensor.gpu = gpu
        return tensor

    cuda = _Module(gpu, device=gpu.on_device)
    return _Module(torch, cuda=cuda, _C=gpu, empty=empty, device=lambda kind, index: gpu.device)


def _triton_patches(gpu):
    driver = SimpleNamespace(
        get_current_device=lambda: gpu,  # Triton keeps its compiled kernels by this, so each starts with none
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", gpu.capability, 32),
    )

    def record_compile(function, key, signature, device, *others):
        def run(*arguments):  # a kernel may write to any tensor that it is given
            gpu.launch(function.__name__, [], tensors_in(arguments) if gpu.tracker else [])

        gpu.compiles.append((function.__name__, key))
        kernel = SimpleNamespace(run=run, function=0, packed_metadata=(), launch_metadata=lambda *_: None)
        function.device_caches[device][0][key] = kernel
        return kernel

    def dispatch(interpreted, *arguments, **named):
        """Under TRITON_INTERPRET, kernels were made without a dispatcher."""
        if "dispatcher" not in vars(interpreted):
            interpreted.dispatcher = JITFunction(interpreted.fn, **interpreted.kwargs)
        return interpreted.dispatcher.run(*arguments, **named)

    return [
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(JITFunction, "_do_compile", record_compile),
        patch.object(InterpretedFunction, "run", dispatch),
    ]


@contextmanager
def null_gpu(tracked=True, checks_order=False, capability=90, step_seconds=0.0):
    """An H100, for engines that start and close inside. It reads no 16-bit matrix, and hashes no checkpoint.

    If `tracked`, its tensors are on the meta device, and their memory is modelled. Otherwise they are the
    host's untouched memory, and PyTorch's ops cost what they would on a GPU, to a first approximation.
    A download arrives `step_seconds` after the last one.
    """
    gpu = NullGpu(tracked, checks_order, capability, step_seconds)

    def unread(name, shape, groups, dtype, owner):
        return Stored(torch.empty(shape, dtype=dtype, device=owner.device), shape[1])

    def record_stream(tensor, stream):
        if gpu.tracker:
            gpu.buffer(tensor).recorded.add(stream.number)

    def mm(x, y, out_dtype=None):
        if not gpu.tracker:
            gpu.launch("aten::mm", [], [])
            return x.new_empty(len(x), y.shape[1], dtype=out_dtype)
        product = x.new_empty(len(x), y.shape[1], dtype=out_dtype)
        gpu.launch("aten::mm", [x, y], [product])
        return product

    def assign(tensor, index, value):
        """Copying a cache block is the device's work. Here it would cost a memcpy and its page faults."""
        if tracked or not isinstance(value, torch.Tensor) or value.nbytes < 1 << 15:
            return torch._C.TensorBase.__setitem__(tensor, index, value)
        return gpu.launch("aten::copy_", [value], [tensor[index]])

    patches = [
        patch.object(torch.Tensor, "__setitem__", assign),
        patch.object(device, "torch", _fake_torch(gpu)),
        patch("truestep.backends.cuda.backend.Gpu", device.Gpu),
        patch.object(torch.Tensor, "record_stream", record_stream),
        patch.object(torch.Tensor, "is_cuda", True),
        patch.object(torch, "mm", mm),
        patch.object(weights, "dense", unread),
        patch("truestep.engine.gpu_check.require_agreement"),
        patch.object(Checkpoint, "start_hashing", lambda checkpoint: None),
        patch.object(Checkpoint, "version", "hollow"),
    ]
    with ExitStack() as stack:
        for each in patches + _triton_patches(gpu):
            stack.enter_context(each)
        yield gpu
