"""The models on this machine's disk: in Hugging Face's cache, and in Ollama's store."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from truestep.checkpoints.gguf.locations import PART, model_files, ollama_stores, read_manifest
from truestep.checkpoints.safetensors import CONFIG
from truestep.errors import CheckpointError

OLLAMA_HOST, OLLAMA_OWNER = "registry.ollama.ai", "library"


@dataclass(frozen=True)
class StoredModel:
    name: str  # as `truestep serve` takes it
    size: int
    modified: float
    store: str


def stored_models() -> list[StoredModel]:
    return sorted([*_in_hub_cache(), *_in_ollama()], key=lambda model: (model.store, model.name.lower()))


def _in_hub_cache() -> Iterator[StoredModel]:
    from huggingface_hub import CacheNotFound, scan_cache_dir

    try:
        repos = [repo for repo in scan_cache_dir().repos if repo.repo_type == "model"]
    except CacheNotFound:
        return
    for repo in repos:
        found: dict[str, list[Path]] = {}
        # Of several revisions, the one that the name alone stands for comes last, and so wins.
        for revision in sorted(repo.revisions, key=lambda each: ("main" in each.refs, each.last_modified)):
            files = {x.file_path.relative_to(revision.snapshot_path).as_posix(): x for x in revision.files}
            if CONFIG in files and any(name.endswith(".safetensors") for name in files):
                found[repo.repo_id] = [x.blob_path for name, x in files.items() if not name.endswith(".gguf")]
            for first in model_files(files):
                parts = [
                    x.blob_path for name, x in files.items() if PART.sub("", name) == PART.sub("", first)
                ]
                found[f"{repo.repo_id}:{first}"] = parts
        for name, paths in found.items():
            yield _stored(name, paths, "Hugging Face")


def _in_ollama() -> Iterator[StoredModel]:
    for store in ollama_stores():
        for manifest in store.glob("manifests/*/*/*/*"):
            *place, model, tag = manifest.parts[-4:]
            if place[0] == OLLAMA_HOST:
                place = [] if place[1] == OLLAMA_OWNER else place[1:]
            name = "/".join([*place, f"{model}:{tag}"])
            with suppress(CheckpointError, OSError):  # one that cannot be served, or is half fetched
                location = read_manifest(name, manifest, store / "blobs")
                blobs = [location.source.folder / file for file in (location.file, *(location.towers or ()))]
                yield _stored(name, blobs, "Ollama")


def _stored(name: str, paths: list[Path], store: str) -> StoredModel:
    stats = [path.stat() for path in paths]
    return StoredModel(name, sum(x.st_size for x in stats), max(x.st_mtime for x in stats), store)
