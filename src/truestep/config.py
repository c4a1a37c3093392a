"""The engine's settings. The command line has a flag for each one that has help."""

import ctypes
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Interval

from truestep.declarations import Count, Seconds, Settings, Size, setting
from truestep.errors import ConfigError

# The attention kernels read the cache in pages of this many tokens.
PAGE_TOKENS = 16

# Any other value of --speculate names a draft model.
NGRAM, SELF, MTP, OFF = "ngram", "self", "mtp", "off"
SPECULATE_VALUES = f"{NGRAM}, {SELF}, {MTP}, {OFF} or a draft model"
SPECULATIVE_TOKENS = 8
CPU_STEP_TOKENS, GPU_STEP_TOKENS = 512, 4096
CPU_MEMORY_SHARE, GPU_MEMORY_SHARE = 0.8, 0.9
GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, 512, 64), *range(512, 1025, 128))

Task = Literal["auto", "generate", "embed", "rerank"]
BackendName = Literal["auto", "native", "eager", "cuda"]
FloatType = Literal["auto", "bfloat16", "float16", "float32"]
CacheType = Literal["auto", "bfloat16", "float16", "float32", "int8"]
AttentionBackend = Literal["auto", "triton", "sdpa"]
WeightCacheMode = Literal["auto", "mapped", "off"]
Quantization = Literal["none", "int8", "int4"]
GenerationConfig = Literal["none", "auto", "vllm"]
IsaName = Literal["auto", "avx512", "avx512bw", "avxvnni", "avx2", "i8mm", "neon", "portable"]

Share = Annotated[float, Interval(gt=0, le=1)]

# One for each section of `--help`.
_model = partial(setting, topic="Model")
_compute = partial(setting, topic="Compute")
_gpu = partial(setting, topic="GPU")
_cache = partial(setting, topic="Cache")
_images = partial(setting, topic="Images")
_limit = partial(setting, topic="Limits")


