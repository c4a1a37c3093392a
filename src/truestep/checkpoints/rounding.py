"""`--quantization`: which tensors are rounded as they load, and to how many bits."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from truestep.checkpoints.naming import HEAD, Naming
from truestep.checkpoints.quantized import QuantizedTensor, Scheme
from truestep.checkpoints.tensors import StoredTensor
from truestep.config import EngineConfig
from truestep.errors import ConfigError
from truestep.ops.quantized import GROUP, Quantized, quantize

PIECE_WEIGHTS = 1 << 17  # rounded at a time: the float32 copies stay in a core's own cache
THREADS = 2


@dataclass(frozen=True)
class RoundedTensor(QuantizedTensor):
    source: StoredTensor
    bits: Literal[4, 8]

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, GROUP)

    def quantized_groups(self) -> Iterator[Quantized]:
        with ThreadPoolExecutor(THREADS) as pool:
            for rows in self.source.row_groups():
                count = min(len(rows), 1 + rows.size // PIECE_WEIGHTS)
                pieces = np.array_split(rows.reshape(len(rows), -1), count)
                yield Quantized.concatenate(list(pool.map(partial(quantize, bits=self.bits), pieces)))

    def row_groups(self) -> Iterator[NDArray[Any]]:
        """Not rounded: these serve comparisons, and tables that stay outside the back end."""
        return self.source.row_groups()


@dataclass(frozen=True)
class Rounding:
    bits: Literal[4, 8]
    ignore: tuple[str, ...] = ()
    strict: bool = True  # else it applies where it can: the flags were written for another model

    @classmethod
    def of(cls, config: EngineConfig, strict: bool = True) -> Self | None:
        if config.quantization != "none":
            ignore = tuple(sorted({*config.quantization_ignore}))
            return cls(4 if config.quantization == "int4" else 8, ignore, strict)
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
                rounded[f"{module}.weight"] = RoundedTensor(*source.place, source, bits)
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
