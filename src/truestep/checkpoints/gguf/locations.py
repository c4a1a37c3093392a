"""Finding a GGUF model's files: on disk, in a hub repository, or in Ollama's store."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from truestep.checkpoints.files import Source, confine, download, list_files
from truestep.checkpoints.gguf.file import GgufFile
from truestep.errors import CheckpointError

WORD = r"\w[\w.-]*"
HUB_NAME = re.compile(rf"(?P<host>(hf|huggingface)\.co/)?(?P<repo>{WORD}/{WORD})(:(?P<file>.+))?")
OLLAMA_NAME = re.compile(
    rf"((?P<host>{WORD})/(?={WORD}/))?((?P<owner>{WORD})/)?(?P<model>{WORD}):(?P<tag>{WORD})"
)
OLLAMA_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's, and the Linux service's
OLLAMA_LAYER = "application/vnd.ollama.image."
PART = re.compile(r"-(?P<number>\d{5})-of-(?P<count>\d{5})(?=\.gguf$)", re.IGNORECASE)
DEFAULT_TYPE = "Q4_K_M"
TOWER_TYPES = ("bf16", "f16", "q8_0")  # preferred in this order


@dataclass(frozen=True)
class Location:
    source: Source
    file: str
    revision: str | None = None
    towers: tuple[str, ...] | None = None  # None if they are to be looked for beside the file

    def open(self, file: str) -> GgufFile:
        if (path := self.source.find(file)) is None:
            raise CheckpointError(f"{self.source.name} needs {file}, which is missing")
        return GgufFile(path, file)

    def open_parts(self) -> list[GgufFile]:
        """The one file, or all those of a split model, whichever of them was named."""
        named = self.open(self.file)
        if (count := named.metadata.get("split.count", 1)) in (0, 1):
            return [named]
        suffix = PART.search(self.file)
        if suffix is None or type(count) is not int or int(suffix["count"]) != count:
            raise CheckpointError(
                f"{self.file} is one part of a split GGUF file, but its name does not say which"
            )
        names = [PART.sub(f"-{index + 1:05}-of-{count:05}", self.file) for index in range(count)]
        parts = [named if name == self.file else self.open(name) for name in names]
        for index, part in enumerate(parts):
            if (part.metadata.get("split.no"), part.metadata.get("split.count")) != (index, count):
                raise CheckpointError(f"{part.name} is not part {index + 1} of {count}, as its name says")
        return parts

    def find_towers(self) -> tuple[list[str], bool]:
        """The `mmproj` files, best first, and whether they can be only this model's."""
        if self.towers is not None:
            return list(self.towers), True
        source = self.source
        files = list_files(source.name, self.revision) if source.on_hub else _list_folder(source.folder)
        towers = [file for file in files if _is_gguf(file) and _is_tower(file)]
        towers.sort(key=lambda file: ([kind not in file.lower() for kind in TOWER_TYPES], file))
        return towers, source.on_hub or len(model_files(files)) == 1


def locate(name: str, revision: str | None, root: Path | None) -> Location | None:
    """None unless `name` is a GGUF model. With `root`, it is a path below that."""
    path = root / name if root else Path(os.path.expanduser(name))  # noqa: PTH111
    if not root and not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        if revision is None and (stored := _in_ollama(name)):
            return stored
        if (hub := HUB_NAME.fullmatch(name)) and (hub["host"] or hub["file"]):
            return _on_hub(hub["repo"], hub["file"] or DEFAULT_TYPE, revision)
        if OLLAMA_NAME.fullmatch(name) and not _is_gguf(name):
            raise CheckpointError(
                f"{name} is not a folder, and is not in Ollama's store: run `ollama pull {name}`"
            )
    if name and os.path.isdir(path):  # noqa: PTH112
        file = _only_gguf(confine(path, root), name)
        return locate(str(Path(name) / file), revision, root) if file else None
    if not _is_gguf(name):
        return None
    if not os.path.isfile(confine(path, root)):  # noqa: PTH113
        raise CheckpointError(f"there is no file {name}")
    if revision is not None:
        raise CheckpointError(f"--revision applies to hub models, but {name} is a file")
    return Location(Source(name, path.parent.resolve(), root=root), path.name)


