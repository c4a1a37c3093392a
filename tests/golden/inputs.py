"""Random inputs that are the same on every CPU and with every version of numpy.

Each comes from SHAKE-256 of its name, through integers and one float32 multiplication. So a new input
changes no other.
"""

import hashlib
import math

import numpy as np


def words(name, dtype, *shape):
    dtype = np.dtype(dtype).newbyteorder("<")
    data = hashlib.shake_256(name.encode()).digest(math.prod(shape) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def integers(name, stop, *shape):
    return (words(name, np.uint32, *shape) % np.uint32(stop)).astype(np.int32)


def floats(name, *shape, deviation=1.0):
    """Bell-shaped around zero. They fill float32's mantissa, so that another order of summing shows."""
    # Four signed 22-bit numbers add up to one that float32 holds exactly.
    sums = (words(name, np.int32, 4, *shape) >> 10).sum(axis=0, dtype=np.int32)
    return sums.astype(np.float32) * np.float32(deviation * math.sqrt(3) / 2**22)


def permutation(name, count):
    return np.argsort(words(name, np.uint64, count), kind="stable").astype(np.int32)
