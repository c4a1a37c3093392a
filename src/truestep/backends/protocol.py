"""What a model may ask of a back end. Models see opaque handles, never a back end's tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NewType, Protocol

import numpy as np
from numpy.typing import NDArray

from truestep.backends.batch import Batch, StepResult
from truestep.backends.cache import Attention, Cache, CacheSpec, Recurrence
from truestep.backends.formats import QuantizedRows
from truestep.scores import Floats, Ints

Rows = NewType("Rows", object)  # float32 activations: one row for each token, or for each readout
Matrix = NewType("Matrix", object)  # [outputs, inputs] weights
Vector = NewType("Vector", object)

SHARDED = " + split over "  # in `Backend.arithmetic`, between one rank's and how the ranks share the work

Activation = Literal["silu", "gelu_tanh", "gelu", "relu", "sigmoid"]


@dataclass(frozen=True, kw_only=True)
class DeltaWeights:
    convolution: Vector  # [channels, taps], oldest tap first
    log_rate: Vector  # [value_heads]
    step_bias: Vector  # [value_heads]


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Gated MLPs of one shape. A row goes to the `top_k` with the highest logits; ties go to the first."""

    gate_up: Sequence[Matrix]  # each [2 * inner, width], gates first
    down: Sequence[Matrix]  # each [width, inner]
    activation: Activation
    top_k: int
    renormalize: bool  # the softmax is over the chosen experts, not all of them


@dataclass(frozen=True)
class Head:
    """Logits are `x @ weight.T + bias`, then `softcap * tanh(logits / softcap)`."""

    weight: Matrix
    bias: Vector | None = None
    softcap: float | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Rope:
    """Pair i of a head turns by `position[axes[i]] * frequencies[i]`, computed in float32."""

    frequencies: Floats
    axes: Ints
    magnitude: float = 1.0


@dataclass(frozen=True, eq=False)
class LowRank:
    """An adapter's change to one matrix: `x @ down.T @ up.T` is added to the matrix's output."""

    down: Floats  # [rank, inputs]
    up: Floats  # [outputs, rank], already scaled


class Ops(Protocol):
    """Each op returns new rows and leaves its arguments as they were."""

    def scope(self, name: str) -> AbstractContextManager[None]:
        """Label the ops inside, for reports of NaN and Inf."""

    def embed(self, table: Matrix) -> Rows:
        """Each token's row of the table, unless the batch gives that row's embedding (its first columns)."""

    def embed_positions(self, table: Matrix) -> Rows:
        """The table's row for each token's first rope position."""

    def add_embeddings(self, x: Rows, part: int) -> Rows:
        """x, with the `part`th run of x's width of the batch's embeddings added to the rows that have one."""

    def inputs(self, width: int) -> Rows:
        """The batch's embeddings, for a program that starts after the embedding table."""

    def readout_rows(self, x: Rows) -> Rows:
        """Only the rows whose output is needed."""

    def split(self, x: Rows, widths: Sequence[int]) -> Sequence[Rows]:
        """Consecutive groups of columns."""

    def linear(self, x: Rows, weight: Matrix, bias: Vector | None = None, add: Rows | None = None) -> Rows:
        """`x @ weight.T + bias + add`, plus the change that each row's adapter makes to this matrix."""

    def add(self, x: Rows, y: Rows) -> Rows: ...

    def scale(self, x: Rows, factor: float) -> Rows: ...

    def experts(self, x: Rows, logits: Rows, experts: Experts, add: Rows | None = None) -> Rows:
        """Each row's chosen experts, weighted by the softmax of its logits, summed by index, plus `add`."""

    def rms_norm(self, x: Rows, weight: Vector, eps: float) -> Rows:
        """Normalise each group of `len(weight)` columns."""

    def layer_norm(self, x: Rows, weight: Vector, bias: Vector, eps: float) -> Rows: ...

    def activate(self, x: Rows, function: Activation, times: Rows | None = None) -> Rows:
        """`function(x) * times`."""

    def rope_angles(self, rope: Rope) -> Rows:
        """Each row's cosines, then its sines."""

    def rope(self, x: Rows, angles: Rows, head_dim: int) -> Rows:
        """Turn pairs (i, i + pairs) of each head. Columns beyond the pairs pass through."""

    def attention(self, q: Rows, k: Rows, v: Rows, spec: Attention) -> Rows:
        """Write k and v to the cache, then attend to what the cache holds, rounded as it is there."""

    def delta_net(self, qkv: Rows, a: Rows, b: Rows, weights: DeltaWeights, spec: Recurrence) -> Rows:
        """Carry each segment's state through its rows. A segment at position 0 starts from zeros.

        q, k and v are the SiLU of a causal convolution of `qkv`; each head of q and k is divided by
        `sqrt(its sum of squares + 1e-6)`. Then, for each value head, with its `[key_dim, value_dim]` state:
        `S *= exp(-exp(log_rate) * softplus(a + step_bias))`, `S += outer(k, sigmoid(b) * (v - k @ S))`,
        and the output is `q @ S / sqrt(key_dim)`.
        """


Forward = Callable[[Ops], Rows]


class Program(Protocol):
    def run(self, batch: Batch) -> StepResult: ...

    def launch(self, batch: Batch) -> Callable[[], StepResult]:
        """Start a batch. Any thread may call the result once, to wait for it, even after the next launch."""


class Backend(Protocol):
    @property
    def description(self) -> str:
        """For the start-up line, such as `native (avx2, 8 threads)`."""

    @property
    def overlaps(self) -> bool:
        """Whether `launch` returns before the work is done, and fills in a batch's pending tokens."""

    @property
    def arithmetic(self) -> str | None:
        """With one `ARITHMETIC_VERSION`, the same text means the same bits. None promises nothing."""

    def free_device_memory(self) -> int | None:
        """Bytes, on the device with least; None where weights and cache are in the host's memory."""

    def matrix(
        self, name: str, shape: tuple[int, int], dtype: np.dtype[Any], rows: Iterable[NDArray[Any]]
    ) -> Matrix:
        """Copy in weights that arrive as consecutive groups of rows. Adapters find them by name."""

    def quantized_matrix(self, name: str, shape: tuple[int, int], rows: Iterable[QuantizedRows]) -> Matrix:
        """The same, for rows of one block format, or that share all but their codes, scales and offsets."""

    def stack(self, name: str, parts: Sequence[Matrix]) -> Matrix:
        """One matrix whose outputs are those of the parts, which may differ in format. Not for tables."""

    def vector(self, values: Floats) -> Vector: ...

    def slot_bytes(self, spec: CacheSpec) -> list[int]:
        """The memory that one slot of each group takes."""

    def cache(self, spec: CacheSpec, capacities: Sequence[int]) -> Cache:
        """With this many slots in each group."""

    def compile(self, forward: Forward, head: Head | None, cache: Cache | None) -> Program:
        """With a head, the program reads out the logits of forward's rows; without, it returns them."""

    def set_adapter(self, slot: int, changes: Mapping[str, LowRank]) -> None:
        """Replace a slot's adapter for later launches, keyed by matrix name; an empty one frees it."""

    def close(self) -> None: ...
