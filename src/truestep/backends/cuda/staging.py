"""Arrays go to the device together, as one buffer of 32-bit words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from truestep.backends.cuda.device import Gpu

ALIGNMENT = 4  # words: Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes


@dataclass(frozen=True)
class Upload:
    buffer: Tensor
    places: dict[str, tuple[slice, tuple[int, ...]]]

    def views(self, buffer: Tensor | None = None) -> dict[str, Tensor]:
        """Each array, in this buffer or in a copy of it."""
        buffer = self.buffer if buffer is None else buffer
        return {name: buffer[span].view(shape) for name, (span, shape) in self.places.items()}


def upload(gpu: Gpu, arrays: Mapping[str, NDArray[Any]]) -> Upload:
    """An array's place depends only on the sizes of those before it."""
    words = {name: _as_words(array) for name, array in arrays.items()}
    places, end = {}, 0
    for name, array in words.items():
        places[name] = slice(end, end + array.size), array.shape
        end += array.size + -array.size % ALIGNMENT
    staged = gpu.staging(end)
    destination = staged.numpy()
    for name, array in words.items():
        destination[places[name][0]] = array.ravel()
    return Upload(gpu.upload(staged), places)


def _as_words(array: NDArray[Any]) -> NDArray[Any]:
    """Floats keep their bits, and a record becomes a row."""
    if array.dtype.kind == "i":
        return array
    shape = (len(array), array.itemsize // 4) if array.dtype.names else array.shape
    return np.ascontiguousarray(array).reshape(-1).view(np.int32).reshape(shape)
