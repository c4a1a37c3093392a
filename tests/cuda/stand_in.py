"""The CPU in place of a GPU: Triton's interpreter runs the kernels, and a graph is a list of recorded calls.

As on a GPU, a replay repeats the captured calls on the captured tensors, and runs none of the Python that
made them. What a capture cannot do (read a result, upload an array) fails here too.
"""

import dataclasses
import functools
import threading
from contextlib import contextmanager

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import interpreter

from truestep.backends.cuda.program import CudaProgram
from truestep.engine import gpu_check

rehearse, require_agreement = CudaProgram._rehearse, gpu_check.require_agreement
aten = torch.ops.aten
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.lift_fresh, aten.equal}
_interpreting = threading.RLock()  # the interpreter's state is global
_capture = threading.local()


class NeverWaits(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket not in WAITING, f"{function} would wait for a GPU"
        return function(*args, **kwargs or {})


class Recorder(NeverWaits):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.made = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        call = functools.partial(function, *args, **kwargs or {})
        result = super().__torch_dispatch__(function, types, args, kwargs)
        if function._schema.is_mutable:
            self.calls.append(call)
        elif "empty" in function.name():
            self.made.append(result.zero_())
        elif not function.is_view:
            self.calls.append(
                lambda: [old.copy_(new) for old, new in zip(_each(result), _each(call()), strict=True)]
            )
        return result


def _each(result):
    return [result] if isinstance(result, torch.Tensor) else result


class StandIn:
    """Has the methods of `truestep.backends.cuda.device.Gpu`."""

    device = torch.device("cpu")
    name = "a CPU that stands in"
    processors = 1
    capability = 80

    def __init__(self, index):
        self._outputs = []
        self.capturing = threading.RLock()

    @contextmanager
    def working(self):
        with _interpreting, np.errstate(all="ignore"):
            yield

    def staging(self, words):
        assert not getattr(_capture, "recorder", None)
        return torch.full((words,), -(2**30), dtype=torch.int32)

    def upload(self, staged):
        return staged.clone()

    def download(self, source):
        assert source.is_contiguous()
        copied = source.numpy().copy()
        return lambda: copied

    def capture(self, step):
        _capture.recorder = recorder = Recorder()
        try:
            with recorder:
                result = step()
        finally:
            _capture.recorder = None
        self._outputs.append(result)

        def replay():
            for tensor in self._outputs + recorder.made:  # graphs share their memory
                tensor.fill_(torch.nan if tensor.is_floating_point() else -(2**30))
            for call in recorder.calls:
                call()

        return replay, result

    def free_memory(self):
        return 1 << 30

    def close(self):
        pass

    @staticmethod
    def release_memory():
        pass


def _without_kernels(function):
    def skipping(*args, **kwargs):
        _capture.skipping = True
        try:
            return function(*args, **kwargs)
        finally:
            _capture.skipping = False

    return skipping


@functools.cache
def prepare_interpreter():
    launch = interpreter.InterpretedFunction.run

    def launch_or_record(*args, **kwargs):
        if recorder := getattr(_capture, "recorder", None):
            recorder.calls.append(functools.partial(launch, *args, **kwargs))
        elif not getattr(_capture, "skipping", False) or args[0].fn.__name__ == "_route":  # it gives indices
            launch(*args, **kwargs)

    interpreter.InterpretedFunction.run = launch_or_record
    # These would be most of a test's time. test_first_start.py puts them back.
    CudaProgram._rehearse = _without_kernels(rehearse)
    gpu_check.require_agreement = lambda *_: None
    # It patches the language again for each call of each function, which takes most of its time.
    for function in (_uses_the_language, tl.standard.cdiv.fn):
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # Triton 3.6 calls int() on an array of one element, which numpy 2.4 refuses.
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())


def _uses_the_language():
    pass
