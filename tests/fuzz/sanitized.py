"""Runs pytest on another build of the native module. `sanitized.sh` calls it: MODULE [pytest's arguments]"""

import ctypes
import importlib.util
import sys
import weakref

import numpy as np
import pytest

NAME = "truestep.backends.native._core"


def on_heap(size):
    """AddressSanitizer guards the ends of the heap's blocks, but not those of buffers cut from a mapping."""
    libc, address = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.posix_memalign(ctypes.byref(address), ctypes.c_size_t(64), ctypes.c_size_t(size)):
        raise MemoryError
    ctypes.memset(address, 0, size)
    block = (ctypes.c_uint8 * size).from_address(address.value)
    weakref.finalize(block, libc.free, address).atexit = False
    return np.frombuffer(block, np.uint8)


def main(module, *arguments):
    spec = importlib.util.spec_from_file_location(NAME, module)
    sys.modules[NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[NAME])

    from truestep.backends.native import cache, memory

    assert cache._core.__file__ == spec.origin
    cache.reserve, memory.Slabs.take = on_heap, staticmethod(on_heap)
    # A sanitizer's report goes straight to the descriptor, and would be lost if that were captured.
    return pytest.main(["-m", "", "--capture=sys", *arguments])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
