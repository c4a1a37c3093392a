"""Follows a null GPU's tensors: the memory that they take, and whether streams use them in a safe order."""

import weakref
from collections import deque
from dataclasses import dataclass, field
from itertools import count

import torch
from torch.cuda._sanitizer import DEFAULT_STREAM_ID, EventHandler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.null_gpu.allocator import Allocator

HOST = DEFAULT_STREAM_ID  # like the default stream, the host is behind only what it has waited for


@dataclass
class Buffer:
    number: int
    block: object = None  # None for pinned memory
    stream: int | None = None  # that it was allocated on, and that reuses its memory as soon as it is freed
    users: set[int] = field(default_factory=set)
    recorded: set[int] = field(default_factory=set)  # by `record_stream`


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class Tracker:
    def __init__(self, capacity, checks_order):
        self.allocator = Allocator(capacity)
        self.order = EventHandler() if checks_order else None
        self.races = []
        self._buffers = {}
        self._numbers = count(1)
        self._freed = deque()  # a collection may free a tensor in the middle of an allocation

    def buffer(self, tensor, stream=None, in_graph=False):
        storage = tensor.untyped_storage()
        if id(storage) not in self._buffers:
            buffer = Buffer(next(self._numbers), stream=None if in_graph else stream)
            if tensor.is_meta and storage.nbytes():
                self.settle()
                buffer.block = self.allocator.allocate(storage.nbytes(), stream, in_graph)
            self._buffers[id(storage)] = buffer
            weakref.finalize(storage, self._forget, id(storage))
        return self._buffers[id(storage)]

    def access(self, stream, name, reads, writes):
        """Work on a stream, with the `Buffer`s that it touches."""
        if not self.order:
            return
        for buffer in (*reads, *writes):
            buffer.users.add(stream)
        written = {buffer.number for buffer in writes}
        read = {buffer.number for buffer in reads} - written
        names = {number: [] for number in read | written}
        for race in self.order._handle_kernel_launch(stream, read, written, set(), name, names):
            self.races.append(f"{name} does not wait for {race.previous_access.operator}")

    def settle(self):
        """Give freed tensors back to the allocator."""
        while self._freed:
            buffer = self._freed.popleft()
            if buffer.block:
                self.allocator.release(buffer.block)
                if buffer.stream and buffer.users - buffer.recorded - {buffer.stream}:
                    self.races.append("a tensor was freed while another stream may use it")

    def _forget(self, key):
        self._freed.append(self._buffers.pop(key))


class Watch(TorchDispatchMode):
    """Tells a null GPU of each PyTorch op that it is given."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function.is_view:
            return result
        schema = function._schema
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        changed = [given.get(x.name) for x in schema.arguments if x.alias_info and x.alias_info.is_write]
        reads, writes = (
            [tensor for tensor in tensors_in(values) if tensor.is_meta]
            for values in (given, [changed, result])
        )
        if "empty" in schema.name:
            for tensor in writes:
                self._gpu.buffer(tensor)
        elif (reads or writes) and "unsafe_view" not in schema.name:
            self._gpu.launch(schema.name, reads, writes)
        return result
