"""A folder as transformers saves it: JSON files, and weights in safetensors."""

import json
import math
from collections.abc import Mapping
from functools import cached_property
from io import BufferedReader
from pathlib import Path
from typing import Any

from truestep.checkpoints import packed, scaled
from truestep.checkpoints.files import Source
from truestep.checkpoints.tensors import ARRAY_TYPES, StoredTensor, TensorFile
from truestep.errors import CheckpointError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = (
    *(CONFIG, GENERATION_CONFIG, INDEX, MODELOPT_CONFIG, "modules.json"),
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
        dtype = ARRAY_TYPES.get(entry["dtype"])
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
        self.generation = source.read_json(GENERATION_CONFIG)

    def quantized_as(self) -> str:
        return self._quantization.name if self._quantization else ""

    @cached_property
    def _quantization(self) -> packed.PackedWeights | scaled.ScaledWeights | None:
        text = self.settings.get("text_config")
        holder = (
            text if isinstance(text, dict) and "quantization_config" not in self.settings else self.settings
        )
        config, file = holder.get("quantization_config"), self.config_file
        if not config and isinstance(
            older := self.source.read_json(MODELOPT_CONFIG).get("quantization"), dict
        ):
            config, file = older | {"quant_method": "modelopt"}, str(Path(self.source.name) / MODELOPT_CONFIG)
        if not config:
            return None
        try:
            return _parse_quantization(config if isinstance(config, dict) else {"quant_method": config})
        except CheckpointError as error:
            raise CheckpointError(f"in the quantization_config of {file}, {error}") from error

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for shard in self.files:
            for name, tensor in shard.tensors.items():
                if tensors.setdefault(name, tensor) is not tensor:
                    raise CheckpointError(f"{name} is in both {tensors[name].file.name} and {shard.name}")
        try:
            return self._quantization.gather(tensors) if self._quantization else tensors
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
                    "can run code, so they are not loaded: save the model again with transformers, "
                    "or use a GGUF file of it, or a --revision that has safetensors"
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


def _parse_quantization(config: dict[str, Any]) -> packed.PackedWeights | scaled.ScaledWeights:
    method = str(config.get("quant_method")).lower().removeprefix("intel/")
    if method in packed.SUPPORTED:
        return packed.PackedWeights(method, config)
    if method in scaled.SUPPORTED:
        return scaled.ScaledWeights(method, config)
    what = (
        f"quant_method={method!r:.80}"
        if "quant_method" in config
        else "a form with no quant_method, such as MLX's,"
    )
    raise CheckpointError(
        f"{what} is not supported; supported: {', '.join([*packed.SUPPORTED, *scaled.SUPPORTED])}. "
        "Otherwise use a GGUF file of the model, or its 16-bit weights with --quantization"
    )
