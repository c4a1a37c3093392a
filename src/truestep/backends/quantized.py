"""Codes in groups: the form of GPTQ, AWQ, FP8 and widened blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, cast

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from truestep.scores import Floats, Ints

GROUP = 32
E4M3_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


@dataclass(frozen=True, kw_only=True, eq=False)
class Quantized:
    """Some rows of a matrix. A weight is `code * scale + offset`, with one scale and offset to a group."""

    bits: Literal[4, 8]
    group: int  # consecutive columns: 16, or a multiple of 32
    codes: NDArray[np.int8]  # [rows, groups * group], from -8 to 7 or -128 to 127; any padding comes last
    scales: NDArray[np.float16] | Floats  # [rows, groups]
    offsets: Floats | None = None  # [rows, groups]
    order: Ints | None = None  # [inputs]: the input that each column multiplies, if not its own
    input_scales: Floats | None = None  # [inputs]: a further factor of all the weights of each input
    e4m3: bool = False  # a code is the bits of an 8-bit float, never NaN; the scales are float32

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | NDArray[np.integer[Any]]) -> Self:
        offsets = None if self.offsets is None else self.offsets[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], offsets=offsets)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        offsets = [part.offsets for part in parts if part.offsets is not None]
        return replace(
            parts[0],
            codes=np.concatenate([part.codes for part in parts]),
            scales=cast(Floats, np.concatenate([part.scales for part in parts])),
            offsets=np.concatenate(offsets) if offsets else None,
        )

    def dequantize(self, inputs: int) -> Floats:
        codes: NDArray[Any] = E4M3_VALUES[self.codes.view(np.uint8)] if self.e4m3 else self.codes
        groups = codes.reshape(len(self), -1, self.group) * self.scales.astype(np.float32)[..., None]
        if self.offsets is not None:
            groups += self.offsets[..., None]
        columns: Floats = groups.reshape(len(self), -1)[:, :inputs]
        columns = columns if self.order is None else columns[:, np.argsort(self.order)]
        return columns if self.input_scales is None else columns * self.input_scales
