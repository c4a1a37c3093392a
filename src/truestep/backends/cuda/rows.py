"""A program's output that stays on the device, to be the next program's input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.backends.cuda.device import Gpu, upload_arrays


@dataclass(frozen=True, eq=False)
class DeviceRows:
    """Stands for a float32 array. It can be indexed, reshaped and joined; `np.asarray` downloads it."""

    gpu: Gpu
    tensor: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, index: slice | tuple[NDArray[Any], slice]) -> "DeviceRows":
        """A run of rows; or chosen rows, and a run of their columns."""
        if isinstance(index, slice):
            return replace(self, tensor=self.tensor[index])
        rows, columns = index
        with self.gpu.working():
            chosen = upload_arrays(self.gpu, {"rows": rows}).views()["rows"]
            return replace(self, tensor=self.tensor[:, columns].index_select(0, chosen))

    def reshape(self, *shape: int) -> "DeviceRows":
        with self.gpu.working():
            return replace(self, tensor=self.tensor.reshape(shape))

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        dimension = {np.concatenate: 0, np.hstack: 1}.get(function)
        if dimension is None or kwargs:
            return NotImplemented
        with self.gpu.working():
            return replace(self, tensor=torch.cat([rows.tensor for rows in args[0]], dimension))

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[Any]:
        with self.gpu.working():
            wait = self.gpu.download(self.tensor.float().contiguous())
        return wait()
