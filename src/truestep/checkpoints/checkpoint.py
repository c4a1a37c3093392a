"""A model's files: its configuration, where its tensors are, and what version they are."""

import copy
import hashlib
import json
import logging
import threading
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

from truestep.checkpoints.files import Source
from truestep.checkpoints.gguf.file import GgufFile
from truestep.checkpoints.gguf.model import GgufModel
from truestep.checkpoints.naming import Naming
from truestep.checkpoints.packed import Packing
from truestep.checkpoints.quantized import QuantizedTensor
from truestep.checkpoints.rounding import RoundedTensor, Rounding
from truestep.checkpoints.tensors import StoredTensor, TensorFile
from truestep.checkpoints.views import as_modules
from truestep.config import EngineConfig, FloatType
from truestep.errors import CheckpointError, ConfigError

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
HASHING_THREADS = 4


class Checkpoint:
    """A hub model's weights are downloaded on first use, so that its config can be refused before that."""

    def __init__(
        self, source: Source, rounding: Rounding | None = None, gguf: GgufModel | None = None
    ) -> None:
        self.name = source.name
        self.folder = source.folder
        self.config_file = str(Path(self.name) / CONFIG) if gguf is None else gguf.file.name  # for errors
        self.gguf_metadata = gguf.file.metadata if gguf else None  # it holds the tokenizer
        self.source = source
        self._rounding = rounding
        self._gguf = gguf
        self._settings = gguf.settings if gguf else source.read_json(CONFIG)
        self._hashes: list[Future[str]] = []
        scheme = self._settings.get("quantization_config")
        self._packing = Packing.parse(scheme, self.config_file) if scheme else None
        if rounding and (stored_as := self.quantized_as()):
            if rounding.strict:
                raise ConfigError(
                    f"--quantization needs 16- or 32-bit weights, but {self.name} is {stored_as}"
                )
            self._rounding = None
        self.config = _parse_config(self._settings, self.config_file)
        self.eos_token_ids = self._read_eos_token_ids()
        if not source.on_hub:
            _ = self.tensors  # reading the headers is cheap, and finds a broken folder now

    @classmethod
    def open(
        cls,
        model: str,
        revision: str | None = None,
        root: Path | None = None,
        rounding: Rounding | None = None,
    ) -> Self:
        """A folder, a GGUF file or a hub name. With `root`, a path below it, links resolved."""
        if found := Source.open_gguf(model, revision, root):
            source, file = found
            return cls(source, rounding, GgufModel(GgufFile(source.find(file) or source.folder / file, file)))
        source = Source.open(model, CONFIG, revision, root)
        source.gather(SMALL_FILES)
        return cls(source, rounding)

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        if self._gguf:
            return self._gguf.tensors
        tensors: dict[str, StoredTensor] = {}
        for shard in self._shards:
            for name, tensor in shard.tensors.items():
                if tensors.setdefault(name, tensor) is not tensor:
                    raise CheckpointError(f"{name} is in both {tensors[name].file.name} and {shard.name}")
        try:
            return self._packing.gather(tensors) if self._packing else tensors
        except CheckpointError as error:
            raise CheckpointError(f"by the quantization_config in {self.config_file}, {error}") from error

    def tensors_to_load(self, naming: Naming) -> dict[str, StoredTensor]:
        """Under their current names, and rounded if that was asked for."""
        tensors: dict[str, StoredTensor] = {}
        for name, tensor in as_modules(self.tensors, naming):
            if (other := tensors.setdefault(name, tensor)) is not tensor:
                raise CheckpointError(f"{other} and {tensor} are two names for one tensor")
        return self._rounding.apply(tensors, naming, is_tied(self.config)) if self._rounding else tensors

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def version(self) -> str:
        """A hash of the config, the rounding and the weights' bytes: the same from the hub and a copy."""
        return self._digest([self._rounding.bits, *self._rounding.ignore] if self._rounding else [])

    @property
    def source_version(self) -> str:
        """The same, however the weights are rounded."""
        return self._digest([])

    def tower_version(self, naming: Naming) -> str:
        """The same, whatever is done to the decoder: an int8 encoder worker can serve an int4 server."""
        tensors = self.tensors_to_load(naming)
        tower = filter(naming.in_tower, sorted(tensors))
        return self._digest([name for name in tower if isinstance(tensors[name], RoundedTensor)])

    def quantized_as(self) -> str:
        """The formats of the files' quantised weights; empty if there are none."""
        if self._packing:
            return self._packing.layout
        tensors = self._gguf.tensors.values() if self._gguf else ()
        return ", ".join(sorted({each.type_name for each in tensors if isinstance(each, QuantizedTensor)}))

    def rounded(self, rounding: Rounding) -> Self:
        """The same open files, which are not hashed again, to be loaded with another rounding."""
        other = copy.copy(self)
        other._rounding = rounding
        vars(other).pop("version", None)
        return other

    def start_hashing(self) -> None:
        """Work out the version in the background, so that it overlaps with loading the weights."""
        turns = threading.Semaphore(HASHING_THREADS)

        def hash_shard(shard: TensorFile, future: Future[str]) -> None:
            with turns:
                try:
                    future.set_result(self.source.known_sha256(shard.path) or shard.sha256())
                except Exception as error:
                    future.set_exception(error)

        for shard in self._shards[len(self._hashes) :]:
            self._hashes.append(Future())
            # Daemons, so that a load that fails can exit without waiting for them.
            threading.Thread(target=hash_shard, args=(shard, self._hashes[-1]), daemon=True).start()

    def _digest(self, rounding: list[Any]) -> str:
        self.start_hashing()
        provenance = ("transformers_version", "_name_or_path")
        settings = {key: value for key, value in self._settings.items() if key not in provenance}
        hashes = [future.result() for future in self._hashes]
        content = json.dumps([settings, hashes, *rounding], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    @cached_property
    def _shards(self) -> list[TensorFile]:
        if self._gguf:
            return [self._gguf.file]
        # Like transformers, prefer a single file to an index beside it.
        if (self.folder / WEIGHTS).exists() or not (self.folder / INDEX).exists():
            path = self.source.find(WEIGHTS)
            if path is None:
                raise CheckpointError(
                    f"{self.name} has no {WEIGHTS} or {INDEX}. Pickled weights such as pytorch_model.bin "
                    "can run code, so they are not loaded: save the model again with transformers"
                )
            return [TensorFile(path, WEIGHTS)]
        homes = self.source.read_json(INDEX).get("weight_map")
        if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
            raise CheckpointError(f"{INDEX} of {self.name} has no weight_map from tensors to files")
        shards: dict[str, TensorFile] = {}
        for tensor, file in homes.items():
            if file not in shards:
                path = self.source.find(file)
                if path is None:
                    raise CheckpointError(f"{self.name} has no {file}, where {INDEX} puts {tensor}")
                shards[file] = TensorFile(path, file)
            if tensor not in shards[file].tensors:
                raise CheckpointError(f"{tensor} is missing from {file}, where {INDEX} puts it")
        return [shards[file] for file in sorted(shards)]

    def _read_eos_token_ids(self) -> frozenset[int]:
        generation = {} if self._gguf else self.source.read_json(GENERATION_CONFIG)
        configured, generated = getattr(self.config, "eos_token_id", None), generation.get("eos_token_id")
        if configured is None and generated is None:
            # A last resort, since it may name the end token of the model that a vision model was built on.
            configured = getattr(self.config.get_text_config(), "eos_token_id", None)
        found: set[int] = set()
        for file, value in ((CONFIG, configured), (GENERATION_CONFIG, generated)):
            ids = [] if value is None else value if isinstance(value, list) else [value]
            if not all(type(token) is int for token in ids):
                raise CheckpointError(f"eos_token_id in {file} must be an id or a list of ids, not {value!r}")
            found.update(token for token in ids if token >= 0)
        return frozenset(found)


def is_tied(config: Any) -> bool:
    """A vision model may say so in its text config, or outside it."""
    return any(getattr(part, "tie_word_embeddings", False) for part in (config, config.get_text_config()))


def _parse_config(settings: dict[str, Any], name: str) -> Any:
    """The transformers config, which fills in defaults and renames old fields. No remote code is run."""
    logging.getLogger("transformers").addFilter(_is_not_about_torch)
    from transformers import CONFIG_MAPPING

    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise CheckpointError(
            f"{name} has an unsupported architecture: {settings.get('architectures')} "
            f"(model_type {model_type!r})"
        )
    try:
        return CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(settings))  # it edits its input
    except Exception as error:  # its validators raise many types
        raise CheckpointError(f"the config in {name} is not valid: {error}") from error


def _is_not_about_torch(record: logging.LogRecord) -> bool:
    return "PyTorch was not found" not in str(record.msg)


def with_types(config: EngineConfig, checkpoint: Checkpoint) -> EngineConfig:
    """The same settings, with what `auto` means for `dtype` and `kv_cache_dtype`."""
    dtype = config.dtype
    if dtype == "auto":
        dtype = _stored_type(checkpoint) if config.gpus else "float32"
    cache_type = config.kv_cache_dtype
    if cache_type == "auto":
        cache_type = dtype if config.gpus else "float16"
    return replace(config, dtype=dtype, kv_cache_dtype=cache_type)


def _stored_type(checkpoint: Checkpoint) -> FloatType:
    """That of most of the matrices that are not quantised."""
    sizes: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        if len(tensor.shape) > 1 and not isinstance(tensor, QuantizedTensor):
            sizes[tensor.dtype.name] += tensor.loaded_bytes
    floats = [name for name, _ in sizes.most_common() if "float" in name]
    return cast(FloatType, floats[0]) if floats else "bfloat16"
