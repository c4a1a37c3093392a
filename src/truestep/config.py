"""Settings. The command line has a flag for every field here, and takes its help from the metadata."""

# ruff: noqa: RUF009  (`setting` returns a dataclass field)

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from truestep.errors import ConfigError
from truestep.gpus import gpu_is_usable, parse_gpus

# The attention kernels read the cache in pages of this many tokens.
PAGE_TOKENS = 16

NGRAM, SELF, OFF = "ngram", "self", "off"  # any other value of --speculate names a draft model
SPECULATE_VALUES = f"{NGRAM}, {SELF}, {OFF} or a draft model"
SPECULATIVE_TOKENS = 8
CPU_STEP_TOKENS, GPU_STEP_TOKENS = 512, 4096
GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)

Task = Literal["auto", "generate", "embed"]
BackendName = Literal["auto", "native", "eager", "cuda"]
FloatType = Literal["auto", "bfloat16", "float16", "float32"]
AttentionBackend = Literal["auto", "triton", "sdpa"]
Quantization = Literal["none", "int8", "int4"]
IsaName = Literal["auto", "avx512", "avx512bw", "avxvnni", "avx2", "i8mm", "neon", "portable"]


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


def _graph_sizes(given: object) -> tuple[int, ...]:
    """The command line gives them as text."""
    if not isinstance(given, list | tuple | range) or not all(
        re.fullmatch(r"[1-9][0-9]{0,5}", str(size)) for size in given
    ):
        raise ConfigError(f"--cudagraph-capture-sizes takes a list of row counts, like 1 2 4, not {given!r}")
    return tuple(sorted(set(map(int, given))))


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
    """What to load, and how to run it. Once made, it names its back end and its step's tokens."""

    model: str
    revision: str | None = setting(None, "The branch, tag or commit of a hub model.")
    task: Task = setting("auto", "generate (and score) or embed; auto goes by the checkpoint's files.")
    device: str = setting("auto", "cpu, cuda, or a GPU for each rank, like cuda:0,1; auto prefers a GPU.")
    backend: BackendName = setting("auto", "native (C++) or eager (PyTorch) on a CPU; cuda on a GPU.")
    dtype: FloatType = setting("auto", "The type that a GPU computes in; auto is the checkpoint's.")
    attention_backend: AttentionBackend = setting("auto", "A GPU's attention: triton (auto), or sdpa.")
    enforce_eager: bool = setting(False, "Do not use CUDA graphs.")
    cudagraph_capture_sizes: Sequence[int] = setting(
        (), "The rows in each CUDA graph. Default: 1 2 4 8 16 24 32 48 64 and upward."
    )
    batch_invariant: bool = setting(False, "On a GPU too, give the same bits whatever the batch (slower).")
    isa: IsaName = setting("auto", "The native back end's instruction set; auto takes the fastest.")
    threads: int | None = setting(None, "Compute threads. Default: the cores this process may use.")
    tensor_parallel_size: int = setting(1, "Processes that each hold a share of every layer.")
    quantization: Quantization = setting("none", "Quantise 16- and 32-bit weights as they load.")
    quantization_ignore: Sequence[str] = setting(
        (), "Modules to leave unquantised, as patterns like '*.down_proj'."
    )
    speculate: str | None = setting(
        None, f"Guess tokens ahead: {SPECULATE_VALUES}. Default: {NGRAM}, where it applies."
    )
    num_speculative_tokens: int | None = setting(
        None, f"The most tokens to guess for a sequence in one step. Default: {SPECULATIVE_TOKENS}."
    )
    max_model_len: int | None = setting(None, "Tokens in a prompt plus its reply. Default: the model's.")
    max_num_seqs: int = setting(64, "Sequences that run together.")
    max_num_batched_tokens: int = setting(
        None, f"Tokens computed in one step. Default: {CPU_STEP_TOKENS}, or {GPU_STEP_TOKENS} on a GPU."
    )
    block_size: int = setting(16, "Tokens in a cache block; a multiple of 16.")
    kv_cache_dtype: FloatType = setting(
        "auto", "Of cached keys and values; auto is float16, or a GPU's --dtype."
    )
    kv_cache_tokens: int | None = setting(None, "The cache's exact capacity, in tokens.")
    max_cache_size: int | str | None = setting(None, "A cap on the cache's memory, such as 4GiB.")
    max_memory_utilization: float = setting(0.8, "The share of the available memory that may be used.")
    enable_prefix_caching: bool = setting(True, "Reuse the work done for earlier prompts.")
    adapter_path: str | None = setting(None, "A PEFT LoRA adapter that applies to the served model.")
    lora_modules: Mapping[str, str] = field(
        default_factory=dict, metadata={"help": "PEFT LoRA adapters, chosen by name in a request."}
    )
    enable_updates: bool = setting(False, "Leave room in memory for replacing the weights while serving.")
    update_timeout: float = setting(
        300.0, "Seconds that new weights wait for running calls, holding new ones."
    )
    mm_processor_kwargs: dict[str, Any] | None = setting(None, "Default options of the image processor.")
    media_root: str | None = setting(None, "Allow images from files below this folder.")
    allowed_media_domains: Sequence[str] = setting((), "Allow images from URLs on these hosts.")
    media_timeout: float = setting(10.0, "Seconds to fetch one image.")
    encoder_cache_size: int | str = setting("512MiB", "Memory for the embeddings of images.")
    max_encoder_batch: int = setting(8, "Images that are encoded together.")
    encoder_url: Sequence[str] = setting((), "Encoder workers that take the images; no tower is loaded here.")
    discover_encoders: bool = False  # no tower is loaded, and encoder workers are given later
    encoder_api_key: str | None = setting(None, "The workers' key. Default: --api-key.")
    encoder_timeout: float = setting(300.0, "Seconds that a worker may take over one image.")
    debug_anomalies: bool = setting(False, "Name the first op and layer that produce a NaN or Inf (slow).")
    limits: Limits = field(default_factory=Limits)

    @property
    def remote_encoders(self) -> bool:
        """Whether workers encode the images, and so no tower is loaded here."""
        return bool(self.encoder_url) or self.discover_encoders

    @property
    def must_speculate(self) -> bool:
        """Whether speculation was asked for. Where it cannot work, that is refused; the default is not."""
        return self.speculate not in (None, OFF)

    @property
    def gpus(self) -> tuple[int, ...]:
        """The index of each rank's GPU; none on a CPU."""
        return parse_gpus(self.device, self.tensor_parallel_size) if self.backend == "cuda" else ()

    @property
    def graph_sizes(self) -> tuple[int, ...]:
        """The rows in each CUDA graph, smallest first; none if there are no graphs."""
        if not self.gpus or self.enforce_eager or self.debug_anomalies or self.attention_backend == "sdpa":
            return ()
        guesses = (self.num_speculative_tokens or SPECULATIVE_TOKENS) if self.must_speculate else 0
        most = min(self.max_num_seqs * (1 + guesses), self.max_num_batched_tokens)
        # The last is the first that holds the largest decoding step.
        return tuple(self.cudagraph_capture_sizes) or GRAPH_SIZES[: bisect_left(GRAPH_SIZES, most) + 1]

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
        for name in ("media_timeout", "encoder_timeout", "update_timeout"):
            if not 0 < getattr(self, name) < float("inf"):
                raise ConfigError(f"{flag(name)} must be above 0, not {getattr(self, name)}")
        for name in ("allowed_media_domains", "encoder_url", "quantization_ignore"):
            if isinstance(getattr(self, name), str):
                raise ConfigError(f"{name} takes a list, not one string")
        if self.speculate is not None and not (isinstance(self.speculate, str) and self.speculate):
            raise ConfigError(f"--speculate takes {SPECULATE_VALUES}, as text, not {self.speculate!r}")
        if self.num_speculative_tokens and self.speculate == OFF:
            raise ConfigError(f"--num-speculative-tokens has no use with --speculate {OFF}")
        if self.speculate == SELF and self.quantization != "none":
            raise ConfigError(
                f"--speculate {SELF} drafts for 16- or 32-bit weights, not --quantization {self.quantization}"
            )
        self._settle("backend", self._choose_backend())
        self._settle("cudagraph_capture_sizes", _graph_sizes(self.cudagraph_capture_sizes))
        if not self.max_num_batched_tokens:
            self._settle("max_num_batched_tokens", GPU_STEP_TOKENS if self.gpus else CPU_STEP_TOKENS)
        self._require_backend_support()

    def _settle(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _choose_backend(self) -> str:
        if self.device != "cpu":
            parse_gpus(self.device, self.tensor_parallel_size)
        if self.device == "auto":
            if self.backend != "auto":
                return self.backend
            return "cuda" if self.isa == "auto" and gpu_is_usable() else "native"
        possible = ("native", "eager") if self.device == "cpu" else ("cuda",)
        if self.backend not in ("auto", *possible):
            raise ConfigError(f"--backend {self.backend} does not run on --device {self.device}")
        return possible[0] if self.backend == "auto" else self.backend

    def _require_backend_support(self) -> None:
        if self.isa != "auto" and self.backend != "native":
            raise ConfigError(f"--isa applies to the native back end, not to {self.backend}")
        needs_gpu = {
            f"--dtype {self.dtype}": self.dtype not in ("auto", "float32"),
            "--kv-cache-dtype bfloat16": self.kv_cache_dtype == "bfloat16",
            "--attention-backend": self.attention_backend != "auto",
            "--cudagraph-capture-sizes": bool(self.cudagraph_capture_sizes),
        }
        for name, given in needs_gpu.items():
            if given and self.backend != "cuda":
                raise ConfigError(f"{name} needs a GPU, but the {self.backend} back end runs on the CPU")
        sdpa = self.attention_backend == "sdpa"
        if self.batch_invariant and (sdpa or self.backend == "eager"):
            other = "--attention-backend sdpa" if sdpa else "--backend eager"
            raise ConfigError(f"--batch-invariant cannot be kept with {other}")
        if self.cudagraph_capture_sizes and not self.graph_sizes:
            raise ConfigError(
                "--cudagraph-capture-sizes needs graphs, which --enforce-eager, --debug-anomalies "
                "and --attention-backend sdpa turn off"
            )
