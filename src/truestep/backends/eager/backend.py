"""The eager back end, and its programs. The CUDA back end extends it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from truestep.backends.batch import Batch, StepResult
from truestep.backends.cache import Cache, CacheSpec
from truestep.backends.eager.cache import EagerCache, slot_bytes
from truestep.backends.eager.ops import EagerOps
from truestep.backends.eager.readout import read_out
from truestep.backends.eager.weights import (
    Adapters,
    EagerMatrix,
    FloatMatrix,
    Join,
    QuantizedMatrix,
    Shard,
    StackedMatrix,
    adapter_tensors,
)
from truestep.backends.formats import QuantizedRows
from truestep.backends.graph import Graph
from truestep.backends.protocol import Forward, Head, LowRank, Matrix, Program, Vector, trace
from truestep.hardware import return_free_memory
from truestep.scores import Floats, Scores

TILE_READOUTS = 64  # rows of logits held at a time; a constant, as all ranks must gather the same tiles


class EagerBackend:
    overlaps = False
    arithmetic: str | None = None
    device = torch.device("cpu")

    def __init__(self, threads: int, debug_anomalies: bool = False) -> None:
        torch.set_num_threads(threads)
        for function in (torch.cos, torch.sin, torch.exp, torch.tanh, torch.erf, torch.sqrt):
            function(torch.ones(1))  # MKL may give inexact results if several threads make the first call
        self._threads = threads
        self._debug = debug_anomalies
        self._adapters: Adapters = {}

    @property
    def description(self) -> str:
        return f"eager (PyTorch, {self._threads} {'thread' if self._threads == 1 else 'threads'})"

    def matrix(
        self, name: str, shape: tuple[int, int], dtype: np.dtype[Any], rows: Iterable[NDArray[Any]]
    ) -> Matrix:
        return Matrix(FloatMatrix.collect(name, shape, np.dtype(dtype), rows))

    def quantized_matrix(self, name: str, shape: tuple[int, int], rows: Iterable[QuantizedRows]) -> Matrix:
        return Matrix(QuantizedMatrix.collect(name, shape, rows))

    def stack(self, name: str, parts: Sequence[Matrix]) -> Matrix:
        matrices = [cast(EagerMatrix, part) for part in parts]
        shape = (sum(matrix.shape[0] for matrix in matrices), matrices[0].shape[1])
        return Matrix(StackedMatrix(name, shape, matrices))

    def shard(self, part: Matrix, join: Join, first_row: int = 0) -> Matrix:
        """One rank's part of a matrix. Its product, or rows, are joined before a bias or sum is added.

        Experts are joined once, after their weighted sum, as the first one's `down` says.
        """
        return Matrix(Shard(part, join, first_row))

    def keep_together(self, matrices: Sequence[Matrix]) -> None:
        """Each matrix is multiplied by itself, wherever it lies."""

    def vector(self, values: Floats) -> Vector:
        return Vector(torch.tensor(values, dtype=torch.float32).ravel())

    def release_memory(self) -> None:
        return_free_memory()

    def free_device_memory(self) -> int | None:
        return None

    def slot_bytes(self, spec: CacheSpec) -> list[int]:
        return [slot_bytes(group, spec) for group in spec.groups]

    def cache(self, spec: CacheSpec, capacities: Sequence[int]) -> Cache:
        return EagerCache(spec, capacities)

    def compile(self, forward: Forward, head: Head | None, cache: Cache | None) -> Program:
        return self.compile_graph(trace(forward, head), head, cache)

    def compile_graph(self, graph: Graph, head: Head | None, cache: Cache | None) -> Program:
        """A tensor-parallel worker is sent its graph already traced and sharded."""
        return EagerProgram(graph, head, cast(EagerCache | None, cache), self._adapters, self._debug)

    def set_adapter(self, slot: int, changes: Mapping[str, LowRank]) -> None:
        if changes:
            self._adapters[slot] = adapter_tensors(changes)
        else:
            self._adapters.pop(slot, None)

    def close(self) -> None:
        self._adapters.clear()


@dataclass(frozen=True)
class EagerProgram(Program):
    graph: Graph
    head: Head | None
    cache: EagerCache | None
    adapters: Adapters
    debug: bool

    def run(self, batch: Batch) -> StepResult:
        ops = EagerOps(batch, self.cache, self.adapters, self.debug)
        x = ops.run(self.graph)
        if self.head is not None:
            return self._read_out(ops, x, self.head, batch)
        hidden = x.contiguous().numpy()
        finite = np.asarray(np.isfinite(hidden).all(axis=1))
        return StepResult(scores=Scores.zeros(0), finite=finite, hidden=hidden, anomalies=ops.anomalies)

    def _read_out(self, ops: EagerOps, x: torch.Tensor, head: Head, batch: Batch) -> StepResult:
        count = len(batch.readouts)
        widest = int(batch.readouts["top_logprobs"].max(initial=0))
        scores = Scores.zeros(count, widest, batch.candidates.shape[1])
        finite = np.zeros(count, np.bool_)
        for start in range(0, count, TILE_READOUTS):
            logits = ops.logits(x, slice(start, start + TILE_READOUTS), head)
            for index, row in enumerate(logits.numpy(), start):
                finite[index] = np.isfinite(row).all() and read_out(row, batch, index, scores)
        return StepResult(scores=scores, finite=finite, anomalies=ops.anomalies)
