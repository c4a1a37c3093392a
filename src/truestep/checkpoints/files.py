"""Finding a model's or an adapter's files: in a folder, below a root, or on the hub."""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from truestep.errors import CheckpointError

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Source:
    """A local folder, or one commit of a hub repository, whose files are fetched as they are asked for."""

    name: str
    folder: Path
    on_hub: bool = False
    root: Path | None = None
    complete: bool = False  # whether a file that is not in the folder is not on the hub either

    @classmethod
    def open(cls, name: str, config_file: str, revision: str | None = None, root: Path | None = None) -> Self:
        """With a root, `name` is a folder below it, and nothing outside it is read."""
        if not name:
            raise CheckpointError("no folder or hub name was given")
        folder = confine(root / name, root) if root else Path(os.path.expanduser(name))  # noqa: PTH111
        if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            if revision is not None:
                raise CheckpointError(f"--revision applies to hub models, but {name} is a folder")
            source = cls(name, folder.resolve(), root=root)
            if source.find(config_file) is None:
                raise CheckpointError(f"{name} has no {config_file}")
            return source
        if os.path.exists(folder):  # noqa: PTH110
            raise CheckpointError(f"{name} is a file: name the folder that holds {config_file}")
        if root or not HUB_NAME.fullmatch(name):
            raise CheckpointError(f"there is no folder {name}")
        config = download(name, config_file, revision)
        if config is None:
            hint = f"; name a GGUF file as {name}:Q4_K_M or {name}:FILE" if "gguf" in name.lower() else ""
            raise CheckpointError(f"{name} has no {config_file}{hint}")
        return cls(name, config.parent, on_hub=True)

    def find(self, file: str) -> Path | None:
        """The file's real path, if there is such a file."""
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise CheckpointError(f"{self.name} refers to {file}, which is outside its folder")
        path = self.folder / file
        if self.on_hub and not self.complete and not path.exists():
            download(self.name, file, self._commit)
        path = confine(path, self.root)
        return path if os.path.isfile(path) else None  # noqa: PTH113

    def gather(self, patterns: Sequence[str]) -> None:
        """Make these files, where they exist, ready for a library that reads the folder by itself."""
        if self.on_hub and not self.complete:
            _download_quietly(self.name, patterns, self._commit)
        for pattern in patterns:
            for path in self.folder.glob(pattern):
                confine(path, self.root)

    def read_json(self, file: str) -> dict[str, Any]:
        """The object in a file that was found or gathered; empty if there is no such file."""
        path = confine(self.folder / file, self.root)
        if not path.is_file():
            return {}
        try:
            value = json.loads(path.read_bytes())  # from bytes, json accepts a byte order mark
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"cannot read {file} of {self.name}: {error}") from error
        if not isinstance(value, dict):
            raise CheckpointError(f"{file} of {self.name} must hold a JSON object")
        return value

    def known_sha256(self, path: Path) -> str | None:
        """The hub's cache and Ollama's store name each large file by its hash."""
        digest = path.name.removeprefix("sha256-")
        in_store = self.on_hub or (digest != path.name and path.parent.name == "blobs")
        return digest if in_store and SHA256.fullmatch(digest) else None

    @property
    def _commit(self) -> str:
        return self.folder.name


def confine(path: Path, root: Path | None) -> Path:
    try:
        real = path.resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"cannot follow the path {str(path)!r}: {error}") from error
    if root and not real.is_relative_to(root.resolve()):
        raise CheckpointError(f"{path} leads outside --update-root")
    return real


def list_files(repo: str, revision: str | None) -> list[str]:
    """Those in the cache, if the hub does not answer."""
    from huggingface_hub import list_repo_files, snapshot_download

    with _hub_errors(repo, revision):
        try:
            return list_repo_files(repo, revision=revision)
        except Exception:
            with suppress(OSError):
                folder = Path(
                    snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True)
                )
                return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
            raise


def download(name: str, file: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    with _hub_errors(name, revision):
        try:
            return Path(hf_hub_download(name, file, revision=revision))
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.LocalEntryNotFoundError):
                raise
            return None


def _download_quietly(name: str, patterns: Sequence[str], revision: str) -> None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):  # the usual bar is drawn even when every file is cached
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

    logging.getLogger(snapshot_download.__module__).addFilter(_is_not_about_absent_files)
    with _hub_errors(name, revision):
        snapshot_download(name, revision=revision, allow_patterns=list(patterns), tqdm_class=NoBar)


def _is_not_about_absent_files(record: logging.LogRecord) -> bool:
    """Those that are gathered are optional."""
    return not str(record.msg).startswith("No files matched")


@contextmanager
def _hub_errors(name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise CheckpointError(f"{name} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{name} has no revision {revision}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{name} is neither a folder nor on the hub (if it is private, set HF_TOKEN)"
        ) from error
    except Exception as error:  # what a failed transfer raises depends on the hub's HTTP library
        wanted = f"{name} at revision {revision}" if revision else name
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{wanted} is not a folder, is not in the cache, and could not be downloaded: {reason}"
        ) from error