@dataclass(frozen=True, kw_only=True)
class Limits(Settings):
    """Caps on what one call may ask for. Each is checked before the work is done."""

    max_n: Count = _limit(128, "Choices for one prompt.")
    max_choices: Count = _limit(2048, "Prompts × n, or responses to score, in one call.")
    max_stop_strings: Count = _limit(16, "Stop strings in one request.")
    max_stop_length: Count = _limit(256, "Characters in one stop string or bad word.")
    max_bad_words: Count = _limit(1024, "Bad words in one request.")
    max_logprobs: Count = _limit(256, "Top log-probabilities, or candidates, at one position.")
    max_score_entries: Count = _limit(16_000_000, "Positions × top log-probabilities in one call.")
    max_waiting_calls: Count = _limit(1024, "Unfinished calls; more are refused until some end.")
    max_embedding_inputs: Count = _limit(2048, "Texts to embed, or documents to rerank, in one call.")
    max_schema_depth: Count = _limit(32, "Nested levels in a JSON schema.")
    max_lora_rank: Count = _limit(256, "The rank of an adapter.")
    max_images: Count = _limit(32, "Images in one prompt.")
    max_image_pixels: Count = _limit(64_000_000, "Pixels in one image, checked before it is decoded.")
    max_image_patches: Count = _limit(8192, "Patches that attend together, in one image or tile.")
    max_image_bytes: Count = _limit(32 << 20, "Bytes in one image file.")


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Settings):
    """What to load, and how to run it. Once made, it names its back end and its step's tokens."""

    model: str
    revision: str | None = _model(None, "The branch, tag or commit of a hub model.")
    task: Task = _model("auto", "generate (and score), embed or rerank; auto goes by the checkpoint's files.")
    quantization: Quantization = _model("none", "Quantise 16- and 32-bit weights as they load.")
    quantization_ignore: Sequence[str] = _model((), "Modules to leave unquantised, like '*.down_proj'.")
    hf_overrides: dict[str, Any] | None = _model(
        None, "Fields to merge into the model's config, such as YaRN."
    )
    chat_template: str | None = _model(None, "A Jinja template, or its file, in place of the model's.")
    generation_config: GenerationConfig = _model(
        "none", "auto takes sampling defaults from the checkpoint; none and vllm do not."
    )
    max_model_len: Count | None = _model(
        None, "Tokens in a prompt plus its reply. Default: the model's, or what the cache holds."
    )
    truncate_inputs: bool = _model(False, "Cut an embedding model's long inputs, instead of refusing them.")
    parse_special_tokens: bool = _model(False, "In chat, read special tokens in what users and tools wrote.")
    adapter_path: str | None = _model(None, "A PEFT LoRA adapter that applies to the served model.")
    lora_modules: Mapping[str, str] = _model({}, "PEFT LoRA adapters, as NAME=PATH, for requests to choose.")
    enable_updates: bool = _model(False, "Leave room in memory for replacing the weights while serving.")
    enable_return_routed_experts: bool = _model(False, "Record the experts that each token is routed to.")
    update_timeout: Seconds = setting(300.0, "Seconds that new weights wait for running calls.", "Server")

    device: str = _compute("auto", "cpu, cuda, or a GPU for each rank, like cuda:0,1; auto prefers a GPU.")
    backend: BackendName = _compute("auto", "native (C++) or eager (PyTorch) on a CPU; cuda on a GPU.")
    isa: IsaName = _compute("auto", "The native back end's instruction set; auto takes the fastest.")
    threads: Count | None = _compute(None, "Compute threads. Default: the cores this process may use.")
    tensor_parallel_size: Count = _compute(1, "Processes that each hold a share of every layer.")
    speculate: str | None = _compute(
        None, f"What drafts tokens ahead: {SPECULATE_VALUES}. Default: {NGRAM}, where it applies."
    )
    num_speculative_tokens: Count | None = _compute(
        None, f"The most draft tokens for a sequence in one step. Default: {SPECULATIVE_TOKENS}."
    )
    max_num_seqs: Count = _compute(64, "Sequences that run together.")
    max_num_batched_tokens: Count = _compute(
        None, f"Tokens computed in one step. Default: {CPU_STEP_TOKENS}, or {GPU_STEP_TOKENS} on a GPU."
    )
    debug_anomalies: bool = _compute(False, "Name the first op and layer that produce a NaN or Inf (slow).")

    dtype: FloatType = _gpu("auto", "The type to compute in; auto is float32, or on a GPU the checkpoint's.")
    attention_backend: AttentionBackend = _gpu("auto", "A GPU's attention: triton (auto), or sdpa.")
    enforce_eager: bool = _gpu(False, "Do not use CUDA graphs.")
    cudagraph_capture_sizes: Sequence[int] = _gpu(
        (), "The rows in each CUDA graph. Default: 1 2 4 8 16 24 32 48 64 and up to 1024."
    )
    batch_invariant: bool = _gpu(False, "On a GPU too, give the same bits whatever the batch (slower).")

    block_size: Count = _cache(16, f"Tokens in a cache block; a multiple of {PAGE_TOKENS}.")
    kv_cache_dtype: CacheType = _cache(
        "auto", "The type of keys and values; auto is float16, or a GPU's --dtype."
    )
    kv_cache_tokens: Count | None = _cache(None, "The cache's exact capacity, in tokens.")
    max_cache_size: Size | None = _cache(None, "A cap on the cache's memory, such as 4GiB.")
    max_memory: Size | None = _cache(None, "A cap on the whole process's memory: weights, caches and all.")
    max_memory_utilization: Share = _cache(
        None,
        f"The share of available memory to use. Default: {CPU_MEMORY_SHARE}; {GPU_MEMORY_SHARE} on a GPU.",
    )
    enable_prefix_caching: bool = _cache(True, "Reuse the work done for earlier prompts.")
    prompt_cache_dir: str | None = _cache(None, "Keep that work in this folder too, for after a restart.")
    prompt_cache_size: Size = _cache("10GiB", "The most that --prompt-cache-dir may hold.")
    weight_cache: WeightCacheMode = _cache(
        "auto", "Keep packed weights on disk, for quick starts; mapped also computes from that file."
    )
    weight_cache_dir: str | None = _cache(None, "Their folder. Default: ~/.cache/truestep/weights.")
    weight_cache_size: Size = _cache("64GiB", "The most that --weight-cache-dir may hold.")

    mm_processor_kwargs: dict[str, Any] | None = _images(None, "Default options of the image processor.")
    media_root: str | None = _images(None, "Allow images from files below this folder.")
    allowed_media_domains: Sequence[str] = _images((), "Allow images from URLs on these hosts.")
    media_timeout: Seconds = _images(10.0, "Seconds to fetch one image.")
    encoder_cache_size: Size = _images("512MiB", "Memory for the embeddings of images.")
    max_encoder_batch: Count = _images(8, "Images that are encoded together.")
    encoder_url: Sequence[str] = _images((), "Encoder workers that take the images; no tower is loaded here.")
    encoder_api_key: str | None = _images(None, "The workers' key. Default: --api-key.")
    encoder_timeout: Seconds = _images(300.0, "Seconds that a worker may take over one image.")
    discover_encoders: bool = False  # no tower is loaded, and encoder workers are given later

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
        return _parse_gpus(self.device, self.tensor_parallel_size) if self.backend == "cuda" else ()

    @property
    def graph_sizes(self) -> tuple[int, ...]:
        """The rows in each CUDA graph, smallest first; none if there are no graphs."""
        if not self.gpus or self.enforce_eager or self.debug_anomalies or self.attention_backend == "sdpa":
            return ()
        reach = bisect_left(GRAPH_SIZES, self.max_num_batched_tokens) + 1  # the first that holds any step
        return tuple(self.cudagraph_capture_sizes) or GRAPH_SIZES[:reach]

    @property
    def decoding_rows(self) -> int:
        """The most rows in a GPU's step that has no prompt."""
        drafts = (self.num_speculative_tokens or SPECULATIVE_TOKENS) if self.must_speculate else 0
        return min(self.max_num_seqs * (1 + drafts), self.max_num_batched_tokens)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block_size % PAGE_TOKENS:
            raise ConfigError(f"--block-size must be a multiple of {PAGE_TOKENS}, not {self.block_size}")
        if self.speculate is not None and not (isinstance(self.speculate, str) and self.speculate):
            raise ConfigError(f"--speculate takes {SPECULATE_VALUES}, as text, not {self.speculate!r}")
        if self.num_speculative_tokens and self.speculate == OFF:
            raise ConfigError(f"--num-speculative-tokens has no use with --speculate {OFF}")
        if self.speculate == SELF and self.quantization != "none":
            raise ConfigError(
                f"--speculate {SELF} drafts for 16- or 32-bit weights, not --quantization {self.quantization}"
            )
        if self.prompt_cache_dir is not None and not self.enable_prefix_caching:
            raise ConfigError("--prompt-cache-dir has no use with --no-enable-prefix-caching")
        if self.enable_return_routed_experts and (self.prompt_cache_dir or self.speculate in (SELF, MTP)):
            other = "--prompt-cache-dir" if self.prompt_cache_dir else f"--speculate {self.speculate}"
            raise ConfigError(f"--enable-return-routed-experts does not work with {other}")
        self._set("backend", self._choose_backend())
        if self.speculate == MTP and self.tensor_parallel_size > 1:
            raise ConfigError(f"--speculate {MTP} does not run with --tensor-parallel-size")
        self._set("cudagraph_capture_sizes", _graph_sizes(self.cudagraph_capture_sizes))
        if not self.max_num_batched_tokens:
            self._set("max_num_batched_tokens", GPU_STEP_TOKENS if self.gpus else CPU_STEP_TOKENS)
        if not self.max_memory_utilization:
            self._set("max_memory_utilization", GPU_MEMORY_SHARE if self.gpus else CPU_MEMORY_SHARE)
        self._require_backend_support()

    def _choose_backend(self) -> str:
        if self.device != "cpu":
            _parse_gpus(self.device, self.tensor_parallel_size)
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
        cpu_types = ("auto", "float32", "bfloat16") if self.backend == "native" else ("auto", "float32")
        needs_gpu = {
            f"--dtype {self.dtype}": self.dtype not in cpu_types,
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


def _graph_sizes(given: object) -> tuple[int, ...]:
    """The command line gives them as text."""
    if not isinstance(given, list | tuple | range) or not all(
        re.fullmatch(r"[1-9][0-9]{0,5}", str(size)) for size in given
    ):
        raise ConfigError(f"--cudagraph-capture-sizes takes a list of row counts, like 1 2 4, not {given!r}")
    return tuple(sorted(set(map(int, given))))


def _parse_gpus(device: object, count: int) -> tuple[int, ...]:
    """The index of each of `count` ranks' GPUs, from a `--device` other than `cpu`."""
    if device in ("auto", "cuda"):
        return tuple(range(count))
    if not (isinstance(device, str) and re.fullmatch(r"cuda:[0-9]{1,4}(,[0-9]{1,4})*", device)):
        raise ConfigError(f"--device must be auto, cpu, cuda or like cuda:0,1, not {device!r}")
    indices = tuple(map(int, device.removeprefix("cuda:").split(",")))
    if len(set(indices)) < len(indices):
        raise ConfigError(f"--device {device} names a GPU twice")
    if len(indices) != count:
        raise ConfigError(f"--device {device} needs --tensor-parallel-size {len(indices)}, not {count}")
    return indices


def gpu_is_usable() -> bool:
    """Whether the `cuda` extra is installed, and the driver shows a GPU. It does not import PyTorch."""
    torch = find_spec("torch")
    if not (torch and torch.origin and (Path(torch.origin).parent / "lib/libtorch_cuda.so").exists()):
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0 and find_spec("triton") is not None
