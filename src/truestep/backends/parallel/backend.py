"""The back end that the rest of the engine sees. It needs no PyTorch in this process."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from truestep.backends.batch import Batch, StepResult
from truestep.backends.cache import Cache, CacheSpec
from truestep.backends.formats import QuantizedRows, widen
from truestep.backends.parallel.messages import Held, HostVector, Piece
from truestep.backends.parallel.processes import Workers
from truestep.backends.parallel.sharding import shard, shard_head
from truestep.backends.parallel.shares import cache_specs
from truestep.backends.parallel.weights import LazyMatrix, ShardLoader
from truestep.backends.protocol import SHARDED, Forward, Head, LowRank, Matrix, Program, Vector, trace
from truestep.config import EngineConfig
from truestep.errors import ConfigError
from truestep.hardware import return_free_memory
from truestep.scores import Floats
from truestep.version import source_hash

SELF_TEST_SECONDS = 120.0


class ParallelBackend:
    def __init__(self, config: EngineConfig, on_death: Callable[[BaseException], None]) -> None:
        """`on_death` is called at most once, from another thread, if the workers end before `close`."""
        self._ranks = ranks = config.tensor_parallel_size
        self._share_memory = not config.gpus
        self._workers = workers = Workers(ranks)
        self._loader = ShardLoader(workers)
        try:
            settings = replace(config, mm_processor_kwargs=None)  # it may hold what no message can carry
            description, self.overlaps, arithmetic = workers.call("open", [[settings]] * ranks)[0]
            self._test_collectives()
        except BaseException:
            workers.close()
            raise
        workers.on_death = on_death
        self.description = f"{ranks} ranks, the first {description}"
        sharding = source_hash("backends/parallel")  # it decides the order of sums
        self.arithmetic = arithmetic and f"{arithmetic}{SHARDED}{ranks} ranks + sharding {sharding}"

    def matrix(
        self, name: str, shape: tuple[int, int], dtype: np.dtype[Any], rows: Iterable[NDArray[Any]]
    ) -> Matrix:
        return Matrix(LazyMatrix(name, [Piece(name, shape, np.dtype(dtype), rows)]))

    def quantized_matrix(self, name: str, shape: tuple[int, int], rows: Iterable[QuantizedRows]) -> Matrix:
        return Matrix(LazyMatrix(name, [Piece(name, shape, None, map(widen, rows))]))

    def stack(self, name: str, parts: Sequence[Matrix]) -> Matrix:
        return Matrix(LazyMatrix(name, [piece for part in parts for piece in cast(LazyMatrix, part).pieces]))

    def keep_together(self, matrices: Sequence[Matrix]) -> None:
        """The ranks are told when they get their shares."""

    def vector(self, values: Floats) -> Vector:
        return Vector(HostVector(np.array(values, np.float32).ravel()))

    def release_memory(self) -> None:
        return_free_memory()  # first, since the ranks keep whatever has a handle here
        self._workers.call("release_memory", [[]] * self._ranks)

    def free_device_memory(self) -> int | None:
        free = self._workers.call("free_device_memory", [[]] * self._ranks)
        return None if None in free else int(min(free))

    def slot_bytes(self, spec: CacheSpec) -> list[int]:
        return [sum(sizes) if self._share_memory else max(sizes) for sizes in self._bytes_by_rank(spec)]

    def cache(self, spec: CacheSpec, capacities: Sequence[int]) -> Cache:
        held = self._workers.make("cache", [(own, capacities) for own in cache_specs(spec, self._ranks)])
        return ParallelCache(self._workers, held, self._bytes_by_rank(spec))

    def compile(self, forward: Forward, head: Head | None, cache: Cache | None) -> Program:
        """This is when the program's matrices are read, unless an earlier one has used them."""
        graph = trace(forward, head)
        heads = shard_head(head, self._loader) if head else [None] * self._ranks
        held = cache and cast(ParallelCache, cache).held
        arguments = [(*own, held) for own in zip(shard(graph, self._loader), heads, strict=True)]
        return ParallelProgram(self._workers, self._workers.make("compile_graph", arguments), self.overlaps)

    def set_adapter(self, slot: int, changes: Mapping[str, LowRank]) -> None:
        try:
            self._workers.call("set_adapter", [(slot, own) for own in self._loader.cut_adapter(changes)])
        except Exception:  # some ranks may have taken it, and all must stay alike
            self._workers.call("set_adapter", [(slot, {})] * self._ranks)
            raise

    def close(self) -> None:
        self._workers.close()

    def _bytes_by_rank(self, spec: CacheSpec) -> list[tuple[int, ...]]:
        """For each group, what each rank's share of a slot takes."""
        sizes = self._workers.call("slot_bytes", [[own] for own in cache_specs(spec, self._ranks)])
        return list(zip(*sizes, strict=True))

    def _test_collectives(self) -> None:
        """A broken link between devices hangs more often than it fails."""
        done, late = wait(self._workers.start("join"), SELF_TEST_SECONDS, FIRST_EXCEPTION)
        causes = [str(reply.exception()) for reply in done if reply.exception()]
        if causes or late:
            cause = causes[0] if causes else f"it did not finish in {SELF_TEST_SECONDS:g} s"
            hint = (
                "" if self._share_memory else "; NCCL_DEBUG=INFO says more, and NCCL_P2P_DISABLE=1 may help"
            )
            raise ConfigError(f"the collective self-test of the {self._ranks} ranks failed: {cause}{hint}")


@dataclass(frozen=True)
class ParallelCache:
    workers: Workers
    held: Held
    slot_bytes: list[tuple[int, ...]]  # by group and rank

    def copy(self, group: int, source: int, destination: int) -> None:
        self.workers.start("use", self.held, "copy", group, source, destination)

    def read(self, group: int, slots: Sequence[int]) -> NDArray[np.uint8]:
        arguments = [(self.held, "read", group, list(slots))] * self.workers.count
        return np.hstack(self.workers.call("use", arguments))

    def write(self, group: int, slots: Sequence[int], rows: NDArray[np.uint8]) -> None:
        shares = np.hsplit(rows, np.cumsum(self.slot_bytes[group][:-1]))
        self.workers.call("use", [(self.held, "write", group, list(slots), own) for own in shares])


@dataclass
class ParallelProgram(Program):
    workers: Workers
    held: Held
    overlaps: bool
    launched: Sequence[Future[Any]] = ()  # the ranks' replies to `launch_layers`

    def run(self, batch: Batch) -> StepResult:
        return self.launch(batch)()

    def launch_layers(self, batch: Batch) -> None:
        if self.overlaps:
            self.launched = self.workers.start("use", self.held, "launch_layers", batch)

    def launch(self, batch: Batch) -> Callable[[], StepResult]:
        launched, self.launched = self.launched, ()
        replies = self.workers.start("launch", self.held, batch)

        def finish() -> StepResult:
            results = [reply.result() for reply in (*launched, *replies)]  # any rank may send an error
            return cast(StepResult, results[len(launched)])

        return finish

    def warm_up(self, rows: int, adapters: bool) -> None:
        self.workers.call("use", [(self.held, "warm_up", rows, adapters)] * self.workers.count)
