"""A model's files: its configuration, where its tensors are, and what version they are."""

import copy
import hashlib
import json
import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, Self, cast

from truestep.checkpoints.files import Source
from truestep.checkpoints.gguf.architecture import Architecture
from truestep.checkpoints.gguf.locations import locate
from truestep.checkpoints.gguf.reader import GgufReader
from truestep.checkpoints.naming import Naming, as_modules
from truestep.checkpoints.quantization import OnlineQuantization, OnlineTensor
from truestep.checkpoints.safetensors import CONFIG, GENERATION_CONFIG, SafetensorsReader
from truestep.checkpoints.stored_config import stored_config
from truestep.checkpoints.tensors import QuantizedTensor, StoredTensor, TensorFile
from truestep.config import EngineConfig, FloatType
from truestep.errors import CheckpointError, ConfigError
from truestep.store import Store

HASHING_THREADS = 4
ROPE_FIELDS = ("rope_parameters", "rope_scaling")  # its name now, and before transformers 5


class Reader(Protocol):
    """A way to store a model, safetensors or GGUF, in the terms of a folder that transformers saved."""

    source: Source  # of the small files, such as preprocessor_config.json
    config_file: str  # for errors
    settings: dict[str, Any]  # as in config.json
    generation: dict[str, Any]  # as in generation_config.json
    tokenizer_keys: Mapping[str, Any] | None  # GGUF's; None if the tokenizer is among the small files

    @property
    def files(self) -> Sequence[TensorFile]: ...
    @property
    def tensors(self) -> dict[str, StoredTensor]: ...

    def quantized_as(self) -> str:
        """The formats of the files' quantised weights; empty if there are none."""


@dataclass(frozen=True)
class Catalog:
    """What the model families, which this package does not import, say about the files that they take."""

    gguf: Mapping[str, type[Architecture]] = field(default_factory=dict)
    check_config: Callable[[Any], None] = lambda config: None


