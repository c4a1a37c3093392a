"""The soak's tiny random models, and the files that list them for a crowded server and a plain one."""

import json
import shutil
from pathlib import Path

from tests.support.embedders import save_cross_encoder, save_tiny_model
from tests.support.families import save_family
from tests.support.vision import save_tiny_vlm, save_vlm_lora

VISION, EMBEDDER, RERANKER = "vision", "embedder", "reranker"
ADAPTER = "tuned"  # of the vision model
WEIGHTS, ADAPTERS = ("weights-0", "weights-1"), ("adapter-0", "adapter-1")
TEXT_FAMILIES = {"dense": "llama", "windowed": "gemma3_text", "hybrid": "qwen3_5_text"}
GENERATING = (VISION, *TEXT_FAMILIES)
# Updates keep the vision model loaded. These come and go.
UNLOADED = (*TEXT_FAMILIES, EMBEDDER, RERANKER)
IMAGE_CACHE_BYTES = 256 << 10

# What changes a reply, and so is the same for both servers.
_SHARED = {
    VISION: {"max_model_len": 512},
    "dense": {"max_model_len": 1024},
    "windowed": {"max_model_len": 1024, "kv_cache_dtype": "int8"},
    "hybrid": {"max_model_len": 1024},
    EMBEDDER: {"task": "embed"},
    RERANKER: {"task": "rerank"},
}


def save_models(root: Path) -> None:
    for seed, (weights, adapter) in enumerate(zip(WEIGHTS, ADAPTERS, strict=True)):
        save_vlm_lora(save_tiny_vlm(root / weights, "qwen3_vl", seed), root / adapter, seed)
    for name, family in TEXT_FAMILIES.items():
        save_family(root / name, family, max_position_embeddings=2048)
    save_tiny_model(root / EMBEDDER, "bert")
    save_cross_encoder(root / RERANKER, "bert")


def crowded_file(root: Path) -> Path:
    """Small caches, in memory and on disk, and speculation."""
    shutil.rmtree(root / "prompts", ignore_errors=True)  # an earlier run's
    settings = {"kv_cache_tokens": 1024, "max_num_seqs": 16, "speculate": "ngram"}
    settings |= {"prompt_cache_dir": str(root / "prompts"), "prompt_cache_size": "48MiB"}
    own = dict.fromkeys(GENERATING, settings)
    own[VISION] = settings | {"encoder_cache_size": f"{IMAGE_CACHE_BYTES >> 10}KiB"}
    own["dense"] = settings | {"speculate": "self"}
    return _write(root / "crowded.toml", own)


def plain_file(root: Path) -> Path:
    """Nothing is kept from one request for the next, and nothing is drafted."""
    settings = {"kv_cache_tokens": 8192, "enable_prefix_caching": False, "speculate": "off"}
    return _write(root / "plain.toml", dict.fromkeys(GENERATING, settings))


def _write(file: Path, own: dict[str, dict[str, object]]) -> Path:
    lines = ["version = 1"]
    for name, shared in _SHARED.items():
        folder = file.with_name(WEIGHTS[0] if name == VISION else name)
        table = {"model": str(folder), **shared, **own.get(name, {})}
        lines += [f"[models.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    file.write_text("\n".join(lines))
    return file
