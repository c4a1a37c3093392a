"""A folder of disposable files: private to its user, bounded in size, and shared by any number of processes.

A file is a header, its buffers, their sizes, and a label of the key and fingerprint that made it. Trouble
with a file or the disk is a miss and a line in the log, never an exception.
"""

import fcntl
import hashlib
import json
import logging
import mmap
import os
import re
import secrets
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
ALIGNMENT = 64  # of each buffer in its file

Buffer = bytes | bytearray | memoryview | NDArray[Any]

_MAGIC = b"truestep"
_HEADER = struct.Struct("<8sIQ16s28x")  # magic, format version, number of buffers, checksum of all after it
_USAGE = struct.Struct("<Q")
_OUR_NAME = re.compile(r"[0-9a-f]{32}\.truestep")
_DISK_BLOCK = 4096
_WINDOW = 1 << 30  # of an unfinished file, mapped at a time: each mapping holds a descriptor
_KEPT_SHARE = 0.9  # eviction frees a tenth, so that listing the folder costs a constant for each file put


class DamagedFileError(Exception):
    pass


def default_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME", "")
    return f"{home if home.startswith('/') else '~/.cache'}/truestep"  # a relative one is invalid


class Store:
    """Threads may share one. Nothing is created until the first write."""

    def __init__(self, folder: Path | str, max_bytes: int) -> None:
        self.folder, self.max_bytes = Path(os.path.expanduser(folder)), max_bytes  # noqa: PTH111 (it never raises)
        self._unfinished = self.folder / ".truestep-unfinished"
        self._counted = False
        self._logged: set[str] = set()

    def path(self, key: str, fingerprint: str) -> Path:
        name = _name_prefix(fingerprint) + hashlib.sha256(_label(key, fingerprint)).hexdigest()[:24]
        return self.folder / f"{name}.truestep"

    def contains(self, key: str, fingerprint: str) -> bool:
        """Without reading the file, so `get` may still miss."""
        try:
            self._check_folder()
            return self.path(key, fingerprint).is_file()
        except OSError:
            return False

    def touch(self, key: str, fingerprint: str) -> bool:
        """Count a file as just used. Whether it is there."""
        if not self.contains(key, fingerprint):
            return False
        with suppress(OSError):  # a read-only folder still serves
            os.utime(self.path(key, fingerprint))
        return True

    def get(self, key: str, fingerprint: str, mapped: bool = False) -> list[NDArray[np.uint8]] | None:
        """The buffers that were put, read-only, once their checksum has matched."""
        path = self.path(key, fingerprint)
        try:
            self._check_folder()
            buffers = _parse(_read(path, mapped), _label(key, fingerprint))
        except FileNotFoundError:
            return None
        except OSError as error:
            self.complain("read from", error)
            return None
        except DamagedFileError as error:
            log.warning("The cache file %s %s, and will be made again", path, error)
            with suppress(OSError):
                path.unlink()
            return None
        with suppress(OSError):
            os.utime(path)
        return buffers

    def put(self, key: str, fingerprint: str, buffers: Iterable[Buffer]) -> bool:
        """Whether the file was written. `buffers` may be made one at a time."""
        try:
            with self.writer(key, fingerprint) as writer:
                for buffer in buffers:
                    writer.append(buffer)
        except OSError as error:
            self.complain("write to", error)
            return False
        return True

    @contextmanager
    def writer(self, key: str, fingerprint: str) -> Iterator["StoreWriter"]:
        """A file that appears when the block ends well. Unlike `put`, this raises `OSError`."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self._check_folder()
        self._unfinished.mkdir(0o700, exist_ok=True)
        unfinished = self._unfinished / f"{secrets.token_hex(16)}.truestep"
        with open(unfinished, "xb+", opener=_open_private) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)  # tells `_sweep` that this writer lives
                writer = StoreWriter(file.fileno(), self.max_bytes)
                yield writer
                writer.finish(_label(key, fingerprint))
                self._admit(unfinished, self.path(key, fingerprint), _disk_bytes(writer.size))
            finally:
                unfinished.unlink(missing_ok=True)

    def clear(self, fingerprint: str) -> None:
        """Remove all the files that were put with this fingerprint."""
        try:
            self._check_folder()
            for path in self.folder.glob(f"{_name_prefix(fingerprint)}*.truestep"):
                path.unlink(missing_ok=True)
        except FileNotFoundError:
            pass
        except OSError as error:
            self.complain("clear", error)

    def complain(self, action: str, error: OSError) -> None:
        """Once for each cause, as a full disk fails every write."""
        cause = f"Cannot {action} the cache in {self.folder}: {error.strerror or error}"
        if cause not in self._logged:
            self._logged.add(cause)
            log.warning("%s. Going on without it", cause)

    def _check_folder(self) -> None:
        status = self.folder.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError("another user owns that folder")
        if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError("others can write to that folder (`chmod 700` makes it private)")

    def _admit(self, unfinished: Path, path: Path, size: int) -> None:
        """Make room for a file and publish it. One locked file holds the folder's size for all processes."""
        with _locked(self.folder / ".truestep-usage") as ledger:
            noted = os.pread(ledger.fileno(), _USAGE.size + 1, 0)
            used = _USAGE.unpack(noted)[0] if len(noted) == _USAGE.size else None
            if used is not None and path.is_file():
                used -= _disk_bytes(path.stat().st_size)
            if used is None or not self._counted or not 0 <= used <= self.max_bytes - size:
                self._sweep()
                used = self._evict(size, path)
                self._counted = True
            # Noted first: if this process dies here, the figure is too high, which the next listing corrects.
            ledger.truncate(0)
            ledger.write(_USAGE.pack(used + size))
            unfinished.replace(path)

    def _evict(self, wanted: int, replaced: Path) -> int:
        """Remove the least recently used files if `wanted` more bytes do not fit. Returns what remains."""
        files = sorted(file for file in _our_files(self.folder) if file[2] != replaced.name)
        used = sum(size for _, size, _ in files)
        if used + wanted > self.max_bytes:
            for _, size, name in files:
                if used + wanted <= _KEPT_SHARE * self.max_bytes:
                    break
                (self.folder / name).unlink(missing_ok=True)
                used -= size
        return used

    def _sweep(self) -> None:
        """Remove what killed writers left. An empty file's writer may be about to lock it."""
        for _, size, name in _our_files(self._unfinished):
            if size:
                with suppress(OSError), (self._unfinished / name).open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    (self._unfinished / name).unlink()


