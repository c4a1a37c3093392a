"""Large buffers: on huge pages, zeroed, and committed only as they are touched."""

import contextlib
import ctypes
import mmap
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import cast

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE = 2 << 20
_SLAB = 64 << 20
_MOVED_AT_ONCE = 8 * _HUGE_PAGE
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2


def reserve(size: int) -> NDArray[np.uint8]:
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(mapping, np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE
    return whole[start : start + size]


class Slabs:
    """Cuts buffers from shared slabs, so that small ones get huge pages too.

    A slab is freed when the last buffer cut from it is.
    """

    def __init__(self) -> None:
        self._last: Callable[[], NDArray[np.uint8] | None] = lambda: None  # weak, so that it too is freed
        self._free = range(0)  # its bytes that are not yet taken

    def take(self, size: int) -> NDArray[np.uint8]:
        slab = self._last()
        if slab is None or size > len(self._free):
            fresh = reserve(max(size, _SLAB))
            slab = cast(NDArray[np.uint8], fresh.base)  # which every view of it keeps alive
            start = fresh.ctypes.data - slab.ctypes.data
            self._last, self._free = weakref.ref(slab), range(start, start + len(fresh))
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return slab[taken.start : taken.stop]


def move_to_huge_pages(buffers: Sequence[NDArray[np.uint8]], stop: threading.Event) -> None:
    """Put a copy in place of these consecutive buffers of one mapped file, at the same addresses.

    Threads may read them meanwhile, since mremap swaps pages atomically. Only Linux has it.
    """
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    libc.mmap.restype = libc.mremap.restype = pointer = ctypes.c_void_p
    size = ctypes.c_size_t
    libc.mmap.argtypes = [pointer, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mremap.argtypes = [pointer, size, size, ctypes.c_int, pointer]
    libc.madvise.argtypes = [pointer, size, ctypes.c_int]
    libc.munmap.argtypes = [pointer, size]

    start, end = buffers[0].ctypes.data, buffers[-1].ctypes.data + len(buffers[-1])
    start, end = start - start % mmap.PAGESIZE, end + -end % mmap.PAGESIZE
    edges = [start, *range(start + -start % _MOVED_AT_ONCE, end, _MOVED_AT_ONCE), end]
    # One mapping for all the pieces, which then merge again. Python's own would unmap what has moved away.
    length = end - start + _HUGE_PAGE
    spare = libc.mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
    if spare == pointer(-1).value:
        return
    libc.madvise(spare, length, mmap.MADV_HUGEPAGE)
    copy = first_copy = spare + (start - spare) % _HUGE_PAGE  # so that huge pages move whole
    for piece, piece_end in pairwise(sorted(set(edges))):
        count = piece_end - piece
        if stop.is_set():
            break
        ctypes.memmove(copy, piece, count)
        if libc.mremap(copy, count, count, _MREMAP_MAYMOVE | _MREMAP_FIXED, piece) != piece:
            break
        copy += count
    libc.munmap(spare, first_copy - spare)
    libc.munmap(copy, spare + length - copy)
