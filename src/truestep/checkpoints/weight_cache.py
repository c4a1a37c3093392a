"""A model's matrices, packed and quantised as a back end wants them, in one file that later starts map."""

import json
import logging
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Protocol, runtime_checkable

from truestep.backends.formats import Bytes
from truestep.backends.protocol import Matrix
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.errors import ConfigError
from truestep.hardware import mebibytes
from truestep.store import Buffer, Store, StoreWriter
from truestep.version import ARITHMETIC_VERSION, derivation

log = logging.getLogger("truestep")

SMALLEST = 16 << 20  # less is packed in a moment
SPARE_DISK = 2 << 30  # a cache must not be what fills the disk

# Where the kernels read from: a copy in huge pages; the file; or the file, because memory is too small.
Residence = Literal["copied", "mapped", "paged"]


@runtime_checkable
class PackingBackend(Protocol):
    """One whose matrices are plain bytes in the host's memory."""

    @property
    def packing(self) -> str:
        """What of its settings changes those bytes."""

    def export_matrix(self, matrix: Matrix) -> tuple[Any, Sequence[Buffer]]:
        """A description as JSON data, and the bytes."""

    def import_matrix(self, name: str, description: Any, buffers: Sequence[Bytes]) -> Matrix:
        """The matrix again, which reads the bytes where they are."""

    def own_memory(self, buffers: Sequence[Bytes]) -> None:
        """Move these consecutive buffers of one mapped file into memory of the kind that is fastest."""


class WeightCache:
    """For one load of one model: ask for each `matrix` inside `loading`."""

    def __init__(
        self, store: Store, checkpoint: Checkpoint, backend: PackingBackend, part: str, residence: Residence
    ) -> None:
        """`part` tells apart the models that can be built from one checkpoint."""
        self._store, self._checkpoint, self._backend = store, checkpoint, backend
        self._part, self._residence = part, residence
        self._fingerprint = f"arithmetic {ARITHMETIC_VERSION}, {backend.packing}, {derivation()}"
        self._found: dict[str, tuple[Any, Sequence[Bytes]]] = {}
        self._index: list[tuple[str, Any, int]] = []  # each matrix's label, description and count of buffers
        self._unwritten: list[Buffer] = []
        self._writer: StoreWriter | None = None
        self._saver: threading.Thread | None = None

    @contextmanager
    def loading(self, size: int) -> Iterator[None]:
        """Nothing is kept if the block fails. `size` is about how many bytes there are."""
        # Weights that fit in memory are packed while their files are hashed, instead of waiting for the key.
        has_key = self._residence == "paged" or self._checkpoint.is_hashed()
        if has_key and (found := self._store.get(self._key(), self._fingerprint, mapped=True)):
            self._read_index(found)
            log.info("Mapped the packed weights in %s", self._store.path(self._key(), self._fingerprint))
            yield
            self._found = {}
            if self._residence == "copied":
                self._backend.own_memory(found)
        elif self._residence == "paged":
            with self._packing_to_disk(size):
                yield
        else:
            yield
            self._saver = threading.Thread(target=self._save, args=(self._key(), size), name="weight cache")

    def __contains__(self, label: str) -> bool:
        return label in self._found

    def matrix(self, name: str, label: str, pack: Callable[[], Matrix]) -> Matrix:
        """`label` names its content within the model. `pack` is not called if the file has it."""
        if label in self._found:
            return self._backend.import_matrix(name, *self._found[label])
        matrix = pack()
        description, buffers = self._backend.export_matrix(matrix)
        self._index.append((label, description, len(buffers)))
        if self._writer:
            mapped = [self._writer.append_mapped(buffer) for buffer in buffers]
            return self._backend.import_matrix(name, description, mapped)
        self._unwritten += buffers
        return matrix

    def start_saving(self) -> None:
        """In the background, once the whole model is known to run."""
        if self._saver:
            self._saver.start()

    def wait(self) -> None:
        if self._saver and self._saver.is_alive():
            self._saver.join()

    def _key(self) -> str:
        return f"weights {self._checkpoint.version} {self._checkpoint.unhashed_stamps} {self._part}"

    def _read_index(self, buffers: Sequence[Bytes]) -> None:
        start = 0
        for label, description, count in json.loads(buffers[-1].tobytes()):
            self._found[label] = description, buffers[start : start + count]
            start += count

    def _save(self, key: str, size: int) -> None:
        buffers, self._unwritten = self._unwritten, []
        if self._store.touch(key, self._fingerprint):  # a copy of the checkpoint has made it
            return
        try:
            self._require_room(size)
        except OSError as error:
            self._store.complain("write to", error)
            return
        if self._store.put(key, self._fingerprint, [*buffers, json.dumps(self._index).encode()]):
            log.info("Kept %s of packed weights in %s (--weight-cache)", mebibytes(size), self._store.folder)

    @contextmanager
    def _packing_to_disk(self, size: int) -> Iterator[None]:
        try:
            self._require_room(size)
            with self._store.writer(self._key(), self._fingerprint) as self._writer:
                yield
                self._writer.append(json.dumps(self._index).encode())
        except OSError as error:
            raise ConfigError(
                f"the weights do not fit in memory, and cannot be packed into {self._store.folder} "
                f"(--weight-cache-dir) instead: {error.strerror or error}"
            ) from error
        finally:
            self._writer = None

    def _require_room(self, size: int) -> None:
        """So as not to write gigabytes in vain."""
        if size > self._store.max_bytes:
            raise OSError(f"the weights take {mebibytes(size)}, which is more than --weight-cache-size")
        folder = self._store.folder.absolute()
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        if size + SPARE_DISK > free:
            raise OSError(f"the weights take {mebibytes(size)}, and the disk has only {mebibytes(free)} free")