class Checkpoint:
    def __init__(
        self,
        reader: Reader,
        quantization: OnlineQuantization | None,
        overrides: Mapping[str, Any],
        catalog: Catalog,
        store: Store | None = None,
    ) -> None:
        """What is derived from the files is kept in `store`, for the next time."""
        self.store = store
        # An encoder worker needs only the overrides that reach its tower.
        self._tower_settings = _overridden(
            reader.settings, {k: v for k, v in overrides.items() if k == "vision_config"}
        )
        reader.settings = _overridden(reader.settings, overrides)
        self.generation = reader.generation
        self.source = reader.source
        self.name, self.folder = reader.source.name, reader.source.folder
        self.config_file = reader.config_file
        self.tokenizer_keys = reader.tokenizer_keys
        self.quantized_as = reader.quantized_as
        self._reader = reader
        self._quantization = quantization
        self._hashes: list[Future[str]] = []
        parse = partial(_parse_config, reader.settings, self.config_file)
        self.config: Any = stored_config(store, reader.settings, parse) if store else parse()
        # First, since for a family that we lack, another form of its weights would not help.
        catalog.check_config(self.config)
        if (stored_as := self.quantized_as()) and quantization:
            if quantization.strict:
                raise ConfigError(
                    f"--quantization needs 16- or 32-bit weights, but {self.name} is {stored_as}"
                )
            self._quantization = None
        self.eos_token_ids = self._read_eos_token_ids()
        if not self.source.on_hub:
            _ = self.tensors  # reading the headers is cheap, and finds a broken folder now

    @classmethod
    def open(
        cls,
        model: str,
        revision: str | None = None,
        root: Path | None = None,
        quantization: OnlineQuantization | None = None,
        overrides: Mapping[str, Any] | None = None,
        catalog: Catalog | None = None,
        store: Store | None = None,
    ) -> Self:
        """A folder, a GGUF file or a name. With `root`, a path below it, links resolved."""
        catalog = catalog or Catalog()
        reader: Reader
        if location := locate(model, revision, root):
            reader = GgufReader(location, catalog.gguf)
        else:
            reader = SafetensorsReader(Source.open(model, CONFIG, revision, root))
        return cls(reader, quantization, overrides or {}, catalog, store)

    def serve_up_to(self, length: int | None) -> None:
        """Tell the config of --max-model-len, before the model is built."""
        self.config.served_length = length  # Phi-3 picks its rope by it
        # Qwen's recipe for long contexts adds YaRN, and leaves max_position_embeddings as it was.
        text = self.config.get_text_config()
        rope = getattr(text, "rope_parameters", None) or {}
        sizes: list[Any] = [rope.get(name) for name in ("factor", "original_max_position_embeddings")]
        if length and rope.get("rope_type") == "yarn" and all(type(size) in (int, float) for size in sizes):
            reach = min(length, math.prod(sizes))
            if type(text.max_position_embeddings) is int and reach > text.max_position_embeddings:
                text.max_position_embeddings = int(reach)

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return self._reader.tensors

    @property
    def settings(self) -> dict[str, Any]:
        """As in config.json, with the overrides."""
        return self._reader.settings

    @property
    def has_tokenizer(self) -> bool:
        return self.tokenizer_keys is not None or (self.folder / "tokenizer.json").exists()

    def refuse_tekken(self) -> None:
        """For when no tokenizer loads: some of Mistral's checkpoints have it only in their own format."""
        if not self.has_tokenizer and self.source.find("tekken.json"):
            raise CheckpointError(
                f"{self.name} has its tokenizer only as tekken.json, which is not supported: use a GGUF file "
                "of the model, or a copy of it that has tokenizer.json and a chat template"
            )

    def tensors_to_load(self, naming: Naming) -> dict[str, StoredTensor]:
        """Under their current names, and quantised if that was asked for."""
        tensors: dict[str, StoredTensor] = {}
        for name, tensor in as_modules(self.tensors, naming):
            if (other := tensors.setdefault(name, tensor)) is not tensor:
                raise CheckpointError(f"{other} and {tensor} are two names for one tensor")
        if self._quantization:
            return self._quantization.apply(tensors, naming, is_tied(self.config))
        return tensors

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def version(self) -> str:
        """A hash of the config, the quantisation and the weights' bytes: the same from the hub and a copy."""
        online = self._quantization
        return self._digest(self._reader.settings, [online.bits, *online.ignore] if online else [])

    @property
    def source_version(self) -> str:
        """The same, however the weights are quantised."""
        return self._digest(self._reader.settings, [])

    @property
    def unhashed_stamps(self) -> list[tuple[int, ...] | None]:
        """Of the files whose name is taken for their hash, so that `version` would miss a change to them."""
        return [file.stamp for file in self._reader.files if self.source.known_sha256(file.path)]

    def tower_version(self, naming: Naming) -> str:
        """The same, whatever is done to the decoder: an int8 encoder worker can serve an int4 server."""
        tensors = self.tensors_to_load(naming)
        tower = filter(naming.in_tower, sorted(tensors))
        quantized = [name for name in tower if isinstance(tensors[name], OnlineTensor)]
        return self._digest(self._tower_settings, quantized)

    def quantized(self, quantization: OnlineQuantization | None) -> Self:
        """The same open files, which are not hashed again, to be loaded with another quantisation."""
        other = copy.copy(self)
        other._quantization = quantization
        vars(other).pop("version", None)
        return other

    def with_reader(self, reader: Reader) -> Self:
        """The same config and quantisation, for other weights."""
        other = self.quantized(self._quantization)
        other._reader, other._hashes, other.store = reader, [], None
        return other

    def start_hashing(self) -> None:
        """Work out the version in the background, so that it overlaps with loading the weights."""
        turns = threading.Semaphore(HASHING_THREADS)

        def hash_shard(shard: TensorFile, identity: str | None, future: Future[str]) -> None:
            with turns:
                try:
                    digest = shard.sha256()
                    if self.store and identity and shard.identity() == identity:
                        self.store.put(identity, "sha256", [digest.encode()])
                    future.set_result(digest)
                except Exception as error:
                    future.set_exception(error)

        for shard in self._reader.files[len(self._hashes) :]:
            known, future = self.source.known_sha256(shard.path), Future[str]()
            identity = shard.identity() if self.store and not known else None
            if self.store and identity and (remembered := self.store.get(identity, "sha256")):
                known = remembered[0].tobytes().decode()
            self._hashes.append(future)
            if known:
                future.set_result(known)
            else:  # a daemon, so that a load that fails can exit without waiting for it
                threading.Thread(target=hash_shard, args=(shard, identity, future), daemon=True).start()

    def is_hashed(self) -> bool:
        """Whether `version` is known without waiting."""
        self.start_hashing()
        return all(future.done() for future in self._hashes)

    def _digest(self, settings: dict[str, Any], quantization: list[Any]) -> str:
        self.start_hashing()
        provenance = ("transformers_version", "_name_or_path")
        settings = {key: value for key, value in settings.items() if key not in provenance}
        hashes = [future.result() for future in self._hashes]
        content = json.dumps([settings, hashes, *quantization], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def _read_eos_token_ids(self) -> frozenset[int]:
        configured, generated = (
            getattr(self.config, "eos_token_id", None),
            self.generation.get("eos_token_id"),
        )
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


def _overridden(settings: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Objects are merged. A recipe works however this file nests its text model and spells its rope."""
    merged = dict(settings)
    for key, value in overrides.items():
        if key == "text_config" and key not in merged and isinstance(value, Mapping):
            merged = _overridden(merged, value)
        elif key in ROPE_FIELDS and isinstance(merged.get("text_config"), dict):
            merged["text_config"] = _overridden(merged["text_config"], {key: value})
        else:
            if key in ROPE_FIELDS:
                key = next((name for name in ROPE_FIELDS if merged.get(name)), key)
                if isinstance(value, Mapping) and "type" in value:  # the older name of rope_type
                    value = {"rope_type": value["type"], **value}
            both = isinstance(value, Mapping) and isinstance(merged.get(key), dict)
            merged[key] = _overridden(merged[key], value) if both else value
    return merged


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
        # It edits its input, so it gets a copy.
        return CONFIG_MAPPING[model_type].from_dict(
            json.loads(json.dumps(settings), object_hook=_untag_float)
        )
    except Exception as error:  # its validators raise many types
        raise CheckpointError(f"the config in {name} is not valid: {error}") from error


def _untag_float(value: dict[str, Any]) -> object:
    """JSON has no infinity, so transformers saves it as `{"__float__": "Infinity"}`."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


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
