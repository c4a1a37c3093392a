"""Runs single ops on the native back end, on every instruction set and several thread counts."""

from contextlib import closing

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal

from tests.models.harness import Chunk, make_batch
from truestep.backends.native import _core
from truestep.backends.native.backend import NativeBackend

ISAS = _core.supported_isas()
MACHINES = [(isa, 2) for isa in ISAS] + [(ISAS[0], threads) for threads in (1, 3, 4, 5)]
WEIGHT_TYPES = [np.float32, np.float16, ml_dtypes.bfloat16]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def matrix(backend, values, name="matrix"):
    return backend.matrix(name, values.shape, values.dtype, [values])


def feed(x, *chunks, **fields):
    rows = np.arange(len(x), dtype=np.int32)
    chunks = chunks or [Chunk([0] * len(x))]
    return make_batch(*chunks, embedded_rows=rows, embeddings=np.ascontiguousarray(x), **fields)


def apply(backend, x, forward):
    program = backend.compile(lambda ops: forward(ops, ops.inputs(x.shape[1])), None, None)
    return program.run(feed(x)).hidden


def assert_same_bits(got, expected):
    assert_array_equal(got.view(np.uint32), expected.view(np.uint32))


def on_every_machine(compute):
    """The result of the portable kernels, which every ISA and thread count must equal."""
    results = []
    for isa, threads in [("portable", 1), *MACHINES]:
        with closing(NativeBackend(threads, isa)) as backend:
            results.append(compute(backend))
        assert_same_bits(results[-1], results[0])
    return results[0]
