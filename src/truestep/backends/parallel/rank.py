"""What a worker holds: an ordinary back end, with its share of every matrix and cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from truestep.backends.batch import Batch, StepResult
from truestep.backends.cache import Cache, CacheSpec
from truestep.backends.eager.backend import EagerBackend
from truestep.backends.parallel.collectives import Collectives
from truestep.backends.parallel.messages import (
    Command,
    Held,
    HostVector,
    Instruction,
    Joined,
    Piece,
    Select,
    Sum,
)
from truestep.backends.parallel.wire import Bytes, Incoming
from truestep.backends.protocol import Head, LowRank, Matrix, Ops, Program, Rows
from truestep.backends.selection import open_rank
from truestep.config import EngineConfig


class Rank:
    """Each public method but `execute` is a command."""

    def __init__(self, rank: int, meeting_place: str) -> None:
        self._rank, self._meeting_place = rank, meeting_place
        self._held: dict[int, Any] = {}
        self._resolvers: dict[type, Callable[[Any], object]] = {
            Held: lambda held: self._held[held.number],
            HostVector: lambda vector: self._backend.vector(vector.values),
            Sum: lambda _: self._collectives.sum,
            Select: lambda select: self._collectives.selector(select),
            Joined: lambda x: self._backend.shard(x.part, x.join, x.first_row),
        }

    def execute(self, message: Incoming) -> Callable[[], object]:
        """Returns what waits for the command's result."""
        command: Command = message.decode(self._resolvers)
        for number in command.dropped:
            self._held.pop(number, None)  # making it may have failed
        result = getattr(self, command.method)(*command.arguments)
        if command.keep_as is not None:
            self._held[command.keep_as], result = result, None
        return result if callable(result) else lambda: result

    def open(self, config: EngineConfig) -> tuple[str, bool, str | None]:
        self._config = config
        self._backend = backend = cast(EagerBackend, open_rank(config, self._rank))
        return backend.description, backend.overlaps, backend.arithmetic

    def join(self) -> None:
        ranks, in_order = self._config.tensor_parallel_size, self._config.batch_invariant
        self._collectives = Collectives(
            self._rank, ranks, self._meeting_place, self._backend.device, in_order
        )
        self._collectives.self_test()

    def matrix(self, name: str, pieces: Sequence[Piece]) -> Matrix:
        parts = [self._piece(piece) for piece in pieces]
        return parts[0] if pieces[0].name == name else self._backend.stack(name, parts)

    def free_device_memory(self) -> int | None:
        return self._backend.free_device_memory()

    def slot_bytes(self, spec: CacheSpec) -> list[int]:
        return self._backend.slot_bytes(spec)

    def cache(self, spec: CacheSpec, capacities: Sequence[int]) -> Cache:
        return self._backend.cache(spec, capacities)

    def copy(self, cache: Cache, group: int, source: int, destination: int) -> None:
        cache.copy(group, source, destination)

    def read(self, cache: Cache, group: int, slots: Sequence[int]) -> Bytes:
        return cache.read(group, slots)

    def write(self, cache: Cache, group: int, slots: Sequence[int], rows: Bytes) -> None:
        cache.write(group, slots, rows)

    def compile(
        self, instructions: Sequence[Instruction], result: int, head: Head | None, cache: Cache | None
    ) -> Program:
        return self._backend.compile(Replay(instructions, result), head, cache)

    def set_adapter(self, slot: int, changes: Mapping[str, LowRank]) -> None:
        self._backend.set_adapter(slot, changes)

    def run(self, program: Program, batch: Batch) -> StepResult | None:
        return self._if_first(program.run(batch))

    def launch(self, program: Program, batch: Batch) -> Callable[[], StepResult | None]:
        result = program.launch(batch)
        return lambda: self._if_first(result())

    def _if_first(self, result: StepResult) -> StepResult | None:
        return None if self._rank else result

    def _piece(self, piece: Piece) -> Matrix:
        groups: Sequence[Any] = piece.groups
        if piece.dtype is None:
            return self._backend.quantized_matrix(piece.name, piece.shape, groups)
        return self._backend.matrix(piece.name, piece.shape, piece.dtype, groups)


class Replay:
    """A `Forward` that follows instructions, and lets go of rows after their last use, as a model does."""

    def __init__(self, instructions: Sequence[Instruction], result: int) -> None:
        self._result = result
        self._steps: list[tuple[Instruction, list[int]]] = [(x, []) for x in instructions]
        last_uses = {x: spent for step, spent in self._steps for x in (*step.outputs, *step.rows.values())}
        for number, spent in last_uses.items():
            if number != result:
                spent.append(number)

    def __call__(self, ops: Ops) -> Rows:
        rows: dict[int, Rows] = {}
        for step, spent in self._steps:
            with ops.scope(step.scope):
                made = getattr(ops, step.op)(
                    **{name: rows[x] for name, x in step.rows.items()}, **step.constants
                )
            rows.update(zip(step.outputs, made if step.op == "split" else [made], strict=True))
            for number in spent:
                del rows[number]
        return rows[self._result]
