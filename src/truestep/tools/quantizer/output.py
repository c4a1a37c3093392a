"""A Llama in GGUF's terms, and writing the file."""

import errno
import math
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.gguf.model import LAYER_MODULES, MODULES
from truestep.errors import CheckpointError, ConfigError
from truestep.models.checks import require_sizes
from truestep.models.dense import SIZES
from truestep.models.rope import divided_rope, make_rope
from truestep.scores import Floats

ARCHITECTURES = ("llama", "mistral")  # GGUF calls both llama
GGUF_MODULES = {ours: theirs for theirs, ours in (MODULES | LAYER_MODULES).items()}

Entry = tuple[tuple[int, ...], str]  # a tensor's shape and type


class Llama:
    """Refuses a model that the file could not describe exactly."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config = config = checkpoint.config
        self._name = checkpoint.name
        if config.model_type not in ARCHITECTURES:
            raise CheckpointError(
                f"{self._name} has model_type {config.model_type!r}; quantize supports "
                f"{' and '.join(ARCHITECTURES)}. Any model can be served with --quantization int4"
            )
        require_sizes(config, *SIZES, "intermediate_size")
        if config.hidden_act not in ("silu", "swish"):
            raise self._unsupported(f"hidden_act {config.hidden_act!r}")
        if (getattr(config, "sliding_window", None) or math.inf) < config.max_position_embeddings:
            raise self._unsupported("a sliding_window")
        self._head_dim: int = config.head_dim or config.hidden_size // config.num_attention_heads
        rope_keys, self.rope_divisors = self._describe_rope()
        keys = {
            "vocab_size": config.vocab_size,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "block_count": config.num_hidden_layers,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": self._head_dim,
            "attention.value_length": self._head_dim,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            "rope.dimension_count": self._head_dim,
            **rope_keys,
        }
        self.metadata: dict[str, Any] = {
            "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q4_0),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **{f"llama.{key}": value for key, value in keys.items()},
        }

    def arrange(self, name: str, rows: NDArray[Any]) -> NDArray[Any]:
        """A tensor's rows in llama.cpp's order, which puts rope's pairs side by side."""
        if name.split(".")[-2] not in ("q_proj", "k_proj"):
            return rows
        return rows.reshape(-1, 2, self._head_dim // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    def _describe_rope(self) -> tuple[dict[str, Any], Floats | None]:
        """The keys, and any divisors of the pairs' frequencies."""
        given, context = self._config.rope_parameters, self._config.max_position_embeddings
        rope, kind = make_rope(given, self._head_dim, context), given.get("rope_type")
        base = {"rope_theta": given["rope_theta"]}
        keys: dict[str, Any] = {"rope.freq_base": float(given["rope_theta"])}
        if kind == "yarn":
            original = given["original_max_position_embeddings"]
            factor = given.get("factor") or context / original
            base |= {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
            scaling = {"type": kind, "factor": float(factor), "original_context_length": int(original)}
            keys |= {f"rope.scaling.{key}": value for key, value in scaling.items()}
        if divisors := getattr(self._config, "rope_divisors", None):
            rope = divided_rope(rope, divisors)
        described = make_rope(base, self._head_dim, context)
        if described.magnitude != rope.magnitude:
            raise self._unsupported("YaRN with an attention factor of its own")
        ratios = described.frequencies / rope.frequencies
        return keys, None if (ratios == 1).all() else ratios

    def _unsupported(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self._name} has {what}, which GGUF's llama architecture cannot hold")


def gguf_name(name: str) -> str:
    module, _, kind = name.rpartition(".")
    if not module.startswith("model.layers."):
        return f"{GGUF_MODULES[module]}.{kind}"
    layer, _, part = module.removeprefix("model.layers.").partition(".")
    return f"blk.{layer}.{GGUF_MODULES[part]}.{kind}"


def size_in_file(shape: tuple[int, ...], type_name: str) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return math.prod(shape) // weights * size


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A new file beside `path`, which takes its place if the block succeeds, and is removed if not."""
    partial = path.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch(exist_ok=False)
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno == errno.ENOMEM:  # from making the content
            raise ConfigError(f"ran out of memory before {path} was whole") from error
        raise ConfigError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_gguf(
    path: Path, metadata: Mapping[str, Any], entries: Mapping[str, Entry], tensors: Iterable[NDArray[Any]]
) -> None:
    """`tensors` gives the content of each entry in turn, so that only one is in memory."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        # llama.cpp wants single integers unsigned, and those in lists signed.
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, (shape, type_name) in entries.items():
        size, block_type = size_in_file(shape, type_name), gguf.GGMLQuantizationType[type_name]
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, block_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, tensor in zip(entries, tensors, strict=True):
            writer.write_tensor_data(tensor)
    finally:
        writer.close()
