"""Settings. The command line has a flag for every field here, and takes its help from the metadata."""

# ruff: noqa: RUF009  (`setting` returns a dataclass field)

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from truestep.errors import ConfigError

# The attention kernels read the cache in pages of this many tokens.
PAGE_TOKENS = 16

NGRAM = "ngram"
SPECULATIVE_TOKENS = 8

Task = Literal["auto", "generate", "embed"]
BackendName = Literal["native", "eager"]
CacheType = Literal["auto", "float16", "float32"]
Quantization = Literal["none", "int8", "int4"]
IsaName = Literal["auto", "avx512", "avx2", "neon", "portable"]


def setting(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def flag(name: str) -> str:
    """The command-line spelling of a field, for error messages."""
    return "--" + name.replace("_", "-")


def parse_size(size: int | str) -> int:
    """Bytes, from a count or from text such as `512MiB` or `1.5GB`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match:
        raise ConfigError(f"{size!r} is not a size: write it like 512MiB or 4GB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def _require_positive(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and (type(value) is not int or value < 1):
            raise ConfigError(f"{flag(name)} must be a whole number of at least 1, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Caps on what one call may ask for. Each is checked before the work is done."""

    max_n: int = setting(128, "Choices for one prompt.")
    max_choices: int = setting(2048, "Prompts × n, or responses to score, in one call.")
    max_stop_strings: int = setting(16, "Stop strings in one request.")
    max_stop_length: int = setting(256, "Characters in one stop string.")
    max_logprobs: int = setting(256, "Top log-probabilities, or candidates, at one position.")
    max_score_entries: int = setting(16_000_000, "Positions × top log-probabilities in one call.")
    max_waiting_calls: int = setting(1024, "Unfinished calls; more are refused until some end.")
    max_embedding_inputs: int = setting(2048, "Texts to embed in one call.")
    max_schema_depth: int = setting(32, "Nested levels in a JSON schema.")
    max_lora_rank: int = setting(256, "The rank of an adapter.")
    max_images: int = setting(32, "Images in one prompt.")
    max_image_pixels: int = setting(64_000_000, "Pixels in one image, checked before it is decoded.")
    max_image_patches: int = setting(8192, "Patches that attend together, in one image or tile.")
    max_image_bytes: int = setting(32 << 20, "Bytes in one image file.")

    def __post_init__(self) -> None:
        _require_positive(self, *(limit.name for limit in fields(self)))


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """What to load, and how to run it."""

    model: str
    revision: str | None = setting(None, "The branch, tag or commit of a hub model.")
    task: Task = setting("auto", "generate (and score) or embed; auto goes by the checkpoint's files.")
    backend: BackendName = setting("native", "native (C++ kernels) or eager (PyTorch).")
    isa: IsaName = setting("auto", "The native back end's instruction set; auto takes the fastest.")
    threads: int | None = setting(None, "Compute threads. Default: the cores this process may use.")
    tensor_parallel_size: int = setting(1, "Processes that each hold a share of every layer.")
    quantization: Quantization = setting("none", "Quantise 16- and 32-bit weights as they load.")
    quantization_ignore: Sequence[str] = setting(
        (), "Modules to leave unquantised, as patterns like '*.down_proj'."
    )
    speculate: str | None = setting(None, f"Guess tokens ahead: {NGRAM}, or a draft model's name or folder.")
    num_speculative_tokens: int | None = setting(
        None, f"The most tokens to guess for a sequence in one step. Default: {SPECULATIVE_TOKENS}."
    )
    max_model_len: int | None = setting(None, "Tokens in a prompt plus its reply. Default: the model's.")
    max_num_seqs: int = setting(64, "Sequences that run together.")
    max_num_batched_tokens: int = setting(512, "Tokens computed in one step.")
    block_size: int = setting(16, "Tokens in a cache block; a multiple of 16.")
    kv_cache_dtype: CacheType = setting("auto", "The type of cached keys and values; auto is float16.")
    kv_cache_tokens: int | None = setting(None, "The cache's exact capacity, in tokens.")
    max_cache_size: int | str | None = setting(None, "A cap on the cache's memory, such as 4GiB.")
    max_memory_utilization: float = setting(0.8, "The share of the available memory that may be used.")
    enable_prefix_caching: bool = setting(True, "Reuse the work done for earlier prompts.")
    adapter_path: str | None = setting(None, "A PEFT LoRA adapter that applies to the served model.")
    lora_modules: Mapping[str, str] = field(
        default_factory=dict, metadata={"help": "PEFT LoRA adapters, chosen by name in a request."}
    )
    enable_updates: bool = setting(False, "Leave room in memory for replacing the weights while serving.")
    mm_processor_kwargs: dict[str, Any] | None = setting(None, "Default options of the image processor.")
    media_root: str | None = setting(None, "Allow images from files below this folder.")
    allowed_media_domains: Sequence[str] = setting((), "Allow images from URLs on these hosts.")
    media_timeout: float = setting(10.0, "Seconds to fetch one image.")
    encoder_cache_size: int | str = setting("512MiB", "Memory for the embeddings of images.")
    max_encoder_batch: int = setting(8, "Images that are encoded together.")
    encoder_url: Sequence[str] = setting((), "Encoder workers that take the images; no tower is loaded here.")
    encoder_api_key: str | None = setting(None, "The workers' key. Default: --api-key.")
    encoder_timeout: float = setting(300.0, "Seconds that a worker may take over one image.")
    debug_anomalies: bool = setting(False, "Name the first op and layer that produce a NaN or Inf (slow).")
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        for entry in fields(self):
            value = getattr(self, entry.name)
            if get_origin(entry.type) is Literal and value not in get_args(entry.type):
                options = ", ".join(get_args(entry.type))
                raise ConfigError(f"{flag(entry.name)} must be one of {options}, not {value!r}")
            if entry.type is bool and not isinstance(value, bool):
                raise ConfigError(f"{flag(entry.name)} must be true or false, not {value!r}")
        _require_positive(
            self,
            *("threads", "tensor_parallel_size", "max_model_len", "max_num_seqs", "num_speculative_tokens"),
            *("max_num_batched_tokens", "block_size", "kv_cache_tokens", "max_encoder_batch"),
        )
        if self.block_size % PAGE_TOKENS:
            raise ConfigError(f"--block-size must be a multiple of {PAGE_TOKENS}, not {self.block_size}")
        if not 0 < self.max_memory_utilization <= 1:
            raise ConfigError(
                f"--max-memory-utilization must be above 0 and at most 1, not {self.max_memory_utilization}"
            )
        if self.max_cache_size is not None:
            parse_size(self.max_cache_size)
        parse_size(self.encoder_cache_size)
        for name in ("media_timeout", "encoder_timeout"):
            if not 0 < getattr(self, name) < float("inf"):
                raise ConfigError(f"{flag(name)} must be above 0, not {getattr(self, name)}")
        for name in ("allowed_media_domains", "encoder_url", "quantization_ignore"):
            if isinstance(getattr(self, name), str):
                raise ConfigError(f"{name} takes a list, not one string")
        if self.speculate is not None and not (isinstance(self.speculate, str) and self.speculate):
            raise ConfigError(f"--speculate takes {NGRAM} or a draft model, as text, not {self.speculate!r}")
        if self.num_speculative_tokens and not self.speculate:
            raise ConfigError("--num-speculative-tokens needs --speculate")
        if self.isa != "auto" and self.backend != "native":
            raise ConfigError(f"--isa applies to the native back end, not to {self.backend}")