def _only_gguf(folder: Path, name: str) -> str | None:
    """The GGUF file of a folder that holds no other kind of model."""
    files = _list_folder(folder)
    found = model_files(files)
    if "config.json" in files or not found:
        return None
    if len(found) > 1:
        raise CheckpointError(f"{name} has {len(found)} GGUF files: name one of {', '.join(found)}")
    return found[0]


def _on_hub(repo: str, wanted: str, revision: str | None) -> Location:
    file = wanted
    if not _is_gguf(wanted):
        files = model_files(list_files(repo, revision))
        ending = re.compile(rf"(^|[-_./]){re.escape(wanted)}\.gguf$", re.IGNORECASE)
        matches = [each for each in files if ending.search(PART.sub("", each))]
        if len(matches) != 1:
            raise CheckpointError(
                f"{repo} has {len(matches)} GGUF files of type {wanted}: name one as {repo}:FILE. "
                f"It has {', '.join(matches or files) or 'none'}"
            )
        file = matches[0]
    if (path := download(repo, file, revision)) is None:
        raise CheckpointError(f"{repo} has no {file}")
    return Location(Source(repo, path.parents[file.count("/")], on_hub=True), file, revision)


def _in_ollama(name: str) -> Location | None:
    """A manifest lists the model's files, which are named by their hashes."""
    if (parts := OLLAMA_NAME.fullmatch(name)) is None or len(name) > 255:
        return None
    pattern = (
        f"manifests/{parts['host'] or '*'}/{parts['owner'] or 'library'}/{parts['model']}/{parts['tag']}"
    )
    for folder in ollama_stores():
        if manifests := sorted(folder.glob(pattern)):
            return read_manifest(name, manifests[0], folder / "blobs")
    return None


def ollama_stores() -> list[Path]:
    """Those that can be read."""
    stores = [os.environ["OLLAMA_MODELS"]] if os.environ.get("OLLAMA_MODELS") else OLLAMA_STORES
    folders = [Path(os.path.expanduser(store)) for store in stores]  # noqa: PTH111
    return [folder for folder in folders if os.access(folder, os.R_OK | os.X_OK)]


def read_manifest(name: str, manifest: Path, blobs: Path) -> Location:
    files: dict[str, list[str]] = {"model": [], "projector": [], "adapter": []}
    try:
        for layer in json.loads(manifest.read_bytes())["layers"]:
            if (kind := layer["mediaType"].removeprefix(OLLAMA_LAYER)) in files:
                files[kind].append(_blob_name(layer["digest"]))
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"cannot read {manifest}, Ollama's manifest of {name}: {error!r}") from error
    if len(files["model"]) != 1:
        raise CheckpointError(f"{manifest} lists {len(files['model'])} GGUF models, but one is expected")
    if files["adapter"]:
        raise CheckpointError(f"{name} has an Ollama adapter, which is not supported: use --adapter-path")
    return Location(Source(name, blobs.resolve()), files["model"][0], towers=tuple(files["projector"]))


def _blob_name(digest: str) -> str:
    if not re.fullmatch(r"sha256[:-][0-9a-f]+", digest):  # anything else could name any path
        raise ValueError(f"{digest!r:.80} is not a digest")
    return digest.replace(":", "-")


def model_files(files: Iterable[str]) -> list[str]:
    """Each model's file, or its first part."""
    models = (file for file in sorted(files) if _is_gguf(file) and not _is_tower(file))
    return [file for file in models if (part := PART.search(file)) is None or int(part["number"]) == 1]


def _list_folder(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except OSError:
        return []


def _is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def _is_tower(file: str) -> bool:
    return "mmproj" in file.lower()
