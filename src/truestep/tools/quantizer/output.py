"""Writing a GGUF file: a Llama and its tokenizer in the format's terms."""

import errno
import json
import math
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import tokenizers
from numpy.typing import NDArray

from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.gguf.architecture import END_TOKENS, LAYER_MODULES, MODULES
from truestep.errors import CheckpointError, ConfigError
from truestep.models.checks import require_sizes
from truestep.models.dense import SIZES
from truestep.models.rope import divided_rope, make_rope
from truestep.scores import Floats
from truestep.text import gguf_tokenizer
from truestep.text.gguf_tokenizer import CONTROL, NORMAL, ROLES, SPLITTINGS, UNKNOWN, USER_DEFINED
from truestep.text.pipeline import BYTE_TOKENS
from truestep.text.tokenizer import Tokenizer

ARCHITECTURES = ("llama", "mistral")  # GGUF calls both llama
GGUF_MODULES = {ours: theirs for theirs, ours in (MODULES | LAYER_MODULES).items()}

Entry = tuple[tuple[int, ...], str]  # a tensor's shape and type

UNUSED, BYTE = 5, 6
# The file only names its way of splitting text. Each of those ways cuts this text differently.
PROBE = "It's 12345.6  miles,  7 HOURS'LL do\n\n\tto Zu\u0308rich camelCase (a/b)/\n/ x.\r\n 日本語 🚀  "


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


def describe_tokenizer(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[str, Any]:
    if checkpoint.tokenizer_keys:
        keys = checkpoint.tokenizer_keys.items()
        return {key: value for key, value in keys if key.startswith("tokenizer.") and value != []}
    # transformers rebuilds some tokenizers without a step that the model was trained with.
    saved = checkpoint.source.read_json("tokenizer.json")
    saved = saved or json.loads(tokenizer.transformers.backend_tokenizer.to_str())
    original = tokenizers.Tokenizer.from_str(json.dumps(saved | {"truncation": None, "padding": None}))
    model = saved["model"]
    if not isinstance(original.model, tokenizers.models.BPE):
        raise _unsupported(checkpoint, f"is {type(original.model).__name__}, not BPE")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    fields = _describe_tokens(tokenizer, model, checkpoint.config.vocab_size)
    if model.get("byte_fallback"):
        fields |= _describe_sentencepiece(original, fields["tokens"], merges)
    elif splitting := _find_splitting(original, model.get("ignore_merges", False)):
        fields |= {"model": "gpt2", "pre": splitting, "merges": [" ".join(pair) for pair in merges]}
    else:
        raise _unsupported(checkpoint, f"splits text in none of these ways: {', '.join(SPLITTINGS)}")
    fields |= _describe_roles(tokenizer, fields["tokens"], checkpoint.eos_token_ids)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    metadata |= _describe_templates(tokenizer)

    before, after = tokenizer.frame
    expected = [*before, *original.encode(PROBE, add_special_tokens=False).ids, *after]
    if Tokenizer.from_gguf(metadata, checkpoint.name).encode(PROBE) != expected:
        raise _unsupported(checkpoint, "would give other tokens")
    return metadata


def _describe_tokens(tokenizer: Tokenizer, model: dict[str, Any], size: int) -> dict[str, Any]:
    """llama.cpp needs a token for each row of the table."""
    tokens, types = [f"[PAD{id}]" for id in range(size)], [UNUSED] * size
    added = tokenizer.transformers.added_tokens_decoder
    for token, id in tokenizer.transformers.get_vocab().items():
        if id >= size:
            continue
        tokens[id] = token
        if model.get("byte_fallback") and token in BYTE_TOKENS:
            types[id] = BYTE
        elif model.get("byte_fallback") and token == model.get("unk_token"):
            types[id] = UNKNOWN
        elif id in added:
            types[id] = CONTROL if added[id].special else USER_DEFINED
        else:
            types[id] = NORMAL
    return {"tokens": tokens, "token_type": types}


def _describe_sentencepiece(
    original: tokenizers.Tokenizer, tokens: list[str], merges: list[list[str]]
) -> dict[str, Any]:
    """The earlier the merge that makes a piece, the higher its score."""
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(merges):
        ranks.setdefault(left + right, rank)
    first = original.encode("a", add_special_tokens=False).tokens[0]
    return {
        "model": "llama",
        "scores": [float(-ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": first.startswith(gguf_tokenizer.SPACE),
    }


def _find_splitting(original: tokenizers.Tokenizer, whole_words: bool) -> str | None:
    def split(backend: tokenizers.Tokenizer) -> list[str]:
        text = backend.normalizer.normalize_str(PROBE) if backend.normalizer else PROBE
        pieces = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else []
        return [piece for piece, _ in pieces]

    for name, splitting in SPLITTINGS.items():
        candidate = gguf_tokenizer.byte_level([], {}, splitting)
        if splitting.whole_words == whole_words and split(candidate) == split(original):
            return name
    return None


def _describe_roles(tokenizer: Tokenizer, tokens: list[str], ends: frozenset[int]) -> dict[str, Any]:
    ids = {role: getattr(tokenizer.transformers, f"{name}_id") for role, name in ROLES.items()}
    ids = {role: id for role, id in ids.items() if id is not None and id < len(tokens)}
    # Readers know the usual end tokens by their text, and the file has three keys for others.
    others = [id for id in sorted(ends - {ids.get("eos")}) if id < len(tokens)]
    others.sort(key=lambda id: tokens[id] in END_TOKENS)
    free = [role for role in ("eos", "eot", "eom") if role not in ids]
    if unknown := [tokens[id] for id in islice(others, len(free), None) if tokens[id] not in END_TOKENS]:
        raise CheckpointError(f"a GGUF file has no key left for the end token {unknown[0]!r}")
    ids |= dict(zip(free, others, strict=False))
    before, after = tokenizer.frame
    fields = {f"{role}_token_id": id for role, id in ids.items()}
    return fields | {"add_bos_token": bool(before), "add_eos_token": bool(after)}


def _describe_templates(tokenizer: Tokenizer) -> dict[str, Any]:
    given = tokenizer.transformers.chat_template
    named = sorted(name for name in given if name != "default") if isinstance(given, dict) else []
    keys = {"tokenizer.chat_template": tokenizer.chat_template, "tokenizer.chat_templates": named}
    keys |= {f"tokenizer.chat_template.{name}": given[name] for name in named}
    return {key: value for key, value in keys.items() if value}


def _unsupported(checkpoint: Checkpoint, why: str) -> CheckpointError:
    return CheckpointError(f"the tokenizer of {checkpoint.name} cannot go into a GGUF file: it {why}")