class StoreWriter:
    def __init__(self, descriptor: int, max_bytes: int) -> None:
        self.descriptor, self._max_bytes = descriptor, max_bytes
        self.size = _HEADER.size
        self._sizes: list[int] = []
        self._checksum = xxhash.xxh3_128()
        self._window: NDArray[np.uint8] = np.zeros(0, np.uint8)
        self._window_start = 0

    def append(self, buffer: Buffer) -> int:
        """Returns where the buffer starts in the file."""
        if isinstance(buffer, np.ndarray):
            data = np.ascontiguousarray(buffer).reshape(-1).view(np.uint8).data
        else:
            data = memoryview(buffer).cast("B")
        start = self.size
        self._write(data)
        self._write(memoryview(bytes(-len(data) % ALIGNMENT)))
        self._sizes.append(len(data))
        return start

    def append_mapped(self, buffer: Buffer) -> NDArray[np.uint8]:
        """Returns the buffer's bytes as they lie in the file, so that the caller can let its own go."""
        start = self.append(buffer)
        if self.size > self._window_start + len(self._window):
            self._window_start = start - start % mmap.ALLOCATIONGRANULARITY
            length = max(self.size - self._window_start, _WINDOW)
            os.ftruncate(self.descriptor, self._window_start + length)  # a hole, until it is written
            mapping = mmap.mmap(self.descriptor, length, prot=mmap.PROT_READ, offset=self._window_start)
            self._window = np.frombuffer(mapping, np.uint8)
        return self._window[start - self._window_start :][: self._sizes[-1]]

    def finish(self, label: bytes) -> None:
        self._write(memoryview(np.array(self._sizes, "<u8").tobytes() + label))
        header = _HEADER.pack(_MAGIC, FORMAT_VERSION, len(self._sizes), self._checksum.digest())
        os.pwrite(self.descriptor, header, 0)
        if len(self._window):
            os.ftruncate(self.descriptor, self.size)

    def _write(self, data: memoryview) -> None:
        if _disk_bytes(self.size + len(data)) > self._max_bytes:
            raise OSError(f"a file would be larger than its limit of {self._max_bytes:,} bytes")
        self._checksum.update(data)
        while data:
            written = os.pwrite(self.descriptor, data, self.size)
            self.size += written
            data = data[written:]


def _label(key: str, fingerprint: str) -> bytes:
    return json.dumps([FORMAT_VERSION, key, fingerprint]).encode()


def _name_prefix(fingerprint: str) -> str:
    return hashlib.sha256(fingerprint.encode()).hexdigest()[:8]


def _disk_bytes(size: int) -> int:
    return size + -size % _DISK_BLOCK


def _open_private(path: str, flags: int) -> int:
    # Without O_NONBLOCK, opening a named pipe would wait for ever.
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    with open(path, "ab+", buffering=0, opener=_open_private) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file
        finally:  # closing would not unlock it while a child that was forked meanwhile lives
            fcntl.flock(file, fcntl.LOCK_UN)


def _our_files(folder: Path) -> Iterator[tuple[int, int, str]]:
    """When each was last used, its size on disk, and its name."""
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # another process removed it
                if _OUR_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    status = entry.stat()
                    yield status.st_mtime_ns, _disk_bytes(status.st_size), entry.name


def _read(path: Path, mapped: bool) -> NDArray[np.uint8]:
    with open(path, "rb", buffering=0, opener=_open_private) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError("it holds something that this user's truestep did not write")
        header = os.pread(file.fileno(), _HEADER.size, 0)
        if len(header) < _HEADER.size or _HEADER.unpack(header)[:2] != (_MAGIC, FORMAT_VERSION):
            raise DamagedFileError("is not in this release's format")
        if mapped:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
        return np.frombuffer(file.readall(), np.uint8)


def _parse(whole: NDArray[np.uint8], label: bytes) -> list[NDArray[np.uint8]]:
    if len(whole) < _HEADER.size:
        raise DamagedFileError("is damaged")
    _, _, count, checksum = _HEADER.unpack_from(whole.data)
    label_at = len(whole) - len(label)
    sizes_at = label_at - 8 * count
    if sizes_at < _HEADER.size or xxhash.xxh3_128_digest(whole[_HEADER.size :].data) != checksum:
        raise DamagedFileError("is damaged")
    if whole[label_at:].tobytes() != label:
        raise DamagedFileError("was made for something else")
    buffers, start = [], _HEADER.size
    for size in whole[sizes_at:label_at].view("<u8").tolist():
        buffers.append(whole[start : start + size])
        start += size + -size % ALIGNMENT
    if start != sizes_at:  # the checksum does not cover the header's count
        raise DamagedFileError("is damaged")
    return buffers
