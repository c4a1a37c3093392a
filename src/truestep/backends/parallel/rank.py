"""What a worker holds: a back end with its share of every matrix and cache, and the collectives."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, cast

import torch
from torch import Tensor, distributed
from torch.nn import functional

from truestep.backends.batch import Batch, StepResult
from truestep.backends.cache import Cache
from truestep.backends.eager.backend import EagerBackend
from truestep.backends.parallel.messages import (
    AllReduce,
    Held,
    HostVector,
    Incoming,
    Joined,
    Piece,
    Select,
    WorkerCommand,
)
from truestep.backends.protocol import Matrix, Program
from truestep.backends.selection import open_rank
from truestep.config import EngineConfig

# Ranks may be minutes apart while kernels compile. A dead one is noticed without this.
TIMEOUT = timedelta(minutes=10)
# Earlier versions of PyTorch have only all_gather_into_tensor.
_all_gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor


class Collectives:
    """What the ranks do together, over NCCL or gloo. All of it can be captured in a CUDA graph."""

    def __init__(
        self, rank: int, ranks: int, meeting_place: str, device: torch.device, in_order: bool
    ) -> None:
        """`in_order` adds rank by rank. Otherwise the order, and so the rounding, varies with the size."""
        self._rank, self._ranks, self._device, self._in_order = rank, ranks, device, in_order
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)  # or every rank may take memory on the first GPU
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=distributed.FileStore(meeting_place, ranks),  # type: ignore[attr-defined]
            rank=rank,
            world_size=ranks,
            timeout=TIMEOUT,
            device_id=device if on_gpu else None,
        )

    def sum(self, x: Tensor) -> Tensor:
        """An all-reduce, which may overwrite x."""
        if not self._in_order:
            x = x.contiguous()
            distributed.all_reduce(x)
            return x
        first, *others = self._gather(x)
        total: Tensor = first.float()
        for other in others:
            total += other
        return total.to(x.dtype)

    def selector(self, select: Select) -> Callable[[Tensor], Tensor]:
        columns, width = torch.tensor(select.columns, device=self._device), select.gather_width

        def pick(x: Tensor) -> Tensor:
            if width is not None:
                padded = x if x.shape[1] == width else functional.pad(x, (0, width - x.shape[1]))
                x = self._gather(padded).transpose(0, 1).flatten(1)
            return x.index_select(1, columns)

        return pick

    def self_test(self) -> None:
        """Small and large messages take different paths. This also allocates their buffers, before sizing."""
        every = torch.arange(1, self._ranks + 1, dtype=torch.float32, device=self._device)
        for size in (1, 1 << 18):
            x = every[self._rank].repeat(1, size)
            gathered = (self._gather(x) == every[:, None, None]).all()
            if not (gathered and (self.sum(x) == every.sum()).all()):
                raise RuntimeError(f"a collective of {size} numbers gave a wrong result")

    def _gather(self, x: Tensor) -> Tensor:
        """[ranks, rows, columns]."""
        gathered = x.new_empty((self._ranks * len(x), x.shape[1]))
        _all_gather(gathered, x.contiguous())
        return gathered.view(self._ranks, *x.shape)


class Rank:
    """A command names a method of this class, or else one of its back end."""

    def __init__(self, rank: int, meeting_place: str) -> None:
        self._rank, self._meeting_place = rank, meeting_place
        self._held: dict[int, Any] = {}
        self._resolvers: dict[type, Callable[[Any], object]] = {
            Held: lambda held: self._held[held.number],
            HostVector: lambda vector: self._backend.vector(vector.values),
            AllReduce: lambda _: self._collectives.sum,
            Select: lambda select: self._collectives.selector(select),
            Joined: lambda x: self._backend.shard(x.part, x.join, x.first_row),
        }

    def execute(self, message: Incoming) -> Callable[[], object]:
        """Returns what waits for the command's result."""
        command: WorkerCommand = message.decode(self._resolvers)
        for number in command.dropped:
            self._held.pop(number, None)  # making it may have failed
        owner = self if hasattr(self, command.method) else self._backend
        result = getattr(owner, command.method)(*command.arguments)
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

    def use(self, held: Cache | Program, method: str, *arguments: object) -> object:
        return getattr(held, method)(*arguments)

    def launch(self, program: Program, batch: Batch) -> Callable[[], StepResult | None]:
        wait = program.launch(batch)

        def finish() -> StepResult | None:
            result = wait()
            return None if self._rank else result  # the ranks agree, so only the first sends it

        return finish

    def _piece(self, piece: Piece) -> Matrix:
        groups: Any = piece.groups
        if piece.dtype is None:
            return self._backend.quantized_matrix(piece.name, piece.shape, groups)
        return self._backend.matrix(piece.name, piece.shape, piece.dtype, groups)
