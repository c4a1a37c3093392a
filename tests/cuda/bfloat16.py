"""Teaches Triton's interpreter the float types that numpy lacks, which it holds as integers."""

import functools

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

FLOATS = {"bf16": (ml_dtypes.bfloat16, np.uint16), "fp8e4nv": (ml_dtypes.float8_e4m3fn, np.uint8)}


def _is_foreign(dtype):
    return dtype.scalar.name in FLOATS


def _widened(handle):
    if not _is_foreign(handle.dtype):
        return handle
    return TensorHandle(handle.data.view(FLOATS[handle.dtype.scalar.name][0]).astype(np.float32), tl.float32)


def _rounded(handle, dtype):
    """To the nearest, as a GPU does."""
    if not _is_foreign(dtype):
        return TensorHandle(handle.data.astype(interpreter._get_np_dtype(dtype)), dtype.scalar)
    floats, words = FLOATS[dtype.scalar.name]
    return TensorHandle(handle.data.astype(np.float32).astype(floats).view(words), dtype.scalar)


@functools.cache
def teach_interpreter():
    binary_op, dot = InterpreterBuilder.binary_op, InterpreterBuilder.create_dot

    def compute(self, left, right, op):
        if not _is_foreign(left.dtype):
            return binary_op(self, left, right, op)
        result = TensorHandle(op(_widened(left).data, _widened(right).data).astype(np.float32), tl.float32)
        assert op in (np.add, np.subtract, np.multiply), op
        return _rounded(result, left.dtype)

    def convert(self, source, dtype, rounding_mode=None):
        return _rounded(_widened(source), dtype)

    InterpreterBuilder.binary_op = compute
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = convert
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)
