"""A folder as transformers saves it: JSON files, and weights in safetensors."""

import json
import math
from collections.abc import Mapping
from functools import cached_property
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from truestep.checkpoints.files import Source
from truestep.checkpoints.packed import Packing
from truestep.checkpoints.tensors import FLOAT_TYPES, StoredTensor, TensorFile
from truestep.errors import CheckpointError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = (
    *(CONFIG, GENERATION_CONFIG, INDEX, "modules.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class SafetensorsFile(TensorFile):
    def _read_header(self, file: BufferedReader, size: int) -> dict[str, StoredTensor]:
        length = int.from_bytes(file.read(8), "little")
        try:
            if length > min(size - 8, MAX_HEADER_BYTES):
                raise ValueError("the header is longer than the file")
            header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            return {name: self._describe(name, entry, 8 + length) for name, entry in header.items()}
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise CheckpointError(
                f"{self.name} is not a whole safetensors file: it may be truncated, still being written, "
                f"or a Git LFS pointer ({error})"
            ) from error

    def _describe(self, name: str, entry: dict[str, Any], data_start: int) -> StoredTensor:
        shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
        if not all(type(n) is int and n >= 0 for n in (*shape, begin, end, end - begin)):
            raise ValueError(f"{name} has a bad shape or offset")
        dtype = np.dtype(np.int32) if entry["dtype"] == "I32" else FLOAT_TYPES.get(entry["dtype"])
        if dtype is not None and math.prod(shape) * dtype.itemsize != end - begin:
            raise ValueError(f"the size of {name} does not match its shape")
        return StoredTensor(self, name, entry["dtype"], shape, data_start + begin, end - begin)


class SafetensorsReader:
    """A hub model's weights are downloaded on first use, so that its config can be refused before that."""

    tokenizer_keys: Mapping[str, Any] | None = None

    def __init__(self, source: Source) -> None:
        source.gather(SMALL_FILES)
        self.source = source
        self.config_file = str(Path(source.name) / CONFIG)
        self.settings = source.read_json(CONFIG)
        scheme = self.settings.get("quantization_config")
        self._packing = Packing.parse(scheme, self.config_file) if scheme else None

    def quantized_as(self) -> str:
        return self._packing.layout if self._packing else ""

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for shard in self.files:
            for name, tensor in shard.tensors.items():
                if tensors.setdefault(name, tensor) is not tensor:
                    raise CheckpointError(f"{name} is in both {tensors[name].file.name} and {shard.name}")
        try:
            return self._packing.gather(tensors) if self._packing else tensors
        except CheckpointError as error:
            raise CheckpointError(f"by the quantization_config in {self.config_file}, {error}") from error

    @cached_property
    def files(self) -> list[TensorFile]:
        name, folder = self.source.name, self.source.folder
        # Like transformers, prefer a single file to an index beside it.
        if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
            path = self.source.find(WEIGHTS)
            if path is None:
                raise CheckpointError(
                    f"{name} has no {WEIGHTS} or {INDEX}. Pickled weights such as pytorch_model.bin "
                    "can run code, so they are not loaded: save the model again with transformers"
                )
            return [SafetensorsFile(path, WEIGHTS)]
        homes = self.source.read_json(INDEX).get("weight_map")
        if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
            raise CheckpointError(f"{INDEX} of {name} has no weight_map from tensors to files")
        shards: dict[str, TensorFile] = {}
        for tensor, file in homes.items():
            if file not in shards:
                path = self.source.find(file)
                if path is None:
                    raise CheckpointError(f"{name} has no {file}, where {INDEX} puts {tensor}")
                shards[file] = SafetensorsFile(path, file)
            if tensor not in shards[file].tensors:
                raise CheckpointError(f"{tensor} is missing from {file}, where {INDEX} puts it")
        return [shards[file] for file in sorted(shards)]
