"""The types of native/module.cpp."""

from collections.abc import Sequence
from enum import Enum
from typing import overload

import numpy as np
from numpy.typing import NDArray

from truestep.backends.batch import Batch, StepResult
from truestep.scores import Floats, Ints

MAX_HEAD_DIM: int

def supported_isas() -> list[str]: ...
def runnable_isas() -> list[str]: ...
def unused_features() -> list[str]: ...
def add_column_moments(weights: Floats, sums: Floats, squares: Floats, /) -> int: ...
def round_weights(
    weights: Floats,
    factors: Floats,
    importance: Floats,
    bits: int,
    codes: NDArray[np.int8],
    scales: Floats,
    /,
) -> None: ...

class CacheType(Enum):
    float32 = 0
    float16 = 1
    int8 = 2

class Activation(Enum):
    silu = 0
    gelu_tanh = 1
    gelu = 2
    relu = 3
    sigmoid = 4
    none = 5

class Domain:
    def __init__(self, threads: int, node: int, cpus: Sequence[int], /) -> None: ...

class ProductCount:
    tasks: int
    weight_bytes: int
    weights_read: int
    inputs_read: int

class Machine:
    census: list[ProductCount] | None  # set to a list, it gains an entry for each round of products

    def __init__(self, isa: int, domains: list[Domain], /) -> None: ...
    @property
    def joins(self) -> int: ...
    @property
    def rounds_inputs(self) -> bool: ...
    def stop(self) -> None: ...

class Matrix:
    def __init__(
        self,
        machine: Machine,
        format: str,
        panels: NDArray[np.uint8],
        outputs: int,
        inputs: int,
        block_inputs: int,
        /,
    ) -> None: ...
    def set_groups(self, half_scales: bool, order: Ints | None, input_scales: Floats | None, /) -> None: ...

class Norm:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, weight: Floats, eps: float, /) -> None: ...

class Adapters:
    def set(self, slot: int, down: Matrix, up: Matrix, /) -> None: ...
    def remove(self, slot: int, /) -> None: ...

class Linear:
    def __init__(self, parts: list[Matrix], bias: Floats | None, adapters: Adapters, /) -> None: ...

class Experts:
    def __init__(
        self,
        machine: Machine,
        gate_up: list[Linear],
        down: list[Linear],
        activation: Activation,
        limit: float,
        slope: float,
        /,
    ) -> None: ...

class CacheLayer:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self, blocks: NDArray[np.uint8], offset: int, pages: int, type: CacheType, group: int, /
    ) -> None: ...

class AttentionShape:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float,
        window: int,
        causal: bool,
        softcap: float,
        /,
    ) -> None: ...

class DeltaShape:
    def __init__(
        self, key_heads: int, value_heads: int, key_dim: int, value_dim: int, taps: int, /
    ) -> None: ...
    @property
    def state_floats(self) -> int: ...

class StateLayer:
    def __init__(self, slots: Floats, offset: int, /) -> None: ...

class View:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, offset: int, stride: int, column: int, width: int, readout: bool, /) -> None: ...

class Plan:
    """Also has a method that appends each op of native/ops.h."""

    def __init__(self, machine: Machine, row_floats: int, /) -> None: ...
    def run(self, batch: Batch, result: StepResult, first_bad_op: Ints | None, /) -> None: ...
