import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from truestep.backends.cache import Cache, CacheSpec
from truestep.backends.cores import Cores
from truestep.backends.formats import Bytes, QuantizedRows
from truestep.backends.native import _core
from truestep.backends.native.cache import NativeCache, slot_bytes
from truestep.backends.native.memory import Slabs, move_to_huge_pages
from truestep.backends.native.program import Lowering, NativeProgram
from truestep.backends.native.weights import PackedMatrix, Packer, Panels
from truestep.backends.protocol import Forward, Head, LowRank, Matrix, Program, Vector, trace
from truestep.errors import ConfigError
from truestep.hardware import return_free_memory
from truestep.scores import Floats

log = logging.getLogger(__name__)

_BUILD_ALL = "For every instruction set, install it again with TRUESTEP_BUILD_ISAS=all"
_MOVE_AFTER_SECONDS = 2  # a request that waited for the start has its first token by then

# Threads, their memory node, and the CPUs to keep them on, for each set of cores that share a cache.
Domains = Sequence[tuple[int, int, Sequence[int]]]


class NativeBackend:
    overlaps = False

    def __init__(
        self,
        threads: int,
        isa: str = "auto",
        debug_anomalies: bool = False,
        domains: Domains = (),
        bfloat16: bool = False,
        cores: Cores | None = None,
    ) -> None:
        """With `bfloat16`, products round their inputs and unquantised weights to that type."""
        supported, runnable = _core.supported_isas(), _core.runnable_isas()
        if isa == "auto":
            isa = supported[0]
        if isa not in runnable:
            raise ConfigError(f"--isa {isa}: this CPU runs only {', '.join(runnable)}")
        self._cores, self._threads, self._closed = cores or Cores(threads), threads, False
        if isa not in supported:  # any other gives the same bits
            self._warn(f"--isa {isa} is not in this build, so {supported[0]} is used. {_BUILD_ALL}")
            isa = supported[0]
        self._spans_nodes = len({node for _, node, _ in domains}) > 1
        self._movers: list[threading.Thread] = []
        self._stop_moving = threading.Event()
        products = "bfloat16 products, " if bfloat16 else ""
        self.description = f"native ({isa}, {products}{threads} thread{'s' if threads > 1 else ''})"
        if isa != supported[0]:
            self._warn(f"--isa {isa} leaves this CPU's faster {supported[0]} kernels unused")
        elif isa != runnable[0]:
            self._warn(f"This build lacks the {runnable[0]} kernels, and is slow on this CPU. {_BUILD_ALL}")
        elif unused := _core.unused_features():
            self._warn(f"This CPU has {' and '.join(unused)}, which truestep's kernels do not use")
        layout = [_core.Domain(*domain) for domain in domains or [(threads, 0, ())]]
        self.machine = self._cores.open_pool(
            isa, threads, lambda: _core.Machine(supported.index(isa), layout)
        )
        if bfloat16 and not self.machine.rounds_inputs:
            self.close()
            raise ConfigError(
                f"--dtype bfloat16 needs a GPU or a CPU with AVX512-BF16, and this one runs {isa}"
            )
        if not bfloat16 and isa == "avx512" and self.machine.rounds_inputs:
            self._warn(
                "This CPU has AVX512-BF16, which only --dtype bfloat16 uses, for faster 16-bit prompts"
            )
        self.arithmetic = "native with bfloat16 products" if bfloat16 else "native"
        self.packing = "panels in bfloat16" if bfloat16 else "panels"
        self._debug_anomalies = debug_anomalies
        self._packer = Packer(self.machine, Slabs().take, bfloat16)
        # By matrix name, so that adapters outlast an update of the weights.
        self._adapters: defaultdict[str, _core.Adapters] = defaultdict(_core.Adapters)
        self._adapter_weights: dict[int, dict[str, list[PackedMatrix]]] = {}

    def matrix(
        self, name: str, shape: tuple[int, int], dtype: np.dtype[Any], rows: Iterable[NDArray[Any]]
    ) -> Matrix:
        return Matrix(self._packer.floats(name, shape, dtype, rows))

    def quantized_matrix(self, name: str, shape: tuple[int, int], rows: Iterable[QuantizedRows]) -> Matrix:
        return Matrix(self._packer.quantized(name, shape, rows))

    def export_matrix(self, matrix: Matrix) -> tuple[Any, Sequence[NDArray[Any]]]:
        panels = cast(PackedMatrix, matrix).panels
        assert panels
        return panels.exported()

    def import_matrix(self, name: str, description: Any, buffers: Sequence[Bytes]) -> Matrix:
        return Matrix(self._packer.adopt(name, Panels.imported(description, buffers)))

    def own_memory(self, buffers: Sequence[Bytes]) -> None:
        def move_soon() -> None:
            if not self._stop_moving.wait(_MOVE_AFTER_SECONDS):
                move_to_huge_pages(buffers, self._stop_moving)

        if self._spans_nodes:  # now, since compiling sends each page to the node that reads it
            move_to_huge_pages(buffers, self._stop_moving)
        else:
            self._movers.append(threading.Thread(target=move_soon, name="huge pages", daemon=True))
            self._movers[-1].start()

    def stack(self, name: str, parts: Sequence[Matrix]) -> Matrix:
        packed = cast(Sequence[PackedMatrix], parts)
        (inputs,) = {matrix.inputs for matrix in packed}
        natives = [part for matrix in packed for part in matrix.parts]
        return Matrix(
            PackedMatrix(name, sum(matrix.outputs for matrix in packed), inputs, natives, [*packed])
        )

    def keep_together(self, matrices: Sequence[Matrix]) -> None:
        """The kernels take a pointer to each matrix, wherever it lies."""

    def vector(self, values: Floats) -> Vector:
        return Vector(values.astype(np.float32).ravel())

    def release_memory(self) -> None:
        return_free_memory()

    def free_device_memory(self) -> int | None:
        return None

    def slot_bytes(self, spec: CacheSpec) -> list[int]:
        return [slot_bytes(group, spec) for group in spec.groups]

    def cache(self, spec: CacheSpec, capacities: Sequence[int]) -> Cache:
        return NativeCache(spec, capacities)

    def compile(self, forward: Forward, head: Head | None, cache: Cache | None) -> Program:
        lowering = Lowering(self.machine, cast(NativeCache | None, cache), self._adapters)
        return NativeProgram(
            trace(forward, head), head, lowering, self._debug_anomalies, self._cores, self._threads
        )

    def set_adapter(self, slot: int, changes: Mapping[str, LowRank]) -> None:
        packer = Packer(self.machine, Slabs().take)  # its own slabs, which are freed with it
        packed = {
            name: [packer.floats(name, x.shape, x.dtype, [x]) for x in (change.down, change.up)]
            for name, change in changes.items()
        }
        for name in self._adapter_weights.get(slot, ()):
            self._adapters[name].remove(slot)
        for name, (down, up) in packed.items():
            self._adapters[name].set(slot, down.parts[0], up.parts[0])
        self._adapter_weights[slot] = packed

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._stop_moving.set()
            for mover in self._movers:
                mover.join()
            self._cores.close_pool(self.machine)

    def _warn(self, message: str) -> None:
        """Once, however many models are loaded on these cores."""
        if message not in self._cores.warnings:
            self._cores.warnings.add(message)
            log.warning("%s", message)
