"""A checkpoint whose weights are arrays in memory. Its config and tokenizer are those of one on disk."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.naming import Naming, as_modules
from truestep.checkpoints.tensors import StoredTensor, TensorFile
from truestep.errors import CheckpointError
from truestep.named_tensors import Arrays, Arrival, header, raw_bytes, saved_order

NAME = "the update from memory"


class HeldFile(TensorFile):
    """Stands for the safetensors file that transformers would save, and has the same hash."""

    def __init__(self, arrays: Arrays, arrival: Arrival | None) -> None:
        self._arrival = arrival
        self.path, self.name, self.arrays = Path(NAME), NAME, dict(arrays)
        self.completed_by = ""  # the version of the checkpoint that has the other tensors, if any
        self._specs = saved_order(arrays)
        self.tensors = {
            spec.name: HeldTensor(self, spec.name, spec.code, spec.shape, 0, spec.nbytes, key=spec.name)
            for spec in self._specs
        }

    def sha256(self) -> str:
        digest = hashlib.sha256(header(self._specs))
        for spec in self._specs:
            digest.update(self.bytes_of(spec.name).data)
        # Weights are served only once they have a version, so this keeps out a stream that ends badly.
        if arrival := self._arrival:
            arrival(None)
        digest.update(self.completed_by.encode())
        return digest.hexdigest()

    def bytes_of(self, name: str) -> NDArray[np.uint8]:
        if arrival := self._arrival:
            arrival(name)
        return raw_bytes(self.arrays[name])

    def release(self) -> None:
        """A loaded model keeps its tensors' descriptions, which must not keep their values."""
        self.arrays, self._arrival = {}, None

    def _read_header(self, file: BufferedReader, size: int) -> dict[str, StoredTensor]:
        return self.tensors


@dataclass(frozen=True)
class HeldTensor(StoredTensor):
    key: str = field(kw_only=True)  # of its array; a part that is cut from it has another name

    def _read_at(self, offset: int, count: int) -> NDArray[np.uint8]:
        data = cast(HeldFile, self.file).bytes_of(self.key)[offset : offset + count]
        data.flags.writeable = False  # it is the trainer's memory, which a back end only copies from
        return data


class HeldReader:
    def __init__(self, base: Checkpoint, file: HeldFile, tensors: dict[str, StoredTensor]) -> None:
        self.source, self.config_file = base.source, base.config_file
        self.settings: dict[str, Any] = base.settings
        self.generation = base.generation
        self.tokenizer_keys: Mapping[str, Any] | None = base.tokenizer_keys
        self.files, self.tensors = [file], tensors

    def quantized_as(self) -> str:
        return ""


class Overlay:
    """Given tensors, over a checkpoint on disk that supplies those that are left out."""

    def __init__(
        self, base: Checkpoint, arrays: Arrays, naming: Naming, tied: Collection[str], arrival: Arrival | None
    ) -> None:
        """`tied` has the names of a head and a table that are one matrix."""
        if stored_as := base.quantized_as():
            raise CheckpointError(
                f"{base.name} is stored as {stored_as}, so it takes no weights from memory: "
                "serve its 16-bit weights with --quantization"
            )
        if not arrays:
            raise CheckpointError("no tensors were given")
        self.file = HeldFile(arrays, arrival)
        self.modules = _module_names(self.file.tensors.values(), naming)  # the tensors that it replaces
        if not self.modules.isdisjoint(tied):
            self.modules.update(tied)
        kept = {}
        for name, tensor in base.tensors.items():
            if (own := _module_names([tensor], naming)) and not own <= self.modules:
                kept[name] = tensor
        if kept:
            self.file.completed_by = base.source_version
        self.checkpoint = base.with_reader(HeldReader(base, self.file, kept | self.file.tensors))
        self.checkpoint.name = NAME


def _module_names(tensors: Iterable[StoredTensor], naming: Naming) -> set[str]:
    """One spelling for each, whether experts are fused or not, and whichever transformers named them."""
    return {name for name, _ in as_modules({tensor.name: tensor for tensor in tensors}, naming)}
