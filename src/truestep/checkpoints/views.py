"""A checkpoint's tensors as models ask for them: under current names, one `[outputs, inputs]` to a module."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.checkpoints.naming import Naming
from truestep.checkpoints.quantized import QuantizedTensor
from truestep.checkpoints.tensors import StoredTensor
from truestep.errors import CheckpointError

# transformers 5 can save all of a layer's experts as two tensors. These are each expert's modules in them.
FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class TransposedTensor(StoredTensor):
    source: StoredTensor

    def row_groups(self) -> Iterator[NDArray[Any]]:
        whole = np.concatenate(list(self.source.row_groups()))
        return (np.ascontiguousarray(whole[:, rows].T) for rows in self.spans())


def as_modules(tensors: Mapping[str, StoredTensor], naming: Naming) -> Iterator[tuple[str, StoredTensor]]:
    for stored_name, tensor in tensors.items():
        name = naming.current(stored_name)
        parent, _, last = name.rpartition(".")
        if naming.matches(name, naming.ignored):
            continue
        if parent.endswith(".experts") and last in FUSED_EXPERTS:
            yield from _cut_experts(parent, FUSED_EXPERTS[last], tensor)
        # GPTQ and AWQ pack every matrix the same way round.
        elif naming.matches(name, naming.transposed) and not isinstance(tensor, QuantizedTensor):
            yield name, TransposedTensor(*replace(tensor, shape=tensor.shape[::-1]).place, tensor)
        else:
            yield name, tensor


def _cut_experts(
    parent: str, modules: tuple[str, ...], tensor: StoredTensor
) -> Iterator[tuple[str, StoredTensor]]:
    if len(tensor.shape) != 3 or 0 in tensor.shape or tensor.shape[1] % len(modules):
        raise CheckpointError(f"{tensor} has shape {list(tensor.shape)}, not [experts, outputs, inputs]")
    experts, outputs, inputs = tensor.shape
    names = [f"{parent}.{expert}.{module}.weight" for expert in range(experts) for module in modules]
    shape, nbytes = (outputs // len(modules), inputs), tensor.nbytes // len(names)
    for index, name in enumerate(names):
        offset = tensor.offset + index * nbytes
        yield (
            name,
            replace(tensor, name=f"{name} of {tensor.name}", shape=shape, offset=offset, nbytes=nbytes),
        )
