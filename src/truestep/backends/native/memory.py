"""Large buffers: on huge pages, zeroed, and committed only as they are touched."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE = 2 << 20
_SLAB = 64 << 20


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
        self._rest: NDArray[np.uint8] = np.zeros(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._rest):
            self._rest = reserve(max(size, _SLAB))
        taken, self._rest = self._rest[:size], self._rest[size + -size % 64 :]
        return taken
