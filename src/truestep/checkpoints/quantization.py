"""`--quantization`: which tensors are quantised as they load, and to how many bits."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from truestep.backends.quantized import GROUP, Quantized
from truestep.backends.rounding import Balance, Moments, quantize
from truestep.checkpoints.naming import HEAD, Naming
from truestep.checkpoints.tensors import QuantizedTensor, Scheme, StoredTensor
from truestep.config import EngineConfig
from truestep.errors import ConfigError
from truestep.hardware import thread_count

PIECE_WEIGHTS = 1 << 18  # rounded at a time: the float32 copy stays in a core's own cache

Result = TypeVar("Result")


@dataclass(frozen=True)
class OnlineTensor(QuantizedTensor):
    source: StoredTensor
    bits: Literal[4, 8]
    threads: int
    stack: "Stack | None" = None  # None if it is a matrix by itself

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, GROUP)

    def quantized_groups(self) -> Iterator[Quantized]:
        # At 8 bits, balancing adds more error to the rounded inputs than it takes from the weights.
        balance = (self.stack or Stack([self])).balance if self.bits == 4 else None
        yield from self.map_pieces(partial(quantize, bits=self.bits, balance=balance))

    def row_groups(self) -> Iterator[NDArray[Any]]:
        """Not rounded: these serve comparisons, and tables that stay outside the back end."""
        return self.source.row_groups()

    def map_pieces(self, function: Callable[[NDArray[Any]], Result]) -> Iterator[Result]:
        """The result for each piece of rows, in order. Only a few pieces for each thread are in memory."""
        pending: deque[Future[Result]] = deque()
        with ThreadPoolExecutor(self.threads) as pool:
            for rows in self.source.row_groups():
                count = min(len(rows), -(-rows.size // PIECE_WEIGHTS))
                for piece in np.array_split(rows.reshape(len(rows), -1), count):
                    pending.append(pool.submit(function, piece))
                    if len(pending) > 2 * self.threads:
                        yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()


@dataclass(frozen=True, eq=False)
class Stack:
    """The modules of one matrix. They share their input scales, so that their input is rounded only once."""

    tensors: Sequence[OnlineTensor]

    @cached_property
    def balance(self) -> Balance:
        """This reads the weights once more, which costs less than keeping them."""
        return Balance.of([Moments.total(tensor.map_pieces(Moments.of)) for tensor in self.tensors])


def stacked(tensors: Sequence[StoredTensor]) -> list[StoredTensor]:
    """The same tensors, as the modules of one matrix."""
    stack = Stack([tensor for tensor in tensors if isinstance(tensor, OnlineTensor)])
    return [replace(x, stack=stack) if isinstance(x, OnlineTensor) else x for x in tensors]


@dataclass(frozen=True)
class OnlineQuantization:
    bits: Literal[4, 8]
    ignore: tuple[str, ...] = ()
    strict: bool = True  # else it applies where it can: the flags were written for another model
    threads: int = 1  # they change no byte

    @classmethod
    def of(cls, config: EngineConfig, strict: bool = True) -> Self | None:
        if config.quantization != "none":
            ignore = tuple(sorted({*config.quantization_ignore}))
            return cls(4 if config.quantization == "int4" else 8, ignore, strict, thread_count(config))
        if config.quantization_ignore:
            raise ConfigError("--quantization-ignore needs --quantization int8 or int4")
        return None

    def apply(
        self, tensors: Mapping[str, StoredTensor], naming: Naming, tied: bool
    ) -> dict[str, StoredTensor]:
        modules = [
            name.removesuffix(".weight")
            for name, tensor in tensors.items()
            if name.endswith(".weight") and len(tensor.shape) > 1
        ]
        vocabulary = {HEAD, *(module for module in modules if module.endswith(naming.table))}
        ignored = self._find_ignored([*modules, HEAD])
        if tied and ignored & vocabulary:
            ignored |= vocabulary  # one matrix under two names
        rounded = dict(tensors)
        for module in modules:
            if module not in ignored and not naming.matches(module, naming.exact):
                # Four bits cost these more quality than any other matrix.
                bits = 8 if module in vocabulary or naming.in_tower(module) else self.bits
                source = tensors[f"{module}.weight"]
                rounded[f"{module}.weight"] = OnlineTensor(*source.place, source, bits, self.threads)
        return rounded

    def _find_ignored(self, modules: list[str]) -> set[str]:
        ignored: set[str] = set()
        for pattern in self.ignore:
            matches = [module for module in modules if fnmatchcase(module, pattern)]
            if self.strict and not matches:
                raise ConfigError(
                    f"--quantization-ignore {pattern!r} matches no matrix of this model; "
                    f"their names are like {modules[len(modules) // 2]}"
                )
            ignored.update(matches)
        return ignored
