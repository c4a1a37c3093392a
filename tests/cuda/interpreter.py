"""Teaches Triton's interpreter the floats that numpy lacks, and the few PTX instructions that we inline."""

import functools
import re
from types import SimpleNamespace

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


def _fma(half):
    def compute(*words):
        a, b, c = (each.view(half).astype(np.float64) for each in words)
        return (a * b + c).astype(half).view(np.uint32)

    return compute


def _lop3(a, b, c, table):
    """Bit `4a + 2b + c` of the table is the result."""
    cases = [case for case in range(8) if table[0] >> case & 1]
    terms = [(a if case & 4 else ~a) & (b if case & 2 else ~b) & (c if case & 1 else ~c) for case in cases]
    return functools.reduce(np.bitwise_or, terms)


INSTRUCTIONS = {"shl.b32": np.left_shift, "shr.b32": np.right_shift, "and.b32": np.bitwise_and}
INSTRUCTIONS |= {"mov.b32": np.copy, "lop3.b32": _lop3}
INSTRUCTIONS |= {"fma.rn.f16x2": _fma(np.float16), "fma.rn.bf16x2": _fma(ml_dtypes.bfloat16)}


def _run_ptx(self, ptx, constraints, arguments, types, is_pure, pack):
    """From one register of two 16-bit words to another."""
    (words,) = arguments
    assert (constraints, pack, words.data.itemsize) == ("=r,r", 2, 2)
    registers = {"$1": words.data.ravel().view(np.uint32)}
    for statement in ptx.strip("{ ;}").split(";")[1:]:  # the first declares registers
        name, target, *sources = re.split(r"[ ,]+", statement.strip())
        operands = [
            np.full_like(registers["$1"], int(x, 0)) if x[0].isdigit() else registers[x] for x in sources
        ]
        registers[target] = INSTRUCTIONS[name](*operands)
    result = TensorHandle(registers["$0"].view(words.data.dtype).reshape(words.data.shape), words.dtype)
    return SimpleNamespace(get_result=lambda index: result)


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

    InterpreterBuilder.binary_op, InterpreterBuilder.create_inline_asm = compute, _run_ptx
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = convert
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)
