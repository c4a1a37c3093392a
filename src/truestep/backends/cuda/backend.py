"""The GPU back end."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from truestep.backends.cache import Cache, CacheSpec
from truestep.backends.cuda import weights
from truestep.backends.cuda.adapters import CudaAdapters
from truestep.backends.cuda.device import Gpu
from truestep.backends.cuda.inputs import CudaCache, graph_shapes
from truestep.backends.cuda.ops import CudaContext
from truestep.backends.cuda.program import CudaProgram
from truestep.backends.cuda.weights import CudaMatrix
from truestep.backends.eager.backend import EagerBackend
from truestep.backends.eager.weights import QuantizedMatrix
from truestep.backends.formats import QuantizedRows
from truestep.backends.graph import Graph
from truestep.backends.protocol import Head, LowRank, Matrix, Program, Vector
from truestep.config import EngineConfig
from truestep.errors import ConfigError
from truestep.scores import Floats
from truestep.version import source_hash


class CudaBackend(EagerBackend):
    overlaps = True

    def __init__(self, config: EngineConfig, threads: int, index: int) -> None:
        """The settings name a `dtype`, not `auto`."""
        super().__init__(threads, config.debug_anomalies)
        dtype, batch_invariant = getattr(torch, config.dtype), config.batch_invariant
        if (
            dtype == torch.float32
            and not batch_invariant
            and torch.backends.cuda.matmul.fp32_precision == "tf32"
        ):
            raise ConfigError("--dtype float32 cannot be kept: this process has told PyTorch to use TF32")
        self._gpu = gpu = Gpu(index)
        # cuBLAS may otherwise add partial sums in 16 bits. PyTorch has these only for the whole process.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        self._shapes, self._step_rows = graph_shapes(config), config.max_num_batched_tokens
        self._type_name = config.dtype
        self.device = gpu.device
        self._context = CudaContext(
            gpu=gpu,
            dtype=dtype,
            adapters=CudaAdapters(dtype, gpu.device),
            batch_invariant=batch_invariant,
            sdpa=config.attention_backend == "sdpa",
            debug=config.debug_anomalies,
            graph_sizes=config.graph_sizes,
        )
        if batch_invariant:
            # Golden hashes would differ for each GPU and compiler, so any edit counts as a change.
            self.arithmetic = (
                f"{gpu.name} + {config.dtype} + torch {torch.__version__} + Triton {triton.__version__} + "
                f"kernels {source_hash('backends/cuda', 'backends/eager')} (--batch-invariant)"
            )
        # Weights and caches outlive `close`, but not their back end.
        weakref.finalize(self, gpu.release_memory).atexit = False

    @property
    def description(self) -> str:
        context = self._context
        parts = [self._gpu.name, self._type_name, f"{'sdpa' if context.sdpa else 'Triton'} attention"]
        parts.append(
            f"graphs of up to {context.graph_sizes[-1]} rows" if context.graph_sizes else "no graphs"
        )
        if context.batch_invariant:
            parts.append("batch-invariant")
        return f"{self.device} ({', '.join(parts)})"

    def matrix(
        self, name: str, shape: tuple[int, int], dtype: np.dtype[Any], rows: Iterable[NDArray[Any]]
    ) -> Matrix:
        with self._context.allocating(name):
            stored = weights.dense(name, shape, rows, self._context.dtype, self._gpu)
        return Matrix(CudaMatrix(name, [stored]))

    def quantized_matrix(self, name: str, shape: tuple[int, int], rows: Iterable[QuantizedRows]) -> Matrix:
        values = QuantizedMatrix.collect(name, shape, rows).values
        with self._context.allocating(name):
            return Matrix(CudaMatrix(name, weights.quantized(values, shape[1], self.device)))

    def stack(self, name: str, parts: Sequence[Matrix]) -> Matrix:
        return Matrix(CudaMatrix(name, [each for part in parts for each in cast(CudaMatrix, part).parts]))

    def keep_together(self, matrices: Sequence[Matrix]) -> None:
        with self._context.allocating("the experts"):
            weights.banks(cast(Sequence[CudaMatrix], matrices))

    def vector(self, values: Floats) -> Vector:
        with self._context.allocating("the weights"):
            return Vector(torch.tensor(np.ascontiguousarray(values, np.float32).ravel(), device=self.device))

    def release_memory(self) -> None:
        super().release_memory()
        with self._gpu.working():
            self._gpu.release_memory()

    def free_device_memory(self) -> int | None:
        with self._gpu.working():
            return self._gpu.free_memory()

    def cache(self, spec: CacheSpec, capacities: Sequence[int]) -> Cache:
        with self._context.allocating("the cache"):
            self._gpu.release_memory()  # what loading has left over is of no use to steps
            return CudaCache(self._gpu, spec, capacities)

    def compile_graph(self, graph: Graph, head: Head | None, cache: Cache | None) -> Program:
        with self._context.allocating("a step's inputs"):
            return CudaProgram(
                self._context, graph, head, cast(CudaCache | None, cache), self._shapes, self._step_rows
            )

    def set_adapter(self, slot: int, changes: Mapping[str, LowRank]) -> None:
        with self._context.allocating("the adapter"), self._gpu.capturing:
            self._context.adapters.set(slot, changes)

    def close(self) -> None:
        self._gpu.close()
        self._context.adapters.clear()
